"""Keeping squared gradients, and their sums, from overflowing."""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base.aliases import DType


def square_limit(dtype: DType) -> float:
    """Returns the largest magnitude of which a few squares can be summed: 4.6e18 in float32."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 2)


@jax.jit(inline=True)
def clip_for_squaring(x: Array) -> Array:
    """Clips finite values to ``square_limit``. Infinities become NaN, so they are not hidden."""
    if jnp.iscomplexobj(x):
        return lax.complex(clip_for_squaring(x.real), clip_for_squaring(x.imag))
    limit = np.asarray(square_limit(x.dtype), x.dtype)
    return lax.clamp(-limit, x, limit) + (x - x)


def saturated(total: Array) -> Array:
    """Caps a sum of squares that never decays, such as Adagrad's, so that it stays finite."""
    return jnp.minimum(total, float(jnp.finfo(total.dtype).max) / 2)
