"""Stochastic rounding, which lets changes below a dtype's resolution add up on average.

``noise`` is always ``uint32`` with 16 random bits, one entry for each element.
"""

import functools
import zlib
from collections.abc import Sequence

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base.aliases import ArrayLike, DType

_GOLDEN_RATIO = np.uint32(0x9E3779B9)


def seed_of(name: str, count: Array, leaf_index: ArrayLike) -> Array:
    """Derives a seed from a slot's name and a leaf's step count and index, with no PRNG key."""
    of_leaf = _hash(jnp.asarray(leaf_index, jnp.uint32) + np.uint32(zlib.crc32(name.encode())))
    return _hash(count.astype(jnp.uint32) * _GOLDEN_RATIO + of_leaf)


def hashed_noise(seed: Array, index: Array) -> Array:
    """Hashes the seed with each element's ``uint32`` index in its whole array.

    A row therefore gets the same noise on every replica, and in a sparse update as in a dense one.
    """
    return _hash(index * _GOLDEN_RATIO + seed) >> 16


def element_index(shape: Sequence[int], ids: Array | None) -> Array:
    """Returns each element's index in the flattened table. With ``ids``, row n is ``ids[n]``."""
    index = jnp.zeros((1,) * len(shape), jnp.uint32)
    for axis, size in enumerate(shape):
        along = jnp.arange(size, dtype=jnp.uint32) if axis or ids is None else ids
        others = [other for other in range(len(shape)) if other != axis]
        stride = np.uint32(size % 2**32) if isinstance(size, int) else jnp.asarray(size, jnp.uint32)
        index = index * stride + jnp.expand_dims(along.astype(jnp.uint32), others)
    return index


@functools.partial(jax.custom_jvp, nondiff_argnums=(1,))
def nearest(x: Array, dtype: DType) -> Array:
    """Rounds float32 to the nearest value of a narrow dtype. XLA would drop a pair of casts."""
    if dtype == jnp.bfloat16:
        bits = lax.bitcast_convert_type(x, jnp.uint32)
        bits = (bits + np.uint32(0x7FFF) + ((bits >> 16) & 1)) >> 16 << 16
        rounded = lax.bitcast_convert_type(bits, jnp.float32)
    else:
        spacing = _spacing(x, dtype)
        rounded = jnp.round(x / spacing) * spacing
    return jnp.where(jnp.isfinite(x), rounded, x)


@nearest.defjvp
def _nearest_jvp(
    dtype: DType, primals: tuple[Array], tangents: tuple[Array]
) -> tuple[Array, Array]:
    return nearest(*primals, dtype), tangents[0]


def rounds_up(fraction: Array, noise: Array) -> Array:
    """Returns True with probability ``fraction``: never at 0, and always at 1."""
    return (noise.astype(jnp.float32) + 0.5) * 2.0**-16 < fraction


def bfloat16_bits(x: Array, noise: Array) -> Array:
    """Rounds stochastically to bfloat16, and returns its bits. A finite value stays finite."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    can_grow = bits & np.uint32(0x7FFFFFFF) < np.uint32(0x7F7F0000)
    return (jnp.where(can_grow, bits + noise, bits) >> 16).astype(jnp.uint16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_stochastically(x: Array, noise: Array, dtype: DType) -> Array:
    """Rounds to one of the two nearest values of a float dtype that is narrower than float32."""
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(bfloat16_bits(x, noise), dtype)
    if dtype == jnp.float16:
        return lax.bitcast_convert_type(_float16_bits(x, noise), dtype)
    x = x.astype(jnp.float32)
    spacing = _spacing(x, dtype)
    below = jnp.floor(x / spacing)
    rounded = (below + rounds_up(x / spacing - below, noise).astype(x.dtype)) * spacing
    return jnp.where(jnp.abs(x) < float(jnp.finfo(dtype).max), rounded, x).astype(dtype)


@round_stochastically.defjvp
def _straight_through_jvp(
    dtype: DType, primals: tuple[Array, Array], tangents: tuple[Array, Array]
) -> tuple[Array, Array]:
    return round_stochastically(*primals, dtype), tangents[0].astype(dtype)


def _float16_bits(x: Array, noise: Array) -> Array:
    """Rounds stochastically to float16 with integers, which is faster than converting to it."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    size = bits & np.uint32(0x7FFFFFFF)
    # Subnormal values are spaced like those from 2**-14 up, so they are rounded there.
    raised = lax.bitcast_convert_type(size, jnp.float32) + 2.0**-14
    subnormal = lax.bitcast_convert_type(raised, jnp.uint32) - np.uint32(1 << 23)
    rebased = jnp.where(size < np.uint32(113 << 23), subnormal, size) - np.uint32(112 << 23)
    rounded = jnp.minimum((rebased + (noise >> 3)) >> 13, np.uint32(0x7C00))
    rounded |= (np.uint32(0x7F800000) - size) >> 31 << 9  # A NaN stays one.
    return ((bits >> 31 << 15) | rounded).astype(jnp.uint16)


def _spacing(x: Array, dtype: DType) -> Array:
    """Returns the distance between the two values of a narrow dtype that lie around ``x``."""
    info = jnp.finfo(dtype)
    exponent = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0x7F800000)
    binade = jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32), float(info.tiny))
    return binade * float(info.eps)


def _hash(x: Array) -> Array:
    # The constants are those of MurmurHash3's finalizer.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
