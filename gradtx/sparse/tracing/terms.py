"""Adding lists of rows, and keeping them no larger than their table."""

import functools
import math
import operator
from collections.abc import Iterable, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes, meshes
from gradtx.sparse import indexing
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.tracing.values import Lazy, Rows, Term, depth_for


def row_shape(shape: Sequence[int], num_rows: int) -> tuple[int, ...]:
    return tuple(shape[depth_for(shape, num_rows) :])


def from_pair(pair: Lazy, size: int, num_rows: int) -> Term:
    """The term of a lazy ``(ids, values)``."""
    ids, values = (Lazy(operator.itemgetter(n), pair) for n in (0, 1))
    return Term(ids, values, size, num_rows)


def merged(terms: Iterable[Term]) -> tuple[Term, ...]:
    """The same sum. Terms that come from one lookup, by several paths, become one again."""
    by_ids: dict[Lazy, Term] = {}
    for term in terms:
        if other := by_ids.get(term.ids):
            values = Lazy(lambda a, b: a + b.reshape(a.shape), other.values, term.values)
            term = term._replace(values=values)
        by_ids[term.ids] = term
    return tuple(by_ids.values())


def finer(term: Term, num_rows: int) -> Term:
    """With each row cut into equal parts, so that the array has ``num_rows``."""
    if term.num_rows == num_rows:
        return term
    parts = num_rows // term.num_rows
    ids = Lazy(lambda ids: indexing.subdivided(ids, parts, term.num_rows), term.ids)
    values = Lazy(lambda x: x.reshape(term.size * parts, -1), term.values)
    return Term(ids, values, term.size * parts, num_rows)


def are_too_many(terms: Sequence[Term], shape: Sequence[int], times: int = 1) -> bool:
    """Whether these rows of such an array, so many times over, would outgrow it."""
    num_rows = max(term.num_rows for term in terms)
    size = sum(finer(term, num_rows).size for term in terms) * times
    return outgrow_the_table(size, num_rows, math.prod(shape) // num_rows)


def joined(terms: Sequence[Term], aval: Any, *, as_table: bool = False) -> Term:
    """One term, with values in the shape of rows. If it would be large, one for each table row."""
    num_rows = max(term.num_rows for term in terms)
    terms, shape = [finer(term, num_rows) for term in terms], row_shape(aval.shape, num_rows)
    ids = [term.ids for term in terms]
    values = [Lazy(functools.partial(as_rows, shape), term.values) for term in terms]
    if not (as_table or are_too_many(terms, aval.shape)):
        size = sum(term.size for term in terms)
        return Term(_concatenated(ids), _concatenated(values), size, num_rows)
    total = Lazy(lambda: Total.empty(num_rows, shape, aval.dtype))
    for pair in zip(ids, values, strict=True):
        total = Lazy(Total.added, total, *pair)
    return from_total(total, num_rows, aval.dtype)


def as_one(rows: Rows) -> Term:
    """``joined``, for a finished gradient.

    Widened rows take far more memory than the values that the loss read. If they outgrow the table,
    JAX's own sum is cheaper.
    """
    widened = [term for term in rows.terms if term.is_widened]
    is_wide = rows.aval.dtype == dtypes.wide(rows.aval.dtype)  # JAX sums bfloat16 in bfloat16.
    if not (widened and is_wide and are_too_many(widened, rows.shape)):
        return joined(rows.terms, rows.aval)
    num_rows = max(term.num_rows for term in rows.terms)

    def total(whole: Array, *each: Array) -> Total:
        ids, dtype = jnp.concatenate(each), rows.aval.dtype
        touched = Total.empty(num_rows, (), dtype).added(ids, jnp.zeros(ids.shape, dtype)).touched
        sums = meshes.replicated(whole).reshape(num_rows, *row_shape(rows.shape, num_rows))
        return Total(touched, sums)

    ids = (finer(term, num_rows).ids for term in rows.terms)
    return from_total(Lazy(total, rows.whole, *ids), num_rows, rows.aval.dtype)


def from_total(total: Lazy, num_rows: int, dtype: Any) -> Term:
    ids, values = Lazy(lambda x: x.rows()[0], total), Lazy(lambda x: x.sums.astype(dtype), total)
    return Term(ids, values, num_rows, num_rows)


def as_array(term: Term, aval: Any) -> Lazy:
    """The whole array, for rows that JAX's own operations cannot give it for."""

    def array(ids: Array, values: Array) -> Array:
        total = Total.empty(term.num_rows, values.shape[1:], aval.dtype).added(ids, values)
        return meshes.typed_as(total.sums.reshape(aval.shape).astype(aval.dtype), aval)

    return Lazy(array, term.ids, term.values)


def as_rows(shape: Sequence[int], values: Array) -> Array:
    return values.reshape(values.shape[0], *shape)


def _concatenated(parts: Sequence[Lazy]) -> Lazy:
    return parts[0] if len(parts) == 1 else Lazy(lambda *arrays: jnp.concatenate(arrays), *parts)
