"""Finding bags, so that a pooled lookup needs no array with a row for each id.

Forward, a bag is a lookup, then any factors with one number for each id, and then a sum. Backward,
it is the transpose of those. JAX's own arrays are still traced, and are removed as dead code if
nothing else reads them.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import indexing
from gradtx.sparse.bags import Bags
from gradtx.sparse.indexing import PADDING, Shape
from gradtx.sparse.tracing import rowwise
from gradtx.sparse.tracing.addressing import Addressing
from gradtx.sparse.tracing.forward import Reader
from gradtx.sparse.tracing.values import (
    Dense,
    Lazy,
    Spread,
    Term,
    Value,
    is_zero,
    lazy_on_mesh,
    out_shape,
)

MATRIX_PRODUCT = "bcoo_dot_general"
"""The product of a ``BCOO`` matrix and an array. Each row of the matrix is a weighted bag."""

LINKS = frozenset({"gather", "broadcast_in_dim", "mul", "convert_element_type"})
"""The operations whose results keep their ``made_by``."""

_MOST_LINKS = 8
_Mode = lax.GatherScatterMode


class _Weighted(NamedTuple):
    """An array that is the result of ``eqn``, times some factors."""

    eqn: JaxprEqn
    inputs: Sequence[Value]
    factors: tuple[Dense, ...]

    def weights(self, batch: Shape, dtype: np.dtype) -> Array | None:
        """Returns the product of the factors as a vector, given the shape of the ids."""
        arrays = (jnp.asarray(x.array).astype(dtype) for x in self.factors)
        ranked = (x.reshape(x.shape[: len(batch)] or [1] * len(batch)) for x in arrays)
        each = [jnp.broadcast_to(x, batch).ravel() for x in ranked]
        return functools.reduce(jnp.multiply, each) if each else None

    def is_per_id(self, rank: int) -> bool:
        return all(set(x.shape[rank:]) <= {1} for x in self.factors)


def pooled(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """Computes a sum over bags of a table's rows, or returns ``None`` if this is none."""
    find = _POOLS.get(eqn.primitive.name)
    if not find or not _may_pool(eqn) or any(value.is_cotangent for value in inputs):
        return None
    with eqn.ctx.manager:
        sums, aval = find(eqn, inputs), _result_type(eqn)
        return (
            None
            if sums is None
            else meshes.typed_as(sums.reshape(aval.shape).astype(aval.dtype), aval)
        )


def spread(eqn: JaxprEqn, updates: Value, values: Lazy) -> Lazy:
    """Returns the ``values`` of a scatter of whole rows as a ``Spread``, if bags share them."""
    where, dtype = Addressing.of(eqn), _result_type(eqn).dtype
    found = _weighted(updates, ("broadcast_in_dim", "gather")) if _may_pool(eqn) else None
    rank, wide = len(where.batch), dtypes.wide(dtype)
    # A product that overflows float16 must do so here too, for the loss scale to see it.
    if not (found and found.is_per_id(rank) and dtype != jnp.float16 and _are_known(where.values)):
        return values
    source, row = found.inputs[0], where.values[rank:]
    if math.prod(row) == 1:  # A weight for each id would be no smaller than its row.
        return values
    if found.eqn.primitive.name == "gather":
        inner = Addressing.of(found.eqn)
        is_plain = inner.depth == 1 and inner.has_whole_rows and inner.batch == where.batch
        if not (is_plain and _fill_of(found.eqn) == 0 and _are_known(source.shape)):
            return values
    else:
        kept = rowwise.aligned_shape(found.eqn, 0)
        axes = list(found.eqn.params["broadcast_dimensions"])
        if axes != sorted(axes) or math.prod(kept[:rank]) >= where.size:
            return values

    def bags(rows: Array) -> Bags:
        rows = jnp.asarray(rows).astype(wide)
        if found.eqn.primitive.name == "gather":
            clip = found.eqn.params["mode"] != _Mode.FILL_OR_DROP
            index = inner.ids(jnp.asarray(found.inputs[1].array), clip=clip)
        else:
            rows = jnp.broadcast_to(rows.reshape(kept), (*kept[:rank], *row)).reshape(-1, *row)
            index = _numbered(kept[:rank], where.batch)
        return Bags(rows, index, found.weights(where.batch, wide))

    return Spread(lazy_on_mesh(eqn, bags, source.whole), values)


