"""Row ids, and reading and writing a table through them.

Past ``clean_ids``, an id is either a row of the table or ``PADDING``. A row is what the first
``depth`` axes select: one axis for a table, and two for a stack of tables, whose ids count through
one table after another.
"""

import math
from collections.abc import Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes, meshes

Shape: TypeAlias = tuple[int, ...]

PADDING = -1


def is_stack(shape: Sequence[int]) -> bool:
    """Whether it may be ``[fields, vocabulary, width]``, and not ``[vocabulary, heads, width]``."""
    return len(shape) > 2 and is_more(shape[1], shape[0])


def is_tall_stack(shape: Sequence[int]) -> bool:
    """``is_stack``, for tables that have more rows than columns. Few other weights look so."""
    return is_stack(shape) and is_more(shape[1], math.prod(shape[2:]))


def usual_depth(shape: Sequence[int]) -> int:
    """For a leaf of which only the shape is known."""
    return 2 if is_stack(shape) else 1


def is_more(a: Any, b: Any) -> bool:
    """``a > b``, and false for the symbolic sizes of ``jax.export``."""
    return isinstance(a, int) and isinstance(b, int) and a > b


def id_dtype(num_rows: int) -> np.dtype:
    if num_rows <= np.iinfo(np.int32).max:
        return np.dtype(np.int32)
    if jax.dtypes.canonicalize_dtype(np.int64) != np.int64:
        raise ValueError(
            f"a table of {num_rows:,} rows needs 64-bit ids. "
            "Call jax.config.update('jax_enable_x64', True) first."
        )
    return np.dtype(np.int64)


def as_ids(ids: Any) -> Any:
    """As an array. ``jnp.asarray`` would narrow NumPy's 64-bit ids before they are checked."""
    from_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ids))
    ids = jnp.asarray(ids) if from_jax else np.asarray(ids)
    return ids if ids.size else ids.astype(np.int32)


def is_known(x: Any) -> bool:
    """Whether this process can read its values now."""
    return not isinstance(x, jax.core.Tracer) and getattr(x, "is_fully_addressable", True)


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


def unravelled(ids: Array, sizes: Sequence[int]) -> list[Array]:
    """Each id's position along each of these axes. That of padding is negative along the first."""
    positions = []
    for size in reversed(sizes[1:]):
        ids, position = jnp.divmod(ids, size)
        positions.append(position)
    return [ids, *reversed(positions)]


def ravelled(positions: Sequence[Array], sizes: Sequence[int]) -> Array:
    """The ids at these positions, and padding where one of them is outside its axis."""
    first, *others = map(clean_ids, positions, sizes)
    ids = first.astype(id_dtype(math.prod(sizes)))
    for position, size in zip(others, sizes[1:], strict=True):
        known = (ids != PADDING) & (position != PADDING)
        ids = jnp.where(known, ids * size + position.astype(ids.dtype), PADDING)
    return ids


def subdivided(ids: Array, parts: int, num_rows: int) -> Array:
    """The ids of the parts of these rows, where each of ``num_rows`` is cut into so many."""
    positions = jnp.broadcast_arrays(ids[:, None], jnp.arange(parts, dtype=jnp.int32)[None])
    return ravelled(positions, (num_rows, parts)).ravel()


def read_rows(table: Any, ids: Array, depth: int = 1) -> Array:
    """``gather`` for coalesced ids. As many as the table has rows are each in their own place."""
    whole = depth == 1 and len(ids) >= len(table)
    return jnp.asarray(table) if whole else gather(table, ids, depth)


def write_rows(table: Any, ids: Array, rows: Array, depth: int = 1) -> Array:
    """The table with ``rows`` written at coalesced ids. Padding writes nothing."""
    rows = rows.astype(dtypes.dtype_of(table))
    if depth == 1 and len(ids) == len(table):
        return jnp.where(per_row(ids != PADDING, rows.ndim), rows, table)
    return set_rows(table, ids, rows, depth)


def set_rows(table: Any, ids: Array, rows: Array, depth: int = 1) -> Array:
    """The table with ``rows`` written at distinct ids, in any order."""
    return _at_distinct(table, ids, depth).set(rows, **_scatter_options(table, unique=True))


def add_rows(table: Any, ids: Array, rows: Array, depth: int = 1) -> Array:
    """The table with ``rows`` added at coalesced ids. Padding adds nothing."""
    if depth == 1 and len(ids) == len(table):
        return jnp.where(per_row(ids != PADDING, rows.ndim), table + rows, table)
    return _at_distinct(table, ids, depth).add(rows, **_scatter_options(table, unique=True))


def gather(table: Any, ids: Array, depth: int = 1) -> Array:
    """The rows at ``ids``. Padding reads a row of the table too."""
    own = meshes.explicit_sharding(table)
    table = jnp.asarray(table)
    rows = table.at[*unravelled(ids, table.shape[:depth])]
    return rows.get(
        mode="clip", wrap_negative_indices=False, out_sharding=own and meshes.everywhere(own)
    )


def scatter_add(table: Array, ids: Array, rows: Array) -> Array:
    """The table with ``rows`` added at ``ids``, which may repeat. Only a CPU keeps their order."""
    return table.at[ids].add(rows, **_scatter_options(table, unique=False))


def _at_distinct(table: Any, ids: Array, depth: int) -> Any:
    # Each padding entry gets an out-of-range id of its own, so that unique_indices is true.
    ids = jnp.where(ids == PADDING, -1 - jnp.arange(ids.shape[0], dtype=ids.dtype), ids)
    table = jnp.asarray(table)
    return table.at[*unravelled(ids, table.shape[:depth])]


def _scatter_options(table: Any, *, unique: bool) -> dict[str, Any]:
    return {
        "mode": "drop",
        "unique_indices": unique,
        "wrap_negative_indices": False,
        "out_sharding": meshes.explicit_sharding(table),
    }
