"""The narrow formats of ``state_dtype``, which the manual's page on state describes.

Each is known by the dtype that it stores. The codes of a block are spaced by a power, so that small
entries keep their precision.
"""

import math
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.leaf.rounding import bfloat16_bits, round_stochastically, rounds_up
from gradtx.sparse.indexing import usual_depth

BITS, HALF, BLOCKS = np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.int8)
NARROW = BITS, HALF, BLOCKS

_BLOCK = 64
_NARROWEST_ROW = 8  # Below this, a row's scale takes about as much room as its codes save.
_TOP = 127


def stored_dtype(state_dtype: np.dtype, shape: tuple[int, ...], quantizable: bool) -> np.dtype:
    if state_dtype == BLOCKS:
        return BLOCKS if quantizable and _row_size(shape) >= _NARROWEST_ROW else BITS
    return BITS if state_dtype == jnp.bfloat16 else state_dtype


def block_size(shape: tuple[int, ...]) -> int:
    """The least size of at least 64 that divides a row, or else the whole row."""
    width = _row_size(shape)
    return next((size for size in range(_BLOCK, width) if width % size == 0), width)


def block_size_of(codes: Any, scales: Any) -> int:
    """The one that a slot is stored with."""
    return math.prod(codes.shape[1:]) // scales.shape[1]


def encode(
    x: Array, stored: np.dtype, squares: bool, noise: Array, block: int
) -> tuple[Array, Array | None]:
    """The stored array, and the scales of its blocks if it has any.

    A positive sum of squares never becomes zero, since rules divide by it.
    """
    x = x.astype(jnp.float32)
    if stored == BITS:
        return bfloat16_bits(x, noise), None
    if stored == HALF:
        info = jnp.finfo(HALF)
        size = jnp.abs(x)
        if squares:
            size = jnp.maximum(jnp.sqrt(size), float(info.smallest_subnormal))
        size = jnp.where(jnp.isinf(size), size, jnp.minimum(size, float(info.max)))
        return round_stochastically(jnp.sign(x) * size, noise, HALF), None
    blocks = _in_blocks(x, block)
    scales = jnp.max(jnp.abs(blocks), axis=-1, keepdims=True)
    share = jnp.abs(blocks) / jnp.where(scales > 0, scales, 1)
    even = jnp.sqrt(jnp.sqrt(share)) if squares else jnp.sqrt(share)
    below = jnp.minimum(jnp.floor(even * _TOP), _TOP - 1)
    low, high = _share(below, squares), _share(below + 1, squares)
    up = rounds_up((share - low) / (high - low), _in_blocks(noise, block))
    codes = jnp.sign(blocks) * jnp.maximum(below + up.astype(below.dtype), int(squares))
    return codes.astype(BLOCKS).reshape(x.shape), scales[..., 0]


def decode(array: Array, scales: Any, squares: bool) -> Array:
    """As float32."""
    if array.dtype == BITS:
        return lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32)
    x = array.astype(jnp.float32)
    if array.dtype == HALF:
        return x * jnp.abs(x) if squares else x
    blocks = _in_blocks(x, block_size_of(array, scales))
    return (jnp.sign(blocks) * _share(blocks, squares) * scales[..., None]).reshape(x.shape)


def _share(code: Array, squares: bool) -> Array:
    return (code * (1 / _TOP)) ** (4 if squares else 2)


def _row_size(shape: tuple[int, ...]) -> int:
    return math.prod(shape[usual_depth(shape) :])


def _in_blocks(x: Array, size: int) -> Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]) // size, size)
