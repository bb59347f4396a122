"""Stochastic rounding, which lets changes below a dtype's resolution add up on average.

``noise`` is always ``uint32`` with 16 random bits, one entry for each element.
"""

import functools
import zlib
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

_GOLDEN = np.uint32(0x9E3779B9)


def seed_of(name: str, count: Array, position: Any) -> Array:
    """From a slot's name, and a leaf's step count and position, so that no key is needed."""
    of_leaf = _scrambled(jnp.asarray(position, jnp.uint32) + np.uint32(zlib.crc32(name.encode())))
    return _scrambled(count.astype(jnp.uint32) * _GOLDEN + of_leaf)


def hashed_noise(seed: Array, index: Array) -> Array:
    """Noise from a seed and each element's ``uint32`` index in its whole array.

    A row so gets the same noise on every replica, and in a sparse update as in a dense one.
    """
    return _scrambled(index * _GOLDEN + seed) >> 16


def rounds_up(fraction: Array, noise: Array) -> Array:
    """True with the probability ``fraction``: never at 0, and always at 1."""
    return (noise.astype(jnp.float32) + 0.5) * 2.0**-16 < fraction


def bfloat16_bits(x: Array, noise: Array) -> Array:
    """One of the two nearest bfloat16 values, as ``uint16``. A finite value stays finite."""
    bits = lax.bitcast_convert_type(x.astype(jnp.float32), jnp.uint32)
    can_grow = bits & np.uint32(0x7FFFFFFF) < np.uint32(0x7F7F0000)
    return (jnp.where(can_grow, bits + noise, bits) >> 16).astype(jnp.uint16)


@functools.partial(jax.custom_jvp, nondiff_argnums=(2,))
def round_stochastically(x: Array, noise: Array, dtype: Any) -> Array:
    """One of the two nearest values of a float dtype that is narrower than float32."""
    if dtype == jnp.bfloat16:
        return lax.bitcast_convert_type(bfloat16_bits(x, noise), dtype)
    info, x = jnp.finfo(dtype), x.astype(jnp.float32)
    exponent = lax.bitcast_convert_type(x, jnp.uint32) & np.uint32(0x7F800000)
    binade = jnp.maximum(lax.bitcast_convert_type(exponent, jnp.float32), float(info.tiny))
    spacing = binade * float(info.eps)
    below = jnp.floor(x / spacing)
    rounded = (below + rounds_up(x / spacing - below, noise).astype(x.dtype)) * spacing
    return jnp.where(jnp.abs(x) < float(info.max), rounded, x).astype(dtype)


@round_stochastically.defjvp
def _derivative_of_the_mean(dtype: Any, primals: Any, tangents: Any) -> tuple[Array, Array]:
    return round_stochastically(*primals, dtype), tangents[0].astype(dtype)


def _scrambled(x: Array) -> Array:
    # The constants are those of MurmurHash3's finalizer.
    x = (x ^ (x >> 16)) * np.uint32(0x85EBCA6B)
    return (x ^ (x >> 13)) * np.uint32(0xC2B2AE35)
