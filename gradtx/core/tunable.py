"""Stages with hyperparameters, and how the values in force are found.

The fields are the values, so a checkpoint does not bring an old learning rate back. The state only
holds an override for each, ``float32[3]``: a flag, and the value as a sum of two parts. The second
part keeps ``1 - value`` exact, with or without x64.
"""

import copy
import dataclasses
from typing import Any, Self

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.flow import Flow
from gradtx.core.slots import COUNT, OVERRIDES, incremented
from gradtx.core.transformation import Stage


class Tunable(Stage):
    """A stage that counts the whole tree's steps, and reads its schedules at that count."""

    def hyperparameters(self) -> dict[str, Any]:
        live = (field.name for field in dataclasses.fields(self) if field.metadata.get("live"))
        return {name: getattr(self, name) for name in live}

    def shared(self) -> dict[str, Any]:
        """The first values of what it keeps for the whole tree. Floats get the tree's precision."""
        return {}

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        state: dict[str, Any] = {COUNT: jnp.zeros((), jnp.int32)}
        for name, value in self.shared().items():
            dtype = flow.real_dtype if dtypes.is_trainable(value) else value.dtype
            state[name] = jnp.array(value, dtype)
        if names := self.hyperparameters():
            state[OVERRIDES] = {name: jnp.zeros(3, jnp.float32) for name in names}
        return state

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        return {**state, **self.transform(flow, state), COUNT: incremented(state[COUNT])}

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        """Changes the flow's updates, and returns the entries of the state that change."""
        raise NotImplementedError

    def state_keys(self) -> set[str]:
        return {COUNT, *self.shared(), *([OVERRIDES] if self.hyperparameters() else [])}

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, self.state_keys(), repr(self.stage_name))
        matching.check_keys(
            state.get(OVERRIDES, {}), self.hyperparameters(), f"'{self.stage_name}/{OVERRIDES}'"
        )

    def in_force(self, state: Any, dtype: Any, count: Array | None = None) -> Self:
        """A copy whose hyperparameters are arrays, with schedules read at ``count`` or else now."""
        dtype = dtypes.real(dtype)
        count = jnp.asarray(state[COUNT]) if count is None else count
        bound = copy.copy(self)
        complements = {}
        for name, value in self.hyperparameters().items():
            if value is None:
                continue
            if callable(value):
                value = self._read_schedule(name, value, count)
            vars(bound)[name], complements[name] = _resolved(
                state[OVERRIDES][name], value, 1 - value, dtype
            )
        vars(bound)["_complements"] = complements
        return bound

    def one_minus(self, name: str, power: Any = None) -> Array:
        """``1 - value``, or ``1 - value**power``, for a hyperparameter in [0, 1].

        Written out in float32, ``1 - b2`` is 19% off at ``b2=0.9999999``. This is not.
        """
        if power is None:
            return vars(self)["_complements"][name]
        return -jnp.expm1(power * self.log_of(name))

    def blend(self, name: str, mean: Array, value: Array) -> Array:
        """The next value of a running mean whose decay is the hyperparameter ``name``."""
        return getattr(self, name) * mean + self.one_minus(name) * value

    def power_of(self, name: str, power: Any) -> Array:
        return jnp.exp(power * self.log_of(name))

    def log_of(self, name: str) -> Array:
        """The logarithm of a hyperparameter in [0, 1], finite at 0 and accurate near 1."""
        return _log(getattr(self, name), self.one_minus(name))

    def _read_schedule(self, name: str, schedule: Any, count: Array) -> Array:
        def read(count: Array) -> Array:
            value = schedule(count)
            if dtypes.dtype_of(value) is None or dtypes.shape_of(value):
                raise TypeError(
                    f"{self.stage_name}: the schedule for {name} must return one number, "
                    f"got {value!r}."
                )
            return value

        return jax.vmap(read)(count.ravel()).reshape(count.shape) if count.ndim else read(count)


@jax.jit(static_argnums=3, inline=True)
def _resolved(override: Array, value: Any, complement: Any, dtype: Any) -> tuple[Array, Array]:
    flag, high, low = override.astype(dtype)
    value, complement = (jnp.asarray(x, dtype) for x in (value, complement))
    return jnp.where(flag > 0, high + low, value), jnp.where(flag > 0, 1 - high - low, complement)


@jax.jit(inline=True)
def _log(value: Array, complement: Array) -> Array:
    small = jnp.log(jnp.maximum(value, jnp.finfo(value.dtype).tiny))
    return jnp.where(value > 0.5, jnp.log1p(-jnp.minimum(complement, 0.75)), small)
