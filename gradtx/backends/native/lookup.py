"""Embedding lookups that prefetch their rows, and add the rows of a bag straight into its sum."""

import math

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.native import build
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.choice import native_or_xla
from gradtx.base import dtypes
from gradtx.rule.arithmetic import norm
from gradtx.sparse import indexing
from gradtx.sparse.bags import Bags
from gradtx.sparse.duplicates import sum_duplicates
from gradtx.sparse.rows import SparseRows, bags_of, row_count

MOST_IDS = 2**28
"""The runtime indexes the ids with 32-bit integers."""

_DTYPES = jnp.float64, jnp.float32, jnp.bfloat16, jnp.float16
# A smaller table stays in the processor's cache, so prefetching gains nothing.
_SMALLEST_TABLE = 2**21  # Bytes.
_SHORTEST_ROW = 32  # Bytes.


def read_rows(table: Array, ids: Array, bags: Bags | None) -> Array | None:
    """Gathers the rows at a vector of ids, or returns ``None`` to leave the lookup to XLA.

    Padding reads any row. With ``bags``, it returns the sum of each, to which padding adds nothing.
    """
    if not all(isinstance(size, int) and size for size in (*table.shape, *ids.shape)):
        return None
    if table.dtype not in _DTYPES or ids.dtype not in (jnp.int32, jnp.int64) or len(ids) > MOST_IDS:
        return None
    if bags:
        is_usual = bags.rows.dtype == dtypes.wide(table.dtype)
        return _pooled(table, ids, bags) if is_usual else None
    row_bytes = math.prod(table.shape[1:]) * table.dtype.itemsize
    if row_bytes < _SHORTEST_ROW or row_bytes * len(table) < _SMALLEST_TABLE:
        return None
    like = jax.ShapeDtypeStruct((len(ids), *table.shape[1:]), table.dtype)
    native = jax.ffi.ffi_call(build.fixed_target("runtime.cc", "lookup"), like)
    return native_or_xla(native, indexing.gather, like, table, ids, required=False)


def _pooled(table: Array, ids: Array, bags: Bags) -> Array | None:
    if not (target := _bag_target("pool")):
        return None
    like = jax.ShapeDtypeStruct(bags.rows.shape, bags.rows.dtype)

    def with_xla(table: Array, ids: Array, *members: Array) -> Array:
        return Bags(jnp.zeros_like(like), *members).pooled(ids, indexing.gather(table, ids))

    native = jax.ffi.ffi_call(target, like)
    return native_or_xla(native, with_xla, like, table, ids, *members_of(bags), required=False)


def _bag_target(symbol: str) -> str | None:
    try:
        return build.fixed_target("bags.cc", symbol)
    except Unavailable:
        return None


def members_of(bags: Bags | None) -> list[Array]:
    """Returns the operands that follow the ids in a call: each one's bag, and then its weight."""
    return [] if bags is None else [x for x in (bags.bag_of, bags.weights) if x is not None]


def with_the_same_norm(rows: SparseRows) -> Array | None:
    """Returns a small array with the norm of a gradient that has bags, without coalescing it."""
    bags, count = bags_of(rows), row_count(rows.num_rows)
    if bags is None or not isinstance(count, int) or len(rows.indices) > MOST_IDS:
        return None
    if not (target := _bag_target("norm")):
        return None
    # A norm that overflows the dtype is spread over all of these elements.
    like = jax.ShapeDtypeStruct(
        (min(len(rows.indices) * bags.rows[0].size, 1024),), bags.rows.dtype
    )

    def native(*operands: Array) -> Array:
        call = jax.ffi.ffi_call(target, like)
        return call(*operands, rows=np.array([count], np.int64))

    def with_xla(values: Array, ids: Array, *members: Array) -> Array:
        sums = sum_duplicates(ids, Bags(values, *members).spread(), count)[1]
        return jnp.broadcast_to(norm(sums / math.sqrt(like.size)).ravel(), like.shape)

    operands = bags.rows, rows.indices, *members_of(bags)
    return native_or_xla(native, with_xla, like, *operands, required=False)
