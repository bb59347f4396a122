"""The narrow storage formats of ``state_dtype``: bfloat16, float16 and block-quantized int8.

docs/state.md gives their layouts. The dtype of the stored array identifies the format. In a
quantized block, the codes follow a power law, so that small entries keep their precision.
"""

import math
from typing import NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.sparse.indexing import Shape, guess_depth
from gradtx.storage.rounding import bfloat16_bits, round_stochastically, rounds_up

BITS, HALF, BLOCKS = np.dtype(np.uint16), np.dtype(np.float16), np.dtype(np.uint8)
"""The stored dtypes for bfloat16 (as raw bits), float16 and ``"int8"`` (as codes)."""
NARROW = BITS, HALF, BLOCKS
MARKER = "needs_migrate_unless_"

_MIN_BLOCK_SIZE = 64
_NARROWEST_ROW = 8  # Below this, a row's scale takes about as much room as its codes save.


class _Quantizer(NamedTuple):
    """A stored ``zero + code`` stands for ``(code / top)**power`` times its block's scale.

    Attributes:
        least: The smallest code that a nonzero value can get.
        rounds_down_below: Codes below this are rounded toward zero, and not stochastically.
    """

    top: int
    power: int
    zero: int = 0
    least: int = 0
    rounds_down_below: int = 0


# Keyed by whether the slot holds squares. The lowest codes differ by such large factors that
# stochastic rounding would make some steps far too large. In that range squares, which rules divide
# by, are therefore rounded up, and all other values toward zero.
_QUANTIZERS = {
    False: _Quantizer(127, 4, zero=128, rounds_down_below=9),
    True: _Quantizer(255, 8, least=28),
}


def is_quantized(state_dtype: np.dtype) -> bool:
    return state_dtype == np.int8


def markers(state_dtype: np.dtype) -> list[str]:
    """Returns the key that marks a stage's state as narrow, or none if the state is wide.

    orbax casts what it restores to the template's dtypes, which would ruin the codes, but it
    refuses a template with other keys. Its error shows the key, so the key's name says what to do.
    """
    return [MARKER + state_dtype.name] if state_dtype.itemsize < 4 else []


def stored_dtype(state_dtype: np.dtype, shape: Shape, quantizable: bool) -> np.dtype:
    if is_quantized(state_dtype):
        return BLOCKS if quantizable and _row_size(shape) >= _NARROWEST_ROW else BITS
    return BITS if state_dtype == jnp.bfloat16 else state_dtype


def block_size(shape: Shape) -> int:
    """Returns the smallest divisor of the row size that is at least 64, or else the row size."""
    width = _row_size(shape)
    return next((size for size in range(_MIN_BLOCK_SIZE, width) if width % size == 0), width)


def block_size_of(codes: Array, scales: Array) -> int:
    """Returns the block size that an existing quantized slot was stored with."""
    return math.prod(codes.shape[1:]) // scales.shape[1]


def encode(
    x: Array, stored: np.dtype, squares: bool, noise: Array, block: int
) -> tuple[Array, Array | None]:
    """Returns the array to store, and the scales of its blocks if the format is quantized.

    ``squares`` says that ``x`` is a sum or mean of squares. A positive value is then not rounded to
    zero in float16 or int8, since rules divide by it.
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
    codes, blocks = _QUANTIZERS[squares], _in_blocks(x, block)
    if squares:  # These codes have no sign.
        blocks = jnp.maximum(blocks, 0)
    scales = jnp.max(jnp.abs(blocks), axis=-1, keepdims=True)
    root = fraction = jnp.abs(blocks) / jnp.where(scales > 0, scales, 1)
    for _ in range(codes.power.bit_length() - 1):
        root = jnp.sqrt(root)
    below = jnp.minimum(jnp.floor(root * codes.top), codes.top - 1)
    low, high = _fraction_of_scale(below, codes), _fraction_of_scale(below + 1, codes)
    up = rounds_up((fraction - low) / (high - low), _in_blocks(noise, block))
    code = below + up.astype(below.dtype)
    if codes.rounds_down_below:
        # Some slack, so that a stored value keeps its code when it is encoded again.
        code = jnp.where(below < codes.rounds_down_below, jnp.floor(root * codes.top + 1e-3), code)
    signed = jnp.sign(blocks) * jnp.maximum(code, codes.least)
    return (signed + codes.zero).astype(stored).reshape(x.shape), scales[..., 0]


def decode(array: Array, scales: Array | None, squares: bool) -> Array:
    """Converts a stored array back to float32."""
    if array.dtype == BITS:
        return lax.bitcast_convert_type(array.astype(jnp.uint32) << 16, jnp.float32)
    x = array.astype(jnp.float32)
    if array.dtype == HALF:
        return x * jnp.abs(x) if squares else x
    assert scales is not None, "a quantized slot has no scales"
    codes = _QUANTIZERS[squares]
    blocks = _in_blocks(x - codes.zero, block_size_of(array, scales))
    return (jnp.sign(blocks) * _fraction_of_scale(blocks, codes) * scales[..., None]).reshape(
        x.shape
    )


def _fraction_of_scale(code: Array, codes: _Quantizer) -> Array:
    return (code * (1 / codes.top)) ** codes.power


def _row_size(shape: Shape) -> int:
    return math.prod(shape[guess_depth(shape) :])


def _in_blocks(x: Array, size: int) -> Array:
    return x.reshape(x.shape[0], math.prod(x.shape[1:]) // size, size)
