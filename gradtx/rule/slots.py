"""Slots, the arrays that a rule keeps for each parameter, and the fixed keys of a stage's state."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base.aliases import ArrayLike, DType
from gradtx.sparse.indexing import Shape as Shape
from gradtx.sparse.indexing import guess_depth

Arrays: TypeAlias = dict[str, Array]
StageState: TypeAlias = Mapping[str, Any]
"""One rule's part of the optimizer state: its counts, overrides, shared values and slots."""

COUNT = "count"
LEAF_COUNTS = "leaf_counts"
OVERRIDES = "overrides"
CLOCK = "catch_up"
"""The key of a chain's clock, which holds the rows' timestamps and the leaves' histories."""
_MAX_COUNT = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares an array that a ``Rule`` keeps for each parameter, such as a momentum.

    Return slots from ``Rule.slots``. By default a slot has the parameter's shape and starts at
    zero. A slot that keeps fewer axes reaches ``apply`` with size 1 along the others, so that it
    broadcasts against the gradient.

    Args:
        initial: A number to fill the slot with, or a function from the parameter to the slot's
            initial value.
        dtype: How to store the slot, whatever the rule's ``state_dtype`` is. By default it follows
            ``state_dtype``, or else is the parameter's dtype widened to at least float32.
        real: Whether the slot holds a magnitude, such as a sum of squares. It then stays real for a
            complex parameter, and is never quantized to zero. The rule's gradient is clamped so
            that its square cannot overflow, unless this slot sets ``dtype`` or ``axes=()``.
        per_row: Whether the slot holds one number for each row of a table, or for each row of each
            table in a stack.
        axes: The parameter's axes that the slot keeps, such as ``()`` for a single number. Or a
            function from the parameter's shape to those axes, which returns ``None`` for a
            parameter that needs no slot. By default, all axes.

    Examples:
        Keep the largest gradient that each row has had.

        >>> import jax.numpy as jnp, gradtx
        >>> class RowPeak(gradtx.Rule):
        ...     def slots(self):
        ...         return {"peak": gradtx.Slot(1.0, real=True, per_row=True)}
        ...
        ...     def apply(self, grad, slots, step):
        ...         peak = jnp.maximum(slots["peak"], abs(grad).max(axis=1, keepdims=True))
        ...         return grad / peak, {"peak": peak}
        >>> tx, grad = RowPeak(), jnp.array([[2.0, -4.0], [0.5, 0.0]])
        >>> updates, state = tx.update(grad, tx.init(grad))
        >>> print(state["row_peak"]["peak"])
        [4. 1.]
    """

    initial: ArrayLike | Callable[..., ArrayLike] = 0.0
    _: dataclasses.KW_ONLY
    dtype: DType | None = None
    real: bool = False
    per_row: bool = False
    axes: Shape | Callable[[Shape], Shape | None] | None = None

    def kept_axes(self, shape: Shape) -> Shape | None:
        """Returns the parameter's axes that the slot keeps, or ``None`` if no slot is needed.

        Args:
            shape: The shape of the parameter.
        """
        if callable(self.axes):
            return self.axes(shape)
        if self.axes is not None:
            return self.axes
        return tuple(range(len(shape)))[: guess_depth(shape) if self.per_row else None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShapedSlot(Slot):
    """A slot of any shape, for a rule that takes whole leaves. It ignores ``state_dtype``.

    Attributes:
        initial: A number to fill the slot with, or a function from the slot's shape to its initial
            value.
        shape: Maps the parameter's shape to the slot's shape, or to ``None`` if no slot is needed.
        along: Maps the parameter's shape to a tuple with an entry for each axis of the slot: the
            parameter's axis that it corresponds to, or ``None``. Sharding follows these.
    """

    shape: Callable[[Shape], Shape | None]
    along: Callable[[Shape], tuple[int | None, ...]] | None = None


class WideSlot(Slot):
    """A slot that ignores ``state_dtype``, since its rule would magnify the rounding error."""


class HalfSlot(Slot):
    """A slot stored as bfloat16 in place of int8, since rounding noise builds up in it."""


def momentum_slot(decay: object, dtype: DType | None = None) -> Slot:
    """Returns the slot for a running sum or mean. A slow decay gathers too much noise for int8."""
    is_slow = isinstance(decay, float) and decay > 0.9
    return (HalfSlot if is_slow else Slot)(dtype=dtype)


Slots: TypeAlias = Mapping[str, Slot]

IS_SET = "is_set"
"""A scalar slot that is 1 once a step has written the leaf's other slots. ``reset`` clears it."""


@jax.jit(inline=True)
def incremented(count: Array, by: ArrayLike = 1) -> Array:
    """Returns ``count + by``, except that a count stays at the limit of int32 once it is there."""
    return count + jnp.where(count < _MAX_COUNT, by, 0).astype(jnp.int32)
