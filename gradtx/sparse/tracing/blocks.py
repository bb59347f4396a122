"""Operations that cut a block out of an array, or join blocks into one."""

import dataclasses
import itertools
import math
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.jax_internals import JaxprEqn
from gradtx.sparse import indexing
from gradtx.sparse.tracing.values import Value, in_shape, out_shape

CUTS = frozenset({"slice", "dynamic_slice", "split", "unstack"})
JOINS = frozenset({"pad", "dynamic_update_slice", "concatenate", "stack"})


@dataclasses.dataclass(frozen=True)
class Block:
    """An array of shape ``small`` at ``starts`` in one of shape ``large``, of the same rank.

    ``depth`` below is the number of leading axes that make a row, in both.
    """

    small: tuple[int, ...]
    large: tuple[int, ...]
    starts: Sequence[Any]

    def has_every_row(self, depth: int) -> bool:
        return self.small[:depth] == self.large[:depth]

    def num_rows(self, depth: int) -> int:
        return math.prod(self.small[:depth])

    def ids_in_large(self, ids: Array, depth: int) -> Array:
        if self.has_every_row(depth):
            return ids
        moved = self._moved(ids, self.small[:depth], self.large[:depth], 1)
        return jnp.where(ids == indexing.PADDING, indexing.PADDING, moved)

    def ids_in_small(self, ids: Array, depth: int) -> Array:
        """Rows outside the block become padding."""
        if self.has_every_row(depth):
            return ids
        return self._moved(ids, self.large[:depth], self.small[:depth], -1)

    def cut(self, rows: Array, depth: int) -> Array:
        """The block's part of rows of the large array."""
        rows = rows.reshape(rows.shape[0], *self.large[depth:])
        if self.small[depth:] == self.large[depth:]:
            return rows
        sizes = rows.shape[0], *self.small[depth:]
        return lax.dynamic_slice(rows, self._row_starts(depth), sizes)

    def put(self, rows: Array, into: Array, depth: int) -> Array:
        """Rows of the large array, with the block's part replaced."""
        rows = rows.reshape(rows.shape[0], *self.small[depth:])
        if self.small[depth:] == self.large[depth:]:
            return rows
        return lax.dynamic_update_slice(into, rows, self._row_starts(depth))

    def _row_starts(self, depth: int) -> list[Any]:
        starts = (self._start(axis, np.int32) for axis in range(depth, len(self.large)))
        return [np.int32(0), *starts]

    def _start(self, axis: int, dtype: Any) -> Any:
        """As in XLA, a block that would stick out is moved inside."""
        start, last = jnp.asarray(self.starts[axis]), self.large[axis] - self.small[axis]
        return jnp.clip(start, 0, min(last, np.iinfo(start.dtype).max)).astype(dtype)

    def _moved(self, ids: Array, old: Sequence[int], new: Sequence[int], sign: int) -> Array:
        dtype = indexing.id_dtype(math.prod(self.large[: len(old)]))
        positions = enumerate(indexing.unravelled(ids.astype(dtype), old))
        return indexing.ravelled([x + sign * self._start(n, dtype) for n, x in positions], new)


def cut_by(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Block] | None:
    """Where in the first operand each result is, if the equation only cuts it."""
    name, params = eqn.primitive.name, eqn.params
    if name in ("split", "unstack"):
        shapes = [out_shape(eqn, n) for n in range(len(eqn.outvars))]
        return _in_a_row(shapes, in_shape(eqn), params["axis"])
    if name == "slice" and all(stride == 1 for stride in params["strides"] or ()):
        starts = params["start_indices"]
    elif name == "dynamic_slice":
        starts = [value.array for value in inputs[1:]]
    elif name == "pad" and _pads(eqn, -1) and not _pads(eqn, 1):
        starts = [-low for low, _, _ in params["padding_config"]]
    else:
        return None
    return _if_static([Block(out_shape(eqn), in_shape(eqn), starts)])


def joined_by(
    eqn: JaxprEqn, inputs: Sequence[Value]
) -> tuple[Value | None, list[tuple[Value, Block]]] | None:
    """What fills the rest of the result, and the blocks on it, if the equation only joins them."""
    name, large = eqn.primitive.name, out_shape(eqn)
    rest: Value | None
    if name in ("concatenate", "stack"):
        axis = eqn.params["dimension" if name == "concatenate" else "axis"]
        rest, pieces, blocks = None, inputs, _in_a_row([x.shape for x in inputs], large, axis)
    elif name == "pad" and _pads(eqn, 1):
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


def _pads(eqn: JaxprEqn, sign: int) -> bool:
    """Whether it only adds to the ends of axes, or with -1 only takes from them."""
    config = eqn.params["padding_config"]
    static = all(isinstance(x, int | np.integer) for axis in config for x in axis)
    return static and all(min(sign * a, sign * b) >= 0 and not gaps for a, b, gaps in config)


def _in_a_row(
    shapes: Sequence[tuple[int, ...]], large: tuple[int, ...], axis: int
) -> list[Block] | None:
    smalls = [x if len(x) == len(large) else (*x[:axis], 1, *x[axis:]) for x in shapes]
    offsets = itertools.accumulate((small[axis] for small in smalls), initial=0)
    return _if_static(
        [
            Block(small, large, [offset * (n == axis) for n in range(len(large))])
            for small, offset in zip(smalls, offsets, strict=False)
        ]
    )


def _if_static(blocks: list[Block]) -> list[Block] | None:
    sizes = (size for block in blocks for size in (*block.small, *block.large))
    return blocks if all(indexing.is_more(size, 0) for size in sizes) else None
