"""The norm of all the leaves together."""

from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.leaf.arithmetic import root, square


@jax.jit
def scaled_norm(arrays: list[Array], zero: Array) -> tuple[Array, Array]:
    """A power of two, and the norm of the arrays times it, in the dtype of ``zero``.

    The power is 1 unless the squares overflow or vanish, so the usual step takes a single pass.
    """

    def squares(units: Iterable[Any]) -> Array:
        wide = (x.astype(dtypes.wide(x.dtype, zero.dtype)) for x in arrays)
        return sum((jnp.sum(square(x * unit)) for x, unit in zip(wide, units, strict=True)), zero)

    far = 2.0 ** (jnp.finfo(zero.dtype).maxexp * 5 // 8)
    total = squares([1] * len(arrays))
    unit = jnp.where(jnp.isinf(total), 1 / far, jnp.where(total < 1 / far, far, 1 + zero))

    def rescaled() -> Array:
        # Each leaf gets the unit in a way of its own, or XLA would broadcast it into a temporary.
        return squares(jnp.maximum(unit, -n) for n in range(len(arrays)))

    return unit, root(lax.cond(unit == 1, lambda: total, rescaled))
