"""The accumulators in which ``MultiSteps`` keeps one leaf's gradients between updates."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import ClassVar

import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes
from gradtx.base.aliases import DType
from gradtx.base.paths import Path, quote
from gradtx.engine import matching
from gradtx.engine.flow import Leaf
from gradtx.engine.layout import Axes
from gradtx.rule.slots import Shape
from gradtx.sparse import indexing
from gradtx.sparse.indexing import tracked_depth
from gradtx.sparse.rows import SparseRows, at_depth, num_rows_of, plain_rows


@dataclasses.dataclass(frozen=True)
class DenseAccumulator:
    """The mean or the sum of dense gradients so far."""

    array: Array

    def entries(self, path: Path) -> dict[Path, Array]:
        return {path: self.array}

    def added(self, leaf: Leaf, position: Array, keep: Array, mean: bool) -> "DenseAccumulator":
        dtype = dtypes.wide(self.array.dtype, leaf.dtype)
        old, grad = self.array.astype(dtype), 0
        if leaf.update is not None:
            what = f"the gradient of {quote(leaf.path)}"
            matching.check_shape(leaf.update, old.shape, what, "its accumulator")
            grad = leaf.update.astype(dtype)
        new = old + (grad - old) / (position + 1) if mean else old + grad
        return DenseAccumulator(jnp.where(keep, new, old).astype(self.array.dtype))

    def gradient(self, leaf: Leaf, mean: bool) -> tuple[Array, Array]:
        """Returns the accumulated gradient, and whether any of its elements is nonzero."""
        return self.array, jnp.any(self.array != 0)

    def cleared(self, done: Array | bool) -> "DenseAccumulator":
        return DenseAccumulator(jnp.where(done, 0, self.array))


@dataclasses.dataclass(frozen=True)
class RowBuffer:
    """The sparse gradient of each batch so far: ids of shape ``(k, max_rows)``, and their rows."""

    indices: Array
    values: Array

    AXES: ClassVar[Mapping[str, Callable[[Shape], Axes]]] = {
        "indices": lambda shape: (None, None),
        "values": lambda shape: (None, None, *range(tracked_depth(shape), len(shape))),
    }

    @classmethod
    def empty(cls, param: Array, batches: int, max_rows: int, dtype: DType) -> "RowBuffer":
        shape = dtypes.shape_of(param)
        num_rows, row_shape = (
            math.prod(shape[: tracked_depth(shape)]),
            shape[tracked_depth(shape) :],
        )
        ids = jnp.full((batches, max_rows), indexing.PADDING, indexing.id_dtype(num_rows))
        return cls(ids, jnp.zeros((batches, max_rows, *row_shape), dtype))

    def entries(self, path: Path) -> dict[Path, Array]:
        return {(*path, "indices"): self.indices, (*path, "values"): self.values}

    def added(self, leaf: Leaf, position: Array, keep: Array, mean: bool) -> "RowBuffer":
        if leaf.update is None:
            return self
        if not leaf.is_sparse:
            raise TypeError(
                f"MultiSteps: {quote(leaf.path)} is in max_rows, but its gradient is dense. "
                "Name it in sparse=, or take it out of max_rows."
            )
        rows, max_rows = (
            at_depth(leaf.update, self._depth_in(leaf.update, leaf.path)),
            self.indices.shape[1],
        )
        if rows.indices.size > max_rows:
            raise ValueError(
                f"MultiSteps: the gradient of {quote(leaf.path)} has {rows.indices.size} ids, but "
                f"max_rows allows {max_rows} for each batch. Raise it to {rows.indices.size}."
            )
        ids, values = (
            jnp.where(keep, rows.indices, indexing.PADDING),
            jnp.where(keep, rows.values, 0),
        )
        return RowBuffer(
            _write_batch(self.indices, ids, position), _write_batch(self.values, values, position)
        )

    def gradient(self, leaf: Leaf, mean: bool) -> tuple[SparseRows, Array]:
        """Returns the accumulated rows, and whether any batch had a row."""
        table = leaf.param if leaf.update is None else leaf.update
        if table is None:
            raise ValueError(
                f"MultiSteps needs the parameters, since the gradient of {quote(leaf.path)} is "
                "None. Call update(grads, state, params)."
            )
        num_rows = num_rows_of(table.shape, self._depth_in(table, leaf.path))
        rows = plain_rows(self.indices, self.values, num_rows).coalesce()
        return rows / len(self.indices) if mean else rows, jnp.any(self.indices >= 0)

    def cleared(self, done: Array | bool) -> "RowBuffer":
        return RowBuffer(
            jnp.where(done, indexing.PADDING, self.indices), jnp.where(done, 0, self.values)
        )

    def _depth_in(self, table: Array | SparseRows, path: Path) -> int:
        depth = tracked_depth(table.shape)
        if self.values.shape[2:] != table.shape[depth:]:
            raise matching.foreign_state_error(
                f"MultiSteps's buffer has rows of shape {self.values.shape[2:]}, but {quote(path)} "
                f"has shape {table.shape}"
            )
        return depth


def _write_batch(buffer: Array, batch: Array, position: Array) -> Array:
    return lax.dynamic_update_slice_in_dim(buffer, batch[None].astype(buffer.dtype), position, 0)
