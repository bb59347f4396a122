"""Operations that cut a block out of an array, or join blocks into one array."""

import dataclasses
import itertools
import math
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base.aliases import ArrayLike, DType
from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import indexing
from gradtx.sparse.tracing.values import Value, in_shape, out_shape

CUTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})
JOINS = frozenset({"pad", "dynamic_update_slice", "concatenate", "stack"})


@dataclasses.dataclass(frozen=True)
class Block:
    """The position of an array of shape ``small`` inside an array of shape ``large``.

    Both arrays have the same rank, and ``starts`` is the offset along each axis. In the methods,
    ``depth`` is the number of leading axes that an id indexes, in both arrays.
    """

    small: tuple[int, ...]
    large: tuple[int, ...]
    starts: Sequence[ArrayLike]

    def has_every_row(self, depth: int) -> bool:
        return self.small[:depth] == self.large[:depth]

    def num_rows(self, depth: int) -> int:
        return math.prod(self.small[:depth])

    def ids_in_large(self, ids: Array, depth: int) -> Array:
        """Converts ids of the block to ids of the large array."""
        if self.has_every_row(depth):
            return ids
        moved = self._moved(ids, self.small[:depth], self.large[:depth], 1)
        return jnp.where(ids == indexing.PADDING, indexing.PADDING, moved)

    def ids_in_small(self, ids: Array, depth: int) -> Array:
        """Converts ids of the large array to ids of the block, or to padding if outside it."""
        if self.has_every_row(depth):
            return ids
        return self._moved(ids, self.large[:depth], self.small[:depth], -1)

    def cut(self, rows: Array, depth: int) -> Array:
        """Returns the block's columns from some rows of the large array."""
        rows = rows.reshape(rows.shape[0], *self.large[depth:])
        if self.small[depth:] == self.large[depth:]:
            return rows
        sizes = rows.shape[0], *self.small[depth:]
        return lax.dynamic_slice(rows, self._row_starts(depth), sizes)

    def put(self, rows: Array, into: Array, depth: int) -> Array:
        """Writes ``rows`` over the block's columns of ``into``, some rows of the large array."""
        rows = rows.reshape(rows.shape[0], *self.small[depth:])
        if self.small[depth:] == self.large[depth:]:
            return rows
        return lax.dynamic_update_slice(into, rows, self._row_starts(depth))

    def _row_starts(self, depth: int) -> list[ArrayLike]:
        starts = (self._start(axis, np.int32) for axis in range(depth, len(self.large)))
        return [np.int32(0), *starts]

    def _start(self, axis: int, dtype: DType) -> Array:
        """Returns the offset along an axis, clamped as in XLA so that the block fits."""
        start, last = jnp.asarray(self.starts[axis]), self.large[axis] - self.small[axis]
        return jnp.clip(start, 0, min(last, np.iinfo(start.dtype).max)).astype(dtype)

    def _moved(self, ids: Array, old: Sequence[int], new: Sequence[int], sign: int) -> Array:
        dtype = indexing.id_dtype(math.prod(self.large[: len(old)]))
        positions = enumerate(indexing.unravel_ids(ids.astype(dtype), old))
        return indexing.ravel_ids([x + sign * self._start(n, dtype) for n, x in positions], new)


def cut_by(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Block] | None:
    """Locates each result in the first operand, or returns ``None`` if this is not a slice."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("split", "unstack"):
        shapes = [out_shape(eqn, n) for n in range(len(eqn.outvars))]
        return _side_by_side(shapes, in_shape(eqn), params["axis"])
    if name == "slice" and all(stride == 1 for stride in params["strides"] or ()):
        starts = params["start_indices"]
    elif name == "dynamic_slice":
        starts = [value.array for value in inputs[1:]]
    elif name == "pad" and _only_pads(eqn, -1) and not _only_pads(eqn, 1):
        starts = [-low for low, _, _ in params["padding_config"]]
    else:
        return None
    return _if_static([Block(out_shape(eqn), in_shape(eqn), starts)])


def joined_by(
    eqn: JaxprEqn, inputs: Sequence[Value]
) -> tuple[Value | None, list[tuple[Value, Block]]] | None:
    """Describes an equation that only joins blocks, or returns ``None`` for any other.

    Returns:
        The value that fills the rest of the result, if there is one, and each piece with its block.
    """
    name, large = eqn.primitive.name, out_shape(eqn)
    rest: Value | None
    if name in ("concatenate", "stack"):
        axis = eqn.params["dimension" if name == "concatenate" else "axis"]
        rest, pieces, blocks = None, inputs, _side_by_side([x.shape for x in inputs], large, axis)
    elif name == "pad" and _only_pads(eqn, 1):
        starts = [low for low, _, _ in eqn.params["padding_config"]]
        rest, pieces, blocks = (
            inputs[1],
            inputs[:1],
            _if_static([Block(in_shape(eqn), large, starts)]),
        )
    elif name == "dynamic_update_slice":
        block = Block(in_shape(eqn, 1), large, [value.array for value in inputs[2:]])
        rest, pieces, blocks = inputs[0], inputs[1:2], _if_static([block])
    else:
        return None
    return None if blocks is None else (rest, list(zip(pieces, blocks, strict=True)))


def _only_pads(eqn: JaxprEqn, sign: int) -> bool:
    """Returns whether a ``pad`` only extends the ends of axes, or with ``sign=-1`` only trims."""
    config = eqn.params["padding_config"]
    static = all(isinstance(x, int | np.integer) for axis in config for x in axis)
    return static and all(min(sign * a, sign * b) >= 0 and not gaps for a, b, gaps in config)


def _side_by_side(
    shapes: Sequence[tuple[int, ...]], large: tuple[int, ...], axis: int
) -> list[Block] | None:
    """Lays out blocks of these shapes one after another along ``axis``."""
    smalls = [x if len(x) == len(large) else (*x[:axis], 1, *x[axis:]) for x in shapes]
    offsets = itertools.accumulate((small[axis] for small in smalls), initial=0)
    return _if_static(
        [
            Block(small, large, [offset * (n == axis) for n in range(len(large))])
            for small, offset in zip(smalls, offsets, strict=False)
        ]
    )


def _if_static(blocks: list[Block]) -> list[Block] | None:
    """Returns the blocks, or ``None`` if any size is zero or symbolic."""
    sizes = (size for block in blocks for size in (*block.small, *block.large))
    return blocks if all(indexing.is_known_greater(size, 0) for size in sizes) else None
