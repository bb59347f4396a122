"""Forward-pass rules: a lookup in a derived table computes only the rows that it reads.

For example, ``normalize(table)[ids]`` is evaluated as ``normalize(table[ids])``. XLA does this by
itself only for a single lookup after elementwise operations. The whole derived table is still
traced, and is removed as dead code if nothing else needs it.
"""

import functools
import math
from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import meshes
from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import device_rows, indexing, split_table
from gradtx.sparse.bags import Bags, Lookup
from gradtx.sparse.exchange import Owners
from gradtx.sparse.tracing import blocks, rowwise
from gradtx.sparse.tracing.addressing import Addressing
from gradtx.sparse.tracing.values import (
    Deferred,
    Dense,
    Origin,
    Value,
    depth_for,
    has_elements,
    in_shape,
    is_table,
    is_zero,
    out_shape,
)

LOOKUPS = frozenset({"gather", "dynamic_slice", "slice"})
RESHAPES = frozenset({"reshape", "squeeze"})
DERIVATIONS = rowwise.NAMES | blocks.CUTS | blocks.JOINS | RESHAPES
"""The operations that can compute some rows of their result without the other rows."""

# A value whose Origin is higher or larger is computed whole. This bounds the cost of each lookup.
_MAX_HEIGHT, _MAX_SIZE = 48, 4096

_Mode = lax.GatherScatterMode


def origin_of(eqn: JaxprEqn, inputs: Sequence[Value], result: int) -> tuple[Origin | None, bool]:
    """Returns the ``Origin`` of a result, if worth keeping, and whether the result is a table."""
    name = eqn.primitive.name
    # Some versions of JAX reshard a table for each lookup. That must not force the whole table to
    # be computed, which under catch-up would catch up every row.
    source = inputs[0] if name == "reshard" else None
    moves = isinstance(source, Dense) and (source.is_derived or source.read_rows)
    if (
        not (moves or name in DERIVATIONS)
        or not (shape := out_shape(eqn, result))
        or not has_elements(shape)
    ):
        return None, False
    before = [x.origin for x in inputs if isinstance(x, Dense) and x.origin]
    height = 1 + max((origin.height for origin in before), default=0)
    size = 1 + sum(origin.size for origin in before)
    if height > _MAX_HEIGHT or size > _MAX_SIZE:
        return None, False
    if name in rowwise.NAMES:
        same_rows = (n for n in rowwise.operands_with_rows(eqn, 1))
        tables = [inputs[n] for n in same_rows if rowwise.aligned_shape(eqn, n)[0] == shape[0]]
    else:
        tables = list(inputs)
    return Origin(eqn, inputs, result, height, size), any(map(is_table, tables))


