"""Updating idle rows before they get older than the leaf's catch-up history.

A history covers a fixed number of steps, its *span*. Once a leaf has gone half a span without a
flush, each step adds a few *overdue* rows with a zero gradient, as dense training would give them.
The rows take turns, so that each is updated once in every half span.
"""

import math

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backends.groups import opaque
from gradtx.engine.flow import Leaf
from gradtx.sparse import device_rows, indexing
from gradtx.sparse.indexing import PADDING, Shape
from gradtx.sparse.rows import (
    SparseRows,
    bags_of,
    coalesced_rows,
    depth_of,
    is_coalesced,
    plain_rows,
    row_count,
    set_bags,
)

_THREAD_PARTS = 16


def first_overdue_rows(counts: Array, last_flush: Array, span: int) -> Array:
    """Returns, for each leaf, the first row whose turn it is, or -1 while none can be overdue."""
    return jnp.where(counts - last_flush >= span // 2, counts & (span // 2 - 1), PADDING)


def add_overdue_rows(
    leaf: Leaf, stamp_shape: Shape, first_rows: Array, position: int, span: int, longest: int
) -> None:
    """Adds the overdue rows, with a zero gradient, to the leaf's sparse update.

    Args:
        leaf: The leaf, which is changed in place.
        stamp_shape: The shape of its timestamps.
        first_rows: The result of ``first_overdue_rows``.
        position: The leaf's position in ``first_rows``.
        span: The number of steps that its history covers.
        longest: The ids are padded as for a table with this many timestamps, so that tables of
            several sizes can share a kernel's call.
    """
    rows, period, size = leaf.update, span // 2, math.prod(stamp_shape)
    by_table = depth_of(rows) < len(stamp_shape)
    total = len(rows.indices) + -(-longest // period)
    # XLA splits a loop among threads only into equal parts, so pad the length to a multiple.
    total += -total % _THREAD_PARTS if indexing.is_known_greater(total, _THREAD_PARTS**2) else 0
    stays_distinct = is_coalesced(rows) and not (by_table or leaf.owners)
    stays_distinct &= indexing.is_known_greater(row_count(rows.num_rows), total)
    phase = first_rows[opaque([np.uint32(position)])[0]]
    overdue = _overdue_ids(size, period, phase, rows.indices if stays_distinct else None)
    overdue = overdue // stamp_shape[1] if by_table else overdue
    mesh = leaf.owners.mesh if leaf.owners else None
    if mesh:  # Dealt out in turn, so that each device has some for every owner.
        overdue = device_rows.padded(overdue, mesh.size, PADDING).reshape(-1, mesh.size).T.ravel()
    else:
        extra = total - len(rows.indices) - len(overdue)
        overdue = jnp.pad(overdue, (0, extra), constant_values=PADDING)
    ids = device_rows.concatenated(
        [rows.indices, overdue.astype(rows.indices.dtype)], mesh, PADDING
    )

    def with_zeros(values: Array) -> SparseRows:
        if mesh:
            zeros = jnp.zeros((len(overdue), *values.shape[1:]), values.dtype)
            padded = device_rows.concatenated([values, zeros], mesh)
        else:
            padded = jnp.pad(values, [(0, len(overdue)), *[(0, 0)] * (values.ndim - 1)])
        new = (coalesced_rows if stays_distinct else plain_rows)(ids, padded, rows.num_rows)
        # The drift must line up with the coalesced rows. Equal ids always coalesce in one order.
        return new if leaf.drift is None else new.coalesce()

    leaf.update = with_zeros(rows.values)
    if (bags := bags_of(rows)) and leaf.drift is None:
        set_bags(leaf.update, bags.padded(len(overdue)))
    leaf.drift = None if leaf.drift is None else with_zeros(leaf.drift).values


def _overdue_ids(size: int, period: int, phase: Array, excluded: Array | None) -> Array:
    """Returns every ``period``-th id from ``phase``, with padding for those in ``excluded``."""
    ids = phase + period * jnp.arange(-(-size // period), dtype=indexing.id_dtype(size))
    is_due = (ids < size) & (phase != PADDING)
    if excluded is not None:
        has_turn = ((excluded & (period - 1)) == phase) & (excluded != PADDING)
        nowhere = -1 - jnp.arange(len(excluded), dtype=excluded.dtype)
        turn = lax.select(has_turn, excluded >> (period.bit_length() - 1), nowhere)
        is_due = is_due.at[turn].set(
            False, mode="drop", unique_indices=True, wrap_negative_indices=False
        )
    return jnp.where(is_due, ids, PADDING)
