"""Summing gradients across devices."""

import math
from collections.abc import Hashable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import Updates
from gradtx.base.paths import Leaves, quote
from gradtx.sparse.duplicates import Total, outgrow_the_table
from gradtx.sparse.indexing import PADDING
from gradtx.sparse.rows import (
    SparseRows,
    bags_of,
    pooled_rows,
    row_count,
    set_from_stored_rows,
    was_read_without_catch_up,
)

AxisName = TypeAliasType("AxisName", Hashable | Sequence[Hashable])
"""The name of an axis of ``pmap``, ``shard_map`` or ``vmap``, or a tuple of such names."""


def all_reduce(grads: Updates, axis_name: AxisName, *, mean: bool = True) -> Updates:
    """Averages or sums gradients across devices, including ``SparseRows`` gradients.

    Use it instead of ``jax.lax.pmean`` or ``psum`` in a data-parallel step, since those would also
    add up the row ids. It works under ``pmap``, ``shard_map`` and ``vmap``. ``train_step`` calls it
    for you when given ``axis_name``.

    Dense leaves go through ``pmean`` or ``psum``. For ``SparseRows``, every device receives the
    rows of all devices in the same order, so replicas stay bit-identical and a large table is never
    sent. If those rows together would be larger than the table (and over about 1 MB), the devices
    sum one table-sized array instead.

    Args:
        grads: A pytree of arrays and ``SparseRows``. Leaves that are not numeric are returned
            unchanged.
        axis_name: The name of the mapped axis to reduce over, or a tuple of names.
        mean: Whether to divide the sum by the number of devices.

    Returns:
        A pytree with the structure of ``grads``, and the same values on every device.

    Raises:
        ValueError: If ``shard_map`` has already summed a gradient, as it does for a replicated
            parameter. Take ``pmean`` of the loss there instead.

    Examples:
        ``vmap`` stands in for two devices, with gradients for row 0 and row 2. Each device ends up
        with both rows, divided by two.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> def on_device(row_id):
        ...     return gradtx.all_reduce(gradtx.SparseRows(row_id, 1.0, num_rows=3), "devices")
        >>> rows = jax.jit(jax.vmap(on_device, axis_name="devices"))(jnp.array([0, 2]))
        >>> print(rows.indices.tolist(), rows.values.tolist())
        [[0, 2], [0, 2]] [[0.5, 0.5], [0.5, 0.5]]
    """
    for axis in filter(meshes.tracks_variance, meshes.as_axes(axis_name)):
        for path, x in Leaves(grads).items() if lax.axis_size(axis) > 1 else ():
            values = x.values if isinstance(x, SparseRows) else x
            is_computed = isinstance(values, Array) and dtypes.is_trainable(values) and values.size
            if is_computed and axis not in meshes.varying_axes(values):
                raise ValueError(
                    f"all_reduce: {quote(path)} is already the same on each device along {axis!r}. "
                    "shard_map itself adds up the gradients of a replicated parameter.\n"
                    f"  Leave all_reduce out, and end the loss in jax.lax.pmean(loss, {axis!r})."
                )
    return reduced(grads, axis_name, mean=mean)


def reduced(grads: Updates, axis_name: AxisName, *, mean: bool = True) -> Updates:
    """Does the work of ``all_reduce``, also for values that are the same on each device."""
    leaves = Leaves(grads)
    arrays = {
        path: x
        for path, x in leaves.items()
        if not isinstance(x, SparseRows) and dtypes.is_kind(x, jnp.number)
    }
    results = (lax.pmean if mean else lax.psum)(arrays, axis_name)
    for path, rows in leaves.items():
        if isinstance(rows, SparseRows):
            results[path] = (_reduced_bags if bags_of(rows) else _reduced_rows)(
                rows, axis_name, mean
            )
            set_from_stored_rows(results[path], was_read_without_catch_up(rows))
    return leaves.rebuild({**leaves, **results})


def _reduced_rows(rows: SparseRows, axis_name: AxisName, mean: bool) -> SparseRows:
    ids, values = summed_rows(*rows.flat(), row_count(rows.num_rows), axis_name)
    if mean:  # Rows are sent in their own dtype, but divided in float32 or wider.
        values = values.astype(dtypes.wide(values.dtype)) / lax.axis_size(axis_name)
    return SparseRows(ids, values, rows.num_rows)


def _reduced_bags(rows: SparseRows, axis_name: AxisName, mean: bool) -> SparseRows:
    """Sends a row for each bag, and not for each id."""
    bags: Any = bags_of(rows)
    count, size = lax.axis_size(axis_name), len(bags.rows)
    if outgrow_the_table(count * size, row_count(rows.num_rows), bags.rows[0].size):
        return _reduced_rows(rows, axis_name, mean)
    ids, bags = jax.tree.map(lambda x: _gathered(x, axis_name), (rows.indices, bags))
    first = jnp.repeat(size * jnp.arange(count, dtype=jnp.int32), len(rows.indices))
    bag_of = jnp.where(bags.bag_of == PADDING, PADDING, bags.bag_of + first)
    bags = bags._replace(rows=bags.rows / count if mean else bags.rows, bag_of=bag_of)
    return pooled_rows(ids, bags, rows.num_rows, bags.rows.dtype if mean else rows.dtype)


def summed_rows(
    ids: Array, values: Array, num_rows: int, axis_name: AxisName
) -> tuple[Array, Array]:
    """Returns the ids and values of the sum of all devices' rows.

    The rows are concatenated. If that would be larger than the table, the devices sum a table-sized
    array instead.
    """
    count, row_size = len(ids) * lax.axis_size(axis_name), math.prod(values.shape[1:])
    if not outgrow_the_table(count, num_rows, row_size):
        return _gathered(ids, axis_name), _gathered(values, axis_name)
    total = Total.empty(num_rows, values.shape[1:], values.dtype).added(ids, values)
    touches, sums = lax.psum((total.touched.astype(jnp.int32), total.sums), axis_name)
    return Total(touches > 0, sums).rows()


def _gathered(x: Array, axis_name: AxisName) -> Array:
    """Concatenates every device's ``x`` along the first axis."""
    if not x.size:
        return lax.psum(x, axis_name)
    manual = meshes.manual_axes(axis_name)
    to = "invarying" if manual else "varying"
    return lax.all_gather(meshes.varying(x, manual), axis_name, tiled=True, to=to)
