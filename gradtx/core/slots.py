"""Slots: the arrays that a rule keeps for each parameter, and the names of a stage's entries."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core import storage

Arrays: TypeAlias = dict[str, Array]
Shape: TypeAlias = tuple[int, ...]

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
        per_row: Whether it holds one number for each row.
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
        every = tuple(range(len(shape)))
        return self.axes if self.axes is not None else every[:1] if self.per_row else every

    @property
    def quantizable(self) -> bool:
        """Copies of the weights are not: eight bits would be too few."""
        return self.dtype is None and not (
            self.per_row or self.axes == () or callable(self.initial)
        )

    def dtype_for(self, param: Any, state_dtype: Any = None) -> Any:
        dtype = dtypes.wide(dtypes.dtype_of(param))
        if self.real:
            dtype = dtypes.real(dtype)
        asked, shape = self.dtype, dtypes.shape_of(param)
        summarises = self.axes is not None and len(self.kept_axes(shape) or ()) < max(len(shape), 1)
        if asked is None and state_dtype is not None and not summarises:
            asked = storage.stored_dtype(state_dtype, shape, self.quantizable)
        # A narrow real dtype would drop the imaginary part.
        if asked is None or (dtype.kind == "c" and np.dtype(asked).kind != "c"):
            return dtype
        return jax.dtypes.canonicalize_dtype(asked)

    def is_coded(self, stored: Any) -> bool:
        """Whether an array of this dtype holds the slot in one of the narrow formats."""
        return self.dtype is None and stored in storage.NARROW

    def create(self, param: Any, state_dtype: Any = None) -> tuple[Array | None, Array | None]:
        """The first value, and the scales of its blocks."""
        shape, stored = dtypes.shape_of(param), self.dtype_for(param, state_dtype)
        axes = self.kept_axes(shape)
        if axes is None:
            return None, None
        dtype = np.dtype(np.float32) if self.is_coded(stored) else stored
        if callable(self.initial):
            # Without the copy the slot could share the parameter's buffer, and donation would fail.
            array = jnp.copy(jnp.asarray(self.initial(jnp.asarray(param))).astype(dtype))
        elif len(axes) < len(shape):
            array = jnp.full([shape[axis] for axis in axes], self.initial, dtype)
        else:
            array = jnp.full_like(param, self.initial, dtype)
        return to_nearest(array, stored, self.real) if self.is_coded(stored) else (array, None)


Slots: TypeAlias = Mapping[str, Slot]


def scales_of(name: str) -> str:
    """The key of a quantized slot's scales."""
    return f"{name}_scales"


@jax.jit(inline=True)
def incremented(count: Array, by: Any = 1) -> Array:
    """Counts stop at the limit of int32."""
    return count + jnp.where(count < _LAST_COUNT, by, 0).astype(jnp.int32)


@jax.jit(static_argnums=(1, 2))
def to_nearest(array: Array, stored: np.dtype, squares: bool) -> tuple[Array, Array | None]:
    return storage.encode(array, stored, squares, jnp.full_like(array, 2**15, jnp.uint32))
