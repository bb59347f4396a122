"""The current values of a rule's hyperparameters, and accurate arithmetic on those near 1.

The values come from the rule's fields and not from the state, so restoring a checkpoint does not
bring back an old learning rate. The state holds only an override for each, which
``set_hyperparams`` writes. An override is ``float32[3]``: a flag, and the value as the sum of a
high and a low part. The low part keeps ``1 - value`` exact, with or without x64.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, OptState, Schedule
from gradtx.base.jax_internals import shared_zero
from gradtx.rule.frozen_array import FrozenArray
from gradtx.rule.slots import COUNT, OVERRIDES
from gradtx.rule.value import CACHES, Value

R = TypeVar("R")

InForce: TypeAlias = Mapping[str, tuple[Array, Array]]
"""Maps each hyperparameter to the pair ``(value, 1 - value)`` for this step."""

_COMPLEMENTS = "_complements"  # The attribute in which a bound rule keeps each ``1 - value``.


def current_values(
    given: Mapping[str, Any], name: str, state: OptState, dtype: DType, count: Array | None = None
) -> InForce:
    """Returns the values of a rule's ``given`` hyperparameters, after schedules and overrides.

    Schedules are read at ``count``, or by default at the count in ``state``. ``name`` is the
    stage's name, for error messages.
    """
    values = {key: x for key, x in given.items() if x is not None}
    for key, value in values.items():
        if callable(value):
            at = jnp.asarray(state[COUNT]) if count is None else count
            values[key] = _scheduled(value, at, f"{name}: the schedule for {key}")
        elif isinstance(value, FrozenArray):
            values[key] = np.asarray(value)
    pairs = {key: (state[OVERRIDES][key], x, 1 - x) for key, x in values.items()}
    return _overridden(pairs, dtypes.real(dtype)) if pairs else {}


def with_current_values(rule: R, values: InForce, /, **fields: object) -> R:
    """Copies the rule with these hyperparameters and fields, unchecked since they may be traced."""
    new = object.__new__(type(rule))
    attributes = {name: value for name, value in vars(rule).items() if name not in CACHES}
    attributes |= {name: value for name, (value, _) in values.items()} | fields
    attributes[_COMPLEMENTS] = {name: rest for name, (_, rest) in values.items()}
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new


def as_cache_key(rule: Value, given: Mapping[str, Any]) -> Any:
    """Returns a copy of the rule to use as a cache key.

    Its ``given`` hyperparameters are zeroed, since the step gets them as arrays. So are the
    starting values of gradtx's own rules. Its selectors are removed, since no step reads them.
    """
    blank = {k: 0.0 for k, x in given.items() if x is not None}
    if type(rule).__module__.startswith("gradtx."):
        blank |= {x.name: 0.0 for x in dataclasses.fields(rule) if x.metadata.get("starts")}
    selectors = (x.name for x in dataclasses.fields(rule) if x.metadata.get("selects"))
    return with_current_values(rule, {}, **blank, **dict.fromkeys(selectors))


def is_constant(value: object) -> bool:
    """Returns whether the value is made only of constants and of gradtx's own classes.

    Anything else, such as a user's rule or a function, may read values that change between calls.
    """
    if isinstance(value, tuple):
        return all(map(is_constant, value))
    if isinstance(value, Mapping):
        return all(map(is_constant, value.values()))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("gradtx."):
        return all(is_constant(getattr(value, x.name)) for x in dataclasses.fields(value))
    return value is None or isinstance(value, int | float | str | np.dtype)


def one_minus(rule: object, name: str, power: ArrayLike | None = None) -> Array:
    """Returns an accurate ``1 - value**power``, for a rule from ``with_current_values``."""
    if power is None:
        return getattr(rule, _COMPLEMENTS)[name]
    return -jnp.expm1(power * log_of(rule, name))


def blend(rule: object, name: str, mean: Array, value: Array) -> Array:
    """Updates an exponential moving average whose decay rate is the hyperparameter ``name``."""
    return getattr(rule, name) * mean + one_minus(rule, name) * value


def log_of(rule: object, name: str) -> Array:
    """Returns the logarithm of a hyperparameter in [0, 1], finite at 0 and accurate near 1."""
    return _log(getattr(rule, name), one_minus(rule, name))


def _scheduled(schedule: Schedule, count: Array, what: str) -> Array:
    value = schedule(count)
    if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
        raise TypeError(f"{what} must return one number, got {value!r}.")
    return value


@jax.jit(static_argnums=1, inline=True)
def _overridden(pairs: Mapping[str, tuple[Array, ArrayLike, ArrayLike]], dtype: DType) -> InForce:
    in_force, zero = {}, shared_zero().astype(dtype)
    for name, (override, *from_field) in pairs.items():
        flag, high, low = override.astype(dtype)
        value, complement = (jnp.asarray(x, dtype) for x in from_field)
        in_force[name] = (
            jnp.where(flag > zero, high + low, value),
            jnp.where(flag > zero, 1 - high - low, complement),
        )
    return in_force


@jax.jit(inline=True)
def _log(value: Array, complement: Array) -> Array:
    small = jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))
    return jnp.where(value > 0.5, jnp.log1p(-jnp.minimum(complement, 0.75)), small)
