"""Touching rows before they have been idle for longer than the leaf's history reaches back.

Each step looks at a few rows, and at every row once in half the history's span. Those that have
been idle for that long join the step with a gradient of zero, as dense training would give them.
"""

import math
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.core.tree.flow import Leaf
from gradtx.sparse import indexing
from gradtx.sparse.indexing import PADDING
from gradtx.sparse.rows import depth_of, distinct_rows, is_coalesced, plain_rows, row_count


def sweep(leaf: Leaf, stamps: Any, count: Array, span: int) -> None:
    """Adds the overdue rows to a leaf's sparse update."""
    rows, period = leaf.update, span // 2
    by_table = depth_of(rows) < stamps.ndim
    total = len(rows.indices) + -(-math.prod(stamps.shape) // period)
    stays_distinct = is_coalesced(rows) and not by_table
    stays_distinct &= indexing.is_more(row_count(rows.num_rows), total)
    overdue = _overdue(stamps, count, period, rows.indices if stays_distinct else None)
    overdue = overdue // stamps.shape[1] if by_table else overdue
    ids = jnp.concatenate([rows.indices, overdue.astype(rows.indices.dtype)])

    def with_zeros(values: Array) -> Any:
        padded = jnp.pad(values, [(0, len(overdue)), *[(0, 0)] * (values.ndim - 1)])
        new = (distinct_rows if stays_distinct else plain_rows)(ids, padded, rows.num_rows)
        # A drift goes with coalesced rows, and the same ids are always coalesced in the same order.
        return new if leaf.drift is None else new.coalesce()

    leaf.update = with_zeros(rows.values)
    leaf.drift = None if leaf.drift is None else with_zeros(leaf.drift).values


@jax.jit(static_argnums=2, inline=True)
def _overdue(stamps: Array, count: Array, period: int, but_for: Array | None) -> Array:
    size, phase = math.prod(stamps.shape), count & (period - 1)
    visited = phase + period * jnp.arange(-(-size // period), dtype=indexing.id_dtype(size))
    is_due = (visited < size) & (count - indexing.gather(stamps, visited, stamps.ndim) >= period)
    if but_for is not None:
        is_visited = (but_for != PADDING) & (but_for % period == phase)
        is_due = is_due.at[jnp.where(is_visited, but_for // period, size)].set(False, mode="drop")
    return jnp.where(is_due, visited, PADDING)
