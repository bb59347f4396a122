"""Keeping squares, and their sums, finite."""

from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax


def square_limit(dtype: Any) -> float:
    """The size of which a few squares still fit: 4.6e18 in float32."""
    return 2.0 ** (jnp.finfo(dtype).maxexp // 2 - 2)


@jax.jit(inline=True)
def squarable(x: Array) -> Array:
    """Finite values are held to ``square_limit``. The others become NaN, so that they show."""
    if jnp.iscomplexobj(x):
        return lax.complex(squarable(x.real), squarable(x.imag))
    limit = np.asarray(square_limit(x.dtype), x.dtype)
    return lax.clamp(-limit, x, limit) + (x - x)


def saturated(total: Array) -> Array:
    """For a sum of squares that never decays."""
    return jnp.minimum(total, float(jnp.finfo(total.dtype).max) / 2)
