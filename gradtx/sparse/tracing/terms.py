"""Combining the terms of a sparse cotangent, without letting them grow larger than the table."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import DType
from gradtx.sparse import device_rows, indexing
from gradtx.sparse.bags import Bags, concatenated
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.indexing import PADDING
from gradtx.sparse.tracing.values import Lazy, Rows, Spread, Term, depth_for


def row_shape(shape: Sequence[int], num_rows: int) -> tuple[int, ...]:
    return tuple(shape[depth_for(shape, num_rows) :])


def from_pair(pair: Lazy, size: int, num_rows: int) -> Term:
    """Builds a term from a lazy ``(ids, values)`` pair."""
    ids, values = (Lazy(operator.itemgetter(n), pair) for n in (0, 1))
    return Term(ids, values, size, num_rows)


def merge_same_ids(terms: Iterable[Term]) -> tuple[Term, ...]:
    """Adds up the terms that share their ids, because they come from the same lookup."""
    by_ids: dict[Lazy, Term] = {}
    for term in terms:
        if other := by_ids.get(term.ids):
            values = Lazy(lambda a, b: a + b.reshape(a.shape), other.values, term.values)
            term = term._replace(values=values)
        by_ids[term.ids] = term
    return tuple(by_ids.values())


def split_rows(term: Term, num_rows: int) -> Term:
    """Splits each row into equal parts, so that the array is viewed as ``num_rows`` rows."""
    if term.num_rows == num_rows:
        return term
    parts = num_rows // term.num_rows
    ids = Lazy(
        lambda x: indexing.subdivide_ids(meshes.replicated(x), parts, term.num_rows), term.ids
    )
    values = Lazy(lambda x: meshes.replicated(x).reshape(term.size * parts, -1), term.values)
    return Term(ids, values, term.size * parts, num_rows)


def exceed_table_size(terms: Sequence[Term], shape: Sequence[int], times: int = 1) -> bool:
    """Returns whether ``times`` copies of the terms would be larger than an array of ``shape``."""
    num_rows = max(term.num_rows for term in terms)
    size = sum(split_rows(term, num_rows).size for term in terms) * times
    return outgrow_the_table(size, num_rows, math.prod(shape) // num_rows)


def joined(terms: Sequence[Term], aval: Any, *, as_table: bool = False) -> Term:
    """Combines terms into one, whose values have the shape ``(size, *row_shape)``.

    The terms are concatenated. With ``as_table``, or if the result would be larger than the table,
    they are summed into one entry for each row of the table instead.
    """
    num_rows = max(term.num_rows for term in terms)
    terms, shape = [split_rows(term, num_rows) for term in terms], row_shape(aval.shape, num_rows)
    ids = [term.ids for term in terms]
    values = [Lazy(functools.partial(as_rows, shape), term.values) for term in terms]
    if not (as_table or exceed_table_size(terms, aval.shape)):
        mesh = aval.sharding.mesh
        size = device_rows.joined_size([term.size for term in terms], mesh)
        return Term(_concatenated(ids, mesh, PADDING), _concatenated(values, mesh), size, num_rows)
    total = Lazy(lambda: Total.empty(num_rows, shape, aval.dtype))
    for pair in zip(ids, values, strict=True):
        total = Lazy(Total.added, total, *pair)
    return from_total(total, num_rows, aval.dtype)


def final_term(rows: Rows, *, reads_bags: bool = False) -> Term:
    """Combines the terms of a finished gradient into one.

    Widened rows take far more memory than the values that the loss read. If they would be larger
    than the table, the values come from JAX's dense gradient, which is then cheaper.
    With ``reads_bags``, the back end needs no row for each id of a bag, however many there are.
    """
    if pooled := _joined_as_bags(rows.terms, rows.aval, reads_bags):
        return pooled
    widened = [term for term in rows.terms if term.is_widened]
    is_wide = rows.aval.dtype == dtypes.wide(rows.aval.dtype)  # JAX sums bfloat16 in bfloat16.
    if not (widened and is_wide and exceed_table_size(widened, rows.shape)):
        return joined(rows.terms, rows.aval)
    num_rows = max(term.num_rows for term in rows.terms)

    def total(whole: Array, *each: Array) -> Total:
        ids, dtype = jnp.concatenate(list(map(meshes.replicated, each))), rows.aval.dtype
        touched = Total.empty(num_rows, (), dtype).added(ids, jnp.zeros(ids.shape, dtype)).touched
        sums = meshes.replicated(whole).reshape(num_rows, *row_shape(rows.shape, num_rows))
        return Total(touched, sums)

    ids = (split_rows(term, num_rows).ids for term in rows.terms)
    return from_total(Lazy(total, rows.whole, *ids), num_rows, rows.aval.dtype)


def _joined_as_bags(terms: Sequence[Term], aval: Any, reads_bags: bool) -> Term | None:
    """Concatenates terms and keeps their bags, or returns ``None`` if that would save nothing."""
    num_rows, plain = terms[0].num_rows, [x for x in terms if not isinstance(x.values, Spread)]
    if len(plain) == len(terms) or any(term.num_rows != num_rows for term in terms):
        return None
    if (spread := plain if reads_bags else terms) and exceed_table_size(spread, aval.shape):
        return None
    shape, wide = row_shape(aval.shape, num_rows), dtypes.wide(aval.dtype)

    def one_each(values: Array) -> Bags:
        return Bags(values.astype(wide), jnp.arange(len(values), dtype=jnp.int32))

    def together(*parts: Bags) -> Bags:
        return concatenated([x._replace(rows=as_rows(shape, x.rows)) for x in parts])

    each = (
        x.values.bags if isinstance(x.values, Spread) else Lazy(one_each, x.values) for x in terms
    )
    bags = Lazy(together, *each)
    values = Spread(bags, Lazy(lambda x: x.spread().astype(aval.dtype), bags))
    return Term(_concatenated([x.ids for x in terms]), values, sum(x.size for x in terms), num_rows)


def from_total(total: Lazy, num_rows: int, dtype: DType) -> Term:
    """Builds a term with one entry for each row of the table from a lazy ``Total``."""
    ids, values = Lazy(lambda x: x.rows()[0], total), Lazy(lambda x: x.sums.astype(dtype), total)
    return Term(ids, values, num_rows, num_rows)


def as_array(term: Term, aval: Any) -> Lazy:
    """Builds the dense array of a term, for when no JAX equation is left to compute it."""

    def array(ids: Array, values: Array) -> Array:
        total = Total.empty(term.num_rows, values.shape[1:], aval.dtype).added(ids, values)
        return meshes.typed_as(total.sums.reshape(aval.shape).astype(aval.dtype), aval)

    return Lazy(array, term.ids, term.values)


def as_rows(shape: Sequence[int], values: Array) -> Array:
    return values.reshape(values.shape[0], *shape)


def _concatenated(parts: Sequence[Lazy], mesh: AbstractMesh | None = None, fill: int = 0) -> Lazy:
    if len(parts) == 1:
        return parts[0]
    return Lazy(lambda *arrays: device_rows.concatenated(arrays, mesh, fill), *parts)
