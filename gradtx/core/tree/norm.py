"""The global norm of a list of arrays, safe from overflow and underflow."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.leaf.arithmetic import root, square


@jax.jit
def scaled_norm(arrays: list[Array], zero: Array) -> tuple[Array, Array]:
    """Returns ``(unit, norm(arrays * unit))`` in the dtype of ``zero``.

    ``unit`` is a power of two. It is 1 unless the squares overflow or underflow, so the usual step
    takes a single pass over the arrays.
    """

    def squares(units: Iterable[int | Array]) -> Array:
        wide = (x.astype(dtypes.wide(x.dtype, zero.dtype)) for x in arrays)
        return sum((jnp.sum(square(x * unit)) for x, unit in zip(wide, units, strict=True)), zero)

    far = 2.0 ** (jnp.finfo(zero.dtype).maxexp * 5 // 8)
    total = squares([1] * len(arrays))
    unit = jnp.where(jnp.isinf(total), 1 / far, jnp.where(total < 1 / far, far, 1 + zero))

    def rescaled() -> Array:
        # Each maximum equals unit. If the arrays shared one expression for it, XLA would
        # broadcast that into a temporary of their size.
        return squares(jnp.maximum(unit, -n) for n in range(len(arrays)))

    return unit, root(lax.cond(unit == 1, lambda: total, rescaled))
