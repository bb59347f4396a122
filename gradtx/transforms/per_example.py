"""Clipping each example's gradient."""

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import ArrayLike, Updates
from gradtx.core.leaf.arithmetic import norm
from gradtx.paths import Leaves, quote
from gradtx.sparse.rows import SparseRows


def per_example_global_norm_clip(grads: Updates, l2_norm_clip: ArrayLike) -> tuple[Updates, Array]:
    """Clips each example's gradient to an L2 norm, and sums over the examples.

    This bounds the influence of any one example, as differentially private SGD requires. An
    example's norm is taken over all the arrays together.

    Paper: Abadi et al., 2016, https://arxiv.org/abs/1607.00133

    Args:
        grads: A pytree of arrays whose first axis is the example, as ``jax.vmap`` of ``jax.grad``
            returns.
        l2_norm_clip: The largest norm allowed for one example's gradient.

    Returns:
        The sum of the clipped gradients, in float32 or wider, and the number of examples that were
        clipped.

    Raises:
        ValueError: If a leaf is ``SparseRows`` or a scalar, or the first axes differ in length.

    Examples:
        The first example is within the limit, and the second is scaled to ``[0.6, 0.8]``.

        >>> import jax.numpy as jnp, gradtx
        >>> grads = jnp.array([[0.1, 0.1], [30.0, 40.0]])
        >>> total, num_clipped = gradtx.per_example_global_norm_clip(grads, 1.0)
        >>> print(jnp.array_str(total, precision=2), num_clipped)
        [0.7 0.9] 1
    """
    given = {path: x for path, x in Leaves(grads).items() if x is not None}
    sizes = [dtypes.shape_of(x)[:1] for x in given.values()]
    for (path, grad), size in zip(given.items(), sizes, strict=True):
        if isinstance(grad, SparseRows) or not size or size != sizes[0]:
            raise ValueError(
                "per-example gradients must be arrays that share a leading batch axis, but "
                f"{quote(path)} has shape {dtypes.shape_of(grad)}. Make them with jax.vmap."
            )

    def per_example(factors: Array, grad: Array) -> Array:
        return factors.reshape(-1, *[1] * (grad.ndim - 1))

    with jax.numpy_dtype_promotion("standard"):
        wide = jax.tree.map(lambda x: jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x))), grads)
        leaf_norms = [norm(x, tuple(range(1, x.ndim))).ravel() for x in jax.tree.leaves(wide)]
        norms = norm(jnp.stack(leaf_norms), 0)[0]
        fits = norms <= l2_norm_clip  # False for a NaN, so that no example passes unclipped.
        factors = jnp.where(fits, 1, l2_norm_clip) / jnp.where(fits, 1, norms)
        sums = jax.tree.map(lambda x: jnp.sum(per_example(factors, x) * x, 0, x.dtype), wide)
    return sums, jnp.sum(norms > l2_norm_clip)
