"""Adafactor's second moment, which is stored as row and column means."""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base.aliases import Scalar
from gradtx.core.rule import LeafRule
from gradtx.rule.arithmetic import divide, root, square
from gradtx.rule.fields import as_function, checked, non_negative, optional, whole_number
from gradtx.rule.shards import check_whole
from gradtx.rule.slots import Arrays, Shape, Slot, Slots
from gradtx.rule.step import Step

# The arguments are traced scalars, which users may annotate as arrays or as numbers.
DecayRateFn = TypeAliasType("DecayRateFn", Callable[[Any, Any], Scalar])


class scale_by_factored_rms(LeafRule):
    """Divides the gradient by the root of a factored second moment, as Adafactor does.

    For a large matrix, it stores only the second moment's row and column means, and so needs little
    memory. Arrays of higher rank are factored along their two longest axes. At step ``t``, counted
    from 1:

        decay = 1 - max(t - step_offset, 1)**-decay_rate
        v_row = decay * v_row + (1 - decay) * mean(grad**2 + epsilon over each row)
        v_col = decay * v_col + (1 - decay) * mean(grad**2 + epsilon over each column)
        update = grad / sqrt(outer(v_row, v_col) / mean(v_row))

    In the state, ``v_row`` is the mean along the longer axis, so for a tall matrix the two names
    swap. Vectors and small matrices keep a full second moment:

        v = decay * v + (1 - decay) * (grad**2 + epsilon)
        update = grad / sqrt(v)

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235

    Args:
        factored: Whether to factor at all. If false, every array keeps a full second moment.
        decay_rate: The exponent that sets how fast ``decay`` rises from 0 toward 1.
        step_offset: Subtracted from the step count, to restart the decay's schedule for
            fine-tuning.
        min_dim_size_to_factor: An array is factored if two of its axes are at least this long.
        epsilon: Added to each squared gradient, to avoid dividing by zero.
        decay_rate_fn: A function ``(step, decay_rate) -> decay`` that replaces the formula for
            ``decay``. Its ``step`` counts from 0, after ``step_offset`` is subtracted.
        state_dtype: How to store the full second moment ``v``: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.
            The factors always keep that default.
        global_step: Whether ``t`` counts all the optimizer's steps, as Keras does, including those
            in which a parameter's gradient was ``None``.

    Examples:
        A matrix of 128 x 256 needs only 128 + 256 numbers of state.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.scale_by_factored_rms(), jnp.full((128, 256), 5.0)
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> moments = state["scale_by_factored_rms"]
        >>> print(f"{updates[0, 0]:.2f}", moments["v_row"].shape, moments["v_col"].shape)
        1.00 (128,) (256,)
    """

    factored: bool = True
    decay_rate: Scalar = non_negative(default=0.8)
    step_offset: int = whole_number(at_least=0, default=0)
    min_dim_size_to_factor: int = whole_number(at_least=0, default=128)
    epsilon: Scalar = non_negative(default=1e-30)
    decay_rate_fn: DecayRateFn | None = checked(optional(as_function), default=None)

    def slots(self) -> Slots:
        def kept(name: str) -> Slot:
            return Slot(real=True, axes=lambda shape: self._kept_axes(shape).get(name))

        return {name: kept(name) for name in ("v", "v_row", "v_col")}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        if self.factored and grad.ndim > 1:  # The whole leaf may be factored where a shard is not.
            check_whole(self.stage_name, step)
        count = jnp.maximum(step.count - self.step_offset, 1)
        weight: Scalar = count**-self.decay_rate
        if self.decay_rate_fn:
            weight = 1 - self.decay_rate_fn((count - 1).astype(jnp.int32), self.decay_rate)
        squared = square(grad) + self.epsilon
        if "v" in slots:
            v = (1 - weight) * slots["v"] + weight * squared
            return divide(grad, root(v)), {"v": v}
        second, longest = self._longest_axes(grad.shape)
        v_row = (1 - weight) * slots["v_row"] + weight * _mean(squared, longest)
        v_col = (1 - weight) * slots["v_col"] + weight * _mean(squared, second)
        rows = divide(root(v_row), root(_mean(v_row, second)))
        return divide(divide(grad, root(v_col)), rows), {"v_row": v_row, "v_col": v_col}

    def _longest_axes(self, shape: Shape) -> list[int]:
        """Returns the second longest and the longest axis, or none if the leaf is not factored."""
        axes = sorted(range(len(shape)), key=shape.__getitem__)[-2:]
        large = len(axes) == 2 and shape[axes[0]] >= max(self.min_dim_size_to_factor, 1)
        return axes if self.factored and large else []

    def _kept_axes(self, shape: Shape) -> dict[str, Shape]:
        """Maps each slot that a leaf of this shape needs to the axes that the slot keeps."""
        every = tuple(range(len(shape)))
        dropped = zip(("v_col", "v_row"), self._longest_axes(shape), strict=False)
        return {name: every[:axis] + every[axis + 1 :] for name, axis in dropped} or {"v": every}


def _mean(x: Array, axis: int) -> Array:
    # Divided first, so that the sum cannot overflow.
    return jnp.sum(x * (1 / x.shape[axis]), axis, keepdims=True)