def looked_up(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """Computes a lookup in a table, or returns ``None`` if the equation is best run unchanged."""
    if eqn.primitive.name not in LOOKUPS or not has_elements((*in_shape(eqn), *out_shape(eqn))):
        return None
    table = inputs[0]
    if not (isinstance(table, Dense) and table.is_table):
        return None
    with eqn.ctx.manager:
        if eqn.primitive.name == "gather":
            rows = _gathered(eqn, table, inputs[1].array)
        else:
            rows = _one_row(eqn, inputs) if table.is_derived else None
        aval: Any = eqn.outvars[0].aval
        if rows is None:
            return None
        sharding = aval.sharding if meshes.typed_sharding(rows) else None
        return meshes.typed_as(jnp.reshape(rows, out_shape(eqn), out_sharding=sharding), aval)


def _gathered(eqn: JaxprEqn, table: Dense, indices: indexing.AnyArray) -> Array | None:
    where, mode = Addressing.of(eqn), eqn.params["mode"]
    if not where.depth or mode not in (_Mode.CLIP, _Mode.FILL_OR_DROP, _Mode.PROMISE_IN_BOUNDS):
        return None
    if table.origin and indexing.is_known_greater(where.size, where.num_rows):
        return None
    if not table.is_derived and not (table.read_rows and where.has_whole_rows):
        return None
    indices, clip = jnp.asarray(indices), mode != _Mode.FILL_OR_DROP

    def ids_of(*, clip: bool) -> Array:
        as_ids = functools.partial(where.ids, clip=clip)
        return device_rows.for_table(eqn.invars[0].aval, where.size, as_ids, indices)

    ids = ids_of(clip=clip)
    is_fewer = not indexing.is_known_greater(where.size, where.num_rows)
    if not (is_fewer or where.has_whole_rows):
        return None
    read = Reader().rows if table.is_derived and is_fewer else _read_fast
    if (rows := read(table, ids, where.num_rows)) is None:
        return None
    if (table.origin or isinstance(table.data, Deferred)) and mode == _Mode.PROMISE_IN_BOUNDS:
        # JAX reads the nearest row for an id outside the table, but gives that row no gradient.
        inside = indexing.per_row(ids_of(clip=False) != indexing.PADDING, rows.ndim)
        rows = jnp.where(inside, rows, lax.stop_gradient(rows))
    if not where.has_whole_rows:
        rows, indices = map(rowwise.on_every_device, (rows, indices))
        small = rows.reshape(where.small_shape), where.small_indices(indices, clip=clip)
        sizes = tuple(map(min, where.window, where.small_shape))
        return rowwise.bind_on_rows(eqn, *small, slice_sizes=sizes, indices_are_sorted=False)
    if clip:
        return rows
    fill = jnp.array(eqn.params["fill_value"], rows.dtype)
    return jnp.where(indexing.per_row(ids != indexing.PADDING, rows.ndim), rows, fill)


def _one_row(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """Computes a slice that reads a single row, as ``table[3]`` does."""
    found = blocks.cut_by(eqn, inputs)
    if not found or found[0].small[:1] != (1,) or found[0].large[0] == 1:
        return None
    (block,) = found
    depth = 2 if indexing.guess_depth(block.large) == 2 and block.small[1] == 1 else 1
    return Reader().rows_of_block(inputs[0], block, jnp.zeros(1, jnp.int32), depth)


def _read_fast(table: Dense, ids: Array, num_rows: int) -> Array | None:
    depth = depth_for(table.shape, num_rows)
    return table.read_rows(ids, depth) if table.read_rows and depth else None


def plain_table(array: Array, read: Lookup | None = None, owners: Owners | None = None) -> Dense:
    """Wraps a parameter as an input of the evaluator. ``read`` is faster than XLA, if given."""
    if owners:
        look_up = functools.partial(split_table.look_up, owners, array)
        return Dense(array, is_table=True, read_rows=look_up)
    if read is None:
        return Dense(array, is_table=True)

    def read_rows(ids: Array, depth: int, bags: Bags | None = None) -> Array | None:
        shape = math.prod(array.shape[:depth]), *array.shape[depth:]
        return read(jnp.reshape(array, shape), ids, bags)

    return Dense(array, is_table=True, read_rows=read_rows, pool_rows=read_rows)


class Reader:
    """Computes some rows of a value, following its origins back as far as possible."""

    def __init__(self) -> None:
        self._cache: dict[tuple[Value, int, int], tuple[Array, Array]] = {}

    def rows(self, value: Value, ids: Array, num_rows: int) -> Array:
        """Returns one row for each clean id, in any shape. Padding may read any values."""
        if (key := (value, id(ids), num_rows)) not in self._cache:
            # Storing ids keeps the object alive, so that Python cannot reuse id(ids).
            self._cache[key] = self._computed(value, ids, num_rows), ids
        return self._cache[key][0]

    def rows_of_operand(
        self, eqn: JaxprEqn, operand: int, value: Value, ids: Array, depth: int
    ) -> Array:
        """Returns the operand's rows that a row-wise operation needs for these result rows."""
        own, leading = rowwise.aligned_shape(eqn, operand)[:depth], out_shape(eqn)[:depth]
        if own != leading:
            pairs = zip(indexing.unravel_ids(ids, leading), own, strict=True)
            ids = indexing.ravel_ids([x * int(size != 1) for x, size in pairs], own)
        return self.rows(value, ids, math.prod(own))

    def rows_of_block(self, large: Value, block: blocks.Block, ids: Array, depth: int) -> Array:
        rows = self.rows(large, block.ids_in_large(ids, depth), math.prod(block.large[:depth]))
        return block.cut(rowwise.on_every_device(rows), depth)

    def _computed(self, value: Value, ids: Array, num_rows: int) -> Array:
        shape = ids.shape[0], math.prod(value.shape) // num_rows
        if not isinstance(value, Dense) and is_zero(value):
            return jnp.zeros(shape, value.aval.dtype)
        if isinstance(value, Dense):
            # With more ids than rows, computing the whole value takes less work and less memory.
            origin = None if indexing.is_known_greater(shape[0], num_rows) else value.origin
            if origin and (rows := self._recomputed(origin, ids, num_rows)) is not None:
                return rows
            if (rows := _read_fast(value, ids, num_rows)) is not None:
                return rows
        array = rowwise.on_every_device(value.array) if num_rows == 1 else value.array
        if num_rows == 1:
            return jnp.broadcast_to(jnp.reshape(array, (1, -1)), shape)
        if depth := depth_for(value.shape, num_rows):
            return indexing.gather(array, ids, depth)
        return indexing.gather(jnp.reshape(array, (num_rows, -1)), ids)

    def _recomputed(self, origin: Origin, ids: Array, num_rows: int) -> Array | None:
        """Reruns the origin's equation on only these rows, or returns ``None`` if it cannot."""
        eqn, inputs = origin.eqn, origin.inputs
        if eqn.primitive.name == "reshard":
            return self._resharded(eqn, inputs[0], ids, num_rows)
        if eqn.primitive.name != "convert_element_type":
            ids = rowwise.on_every_device(ids)
        if is_reshape(eqn):
            has_such_rows = depth_for(in_shape(eqn), num_rows)
            return self.rows(inputs[0], ids, num_rows) if has_such_rows else None
        if cuts := blocks.cut_by(eqn, inputs):
            depth = depth_for((block := cuts[origin.result]).small, num_rows)
            return self.rows_of_block(inputs[0], block, ids, depth) if depth else None
        if not (depth := depth_for(out_shape(eqn, origin.result), num_rows)):
            return None
        if join := blocks.joined_by(eqn, inputs):
            return self._joined(eqn, *join, ids, depth)
        if not (operands := rowwise.operands_with_rows(eqn, depth)):
            return None
        rows = {n: self.rows_of_operand(eqn, n, inputs[n], ids, depth) for n in operands}
        return rowwise.on_rows(eqn, inputs, rows, ids, depth)

    def _resharded(self, eqn: JaxprEqn, table: Value, ids: Array, num_rows: int) -> Array | None:
        avals: Any = eqn.invars[0].aval, eqn.outvars[0].aval
        if (mesh := avals[0].sharding.mesh).empty:
            return None
        with jax.sharding.use_abstract_mesh(mesh):
            rows = self.rows(table, device_rows.moved(ids, avals[0]), num_rows)
        return device_rows.moved(rows, avals[1])

    def _joined(
        self,
        eqn: JaxprEqn,
        rest: Value | None,
        pieces: Sequence[tuple[Value, blocks.Block]],
        ids: Array,
        depth: int,
    ) -> Array:
        aval: Any = eqn.outvars[0].aval
        shape = ids.shape[0], *aval.shape[depth:]
        if rest and rest.shape:
            result = self.rows(rest, ids, math.prod(aval.shape[:depth])).reshape(shape)
        else:
            filler = 0 if rest is None or is_zero(rest) else rest.array
            result = jnp.full(shape, filler, aval.dtype)
        for piece, block in pieces:
            own = block.ids_in_small(ids, depth)
            rows, result = meshes.varying_alike(
                rowwise.on_every_device(self.rows(piece, own, block.num_rows(depth))), result
            )
            inside = indexing.per_row(own != indexing.PADDING, result.ndim)
            result = jnp.where(inside, block.put(rows, result, depth), result)
        return result


def is_reshape(eqn: JaxprEqn) -> bool:
    """Returns whether the result has exactly the operand's elements, in the same order."""
    name, params = eqn.primitive.name, eqn.params
    if name not in (*RESHAPES, "broadcast_in_dim", "reduce_sum"):
        return False
    order = list(params["broadcast_dimensions"]) if name == "broadcast_in_dim" else []
    permutes = order != sorted(order) or (name == "reshape" and params["dimensions"] is not None)
    return not permutes and math.prod(in_shape(eqn)) == math.prod(out_shape(eqn))
