"""Backward-pass rules: operations that create ``Rows``, and linear operations that propagate them.

Each rule takes an equation and its inputs. It returns the terms of each result, or ``None`` if it
does not apply. An operand that would add a constant to the result, such as the fill value of
``pad``, must be known to be zero.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import device_rows, indexing
from gradtx.sparse.collective import summed_rows
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.tracing import blocks, pooling, rowwise, terms
from gradtx.sparse.tracing.addressing import Addressing
from gradtx.sparse.tracing.forward import Reader, is_reshape
from gradtx.sparse.tracing.values import (
    Dense,
    Lazy,
    Rows,
    Term,
    Value,
    depth_for,
    has_elements,
    in_shape,
    is_zero,
    lazy_on_mesh,
    out_shape,
    replay,
)

SOURCES = frozenset({"scatter-add", "dynamic_update_slice", "pad"})
"""The primitives that transpose ``table[ids]``, ``table[traced_id]`` and ``table[3]``."""

_SAME_VALUES = frozenset({"copy", "name", "sharding_constraint"})
_KEEP_ZEROS = _SAME_VALUES | {"broadcast_in_dim", "convert_element_type", "pvary", "reshard"}
_LINEAR_IN_FIRST = frozenset(
    """
    broadcast_in_dim conj convert_element_type cumsum div gather neg pvary reduce_sum rev
    scatter-mul slice transpose
    """.split()  # noqa: SIM905
)
# More terms are joined into one, or a rule would run once for each lookup of a long program.
_MAX_TERMS = 8

_Terms: TypeAlias = list[Term]


def results_of(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[Value] | None:
    """Returns the equation's results, or ``None`` if no rule applies."""
    name, avals = eqn.primitive.name, [var.aval for var in eqn.outvars]
    if (eqn.effects and name != "psum_invariant") or not all(map(dtypes.is_trainable, avals)):
        return None
    carried = [value for value in inputs if isinstance(value, Rows) and value.accumulators]
    found: list[_Terms] | None
    if name in _KEEP_ZEROS and is_zero(inputs[0]):
        found = [[]]
    elif not any(value.is_cotangent for value in inputs):
        return None
    elif name in ("add", "add_any") and inputs[0].shape == inputs[1].shape:
        found = _added(inputs)
    elif name == "scatter-add" and Addressing.of(eqn).depth:
        found = _scattered(eqn, inputs) if carried in ([], [inputs[0]]) else None
    elif name == pooling.MATRIX_PRODUCT and not carried:
        found = [[term]] if (term := pooling.term_of_product(eqn, inputs)) else None
    elif carried or not (name in SOURCES or any(map(_has_rows, inputs))):
        return None
    elif (total := _summed_over_rows(eqn, inputs)) is not None:
        return [Dense(total, eqn, is_cotangent=True)]
    else:
        found = _propagated(eqn, inputs)
    if found is None:
        return None
    pairs = list(zip(avals, found, strict=True))
    if not all(depth_for(dtypes.shape_of(aval), x.num_rows) for aval, own in pairs for x in own):
        return None
    whole = Lazy(functools.partial(replay, eqn), *(value.whole for value in inputs))
    accumulators = tuple(each for value in carried for each in value.accumulators)
    return [
        Rows(aval, Lazy(lambda all, n=n: all[n], whole), terms.merge_same_ids(own), accumulators)
        for n, (aval, own) in enumerate(pairs)
    ]


def _has_rows(value: Value) -> bool:
    return isinstance(value, Rows) and bool(value.terms)


def _added(inputs: Sequence[Value]) -> list[_Terms] | None:
    rows = [value for value in inputs if isinstance(value, Rows)]
    return [[term for x in rows for term in x.terms]] if len(rows) == len(inputs) else None


