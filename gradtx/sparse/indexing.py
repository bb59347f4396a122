"""Row ids, and reading and writing a table through them.

Past ``clean_ids``, an id is either a row of the table or ``PADDING``.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, meshes

PADDING = -1


def id_dtype(num_rows: int) -> np.dtype:
    if num_rows <= np.iinfo(np.int32).max:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"a table of {num_rows:,} rows needs 64-bit ids. "
            "Call jax.config.update('jax_enable_x64', True) first."
        )
    return np.dtype(np.int64)


def in_table(ids: Any, num_rows: int) -> Any:
    """Which ids name a row, compared in their own dtype: narrowed, 2**32 + 1 would be row 1."""
    if num_rows == 0:
        return ids != ids
    last = ids.dtype.type(min(num_rows - 1, np.iinfo(ids.dtype).max))
    return (ids >= 0) & (ids <= last)


def is_stray(ids: Any, num_rows: int) -> Any:
    """Which ids are neither a row nor padding."""
    outside = ~in_table(ids, num_rows)
    return outside & (ids != PADDING) if ids.dtype.kind == "i" else outside


def clean_ids(ids: Array, num_rows: int) -> Array:
    """Turns every id outside the table into padding."""
    return jnp.where(in_table(ids, num_rows), ids.astype(id_dtype(num_rows)), PADDING)


def per_row(vector: Array, ndim: int) -> Array:
    """Shapes one number a row to broadcast against rows of rank ``ndim``."""
    return vector.reshape(vector.shape + (1,) * (ndim - vector.ndim))


def zero_padding(ids: Array, values: Array) -> Array:
    return jnp.where(per_row(ids != PADDING, values.ndim), values, jnp.zeros((), values.dtype))


def read_rows(table: Any, ids: Array) -> Array:
    """``gather`` for coalesced ids. As many as the table has rows are each in their own place."""
    return jnp.asarray(table) if len(ids) >= len(table) else gather(table, ids)


def write_rows(table: Any, ids: Array, rows: Array) -> Array:
    """``scatter`` for coalesced ids."""
    if len(ids) == len(table):
        return jnp.where(
            per_row(ids != PADDING, rows.ndim), rows.astype(dtypes.dtype_of(table)), table
        )
    return scatter(table, ids, rows)


def gather(table: Any, ids: Array) -> Array:
    """The rows at ``ids``. Padding reads the first row."""
    own = meshes.explicit_sharding(table)
    rows = jnp.asarray(table).at[ids]
    return rows.get(
        mode="clip", wrap_negative_indices=False, out_sharding=own and meshes.everywhere(own)
    )


def scatter(table: Any, ids: Array, rows: Array) -> Array:
    """The table with ``rows`` written at distinct ``ids``. Padding writes nothing."""
    # Each padding entry gets an out-of-range id of its own, so that unique_indices is true.
    ids = jnp.where(ids == PADDING, -1 - jnp.arange(ids.shape[0], dtype=ids.dtype), ids)
    table = jnp.asarray(table)
    return table.at[ids].set(
        rows.astype(table.dtype),
        mode="drop",
        unique_indices=True,
        wrap_negative_indices=False,
        out_sharding=meshes.explicit_sharding(table),
    )


def scatter_add(table: Array, ids: Array, rows: Array) -> Array:
    """The table with ``rows`` added at ``ids``, which may repeat. Padding adds nothing."""
    return table.at[ids].add(
        rows, mode="drop", wrap_negative_indices=False, out_sharding=meshes.explicit_sharding(table)
    )
