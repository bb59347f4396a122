"""The steps that rows have missed, and geometric sums over them."""

import dataclasses
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.spec.marks import TERMS, marked
from gradtx.sparse.indexing import per_row

_BLOCKS = 12
_SLOWEST = 1e-3  # A series that falls more slowly than this is cut into blocks as if it did not.


@dataclasses.dataclass(frozen=True)
class Series:
    """A few of the missed steps, weighted to stand for all of them. Its first axis runs over them.

    Attributes:
        lag: The number of steps since the row's last touch, from 1.
        count: The leaf's step count at that time.
    """

    lag: Array
    count: Array
    weight: Array

    def sum(self, values: Any = 1.0) -> Array:
        """The sum of ``ratio**lag * values`` over the gap, as it reaches the weights."""
        return jnp.sum(marked(self.weight * values, TERMS), axis=0)


@dataclasses.dataclass(frozen=True)
class Gap:
    """How long each row has been idle. Its arrays broadcast against the rows.

    Attributes:
        gain: From a lag to what the later stages multiplied the update by at that step.
        log_decay: The logarithm of what weight decay has left of the row over the whole gap.
    """

    missed: Array
    leaf_count: Array
    dtype: Any
    weights: Callable[[], Array]
    gain: Callable[[Array], Any] = lambda lag: 1.0
    log_decay: Any = 0.0

    @property
    def steps(self) -> Array:
        return self.missed.astype(dtypes.real(self.dtype))

    @property
    def count(self) -> Array:
        """The leaf's step count at each row's last touch."""
        return jnp.maximum(self.leaf_count - self.missed, 0).astype(dtypes.real(self.dtype))

    def series(self, log_ratio: Array) -> Series:
        """For sums over a movement that shrinks by ``exp(log_ratio)`` in each step.

        The sum of the powers is exact, so a constant rate gives the dense result. What varies, a
        schedule or a bias correction, is averaged over blocks of about equal weight, each read at
        its centre. A gap of no more steps than there are blocks is summed step by step.
        """
        steps = jnp.maximum(self.steps, 1)[None]
        fall = jnp.maximum(-log_ratio, _SLOWEST)

        def edge(index: Array) -> Array:
            part = index / _BLOCKS
            by_weight = -jnp.log(jnp.maximum(1 - part, 1e-20)) / fall
            return jnp.clip(jnp.round(jnp.minimum(by_weight, part * steps)), index, steps)

        index = per_row(jnp.arange(_BLOCKS, dtype=steps.dtype), steps.ndim)
        starts, ends = edge(index), edge(index + 1)
        lag = jnp.minimum(starts + 1 + _centre(ends - starts, fall) - _centre(1, fall), steps)
        share = jnp.exp(-fall * starts) - jnp.exp(-fall * ends)
        total = _decayed_sum(log_ratio, self.log_decay / steps[0], steps[0])
        total = jnp.where(self.missed > 0, total, 0)[None] / (1 - jnp.exp(-fall * steps))
        return Series(lag, self.count[None] + lag, total * share * self.gain(lag))


def _centre(width: Any, fall: Array) -> Array:
    """The mean of ``x`` in ``[0, width]`` with the weight ``exp(-fall * x)``, to within 6%."""
    span = fall * width
    return width * (6 + span) / (12 + 4 * span + span**2)


def _decayed_sum(log_ratio: Array, log_decay: Array, steps: Array) -> Array:
    """The sum of ``ratio**k * decay**(steps - k)`` for k from 1 to ``steps``, without overflow."""
    largest = log_ratio + (steps - 1) * jnp.maximum(log_ratio, log_decay)
    apart = jnp.maximum(jnp.abs(log_ratio - log_decay), 1e-18)
    return jnp.exp(largest) * jnp.expm1(-apart * steps) / jnp.expm1(-apart)
