"""Summing the rows that share an id."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import dtypes
from gradtx.sparse.indexing import PADDING, scatter_add

_BUCKETS_AN_ID = 8
_INSIDE: dict[str, Any] = {"mode": "promise_in_bounds", "wrap_negative_indices": False}


@jax.jit(static_argnums=2)
def sum_duplicates(ids: Array, values: Array, num_rows: int) -> tuple[Array, Array]:
    """Each id once, among padding, with the sum of its values.

    With at least as many ids as the table has rows, there is one entry for each row, in its place.
    """
    # bfloat16 stops counting at 256, so sums are taken in float32 or wider.
    values, size = values.astype(dtypes.wide(values.dtype)), min(len(ids), num_rows)
    if size == 0:
        return ids[:0], values[:0]
    if size == num_rows:
        distinct, targets = _placed(ids, ids, size), ids
    else:
        distinct, targets = lax.platform_dependent(ids, cpu=_by_hashing, default=_by_sorting)
    return distinct, scatter_add(
        jnp.zeros((size, *values.shape[1:]), values.dtype), targets, values
    )


def _by_sorting(ids: Array) -> tuple[Array, Array]:
    """The distinct ids, and where among them each id is."""
    ordered = lax.sort(ids, is_stable=False)
    first = jnp.searchsorted(ordered, ids, method="scan_unrolled").astype(jnp.int32)
    targets = jnp.where(ids == PADDING, PADDING, first)
    return _placed(ids, targets, len(ids)), targets


def _by_hashing(ids: Array) -> tuple[Array, Array]:
    """The same. The first id in each bucket wins it, and those that lose try another hash."""
    count = len(ids)
    bits = min((count * _BUCKETS_AN_ID - 1).bit_length(), 30)
    positions = jnp.arange(count, dtype=jnp.int32)
    keys = (ids ^ (ids >> 31)).astype(jnp.uint32)

    def waiting(targets: Array) -> Array:
        return (targets == PADDING) & (ids != PADDING)

    def attempt(carry: tuple[Array, Array]) -> tuple[Array, Array]:
        targets, factor = carry
        buckets = ((keys * factor) >> (32 - bits)).astype(jnp.int32)
        claims = jnp.where(waiting(targets), positions, count)
        winners = jnp.full(2**bits, count, jnp.int32).at[buckets].min(claims, **_INSIDE)
        winner = winners.at[buckets].get(**_INSIDE)
        same = ids.at[winner].get(mode="clip", wrap_negative_indices=False) == ids
        return jnp.where(waiting(targets) & same, winner, targets), factor * np.uint32(0x85EBCA6B)

    start: Any = jnp.minimum(ids, PADDING).astype(jnp.int32), np.uint32(0x9E3779B1)
    targets, _ = lax.while_loop(lambda carry: jnp.any(waiting(carry[0])), attempt, start)
    return jnp.where(targets == positions, ids, PADDING), targets


def _placed(ids: Array, targets: Array, size: int) -> Array:
    empty = jnp.full(size, PADDING, ids.dtype)
    return empty.at[targets].set(ids, mode="drop", wrap_negative_indices=False)
