"""Noticing arithmetic on row ids.

``jax.tree.map`` hands a function the ids of ``SparseRows`` as if they were gradients. So a hash of
each id travels beside it, as one more leaf. Whatever moves ids about moves the hashes in the same
way, and whatever computes with ids makes the two disagree.
"""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import meshes
from gradtx.sparse.indexing import per_row

MESSAGE = (
    "SparseRows: something has done arithmetic on the row ids, as jax.tree.map, optax.tree, "
    "ravel_pytree and psum do. Add with `a + b`, scale with `rows * factor`, clip with a gradtx "
    "stage, and use gradtx.all_reduce in place of psum. To get SparseRows whole in jax.tree.map, "
    "pass is_leaf=lambda x: isinstance(x, gradtx.SparseRows)."
)


@jax.jit(inline=True)
def checksum_of(ids: Array) -> Array:
    """Each is below -2**30, so that ``abs`` and ``clip`` change it even where the id stays."""
    x = ids.astype(jnp.int32).astype(jnp.uint32) + np.uint32(0x9E3779B9)
    for factor in 0x85EBCA6B, 0xC2B2AE35:
        x = (x ^ (x >> 15)) * np.uint32(factor)
    return lax.bitcast_convert_type((x >> 2) | np.uint32(2**31), jnp.int32)


@jax.jit(inline=True)
def compare(ids: Array, values: Array, checksum: Any) -> tuple[Array, Array]:
    """Which ids are as they were made, and whether all the others can be ignored.

    They can if the whole entry is zero, as after ``zeros_like``, ``where(keep, x, 0)`` or ``pad``.
    """
    ids, values, checksum = meshes.varying_alike(ids, values, checksum)
    same = checksum.astype(jnp.int32) == checksum_of(ids)

    def are_blank() -> Array:
        kept = jnp.any((values != 0) & ~per_row(same, values.ndim))
        return jnp.all(same | ((ids == 0) & (checksum == 0))) & ~kept

    # A branch, so that the usual case does not read the values.
    return same, lax.cond(same.all(), same.all, are_blank) if values.size else same.all()
