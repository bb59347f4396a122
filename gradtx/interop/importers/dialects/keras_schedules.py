"""Keras's learning rate schedules."""

import math
from collections.abc import Mapping
from typing import Any

from gradtx import schedules
from gradtx.config import registry
from gradtx.interop.importers.dialects.base import (
    REQUIRED,
    Options,
    split_envelope,
    unsupported,
    with_defaults,
)

_DECAY = {"initial_learning_rate": REQUIRED, "decay_steps": REQUIRED}
_DEFAULTS: dict[str, Options] = {
    "ExponentialDecay": {**_DECAY, "decay_rate": REQUIRED, "staircase": False},
    "InverseTimeDecay": {**_DECAY, "decay_rate": REQUIRED, "staircase": False},
    "PolynomialDecay": {**_DECAY, "end_learning_rate": 1e-4, "power": 1.0, "cycle": False},
    "CosineDecay": {**_DECAY, "alpha": 0.0, "warmup_target": None, "warmup_steps": 0},
    "PiecewiseConstantDecay": {"boundaries": REQUIRED, "values": REQUIRED},
}


def read(rate: Any) -> Any:
    """Converts a serialized Keras schedule to a gradtx schedule. A number is returned as it is."""
    if not isinstance(rate, Mapping):
        return rate
    name, given = split_envelope(rate)
    kind = registry.look_up(name, _DEFAULTS, "unknown or unsupported schedule")
    options = with_defaults(given, _DEFAULTS[kind], kind, ignored_keys=["name"])
    if kind == "PiecewiseConstantDecay":
        lists = isinstance(options["values"], list) and isinstance(options["boundaries"], list)
        if not lists or len(options["values"]) != len(options["boundaries"]) + 1:
            raise ValueError(f"{kind} needs a list of values, and one fewer boundaries.")
        # At a boundary step, Keras still uses the earlier value.
        starts = [math.floor(boundary) + 1 for boundary in options["boundaries"]]
        return schedules.join_schedules(
            [*map(schedules.constant_schedule, options["values"])], starts
        )
    initial, steps = options["initial_learning_rate"], options["decay_steps"]
    if not steps > 0:
        raise ValueError(f"{kind}: decay_steps must be above 0, got {steps}.")
    if kind == "ExponentialDecay":
        if options["decay_rate"] == 0:
            raise unsupported("decay_rate", 0, "Use PiecewiseConstantDecay.")
        return schedules.exponential_decay(
            initial, steps, options["decay_rate"], staircase=options["staircase"]
        )
    if kind == "InverseTimeDecay":
        return schedules.inverse_time_schedule(
            initial, options["decay_rate"], transition_steps=steps, staircase=options["staircase"]
        )
    if kind == "PolynomialDecay":
        if options["cycle"]:
            raise unsupported("cycle", True, "Build the cycles with join_schedules.")
        return schedules.polynomial_schedule(
            initial, options["end_learning_rate"], options["power"], steps
        )
    peak, warmup = options["warmup_target"], options["warmup_steps"]
    if peak is None:
        return schedules.cosine_decay_schedule(initial, steps, options["alpha"])
    return schedules.warmup_cosine_decay_schedule(
        initial, peak, warmup, warmup + steps, options["alpha"] * peak
    )


def write(rate: object) -> object:
    """Serializes the closest Keras schedule, or returns ``rate`` unchanged if there is none."""
    if isinstance(rate, schedules.linear_schedule | schedules.piecewise_constant_schedule):
        rate = rate.parts()
    kind, options = _closest_class(rate)
    if kind is None:
        return rate
    config = {key: options.get(key, default) for key, default in _DEFAULTS[kind].items()}
    module = "keras.optimizers.schedules"
    return {"module": module, "class_name": kind, "config": config, "registered_name": None}


def _closest_class(rate: Any) -> tuple[str | None, Options]:
    if isinstance(rate, schedules.join_schedules):
        if not all(isinstance(x, schedules.constant_schedule) for x in rate.schedules):
            return None, {}
        boundaries = [start - 1 for start in rate.boundaries]
        return "PiecewiseConstantDecay", {"boundaries": boundaries, "values": [*rate.levels()]}
    kinds = {
        schedules.exponential_decay: "ExponentialDecay",
        schedules.inverse_time_schedule: "InverseTimeDecay",
        schedules.polynomial_schedule: "PolynomialDecay",
        schedules.cosine_decay_schedule: "CosineDecay",
        schedules.warmup_cosine_decay_schedule: "CosineDecay",
    }
    if type(rate) not in kinds:
        return None, {}
    options = dict(vars(rate), initial_learning_rate=rate.init_value)
    options.update(
        end_learning_rate=options.get("end_value"),
        decay_steps=options.get("decay_steps", options.get("transition_steps")),
    )
    if isinstance(rate, schedules.warmup_cosine_decay_schedule):
        options["decay_steps"] -= rate.warmup_steps
        options.update(
            warmup_target=rate.peak_value,
            alpha=rate.peak_value and rate.end_value / rate.peak_value,
        )
    return kinds[type(rate)], options
