"""Row ids, and reading and writing a table's rows by id.

These terms are used throughout ``gradtx.sparse``:

- A clean id is either a row of the table or ``PADDING``. ``clean_ids`` makes ids clean.
- The depth is the number of leading axes that an id indexes: 1 for a table, and 2 for tables
  stacked as ``[fields, vocabulary, width]``, whose rows are numbered one table after another.
- Coalesced ids are clean and have no duplicates except padding. If there are as many of them as
  the table has rows, entry ``i`` is either ``i`` or padding, so no gather or scatter is needed.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike
from gradtx.base.jax_internals import Tracer

Shape: TypeAlias = tuple[int, ...]

AnyArray: TypeAlias = Array | np.ndarray

ArrayOrList = TypeAliasType("ArrayOrList", ArrayLike | Sequence[object])
"""An array, a number, or nested lists of them."""

PADDING = -1


def guess_depth(shape: Sequence[int]) -> int:
    """Guesses 2 for ``[fields, vocabulary, width]``, and 1 for ``[vocabulary, heads, width]``."""
    return 2 if len(shape) > 2 and is_known_greater(shape[1], shape[0]) else 1


def tracked_depth(shape: Sequence[int]) -> int:
    """Returns the depth of a leaf's timestamps and buffered ids, as the state stores them.

    It is ``guess_depth`` only for tables with more rows than columns. Other weights of rank 3 give
    the same results at depth 1, with a smaller state.
    """
    is_tall = len(shape) > 2 and is_known_greater(shape[1], math.prod(shape[2:]))
    return guess_depth(shape) if is_tall else 1


def is_known_greater(a: object, b: object) -> bool:
    """Returns ``a > b``, or false if either is a symbolic size from ``jax.export``."""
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


def as_ids(ids: ArrayOrList) -> AnyArray:
    """Converts ids to an array.

    Ids that are not JAX arrays stay in NumPy, because ``jnp.asarray`` would truncate 64-bit ids
    before their range is checked.
    """
    from_jax = any(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(ids))
    array = jnp.asarray(ids) if from_jax else np.asarray(ids)
    return array if array.size else array.astype(np.int32)


def check_fits_32_bits(arguments: tuple[Sequence[Any], Mapping[str, Any]], caller: str) -> None:
    """Refuses a NumPy integer in ``(args, kwargs)`` that JAX would silently cut to 32 bits."""
    for position, leaf in enumerate(jax.tree.leaves(arguments)):
        if not isinstance(leaf, np.ndarray | np.generic) or leaf.dtype.kind not in "iu":
            continue
        if (kept := jax.dtypes.canonicalize_dtype(leaf.dtype)) == leaf.dtype or not leaf.size:
            continue
        limits = np.iinfo(kept)
        for value in (x for x in (leaf.min(), leaf.max()) if not limits.min <= x <= limits.max):
            group, name, *inside = jax.tree.leaves_with_path(arguments)[position][0]
            place = name.key if group.idx else f"batch{name}"
            raise ValueError(
                f"{caller}: {place}{jax.tree_util.keystr(tuple(inside))} holds {value}, which JAX "
                "would cut to 32 bits. As an id, it would then name another row.\n"
                "  Map ids into the table first, as in ids % num_rows. If the array holds no ids, "
                "drop it from the batch, or cast it yourself."
            )


def is_concrete(x: object) -> bool:
    """Returns whether this process can read the values: ``x`` is neither traced nor remote."""
    return not isinstance(x, Tracer) and getattr(x, "is_fully_addressable", True)


def in_table(ids: AnyArray, num_rows: int) -> AnyArray:
    """Marks the ids that name a row of the table.

    The comparison uses the ids' own dtype. After a cast to int32, 2**32 + 1 would pass as row 1.
    """
    if num_rows == 0:
        return ids != ids
    last = ids.dtype.type(min(num_rows - 1, np.iinfo(ids.dtype).max))
    return (ids >= 0) & (ids <= last)


def is_out_of_range(ids: AnyArray, num_rows: int) -> AnyArray:
    """Marks the ids that are neither a row nor padding."""
    outside = ~in_table(ids, num_rows)
    return outside & (ids != PADDING) if ids.dtype.kind == "i" else outside


def clean_ids(ids: Array, num_rows: int) -> Array:
    """Turns every id outside the table into padding."""
    return jnp.where(in_table(ids, num_rows), ids.astype(id_dtype(num_rows)), PADDING)


def per_row(vector: Array, ndim: int) -> Array:
    """Appends axes of size 1, so that one number per row broadcasts against rank ``ndim``."""
    return vector.reshape(vector.shape + (1,) * (ndim - vector.ndim))


def zero_padding(ids: Array, values: Array) -> Array:
    return jnp.where(per_row(ids != PADDING, values.ndim), values, jnp.zeros((), values.dtype))


def unravel_ids(ids: Array, sizes: Sequence[int]) -> list[Array]:
    """Splits ids into one index per axis. Padding gets a negative index on the first axis."""
    positions = []
    for size in reversed(sizes[1:]):
        ids, position = jnp.divmod(ids, size)
        positions.append(position)
    return [ids, *reversed(positions)]


def ravel_ids(positions: Sequence[Array], sizes: Sequence[int]) -> Array:
    """Combines one index per axis into ids. An index outside its axis gives padding."""
    first, *others = map(clean_ids, positions, sizes)
    ids = first.astype(id_dtype(math.prod(sizes)))
    for position, size in zip(others, sizes[1:], strict=True):
        known = (ids != PADDING) & (position != PADDING)
        ids = jnp.where(known, ids * size + position.astype(ids.dtype), PADDING)
    return ids


def subdivide_ids(ids: Array, parts: int, num_rows: int) -> Array:
    """Returns the ids that these rows have once each row is split into ``parts`` shorter rows."""
    positions = jnp.broadcast_arrays(ids[:, None], jnp.arange(parts, dtype=jnp.int32)[None])
    return ravel_ids(positions, (num_rows, parts)).ravel()


def read_rows(table: AnyArray, ids: Array, depth: int = 1) -> Array:
    """Returns the rows at coalesced ids, with no gather if the ids cover the whole table."""
    whole = depth == 1 and len(ids) >= len(table)
    return jnp.asarray(table) if whole else gather(table, ids, depth)


def write_rows(table: AnyArray, ids: Array, rows: Array, depth: int = 1) -> Array:
    """Returns the table with ``rows`` written at coalesced ids. Padding writes nothing."""
    rows = rows.astype(dtypes.dtype_of(table))
    if depth == 1 and len(ids) == len(table):
        return jnp.where(per_row(ids != PADDING, rows.ndim), rows, table)
    return set_rows(table, ids, rows, depth)


def set_rows(table: AnyArray, ids: Array, rows: Array, depth: int = 1) -> Array:
    """Returns the table with ``rows`` written at distinct ids, which may be in any order."""
    return _at_distinct(table, ids, depth).set(rows, **_scatter_options(table, unique=True))


def add_rows(table: AnyArray, ids: Array, rows: Array, depth: int = 1) -> Array:
    """Returns the table with ``rows`` added at coalesced ids. Padding adds nothing."""
    if depth == 1 and len(ids) == len(table):
        return jnp.where(per_row(ids != PADDING, rows.ndim), table + rows, table)
    return _at_distinct(table, ids, depth).add(rows, **_scatter_options(table, unique=True))


def gather(table: AnyArray, ids: Array, depth: int = 1) -> Array:
    """Returns the rows at ``ids``. Padding reads a real row, which the caller must ignore."""
    own = meshes.explicit_sharding(table)
    table = jnp.asarray(table)
    rows = table.at[*unravel_ids(ids, table.shape[:depth])]
    return rows.get(
        mode="clip",
        wrap_negative_indices=False,
        out_sharding=own and meshes.replicated_sharding(own),
    )


def scatter_add(table: Array, ids: Array, rows: Array) -> Array:
    """Returns the table with ``rows`` added at ``ids``, which may repeat.

    Only the CPU adds duplicates in a fixed order.
    """
    return table.at[ids].add(rows, **_scatter_options(table, unique=False))


def _at_distinct(table: AnyArray, ids: Array, depth: int) -> Any:
    # Each padding entry gets a different out-of-range id, so that unique_indices=True holds.
    ids = jnp.where(ids == PADDING, -1 - jnp.arange(ids.shape[0], dtype=ids.dtype), ids)
    table = jnp.asarray(table)
    return table.at[*unravel_ids(ids, table.shape[:depth])]


def _scatter_options(table: AnyArray, *, unique: bool) -> dict[str, Any]:
    return {
        "mode": "drop",
        "unique_indices": unique,
        "wrap_negative_indices": False,
        "out_sharding": meshes.explicit_sharding(table),
    }
