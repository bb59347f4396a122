"""Clipping each example's gradient."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.leaf.arithmetic import norm
from gradtx.paths import Leaves, quote
from gradtx.sparse.rows import SparseRows


def per_example_global_norm_clip(grads: PyTree, l2_norm_clip: Any) -> tuple[PyTree, Array]:
    """The sum of the examples' gradients, each clipped to this L2 norm, and how many were clipped.

    Each leaf has a first axis for the example. The sums are float32 or wider.

    >>> print(*per_example_global_norm_clip(jnp.array([0.5, 30.0]), 1.0))
    1.5 1
    """
    given = {path: x for path, x in Leaves(grads).items() if x is not None}
    sizes = [dtypes.shape_of(x)[:1] for x in given.values()]
    for (path, grad), size in zip(given.items(), sizes, strict=True):
        if isinstance(grad, SparseRows) or not size or size != sizes[0]:
            raise ValueError(
                "per-example gradients must be arrays with one first axis for the example, but "
                f"{quote(path)} has shape {dtypes.shape_of(grad)}. Make them with jax.vmap."
            )

    def spread(numbers: Array, grad: Array) -> Array:
        return numbers.reshape(-1, *[1] * (grad.ndim - 1))

    with jax.numpy_dtype_promotion("standard"):
        wide = jax.tree.map(lambda x: jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x))), grads)
        of_leaves = [norm(x, tuple(range(1, x.ndim))).ravel() for x in jax.tree.leaves(wide)]
        norms = norm(jnp.stack(of_leaves), 0)[0]
        clipped = norms > l2_norm_clip
        factors = jnp.where(clipped, l2_norm_clip, 1) / jnp.where(clipped, norms, 1)
        sums = jax.tree.map(lambda x: jnp.sum(spread(factors, x) * x, 0, x.dtype), wide)
    return sums, jnp.sum(clipped)
