"""Working out which rows a gather reads, or a scatter writes.

If an operation accesses only part of each row, the evaluator reruns it on a "small table", which
has one whole row for each id.
"""

import dataclasses
import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import indexing
from gradtx.sparse.tracing.values import in_shape, out_shape


@dataclasses.dataclass(frozen=True)
class Addressing:
    """The dimension numbers of a gather or a scatter, in a common form.

    Attributes:
        shape: The shape of the table.
        batch: The shape of the indices, without their last axis.
        indexed: For each entry along the indices' last axis, the table's axis that it indexes.
        batching: Maps each axis that ``vmap`` added to the table to the matching axis of the
            indices.
        window: The size of the slice that one index accesses, along each axis of the table.
        values: The shape of the array that is read or written.
        window_axes: The axes of ``values`` that run along the slice.
    """

    shape: tuple[int, ...]
    batch: tuple[int, ...]
    indexed: tuple[int, ...]
    batching: dict[int, int]
    window: tuple[int, ...]
    values: tuple[int, ...]
    window_axes: tuple[int, ...]

    @classmethod
    def of(cls, eqn: JaxprEqn) -> "Addressing":
        dims, shape = eqn.params["dimension_numbers"], in_shape(eqn)
        if eqn.primitive.name == "gather":
            indexed, batch_axes = dims.start_index_map, dims.start_indices_batching_dims
            values, axes, window = out_shape(eqn), dims.offset_dims, eqn.params["slice_sizes"]
        else:
            indexed, batch_axes = (
                dims.scatter_dims_to_operand_dims,
                dims.scatter_indices_batching_dims,
            )
            values, axes = in_shape(eqn, 2), dims.update_window_dims
            single = {*dims.inserted_window_dims, *dims.operand_batching_dims}
            sizes = (values[axis] for axis in axes)
            window = [1 if axis in single else next(sizes) for axis in range(len(shape))]
        batching = dict(zip(dims.operand_batching_dims, batch_axes, strict=True))
        batch = in_shape(eqn, 1)[:-1]
        return cls(shape, batch, tuple(indexed), batching, tuple(window), values, tuple(axes))

    @property
    def depth(self) -> int:
        """The number of leading axes that select a row, or 0 if the indices do not select rows."""
        if len(self.shape) > 2 and self._selects(1):
            by_table = self._selects(0) or self._spans(0)
            if 0 in self.batching or (by_table and indexing.guess_depth(self.shape) == 2):
                return 2
        return int(self._selects(0))

    @property
    def num_rows(self) -> int:
        return math.prod(self.shape[: self.depth])

    @property
    def size(self) -> int:
        """The number of ids."""
        return math.prod(self.batch) * (self.shape[0] if self._spans(0) else 1)

    @property
    def has_whole_rows(self) -> bool:
        """Whether the values are one whole row for each index, laid out as in ``table[ids]``."""
        return (
            {*self.indexed, *self.batching} == set(range(self.depth))
            and self.values == (*self.batch, *self.shape[self.depth :])
            and self.window_axes == tuple(range(len(self.batch), len(self.values)))
        )

    def keeps_rows(self, depth: int) -> bool:
        """Returns whether the operation accesses every row, and the same columns of each."""
        leading = tuple(range(depth))
        whole = all(map(self._spans, leading)) and self.values[:depth] == self.shape[:depth]
        return whole and self.window_axes[:depth] == leading

    def ids(self, indices: Array, *, clip: bool) -> Array:
        """Returns the row ids as a vector.

        An index outside the table becomes the nearest row with ``clip``, and padding without it.
        """
        positions = [self._position(indices, axis, clip) for axis in range(self.depth)]
        ids = indexing.ravel_ids(jnp.broadcast_arrays(*positions), self.shape[: self.depth])
        by_table = 0 in self.batching and not self.has_whole_rows
        return (jnp.moveaxis(ids, self.batching[0], 0) if by_table else ids).ravel()

    @property
    def small_shape(self) -> tuple[int, ...]:
        """The shape of the small table."""
        tables = 1 if self._selects(0) else self.shape[0]
        return (*[tables] * (self.depth - 1), self.size // tables, *self.shape[self.depth :])

    def small_indices(self, indices: Array, *, clip: bool) -> Array:
        """Translates indices of the real table into indices of the small table."""
        shape = [1 if axis == self.batching.get(0) else n for axis, n in enumerate(self.batch)]
        dtype: Any = np.int64 if indices.dtype.itemsize == 8 else np.int32
        counter = jnp.broadcast_to(
            jnp.arange(math.prod(shape), dtype=dtype).reshape(shape), self.batch
        )
        columns = [indices[..., n].astype(dtype) for n in range(len(self.indexed))]
        for axis in set(range(self.depth)).intersection(self.indexed):
            inside = indexing.in_table(self._position(indices, axis, clip), self.shape[axis])
            place = counter if axis == self.depth - 1 else jnp.zeros_like(counter)
            columns[self.indexed.index(axis)] = jnp.where(inside.reshape(self.batch), place, -1)
        return jnp.stack(columns, -1)

    def _selects(self, axis: int) -> bool:
        """Returns whether each index picks a single position along this axis of the table."""
        return axis in self.indexed and self.window[axis] == 1

    def _spans(self, axis: int) -> bool:
        """Returns whether each index accesses the whole of this axis of the table."""
        is_free = axis not in self.indexed and axis not in self.batching
        return is_free and self.window[axis] == self.shape[axis]

    def _position(self, indices: Array, axis: int, clip: bool) -> Array:
        if axis in self.batching:
            return lax.broadcasted_iota(jnp.int32, self.batch, self.batching[axis])
        if axis not in self.indexed:
            return lax.broadcasted_iota(jnp.int32, (self.shape[axis], *self.batch), 0)
        position = indices[..., self.indexed.index(axis)]
        last = min(self.shape[axis] - 1, np.iinfo(position.dtype).max)
        position = jnp.clip(position, 0, last) if clip else position
        return position[None] if self._spans(0) else position
