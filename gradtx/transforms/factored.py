"""Adafactor's second moment, which is kept for rows and for columns."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.leaf.arithmetic import divide, root, square
from gradtx.core.rule import LeafRule
from gradtx.core.spec.fields import as_function, checked, non_negative, optional, whole_number
from gradtx.core.spec.slots import Arrays, Shape, Slot, Slots
from gradtx.core.spec.step import Step


class scale_by_factored_rms(LeafRule):
    """Adafactor's scaling (Shazeer and Stern, 2018): ``update = grad / sqrt(v)``.

    ``v`` is the running mean of ``grad**2 + epsilon``, with the decay ``1 - count**-decay_rate``.
    For a large leaf it is estimated from its means along the two longest axes, as
    ``v_row * v_col / mean(v_row)``.

    Args:
        factored: Whether to factor any leaf.
        decay_rate: The exponent above.
        step_offset: Taken from the count, to start the decay anew for fine-tuning. Earlier steps
            count as the first.
        min_dim_size_to_factor: How long both axes must be.
        epsilon: Added to each square.
        decay_rate_fn: ``(steps before this one, decay_rate) -> decay``, in place of the formula.

    >>> tx = scale_by_factored_rms()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    factored: bool = True
    decay_rate: Scalar = non_negative(default=0.8)
    step_offset: int = whole_number(at_least=0, default=0)
    min_dim_size_to_factor: int = whole_number(at_least=0, default=128)
    epsilon: Scalar = non_negative(default=1e-30)
    decay_rate_fn: Callable[..., Any] | None = checked(optional(as_function), default=None)

    def slots(self) -> Slots:
        def kept(name: str) -> Slot:
            return Slot(real=True, axes=lambda shape: self._kept_axes(shape).get(name))

        return {name: kept(name) for name in ("v", "v_row", "v_col")}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        count = jnp.maximum(step.count - self.step_offset, 1)
        share = count**-self.decay_rate
        if self.decay_rate_fn:
            share = 1 - self.decay_rate_fn((count - 1).astype(jnp.int32), self.decay_rate)
        power = square(grad) + self.epsilon
        if "v" in slots:
            v = (1 - share) * slots["v"] + share * power
            return divide(grad, root(v)), {"v": v}
        second, longest = self._longest_axes(grad.shape)
        v_row = (1 - share) * slots["v_row"] + share * _mean(power, longest)
        v_col = (1 - share) * slots["v_col"] + share * _mean(power, second)
        rows = divide(root(v_row), root(_mean(v_row, second)))
        return divide(divide(grad, root(v_col)), rows), {"v_row": v_row, "v_col": v_col}

    def _longest_axes(self, shape: Shape) -> list[int]:
        axes = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
        large = len(axes) == 2 and shape[axes[0]] >= max(self.min_dim_size_to_factor, 1)
        return axes if self.factored and large else []

    def _kept_axes(self, shape: Shape) -> dict[str, Shape]:
        every = tuple(range(len(shape)))
        dropped = zip(("v_col", "v_row"), self._longest_axes(shape), strict=False)
        return {name: every[:axis] + every[axis + 1 :] for name, axis in dropped} or {"v": every}


def _mean(x: Array, axis: int) -> Array:
    # Divided first, so that the sum cannot overflow.
    return jnp.sum(x * (1 / x.shape[axis]), axis, keepdims=True)
