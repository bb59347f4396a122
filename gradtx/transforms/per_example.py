"""Clipping each example's gradient."""

from collections.abc import Mapping

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, Updates
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Leaves, Path, quote
from gradtx.rule.arithmetic import norm
from gradtx.sparse.rows import SparseRows


def per_example_global_norm_clip(grads: Updates, l2_norm_clip: ArrayLike) -> tuple[Updates, Array]:
    """Clips each example's gradient to an L2 norm, and sums over the examples.

    This bounds the influence of any one example, as differentially private SGD requires. An
    example's norm is taken over all the arrays together. An example whose norm is infinite or NaN
    counts as clipped, and adds nothing.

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
    return clipped_sums(grads, l2_norm_clip, {})


def clipped_sums(
    grads: Updates, l2_norm_clip: ArrayLike, split: Mapping[Path, MeshAxes]
) -> tuple[Updates, Array]:
    """Does that work for leaves that may be ``split`` over mesh axes."""
    leaves = Leaves(grads)
    given = {path: x for path, x in leaves.items() if x is not None}
    sizes = [dtypes.shape_of(x)[:1] for x in given.values()]
    for (path, grad), size in zip(given.items(), sizes, strict=True):
        if isinstance(grad, SparseRows) or not size or size != sizes[0]:
            raise ValueError(
                "per-example gradients must be arrays that share a leading batch axis, but "
                f"{quote(path)} has shape {dtypes.shape_of(grad)}. Make them with jax.vmap."
            )

    with jax.numpy_dtype_promotion("standard"):
        wide = {path: jnp.asarray(x, dtypes.wide(dtypes.dtype_of(x))) for path, x in given.items()}
        leaf_norms = [
            norm(x, tuple(range(1, x.ndim)), split.get(path, ())).ravel()
            for path, x in wide.items()
        ]
        norms = norm(jnp.stack(leaf_norms), 0)[0]
        finite = jnp.isfinite(norms)
        fits = finite & (norms <= l2_norm_clip)
        factors = jnp.where(fits, 1, l2_norm_clip) / jnp.where(fits, 1, norms)

        def summed(x: Array) -> Array:
            factor, keeps = (jnp.expand_dims(a, range(1, x.ndim)) for a in (factors, finite))
            return jnp.sum(jnp.where(keeps, factor * x, 0), 0, x.dtype)

        return leaves.rebuild({path: summed(x) for path, x in wide.items()}), jnp.sum(~fits)
