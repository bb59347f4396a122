"""Adding an update to a parameter, with a single rounding."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import ArrayLike, DType
from gradtx.core.leaf.rounding import round_stochastically
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of


def add_update(param: Any, update: ArrayLike | SparseRows, key: Array | None) -> Array:
    """Adds a dense update or coalesced rows to ``param``. ``key`` makes the rounding stochastic."""
    if not isinstance(update, SparseRows):
        return added(param, update, rounding_noise(key, dtypes.shape_of(param)))
    if key is None:
        return update + param
    rows = indexing.read_rows(param, update.indices, depth_of(update))
    new = added(rows, update.values, rounding_noise(key, rows.shape))
    return indexing.write_rows(param, update.indices, new, depth_of(update))


def added(param: ArrayLike, update: ArrayLike, noise: Array | None) -> Array:
    """Adds in float32 or wider, and rounds once to the parameter's dtype.

    With ``noise`` the rounding is stochastic. Otherwise it is to the nearest value.
    """
    stored = dtypes.dtype_of(param)
    total = _sum(param, update, dtypes.wide(stored, dtypes.dtype_of(update)))
    return total.astype(stored) if noise is None else round_stochastically(total, noise, stored)


def rounding_noise(key: Array | None, shape: tuple[int, ...]) -> Array | None:
    """Draws 16 random bits for each element, or returns ``None`` if there is no key."""
    return None if key is None else jax.random.bits(key, shape, jnp.uint32) >> 16


@jax.jit(static_argnums=2, inline=True)
def _sum(param: ArrayLike, update: ArrayLike, dtype: DType) -> Array:
    return jnp.asarray(param, dtype) + jnp.asarray(update, dtype)