def term_of_product(eqn: JaxprEqn, inputs: Sequence[Value]) -> Term | None:
    """Turns the transpose of a sparse matrix times a table into the rows that it gives."""
    data, _, cotangent = inputs
    if not (_is_plain_product(eqn) and cotangent.is_cotangent and _may_pool(eqn)):
        return None
    dtype = _result_type(eqn).dtype

    def both(data: Array, indices: Array, rows: Array) -> tuple[Array, Bags]:
        index, ids = _entries(eqn, indices)
        wide = dtypes.wide(dtype)
        return ids, Bags(rows.astype(wide), index, data.astype(wide))

    pair = lazy_on_mesh(eqn, both, *(value.whole for value in inputs))
    ids, bags = Lazy(lambda x: x[0], pair), Lazy(lambda x: x[1], pair)
    values = lazy_on_mesh(eqn, lambda x: x.spread().astype(dtype), bags)
    return Term(
        ids,
        values if dtype == jnp.float16 else Spread(bags, values),
        data.shape[0],
        out_shape(eqn)[0],
    )


def _summed(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """``table[ids].sum(axis)``."""
    if not (found := _lookup_in(inputs[0])):
        return None
    batch, axes = Addressing.of(found.eqn).batch, set(eqn.params["axes"])
    kept = tuple(1 if axis in axes else size for axis, size in enumerate(batch))
    if kept == batch or not axes <= set(range(len(batch))):
        return None
    return _from_table(found, _numbered(kept, batch), math.prod(kept))


def _summed_by_segment(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """``segment_sum(table[ids], index)``."""
    zeros, starts, updates = inputs
    where, found = Addressing.of(eqn), _lookup_in(updates)
    if not (found and is_zero(zeros) and where.depth == 1 and where.has_whole_rows):
        return None
    if where.batch != Addressing.of(found.eqn).batch:
        return None
    index = where.ids(jnp.asarray(starts.array), clip=eqn.params["mode"] == _Mode.CLIP)
    return _from_table(found, index, where.num_rows)


def _multiplied(eqn: JaxprEqn, inputs: Sequence[Value]) -> Array | None:
    """``matrix @ table``."""
    data, indices, table = inputs
    if not (_is_plain_product(eqn) and isinstance(table, Dense) and table.is_table):
        return None
    ids, index = _entries(eqn, indices.array)
    like = jnp.zeros(out_shape(eqn), dtypes.wide(_result_type(eqn).dtype))
    bags = Bags(like, index, data.array.astype(like.dtype))
    if table.pool_rows and (sums := table.pool_rows(ids, 1, bags)) is not None:
        return sums
    if not table.is_derived:
        return None
    return bags.pooled(
        ids, Reader().rows(table, ids, table.shape[0]).reshape(len(ids), *table.shape[1:])
    )


_POOLS: dict[str, Callable[[JaxprEqn, Sequence[Value]], Array | None]] = {
    "reduce_sum": _summed,
    "scatter-add": _summed_by_segment,
    MATRIX_PRODUCT: _multiplied,
}


def _lookup_in(value: Value) -> _Weighted | None:
    """Returns the lookup of whole rows that the value is a multiple of, if its table can pool."""
    found = _weighted(value, ("gather",))
    if not (found and isinstance(table := found.inputs[0], Dense) and table.pool_rows):
        return None
    where = Addressing.of(found.eqn)
    is_plain = where.depth and where.has_whole_rows and _fill_of(found.eqn) is not None
    fits = _are_known((*where.shape, *where.batch)) and found.is_per_id(len(where.batch))
    return found if is_plain and fits else None


def _from_table(lookup: _Weighted, index: Array, count: int) -> Array | None:
    table: Any = lookup.inputs[0]
    where, fill = Addressing.of(lookup.eqn), _fill_of(lookup.eqn) or 0.0
    clip = lookup.eqn.params["mode"] != _Mode.FILL_OR_DROP
    ids = where.ids(jnp.asarray(lookup.inputs[1].array), clip=clip)
    wide = dtypes.wide(
        _result_type(lookup.eqn).dtype, *(dtypes.dtype_of(x.array) for x in lookup.factors)
    )
    like = jnp.zeros((count, *where.shape[where.depth :]), wide)
    bags = Bags(like, index, lookup.weights(where.batch, wide))
    sums = table.pool_rows(ids, where.depth, bags)
    if sums is None or fill == 0:
        return sums
    outside = jnp.where(ids == PADDING, 0, PADDING)
    fills = bags._replace(rows=jnp.zeros(count, wide)).pooled(
        outside, jnp.full(len(ids), fill, wide)
    )
    return sums + indexing.per_row(fills, sums.ndim)


def _weighted(
    value: Value, sources: Sequence[str], factors: tuple[Dense, ...] = (), links: int = 0
) -> _Weighted | None:
    """Follows a value back, through products and conversions, to one of these operations."""
    if not (isinstance(value, Dense) and value.made_by) or links > _MOST_LINKS:
        return None
    eqn, inputs = value.made_by
    if not all(dtypes.is_kind(x.aval, jnp.floating) for x in (eqn.invars[0], *eqn.outvars)):
        return None
    if eqn.primitive.name in sources:
        return _Weighted(eqn, inputs, factors)
    if eqn.primitive.name == "convert_element_type":
        old, new = (dtypes.dtype_of(x.aval) for x in (eqn.invars[0], eqn.outvars[0]))
        # A cotangent is narrowed to its table's dtype. In the loss, narrowing is meant.
        is_exact = new.itemsize > old.itemsize or new == old or value.is_cotangent
        return _weighted(inputs[0], sources, factors, links + 1) if is_exact else None
    for rows, factor in (inputs, inputs[::-1]) if eqn.primitive.name == "mul" else ():
        if (
            isinstance(factor, Dense)
            and rows.shape == value.shape
            and (found := _weighted(rows, sources, (*factors, factor), links + 1))
        ):
            return found
    return None


def _fill_of(gather: JaxprEqn) -> float | None:
    """Returns what a gather reads outside its table: 0 if it never is, and ``None`` if unknown."""
    if (mode := gather.params["mode"]) == _Mode.FILL_OR_DROP:
        return float(gather.params["fill_value"])
    return 0.0 if mode in (_Mode.CLIP, _Mode.PROMISE_IN_BOUNDS) else None


def _numbered(kept: Shape, batch: Shape) -> Array:
    """Returns each id's bag, where the bags run along the axes for which ``kept`` has size 1."""
    numbers = jnp.arange(math.prod(kept), dtype=jnp.int32).reshape(kept)
    return jnp.broadcast_to(numbers, batch).ravel()


def _is_plain_product(eqn: JaxprEqn) -> bool:
    """Returns whether a matrix with two sparse axes is contracted with the rows of an array."""
    (contracted, against), batch = eqn.params["dimension_numbers"]
    data, indices, _ = shapes = [dtypes.shape_of(x.aval) for x in eqn.invars]
    is_matrix = len(data) == 1 and indices == (*data, 2) and not any(batch)
    is_float = all(dtypes.is_kind(eqn.invars[n].aval, jnp.floating) for n in (0, 2))
    is_known = _are_known([size for shape in shapes for size in shape])
    return is_matrix and is_float and is_known and len(contracted) == 1 and tuple(against) == (0,)


def _entries(eqn: JaxprEqn, indices: Array) -> tuple[Array, Array]:
    """Returns each entry's place along the contracted axis and along the other, or padding."""
    (contracted,), shape = eqn.params["dimension_numbers"][0][0], eqn.params["lhs_spinfo"].shape
    places = []
    for axis in contracted, 1 - contracted:
        own = jnp.asarray(indices)[:, axis]
        own = own.astype(np.promote_types(own.dtype, np.int32)) if own.dtype.itemsize < 4 else own
        places.append(indexing.clean_ids(jnp.where(own < 0, own + shape[axis], own), shape[axis]))
    is_entry = (places[0] != PADDING) & (places[1] != PADDING)
    return jnp.where(is_entry, places[0], PADDING), jnp.where(is_entry, places[1], PADDING)


def _result_type(eqn: JaxprEqn) -> Any:
    return eqn.outvars[0].aval


def _are_known(sizes: Sequence[object]) -> bool:
    """Returns whether the sizes are neither symbolic, nor 0, nor too large for an ``int32``."""
    return all(isinstance(size, int) and 0 < size < 2**31 for size in sizes)


def _may_pool(eqn: JaxprEqn) -> bool:
    """Rules out a mesh that XLA partitions, where a bag's ids and rows could be on two devices."""
    aval = _result_type(eqn)
    if not (dtypes.is_kind(aval, jnp.floating) and _are_known(aval.shape)):
        return False
    return not (aval.sharding.mesh.auto_axes or aval.sharding.mesh.explicit_axes)
