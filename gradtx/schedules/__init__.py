"""Schedules for the learning rate and other hyperparameters.

A schedule maps the number of steps taken so far, from 0, to a value. Pass one to an optimizer in
place of a number, or call it with a step or an array of steps. Unlike plain functions, these
schedules can be compared, printed and saved in a config.
"""

from gradtx.interop.optax_names import other_names as _other_names
from gradtx.schedules.piecewise import (
    cosine_onecycle_schedule,
    join_schedules,
    linear_onecycle_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
)
from gradtx.schedules.smooth import (
    constant_schedule,
    cosine_decay_schedule,
    exponential_decay,
    inverse_time_schedule,
    linear_schedule,
    polynomial_schedule,
)
from gradtx.schedules.warmup import (
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)

__all__ = [
    "constant_schedule",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "exponential_decay",
    "inverse_time_schedule",
    "join_schedules",
    "linear_onecycle_schedule",
    "linear_schedule",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "polynomial_schedule",
    "sgdr_schedule",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
]

_AS_IN_OPTAX = (
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "Schedule",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
)

__getattr__ = _other_names(__name__, __all__, {"gradtx": _AS_IN_OPTAX})
