"""Slots: the arrays that a rule keeps for each parameter, and the names of a stage's entries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.sparse.indexing import Shape as Shape
from gradtx.sparse.indexing import usual_depth

Arrays: TypeAlias = dict[str, Array]

COUNT = "count"
LEAF_COUNTS = "leaf_counts"
OVERRIDES = "overrides"
_LAST_COUNT = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares an array that a ``Rule`` keeps for each parameter.

    ``apply`` sees every slot with the parameter's rank, so that it broadcasts.

    Attributes:
        initial: A number to fill it with, or a function from the parameter to its first value.
        dtype: How it is stored, whatever ``state_dtype`` is. By default like the parameter, and at
            least float32.
        real: Whether it is a size, such as a sum of squares. It then stays real for a complex
            parameter and is never quantized to zero, and the rule gets no gradient too large to
            square.
        per_row: Whether it holds one number for each row, also of each of several stacked tables.
        axes: The parameter's axes that it keeps, such as ``()`` for one number. Or a function to
            them from the parameter's shape, which returns ``None`` where no slot is needed.
    """

    initial: Any = 0.0
    _: dataclasses.KW_ONLY
    dtype: Any = None
    real: bool = False
    per_row: bool = False
    axes: Shape | Callable[[Shape], Shape | None] | None = None

    def kept_axes(self, shape: Shape) -> Shape | None:
        if callable(self.axes):
            return self.axes(shape)
        if self.axes is not None:
            return self.axes
        return tuple(range(len(shape)))[: usual_depth(shape) if self.per_row else None]


@dataclasses.dataclass(frozen=True, kw_only=True)
class ShapedSlot(Slot):
    """A slot with axes of its own, for a rule that takes whole leaves. It is never narrowed.

    Attributes:
        initial: A number to fill it with, or a function from its shape to its first value.
        shape: From the parameter's shape to its own, or to ``None`` where no slot is needed.
        along: From the parameter's shape to the parameter's axis behind each of its own, if any.
    """

    shape: Callable[[Shape], Shape | None]
    along: Callable[[Shape], tuple[int | None, ...]] | None = None


class WideSlot(Slot):
    """A slot that ``state_dtype`` leaves wide, since its rule would magnify the rounding."""


class HalfSlot(Slot):
    """A slot that is bfloat16 under ``"int8"``, since rounding noise would build up in it."""


def momentum_slot(decay: Any, dtype: Any = None) -> Slot:
    """For a running sum or mean. The slower it decays, the more rounding noise it gathers."""
    is_slow = isinstance(decay, float) and decay > 0.9
    return (HalfSlot if is_slow else Slot)(dtype=dtype)


Slots: TypeAlias = Mapping[str, Slot]

IS_SET = "is_set"
"""A slot of one number, 1 once a step has written the leaf's other slots. ``reset`` clears it."""


@jax.jit(inline=True)
def incremented(count: Array, by: Any = 1) -> Array:
    """Counts stop at the limit of int32."""
    return count + jnp.where(count < _LAST_COUNT, by, 0).astype(jnp.int32)
