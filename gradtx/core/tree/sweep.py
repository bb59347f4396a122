"""Touching rows before they have been idle for longer than the leaf's history reaches back.

Once a leaf has gone half that long without a flush, a few of its rows join each step with a
gradient of zero, as in dense training. Every row has its turn once in half the history's span.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.backends.groups import opaque
from gradtx.core.leaf.link import leaf_count
from gradtx.core.tree.flow import Leaf
from gradtx.sparse import indexing
from gradtx.sparse.indexing import PADDING, Shape
from gradtx.sparse.rows import depth_of, distinct_rows, is_coalesced, plain_rows, row_count

_PARTS = 16


def phases(counts: Array, last_flush: Array, span: int) -> Array:
    """For each leaf, the first row whose turn it is, or -1 while no row can be overdue."""
    return jnp.where(counts - last_flush >= span // 2, counts & (span // 2 - 1), PADDING)


def sweep(leaf: Leaf, stamped: Shape, phases: Array, leaf_index: int, span: int) -> None:
    """Adds those rows to the sparse update of a leaf whose stamps have the shape ``stamped``."""
    rows, period, size = leaf.update, span // 2, math.prod(stamped)
    by_table = depth_of(rows) < len(stamped)
    total = len(rows.indices) + -(-size // period)
    # XLA shares a loop among threads only in equal parts.
    spare = -total % _PARTS if indexing.is_more(total, _PARTS**2) else 0
    total += spare
    stays_distinct = is_coalesced(rows) and not by_table
    stays_distinct &= indexing.is_more(row_count(rows.num_rows), total)
    phase = leaf_count(phases, *opaque([np.uint32(leaf_index)]))
    overdue = _in_turn(size, period, phase, rows.indices if stays_distinct else None)
    overdue = overdue // stamped[1] if by_table else overdue
    overdue = jnp.pad(overdue, (0, spare), constant_values=PADDING)
    ids = jnp.concatenate([rows.indices, overdue.astype(rows.indices.dtype)])

    def with_zeros(values: Array) -> Any:
        padded = jnp.pad(values, [(0, len(overdue)), *[(0, 0)] * (values.ndim - 1)])
        new = (distinct_rows if stays_distinct else plain_rows)(ids, padded, rows.num_rows)
        # A drift goes with coalesced rows, and the same ids are always coalesced in the same order.
        return new if leaf.drift is None else new.coalesce()

    leaf.update = with_zeros(rows.values)
    leaf.drift = None if leaf.drift is None else with_zeros(leaf.drift).values


def _in_turn(size: int, period: int, phase: Array, but_for: Array | None) -> Array:
    ids = phase + period * jnp.arange(-(-size // period), dtype=indexing.id_dtype(size))
    is_due = (ids < size) & (phase != PADDING)
    if but_for is not None:
        has_turn = ((but_for & (period - 1)) == phase) & (but_for != PADDING)
        nowhere = -1 - jnp.arange(len(but_for), dtype=but_for.dtype)
        turn = lax.select(has_turn, but_for >> (period.bit_length() - 1), nowhere)
        is_due = is_due.at[turn].set(
            False, mode="drop", unique_indices=True, wrap_negative_indices=False
        )
    return jnp.where(is_due, ids, PADDING)
