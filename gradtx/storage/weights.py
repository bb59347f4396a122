"""Adding an update to a parameter, with a single rounding.

A *narrow* parameter, one of fewer than 32 bits, is rounded stochastically. Its noise is a hash of
each element's index and of a *seed*, a ``uint32`` that must differ from step to step.
"""

import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType
from gradtx.base.paths import Path, join
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of
from gradtx.storage.rounding import element_index, hashed_noise, nearest, round_stochastically

_ODD = np.uint32(0x2C1B3C6D)


def add_update(
    param: Any, update: ArrayLike | SparseRows, seed: Array | None, table_ids: Array | None = None
) -> Array:
    """Adds a dense update or coalesced rows to ``param``.

    With no seed, the bits of each weight and of its update are that element's seed. If ``param``
    is one device's shard, ``table_ids`` are the rows' ids in the whole table.
    """
    if not dtypes.is_narrow(param):
        return update + param if isinstance(update, SparseRows) else added(param, update)
    if not isinstance(update, SparseRows):
        return _added_to_narrow(param, update, seed, None)
    ids, depth = update.indices, depth_of(update)
    old = indexing.read_rows(param, ids, depth)
    new = _added_to_narrow(old, update.values, seed, ids if table_ids is None else table_ids)
    return indexing.write_rows(param, ids, new, depth)


def added(
    param: ArrayLike, update: ArrayLike, seed: Array | None = None, index: Array | None = None
) -> Array:
    """Adds in float32 or wider, and rounds once: stochastically if there is a seed."""
    stored = dtypes.dtype_of(param)
    total = _sum(param, update, dtypes.wide(stored, dtypes.dtype_of(update)))
    if seed is None or index is None:
        return total.astype(stored)
    return round_stochastically(total, hashed_noise(seed, index), stored)


@jax.jit(static_argnums=1, inline=True)
def rounded(weights: Array, dtype: DType, seed: Array, ids: Array | None) -> Array:
    """Rounds a whole leaf, or its rows at ``ids``, as ``add_update`` does with that seed."""
    noise = hashed_noise(seed, element_index(weights.shape, ids))
    return round_stochastically(weights, noise, dtype)


def followed(master: Array, param: Array) -> Array:
    """Returns a master copy in which each weight that the user has changed is the user's."""
    edited = param.astype(master.dtype)
    return jnp.where(nearest(master, param.dtype) == edited, master, edited)


@jax.jit(inline=True)
def _added_to_narrow(param: Array, update: Array, seed: Array | None, ids: Array | None) -> Array:
    if seed is None:
        seed = _bits(update) + _bits(param)
        # These updates are not gradtx's, and so may be the same in each step. A weight that stays
        # put would then get the same noise for ever, unless the noise depends on the others.
        if dtypes.is_narrow(update) or jax.typeof(update).weak_type:
            seed += jnp.sum(_bits(param) >> 13, dtype=jnp.uint32) * _ODD
    return added(param, update, seed, element_index(param.shape, ids))


def _bits(x: Array) -> Array:
    return lax.bitcast_convert_type(lax.stop_gradient(x).astype(jnp.float32), jnp.uint32)


@jax.jit(static_argnums=2, inline=True)
def _sum(param: ArrayLike, update: ArrayLike, dtype: DType) -> Array:
    return jnp.asarray(param, dtype) + jnp.asarray(update, dtype)


def leaf_seed(seed: Array | None, param: object, path: Path) -> Array | None:
    if seed is None or not dtypes.is_narrow(param):
        return None
    return seed + np.uint32(zlib.crc32(join(path).encode()))
