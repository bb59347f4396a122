"""The hyperparameters in force, and accurate arithmetic on those near 1.

The fields are the values, so a checkpoint does not bring an old learning rate back. The state only
holds an override for each, ``float32[3]``: a flag, and the value as a sum of two parts. The second
part keeps ``1 - value`` exact, with or without x64.
"""

from collections.abc import Mapping
from typing import Any, TypeAlias, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core.spec.frozen_array import FrozenArray
from gradtx.core.spec.slots import COUNT, OVERRIDES
from gradtx.core.spec.value import CACHES, hyperparameters_of

R = TypeVar("R")

InForce: TypeAlias = Mapping[str, tuple[Any, Any]]
"""Each hyperparameter's value, and one minus that."""


def resolve(rule: Any, name: str, state: Any, dtype: Any, count: Array | None = None) -> InForce:
    """The values of the stage ``name``, with its schedules read at ``count`` or else now."""
    values = {key: x for key, x in hyperparameters_of(rule).items() if x is not None}
    for key, value in values.items():
        if callable(value):
            at = jnp.asarray(state[COUNT]) if count is None else count
            values[key] = _scheduled(value, at, f"{name}: the schedule for {key}")
        elif isinstance(value, FrozenArray):
            values[key] = np.asarray(value)
    pairs = {key: (state[OVERRIDES][key], x, 1 - x) for key, x in values.items()}
    return _overridden(pairs, dtypes.real(dtype)) if pairs else {}


def bound(rule: R, values: InForce, /, **fields: Any) -> R:
    """A new rule that has these values and fields. They are not checked: they may be traced."""
    new = object.__new__(type(rule))
    attributes = {name: value for name, value in vars(rule).items() if name not in CACHES}
    attributes |= {name: value for name, (value, _) in values.items()} | fields
    attributes["_complements"] = {name: rest for name, (_, rest) in values.items()}
    for name, value in attributes.items():
        object.__setattr__(new, name, value)
    return new


def one_minus(rule: Any, name: str, power: Any = None) -> Array:
    if power is None:
        return rule._complements[name]
    return -jnp.expm1(power * log_of(rule, name))


def blend(rule: Any, name: str, mean: Array, value: Array) -> Array:
    return getattr(rule, name) * mean + one_minus(rule, name) * value


def log_of(rule: Any, name: str) -> Array:
    return _log(getattr(rule, name), one_minus(rule, name))


def _scheduled(schedule: Any, count: Array, what: str) -> Array:
    value = schedule(count)
    if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
        raise TypeError(f"{what} must return one number, got {value!r}.")
    return value


@jax.jit(static_argnums=1, inline=True)
def _overridden(pairs: Mapping[str, tuple[Array, Any, Any]], dtype: Any) -> InForce:
    in_force = {}
    for name, (override, *own) in pairs.items():
        flag, high, low = override.astype(dtype)
        value, complement = (jnp.asarray(x, dtype) for x in own)
        in_force[name] = (
            jnp.where(flag > 0, high + low, value),
            jnp.where(flag > 0, 1 - high - low, complement),
        )
    return in_force


@jax.jit(inline=True)
def _log(value: Array, complement: Array) -> Array:
    small = jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))
    return jnp.where(value > 0.5, jnp.log1p(-jnp.minimum(complement, 0.75)), small)
