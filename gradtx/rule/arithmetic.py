"""Squares, roots, divisions and norms that stay finite where the plain ``jnp`` ones do not."""

from typing import TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import meshes
from gradtx.base.aliases import ArrayLike, DType
from gradtx.base.meshes import MeshAxes

Axes: TypeAlias = int | tuple[int, ...] | None


def square(x: Array) -> Array:
    """Returns ``abs(x)**2``, which is real for complex ``x`` too."""
    return jnp.square(x.real) + jnp.square(x.imag) if jnp.iscomplexobj(x) else jnp.square(x)


def row_mean(x: Array) -> Array:
    """Averages over all axes but the first, with ``keepdims``. A vector comes back unchanged."""
    width = max(1, x.size // max(1, x.shape[0])) if x.ndim else 1
    return jnp.sum(x * (1 / width), axis=tuple(range(1, x.ndim)), keepdims=True)


@jax.custom_jvp
def root(x: Array) -> Array:
    """Takes the square root. Its derivative at 0 is 0, so a zero gradient does not give NaN."""
    return jnp.sqrt(x)


@root.defjvp
def _root_jvp(primals: tuple[Array], tangents: tuple[Array]) -> tuple[Array, Array]:
    value = root(*primals)
    return value, tangents[0] * divide(0.5, value)


@jax.jit(inline=True)
def divide(x: ArrayLike, y: Array) -> Array:
    """Returns ``x / y``, or 0 where ``y`` is 0, as happens with ``eps=0`` before any gradient."""
    return jnp.divide(x, jnp.where(y == 0, jnp.inf, y))


def norm_and_direction(x: Array, axis: Axes = None, over: MeshAxes = ()) -> tuple[Array, Array]:
    """Returns the L2 norm, with ``keepdims``, and the unit vector ``x / norm``.

    Both are right even if the squares of ``x`` would overflow or underflow. ``over`` names the
    mesh axes that split the elements of each norm.
    """
    largest = jnp.max(jnp.abs(lax.stop_gradient(x)), axis, keepdims=True, initial=0)
    tiny = float(jnp.finfo(largest.dtype).tiny)
    unit = jnp.clip(meshes.device_max(largest, over), tiny, 1 / tiny)
    size = root(meshes.device_sum(jnp.sum(square(x / unit), axis, keepdims=True), over))
    return unit * size, divide(x / unit, size)


def norm(x: Array, axis: Axes = None, over: MeshAxes = ()) -> Array:
    return norm_and_direction(x, axis, over)[0]


def normalized(
    x: Array,
    axis: Axes = None,
    at_least: ArrayLike = 0.0,
    eps: ArrayLike = 0.0,
    over: MeshAxes = (),
) -> Array:
    """Returns ``x / (max(norm, at_least) + eps)``, even if the norm overflows the dtype."""
    size, direction = norm_and_direction(x, axis, over)
    return jnp.where(jnp.isinf(size), direction, divide(x, jnp.maximum(size, at_least) + eps))


def clip_norm(x: Array, limit: ArrayLike, axis: Axes = None, over: MeshAxes = ()) -> Array:
    """Clips ``x`` by its L2 norm: scales it down so that the norm is at most ``limit``.

    A NaN spreads to all the elements that share its norm. They would otherwise pass unclipped.
    """
    size, direction = norm_and_direction(x, axis, over)
    fits = size <= limit
    return jnp.where(fits, x, direction * jnp.where(fits, 0, limit))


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
