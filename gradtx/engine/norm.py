"""The global norm of the updates, safe from overflow and underflow."""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.meshes import MeshAxes
from gradtx.engine.flow import Flow
from gradtx.rule.arithmetic import root, square


def joint_norm(flow: Flow) -> tuple[Array, Array]:
    """Returns ``(unit, size)``: the global norm is ``size / unit``, which itself may overflow.

    The flow need not be resolved, and has no pending work afterward.
    """
    arrays = []
    for leaf in flow:
        is_raw = leaf.is_sparse and leaf.pending is None and leaf.enabled is None
        if (array := flow.backend.with_the_same_norm(leaf.update) if is_raw else None) is None:
            flow.resolve_leaf(leaf)
        arrays.append(leaf.values if array is None else array)
    split = tuple(map(flow.split_of, flow))
    return scaled_norm(arrays, jnp.zeros((), flow.real_dtype), split)


@jax.jit(static_argnums=2)
def scaled_norm(
    arrays: list[Array], zero: Array, split: tuple[MeshAxes, ...] = ()
) -> tuple[Array, Array]:
    """Returns ``(unit, norm(arrays * unit))`` in the dtype of ``zero``.

    ``unit`` is a power of two. It is 1 unless the squares overflow or underflow, so the usual step
    takes a single pass over the arrays. ``split`` has the mesh axes that split each array.
    """

    def squares(units: Iterable[int | Array]) -> Array:
        wide = (x.astype(dtypes.wide(x.dtype, zero.dtype)) for x in arrays)
        totals: dict[MeshAxes, Array] = {(): zero}
        for x, unit, over in zip(wide, units, split or [()] * len(arrays), strict=True):
            totals[over] = totals.get(over, zero) + jnp.sum(square(x * unit))
        across = (meshes.device_sum(x, over) for over, x in totals.items() if over)
        return sum(across, totals[()])

    far = 2.0 ** (jnp.finfo(zero.dtype).maxexp * 5 // 8)
    total = squares([1] * len(arrays))
    unit = jnp.where(jnp.isinf(total), 1 / far, jnp.where(total < 1 / far, far, 1 + zero))

    def rescaled() -> Array:
        # Each maximum equals unit. If the arrays shared one expression for it, XLA would
        # broadcast that into a temporary of their size.
        return squares(jnp.maximum(unit, -n) for n in range(len(arrays)))

    return unit, root(lax.cond(unit == 1, lambda: total, rescaled))
