"""Adding an update to a weight."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf.rounding import round_stochastically
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of


def moved(param: Any, update: Any, key: Array | None) -> Array:
    """The parameter plus an array or coalesced rows. With ``key``, it is rounded stochastically."""
    if not isinstance(update, SparseRows):
        return added(param, update, rounding_noise(key, dtypes.shape_of(param)))
    if key is None:
        return update + param
    rows = indexing.read_rows(param, update.indices, depth_of(update))
    new = added(rows, update.values, rounding_noise(key, rows.shape))
    return indexing.write_rows(param, update.indices, new, depth_of(update))


def added(param: Any, update: Any, noise: Array | None) -> Array:
    """The sum, taken in float32 or wider and rounded once to the parameter's dtype."""
    stored = dtypes.dtype_of(param)
    total = _sum(param, update, dtypes.wide(stored, dtypes.dtype_of(update)))
    return total.astype(stored) if noise is None else round_stochastically(total, noise, stored)


def rounding_noise(key: Array | None, shape: tuple[int, ...]) -> Array | None:
    return None if key is None else jax.random.bits(key, shape, jnp.uint32) >> 16


@jax.jit(static_argnums=2, inline=True)
def _sum(param: Any, update: Any, dtype: Any) -> Array:
    return jnp.asarray(param, dtype) + jnp.asarray(update, dtype)
