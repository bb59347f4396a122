"""The narrow formats of ``state_dtype``, which the manual's page on state describes.

Each is known by the dtype that it stores. The codes of a block are spaced by a power, so that small
entries keep their precision.
"""

import math
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.core.leaf.rounding import bfloat16_bits, round_stochastically, rounds_up
from gradtx.sparse.indexing import usual_depth

BITS, HALF, BLOCKS = np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.uint8)
COARSE_BLOCKS = np.dtype(np.int8)
"""What ``"int8"`` stored in state formats 1 and 2."""
QUANTIZED = BLOCKS, COARSE_BLOCKS
NARROW = BITS, HALF, *QUANTIZED

MARKER = "needs_migrate_unless_"

_BLOCK = 64
_NARROWEST_ROW = 8  # Below this, a row's scale takes about as much room as its codes save.


class _Codes(NamedTuple):
    """The stored ``zero + code`` is the share ``(code / top)**power`` of its block's scale.

    Attributes:
        least: The least code of a value that is not zero.
        rounds_down_below: Smaller codes are rounded towards zero, and not at random.
    """

    top: int
    power: int
    zero: int = 0
    least: int = 0
    rounds_down_below: int = 0


# By the stored dtype, and whether the slot is a size. The lowest codes are so far apart that their
# rounding noise would make some steps far too large. So there a size, which rules divide by, errs
# upwards, and any other value towards zero.
_CODES = {
    (BLOCKS, False): _Codes(127, 4, zero=128, rounds_down_below=9),
    (BLOCKS, True): _Codes(255, 8, least=28),
    (COARSE_BLOCKS, False): _Codes(127, 2),
    (COARSE_BLOCKS, True): _Codes(127, 4, least=1),
}


def is_quantized(state_dtype: Any) -> bool:
    return state_dtype is not None and state_dtype == np.int8


def marker(state_dtype: Any) -> str | None:
    """A key that only the state of a stage with this ``state_dtype`` has, if that is narrow.

    orbax casts what it restores to the template's dtypes, which would ruin codes, but it compares
    keys. Its error shows this one, so the key says what to do.
    """
    is_narrow = state_dtype is not None and state_dtype.itemsize < 4
    return MARKER + state_dtype.name if is_narrow else None


def stored_dtype(state_dtype: np.dtype, shape: tuple[int, ...], quantizable: bool) -> np.dtype:
    if is_quantized(state_dtype):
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
    codes, blocks = _CODES[stored, squares], _in_blocks(x, block)
    if stored == BLOCKS and squares:  # These codes have no sign.
        blocks = jnp.maximum(blocks, 0)
    scales = jnp.max(jnp.abs(blocks), axis=-1, keepdims=True)
    even = share = jnp.abs(blocks) / jnp.where(scales > 0, scales, 1)
    for _ in range(codes.power.bit_length() - 1):
        even = jnp.sqrt(even)
    below = jnp.minimum(jnp.floor(even * codes.top), codes.top - 1)
    low, high = _share(below, codes), _share(below + 1, codes)
    up = rounds_up((share - low) / (high - low), _in_blocks(noise, block))
    code = below + up.astype(below.dtype)
    if codes.rounds_down_below:
        # Some slack, so that a stored value keeps its code when it is encoded again.
        code = jnp.where(below < codes.rounds_down_below, jnp.floor(even * codes.top + 1e-3), code)
    signed = jnp.sign(blocks) * jnp.maximum(code, codes.least)
    return (signed + codes.zero).astype(stored).reshape(x.shape), scales[..., 0]


def decode(array: Array, scales: Any, squares: bool) -> Array:
    """As float32."""
    if array.dtype == BITS:
        return lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32)
    x = array.astype(jnp.float32)
    if array.dtype == HALF:
        return x * jnp.abs(x) if squares else x
    codes = _CODES[array.dtype, squares]
    blocks = _in_blocks(x - codes.zero, block_size_of(array, scales))
    return (jnp.sign(blocks) * _share(blocks, codes) * scales[..., None]).reshape(x.shape)


def _share(code: Array, codes: _Codes) -> Array:
    return (code * (1 / codes.top)) ** codes.power


def _row_size(shape: tuple[int, ...]) -> int:
    return math.prod(shape[usual_depth(shape) :])


def _in_blocks(x: Array, size: int) -> Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]) // size, size)
