"""Summing gradients across devices."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes, meshes
from gradtx.aliases import PyTree
from gradtx.paths import Leaves
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.rows import SparseRows, is_from_stored_rows, note_stored_rows, row_count


def all_reduce(grads: PyTree, axis_name: Any, *, mean: bool = True) -> PyTree:
    """``pmean``, or with ``mean=False`` ``psum``, for a tree that may hold ``SparseRows``.

    Every device gets all the devices' rows, in one order, so replicas stay bit-identical and
    nothing of a large table's size is sent. It works under ``pmap``, ``shard_map`` and ``vmap``.

    >>> import jax
    >>> def reduced(row):
    ...     return all_reduce(SparseRows(row, 1.0, 3), "devices").to_dense()
    >>> print(jax.vmap(reduced, axis_name="devices")(jnp.array([0, 2]))[0])
    [0.5 0.  0.5]
    """
    leaves = Leaves(grads)
    arrays = {
        path: x
        for path, x in leaves.items()
        if not isinstance(x, SparseRows) and dtypes.is_kind(x, jnp.number)
    }
    reduced = (lax.pmean if mean else lax.psum)(arrays, axis_name)
    for path, rows in leaves.items():
        if isinstance(rows, SparseRows):
            ids, values = summed_rows(*rows.flat(), row_count(rows.num_rows), axis_name)
            if mean:  # Widened after it is sent, so that the share of each device is exact.
                values = values.astype(dtypes.wide(values.dtype)) / lax.axis_size(axis_name)
            reduced[path] = SparseRows(ids, values, rows.num_rows)
            note_stored_rows(reduced[path], is_from_stored_rows(rows))
    return leaves.rebuild({**leaves, **reduced})


def summed_rows(ids: Array, values: Array, num_rows: int, axis_name: Any) -> tuple[Array, Array]:
    """The rows of all the devices. If they would outgrow the table, that is sent in their place."""
    count, row_size = len(ids) * lax.axis_size(axis_name), math.prod(values.shape[1:])
    if not outgrow_the_table(count, num_rows, row_size):
        return _gathered(ids, axis_name), _gathered(values, axis_name)
    total = Total.empty(num_rows, values.shape[1:], values.dtype).added(ids, values)
    touches, sums = lax.psum((total.touched.astype(jnp.int32), total.sums), axis_name)
    return Total(touches > 0, sums).rows()


def _gathered(x: Array, axis_name: Any) -> Array:
    """Every device's rows, one after another."""
    if not x.size:
        return lax.psum(x, axis_name)
    to = "invarying" if meshes.manual_axes(axis_name) else "varying"
    return lax.all_gather(x, axis_name, tiled=True, to=to)
