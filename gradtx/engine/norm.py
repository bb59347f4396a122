"""The global norm of the updates, safe from overflow and underflow."""

import functools
from collections.abc import Hashable, Iterable, Sequence

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.meshes import MeshAxes
from gradtx.engine.flow import Flow
from gradtx.rule.arithmetic import root, square
from gradtx.sparse.duplicates import is_worth_stacking


def joint_norm(flow: Flow) -> tuple[Array, Array]:
    """Returns ``(unit, size)``: the global norm is ``size / unit``, which itself may overflow.

    The flow need not be resolved, and has no pending work afterward.
    """
    raw = (x for x in flow if x.is_sparse and x.pending is None and x.enabled is None)
    found = ((leaf.path, flow.backend.with_the_same_norm(leaf.update)) for leaf in raw)
    known = {path: array for path, array in found if array is not None}
    flow.only(flow.leaves.keys() - known.keys()).resolve()
    arrays = [known.get(leaf.path, leaf.values) for leaf in flow]
    split = tuple(map(flow.split_of, flow))
    rows = tuple(n for n, leaf in enumerate(flow) if leaf.is_sparse)
    return scaled_norm(arrays, jnp.zeros((), flow.real_dtype), split, rows)


@jax.jit(static_argnums=(2, 3))
def scaled_norm(
    arrays: list[Array], zero: Array, split: tuple[MeshAxes, ...] = (), rows: tuple[int, ...] = ()
) -> tuple[Array, Array]:
    """Returns ``(unit, norm(arrays * unit))`` in the dtype of ``zero``.

    ``unit`` is a power of two. It is 1 unless the squares overflow or underflow, so the usual step
    takes a single pass over the arrays. ``split`` has the mesh axes that split each array, and
    ``rows`` the positions of those that are the rows of tables.
    """

    each = functools.partial(_scaled_norm, arrays, zero, split or [()] * len(arrays))
    if len(rows) < 2:
        return each()

    def of_stacks() -> tuple[Array, Array]:
        stacks, axes = _stacked(arrays, split, rows)
        return _scaled_norm(stacks, zero, axes)

    return lax.platform_dependent(cpu=each, default=of_stacks)


def _scaled_norm(
    arrays: list[Array], zero: Array, split: Sequence[MeshAxes]
) -> tuple[Array, Array]:
    def squares(units: Iterable[int | Array]) -> Array:
        wide = (x.astype(dtypes.wide(x.dtype, zero.dtype)) for x in arrays)
        totals: dict[MeshAxes, Array] = {(): zero}
        for x, unit, over in zip(wide, units, split, strict=True):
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


def _stacked(
    arrays: list[Array], split: Sequence[MeshAxes], rows: Sequence[int]
) -> tuple[list[Array], list[MeshAxes]]:
    """Stacks the rows of each type, since an accelerator launches two kernels for each sum."""
    groups: dict[tuple[MeshAxes, Hashable], list[Array]] = {}
    for n, (x, over) in enumerate(zip(arrays, split, strict=True)):
        groups.setdefault(
            (over, jax.typeof(x) if n in rows and is_worth_stacking(x) else n), []
        ).append(x)
    stacks = [jnp.stack(x) if len(x) > 1 else x[0] for x in groups.values()]
    return stacks, [over for over, _ in groups]
