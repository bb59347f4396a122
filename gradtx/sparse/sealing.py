"""Keeping tree code from doing arithmetic on row ids.

``jax.tree.map`` and ``jax.tree.leaves`` hand the ids of ``SparseRows`` to code that takes them for
gradients. So the ids that users get are *sealed* in an array of a PRNG key dtype. JAX refuses
arithmetic on such an array while it traces, and lets it be stacked, selected, zeroed and moved.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, jax_internals
from gradtx.sparse.indexing import id_dtype

# JAX prints the dtype's name when it refuses an operation, so the name gives the way out.
_KEY_TYPE = jax_internals.opaque_key_type(
    "ids of SparseRows: use a + b, rows * factor, gradtx.global_norm, gradtx.all_reduce or is_leaf"
)


def is_sealed(ids: object) -> bool:
    return dtypes.is_kind(ids, jax.dtypes.prng_key)


@jax.jit(static_argnums=1, inline=True)
def seal(ids: Array, num_rows: int) -> Array:
    """Stores ``id + 1`` as two 32-bit words, so that ``zeros_like`` gives padding."""
    dtype = id_dtype(num_rows)
    own, wanted = np.iinfo(ids.dtype), np.iinfo(dtype)
    # Clipping keeps an id that is too wide outside the table.
    low, high = (ids.dtype.type(x) for x in (max(own.min, wanted.min), min(own.max, wanted.max)))
    ids = jnp.clip(ids, low, high).astype(dtype) + 1
    upper = ids >> 32 if dtype == np.int64 else jnp.zeros_like(ids)
    words = jnp.stack([ids, upper], -1).astype(jnp.uint32)
    return jax.random.wrap_key_data(words, impl=_KEY_TYPE)


def unseal(sealed: Any, num_rows: int) -> Any:
    if isinstance(sealed, jax.ShapeDtypeStruct):
        return jax.ShapeDtypeStruct(sealed.shape, id_dtype(num_rows))
    return _unseal(sealed, id_dtype(num_rows))


@jax.jit(static_argnums=1, inline=True)
def _unseal(sealed: Array, dtype: np.dtype) -> Array:
    words = jax.random.key_data(sealed).astype(dtype)
    return (words[..., 0] | (words[..., 1] << 32) if dtype == np.int64 else words[..., 0]) - 1
