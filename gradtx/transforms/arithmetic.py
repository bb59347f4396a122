"""Operations that stay finite where the obvious ones do not."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array


def square(x: Array) -> Array:
    """The squared modulus."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def row_mean(x: Array) -> Array:
    """The mean of each row, with the rank kept. Each element of a vector is a row."""
    width = max(1, x.size // max(1, x.shape[0])) if x.ndim else 1
    return jnp.sum(x, axis=tuple(range(1, x.ndim)), keepdims=True) / width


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
