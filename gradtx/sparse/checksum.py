"""Detecting accidental arithmetic on row ids.

``jax.tree.map`` passes the ids of ``SparseRows`` to a function as if they were gradients. To detect
that, ``SparseRows`` carries a hash of each id as one more leaf. Code that only moves data, such as
stacking or slicing, moves ids and hashes together. Arithmetic makes them disagree.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import meshes
from gradtx.sparse.indexing import per_row

MESSAGE = (
    "SparseRows: something has done arithmetic on the row ids, as jax.tree.map, optax.tree, "
    "ravel_pytree and psum do. Add with `a + b`, scale with `rows * factor`, clip with a gradtx "
    "stage, and use gradtx.all_reduce in place of psum. To make jax.tree.map treat SparseRows "
    "as one leaf, pass is_leaf=lambda x: isinstance(x, gradtx.SparseRows)."
)


@jax.jit(inline=True)
def checksum_of(ids: Array) -> Array:
    """Hashes each id.

    Every hash is below -2**30, so ``abs`` and ``clip`` change the hash even if they leave the id
    unchanged.
    """
    x = ids.astype(jnp.int32).astype(jnp.uint32) + np.uint32(0x9E3779B9)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        x = (x ^ (x >> 15)) * np.uint32(factor)
    return lax.bitcast_convert_type((x >> 2) | np.uint32(2**31), jnp.int32)


@jax.jit(inline=True)
def compare(ids: Array, values: Array, checksum: Array) -> tuple[Array, Array]:
    """Marks the ids that match their hashes, and returns whether the rows are safe to use.

    A mismatch is harmless if the id, its hash and its values are all zero, as they are after
    ``zeros_like``, ``where(keep, x, 0)`` or ``pad``.
    """
    ids, values, checksum = meshes.varying_alike(ids, values, checksum)
    same = checksum.astype(jnp.int32) == checksum_of(ids)

    def are_blank() -> Array:
        kept = jnp.any((values != 0) & ~per_row(same, values.ndim))
        return jnp.all(same | ((ids == 0) & (checksum == 0))) & ~kept

    # lax.cond avoids reading the values in the usual case, where every id is unchanged.
    return same, lax.cond(same.all(), same.all, are_blank) if values.size else same.all()