def _scattered(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[_Terms] | None:
    """Turns a scatter-add, the transpose of a lookup, into one more term."""
    table, indices, updates = inputs
    where, clip = Addressing.of(eqn), eqn.params["mode"] == lax.GatherScatterMode.CLIP
    if not (isinstance(table, Rows) and updates.is_cotangent and has_elements(table.shape)):
        return None
    aval, num_rows, shape = table.aval, where.num_rows, table.shape[where.depth :]
    starts = lazy_on_mesh(eqn, lambda x: meshes.replicated(jnp.asarray(x)), indices.whole)

    def where_they_are(fn: Callable[[Array], Array], source: Lazy) -> Lazy:
        return lazy_on_mesh(
            eqn, lambda x: device_rows.for_table(aval, where.size, fn, jnp.asarray(x)), source
        )

    ids = where_they_are(functools.partial(where.ids, clip=clip), indices.whole)

    def rows(starts: Array, values: Array) -> Array:
        values = meshes.replicated(values)
        if not has_elements((where.size,)):
            return jnp.zeros((0, *shape), aval.dtype)
        # For any other layout, run the same scatter on a small table with one row for each id.
        small = jnp.zeros(where.small_shape, aval.dtype), where.small_indices(starts, clip=clip)
        changes = {"indices_are_sorted": False, "unique_indices": True}
        return rowwise.bind_on_rows(eqn, *small, values, **changes).reshape(where.size, *shape)

    def total(ids: Array, starts: Array, values: Array) -> Total:
        dims, wide = eqn.params["dimension_numbers"], dtypes.wide(aval.dtype)
        arrays = jnp.zeros(aval.shape, wide), starts, meshes.replicated(values).astype(wide)
        zeros, starts, values = meshes.varying_alike(*arrays)
        sums = lax.scatter_add(zeros, starts, values, dims, mode=eqn.params["mode"])
        touched = Total.empty(num_rows, (), wide).added(ids, jnp.zeros(ids.shape, wide)).touched
        return Total(touched, sums.reshape(num_rows, *shape))

    if where.has_whole_rows:
        values = where_they_are(lambda x: x.reshape(where.size, *shape), updates.whole)
        term = Term(ids, pooling.spread(eqn, updates, values), where.size, num_rows)
    elif outgrow_the_table(where.size, num_rows, math.prod(shape)):
        term = terms.from_total(
            lazy_on_mesh(eqn, total, ids, starts, updates.whole), num_rows, aval.dtype
        )
    else:
        values = lazy_on_mesh(eqn, rows, starts, updates.whole)
        term = Term(ids, values, where.size, num_rows, is_widened=True)
    return [[*table.terms, term]]


def _propagated(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[_Terms] | None:
    name, first = eqn.primitive.name, inputs[0]
    if join := blocks.joined_by(eqn, inputs):
        return _joined(eqn, *join)
    if isinstance(first, Rows) and first.terms:
        if name in _SAME_VALUES or is_reshape(eqn):
            return [list(first.terms)]
        if cuts := blocks.cut_by(eqn, inputs):
            return [[_cut(eqn, term, block) for term in _compacted_terms(first)] for block in cuts]
        if name == "reshard":
            return [[_resharded(eqn, term) for term in first.terms]]
        if name == "psum_invariant" and len(inputs) == 1:
            return [[_summed_over_devices(eqn, first)]]
    return _row_by_row(eqn, inputs)


def _compacted_terms(rows: Rows, result: Sequence[int] = ()) -> Sequence[Term]:
    """Returns the terms of ``rows``, joined into one if they are too many or too large.

    ``result`` is the shape of the operation's result, whose rows may be longer than the operand's.
    """
    if not rows.terms:
        return ()
    if terms.exceed_table_size(rows.terms, max(rows.shape, tuple(result), key=math.prod)):
        return [terms.joined(rows.terms, rows.aval, as_table=True)]
    return [terms.joined(rows.terms, rows.aval)] if len(rows.terms) > _MAX_TERMS else rows.terms


def _cut(eqn: JaxprEqn, term: Term, block: blocks.Block) -> Term:
    """Restricts a term of the large array to one block of that array."""
    depth, ids = depth_for(block.large, term.num_rows), term.ids
    if not block.has_every_row(depth):
        ids = lazy_on_mesh(eqn, lambda ids: block.ids_in_small(ids, depth), ids)
    values = lazy_on_mesh(eqn, lambda x: block.cut(rowwise.on_every_device(x), depth), term.values)
    return Term(ids, values, term.size, block.num_rows(depth))


def _joined(
    eqn: JaxprEqn, rest: Value | None, pieces: Sequence[tuple[Value, blocks.Block]]
) -> list[_Terms] | None:
    """Moves the terms of each piece to the piece's position in the joined array."""
    if rest is not None and not is_zero(rest):
        return None
    found = []
    for piece, block in pieces:
        own = _terms_of_piece(eqn, piece, block)
        if own is None:
            return None
        found += [_placed(eqn, term, block, depth) for term, depth in own]
    return [found]


def _terms_of_piece(
    eqn: JaxprEqn, piece: Value, block: blocks.Block
) -> list[tuple[Term, int]] | None:
    """Returns a piece's terms, each with its depth in the result, or ``None`` if it is dense."""
    is_stack = indexing.guess_depth(block.large) == 2
    if isinstance(piece, Rows):
        longest = max(block.large[1:], block.small[1:], key=math.prod)
        own = _compacted_terms(piece, (*block.small[:1], *longest))
        depths = [depth_for(block.small, term.num_rows) for term in own]
        # In `table[3][j]` the id is 3, and j only picks a column, unless the tables are stacked.
        if all(depths) and (is_stack or block.has_every_row(1) or max(depths, default=1) == 1):
            return list(zip(own, depths, strict=True))
    is_padded = eqn.primitive.name == "pad"
    if eqn.primitive.name not in SOURCES or not piece.is_cotangent or block.small[:1] != (1,):
        return None
    if is_padded and block.has_every_row(1):
        return None
    ids = lazy_on_mesh(eqn, lambda: jnp.zeros(1, jnp.int32))
    term = Term(ids, lazy_on_mesh(eqn, meshes.replicated, piece.whole), 1, 1)
    return [(term, 2 if is_stack and block.small[1] == 1 else 1)]


def _placed(eqn: JaxprEqn, term: Term, block: blocks.Block, depth: int) -> Term:
    """Converts a term of a block into a term of the large array."""

    def padded(rows: Array) -> Array:
        zeros = jnp.zeros((term.size, *block.large[depth:]), rows.dtype)
        rows, zeros = meshes.varying_alike(rowwise.on_every_device(rows), zeros)
        return block.put(rows, zeros, depth)

    ids = term.ids
    if not block.has_every_row(depth):
        ids = lazy_on_mesh(eqn, lambda ids: block.ids_in_large(ids, depth), ids)
    is_widened = term.is_widened or block.small[depth:] != block.large[depth:]
    values = lazy_on_mesh(eqn, padded, term.values)
    return Term(ids, values, term.size, math.prod(block.large[:depth]), is_widened)


def _linear_operands(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[int]:
    """Returns the operands that the operation is jointly linear in, with the others held fixed."""
    name = eqn.primitive.name
    if name == "mul":
        return [int(not _has_rows(inputs[0]))]
    if name in ("add", "add_any", "sub", "pad"):
        return [0, 1]
    if name in ("scatter", "scatter-add"):
        return [0, 2]
    if name == "select_n":
        return list(range(1, len(inputs)))
    return [0] if name in _LINEAR_IN_FIRST else []


def _row_by_row(eqn: JaxprEqn, inputs: Sequence[Value]) -> list[_Terms] | None:
    """Applies a linear operation that does not mix rows to each term separately."""
    linear = _linear_operands(eqn, inputs)
    sources = [(n, x) for n in linear if isinstance(x := inputs[n], Rows)]
    fixed = [value for n, value in enumerate(inputs) if n not in linear]
    if not linear or len(sources) < len(linear) or any(map(_has_rows, fixed)):
        return None
    found = []
    for position, source in sources:
        for term in _compacted_terms(source, out_shape(eqn)):
            depth = depth_for(out_shape(eqn), term.num_rows)
            operands = rowwise.operands_with_rows(eqn, depth) if depth else []
            same_rows = rowwise.aligned_shape(eqn, position)[:depth] == out_shape(eqn)[:depth]
            if position not in operands or not same_rows:
                return None
            compute = functools.partial(_apply_to_term, eqn, inputs, linear, position, depth)
            found.append(term._replace(values=lazy_on_mesh(eqn, compute, term.ids, term.values)))
    return [found]


def _apply_to_term(
    eqn: JaxprEqn,
    inputs: Sequence[Value],
    linear: list[int],
    position: int,
    depth: int,
    ids: Array,
    values: Array,
) -> Array:
    """Applies the operation to one term of one operand. Other linear operands are zeros."""
    reader, rows = Reader(), {position: values}
    for n in set(rowwise.operands_with_rows(eqn, depth)) - {position}:
        if n in linear:
            rows[n] = jnp.zeros((ids.shape[0], *in_shape(eqn, n)[depth:]), values.dtype)
        else:
            rows[n] = reader.rows_of_operand(eqn, n, inputs[n], ids, depth)
    return rowwise.on_rows(eqn, inputs, rows, ids, depth)


def _summed_over_rows(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """Sums a sparse cotangent over its rows, as the gradient of a table's learned scale does."""
    source = inputs[0]
    if eqn.primitive.name != "reduce_sum" or not isinstance(source, Rows) or is_reshape(eqn):
        return None
    term = terms.joined(source.terms, source.aval)
    depth = depth_for(source.shape, term.num_rows)
    if not set(range(depth)).issubset(eqn.params["axes"]):
        return None
    with eqn.ctx.manager:
        rows = indexing.zero_padding(term.ids.get(), term.values.get())
        rows = rows.reshape(term.size, *[1] * (depth - 1), *source.shape[depth:])
        return meshes.typed_as(rowwise.bind_on_rows(eqn, rows), eqn.outvars[0].aval)


def _resharded(eqn: JaxprEqn, term: Term) -> Term:
    """Reshards a term. Mesh axes may switch between Auto and Explicit."""
    move = functools.partial(device_rows.moved, table=eqn.outvars[0].aval)
    return term._replace(
        ids=lazy_on_mesh(eqn, move, term.ids), values=lazy_on_mesh(eqn, move, term.values)
    )


def _summed_over_devices(eqn: JaxprEqn, source: Rows) -> Term:
    """Sums the gradient of a table that is replicated across the devices of a ``shard_map``."""
    term, axes = terms.joined(source.terms, source.aval), eqn.params["axes"]

    def summed(ids: Array, values: Array) -> tuple[Array, Array]:
        ids, values = summed_rows(ids, values, term.num_rows, axes)
        return ids, values.astype(source.aval.dtype)

    devices = lax.axis_size(axes)
    size = (
        term.num_rows
        if terms.exceed_table_size([term], source.shape, devices)
        else term.size * devices
    )
    return terms.from_pair(lazy_on_mesh(eqn, summed, term.ids, term.values), size, term.num_rows)
