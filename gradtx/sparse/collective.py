"""Summing gradients across devices."""

from typing import Any

import jax
from jax import Array, lax

from gradtx import dtypes, meshes
from gradtx.paths import Leaves, PyTree
from gradtx.sparse.rows import SparseRows


def all_reduce(grads: PyTree, axis_name: Any, *, mean: bool = True) -> PyTree:
    """``pmean``, or with ``mean=False`` ``psum``, for a tree that may hold ``SparseRows``.

    Every device gets all the devices' rows, in one order, so replicas stay bit-identical and
    nothing of a table's size is sent. It works under ``pmap``, ``shard_map`` and ``vmap``.

    >>> import jax.numpy as jnp
    >>> def reduced(row):
    ...     return all_reduce(SparseRows(row, 1.0, 3), "devices").to_dense()
    >>> print(jax.vmap(reduced, axis_name="devices")(jnp.array([0, 2]))[0])
    [0.5 0.  0.5]
    """
    leaves = Leaves(grads)
    arrays = {
        path: x
        for path, x in leaves.items()
        if not isinstance(x, SparseRows) and dtypes.is_kind(x, jax.numpy.number)
    }
    reduced = (lax.pmean if mean else lax.psum)(arrays, axis_name)
    for path, rows in leaves.items():
        if isinstance(rows, SparseRows):
            ids, values = (gathered(x, axis_name) for x in rows.flat())
            if mean:  # Widened after it is sent, so that the share of each device is exact.
                values = values.astype(dtypes.wide(values.dtype)) / lax.axis_size(axis_name)
            reduced[path] = SparseRows(ids, values, rows.num_rows)
    return leaves.rebuild({**leaves, **reduced})


def gathered(x: Array, axis_name: Any) -> Array:
    """Every device's rows, one after another."""
    if not x.size:
        return lax.psum(x, axis_name)
    to = "invarying" if meshes.manual_axes(axis_name) else "varying"
    return lax.all_gather(x, axis_name, tiled=True, to=to)
