"""Operations that stay finite where the obvious ones do not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax


def square(x: Array) -> Array:
    """The squared modulus."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def row_mean(x: Array) -> Array:
    """The mean of each row, with the rank kept. Each element of a vector is a row."""
    width = max(1, x.size // max(1, x.shape[0])) if x.ndim else 1
    return jnp.sum(x * (1 / width), axis=tuple(range(1, x.ndim)), keepdims=True)


@jax.custom_jvp
def root(x: Array) -> Array:
    """The square root, with a derivative of 0 at 0, where a zero gradient would give NaN."""
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = root(*primals)
    return value, tangents[0] * divide(0.5, value)


def divide(x: Any, y: Array) -> Array:
    """``x / y``, and 0 where ``y`` is 0, as it is for ``eps=0`` before any gradient."""
    return x / jnp.where(y == 0, jnp.inf, y)


def norm(x: Array, axis: Any = None) -> Array:
    """The L2 norm, with the rank kept. It is right where the squares would overflow or vanish."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), axis, keepdims=True, initial=0)
    info = jnp.finfo(largest.dtype)
    unit = jnp.clip(largest, float(info.tiny), 1 / float(info.tiny))
    return unit * root(jnp.sum(square(x / unit), axis, keepdims=True))


def rms(x: Array) -> Array:
    """The root of the mean square, with the rank kept."""
    return norm(x * max(x.size, 1) ** -0.5)


def shortened(x: Array, size: Array, limit: Any) -> Array:
    """``x`` scaled so that its ``size`` is at most ``limit``."""
    over = size > limit
    return x / jnp.where(over, size, 1) * jnp.where(over, limit, 1)
