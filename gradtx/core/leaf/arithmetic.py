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


@jax.jit(inline=True)
def divide(x: Any, y: Array) -> Array:
    """``x / y``, and 0 where ``y`` is 0, as it is for ``eps=0`` before any gradient."""
    return x / jnp.where(y == 0, jnp.inf, y)


def polar(x: Array, axis: Any = None) -> tuple[Array, Array]:
    """The L2 norm, with the rank kept, and ``x`` over it. The squares may overflow or vanish."""
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), axis, keepdims=True, initial=0)
    tiny = float(jnp.finfo(largest.dtype).tiny)
    unit = jnp.clip(largest, tiny, 1 / tiny)
    size = root(jnp.sum(square(x / unit), axis, keepdims=True))
    return unit * size, divide(x / unit, size)


def norm(x: Array, axis: Any = None) -> Array:
    return polar(x, axis)[0]


def normalized(x: Array, axis: Any = None, at_least: Any = 0.0, eps: Any = 0.0) -> Array:
    """``x / (max(norm, at_least) + eps)``, even where the norm is beyond the dtype's range."""
    size, direction = polar(x, axis)
    return jnp.where(jnp.isinf(size), direction, divide(x, jnp.maximum(size, at_least) + eps))


def shortened(x: Array, limit: Any, axis: Any = None) -> Array:
    """``x`` scaled so that its norm is at most ``limit``."""
    size, direction = polar(x, axis)
    return jnp.where(size > limit, direction * jnp.where(size > limit, limit, 0), x)
