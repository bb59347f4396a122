"""Operations that compute each row of their result from the same row of their operands."""

from collections.abc import Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import meshes
from gradtx.base.jax_internals import JaxprEqn, bind
from gradtx.sparse.indexing import per_row
from gradtx.sparse.tracing.addressing import Addressing
from gradtx.sparse.tracing.values import Value, in_shape, out_shape

_ELEMENTWISE = frozenset(
    """
    abs add add_any and atan2 cbrt ceil clamp complex conj convert_element_type copy cos div eq erf
    exp exp2 expm1 floor ge gt imag integer_pow is_finite le log log1p logistic lt max min mul name
    ne neg not one_minus_square or pow pvary real reduce_precision rem round rsqrt select_n sign sin
    sqrt square stop_gradient sub tanh xor
    """.split()  # noqa: SIM905
)
# Operations that mix elements along some axes, with the name of the parameter that lists the axes.
_AXES_PARAM = {
    **dict.fromkeys((f"reduce_{x}" for x in ("sum", "prod", "max", "min", "and", "or")), "axes"),
    **dict.fromkeys(("cumsum", "cumprod", "cummax", "cummin", "cumlogsumexp"), "axis"),
    "rev": "dimensions",
}
_SINGLE_ROW_SCATTERS = "scatter", "scatter-mul"
NAMES = frozenset(
    {*_ELEMENTWISE, *_AXES_PARAM, *_SINGLE_ROW_SCATTERS, "broadcast_in_dim", "transpose", "gather"}
)


def operands_with_rows(eqn: JaxprEqn, depth: int) -> Sequence[int]:
    """Returns the operands whose rows map to the result's rows, or none if rows are mixed."""
    name, params, leading = eqn.primitive.name, eqn.params, tuple(range(depth))
    if name in _ELEMENTWISE:
        return [n for n in range(len(eqn.invars)) if in_shape(eqn, n)]
    if name == "scatter-add":
        return [0, 2] if Addressing.of(eqn).keeps_rows(depth) else []
    if name in _AXES_PARAM:
        axes = params[_AXES_PARAM[name]]
        keeps = set(leading).isdisjoint([axes] if isinstance(axes, int) else axes)
    elif name == "broadcast_in_dim":
        keeps = list(params["broadcast_dimensions"]) == sorted(params["broadcast_dimensions"])
    elif name == "transpose":
        keeps = tuple(params["permutation"][:depth]) == leading
    elif name == "slice":
        keeps = in_shape(eqn)[:depth] == out_shape(eqn)[:depth]
    elif name == "pad":
        keeps = all(tuple(axis) == (0, 0, 0) for axis in params["padding_config"][:depth])
    elif name == "gather":
        keeps = Addressing.of(eqn).keeps_rows(depth)
    elif name in _SINGLE_ROW_SCATTERS:
        where = Addressing.of(eqn)
        is_one_row = where.batch == () and where.depth == depth == 1 and where.has_whole_rows
        keeps = is_one_row and params["mode"] != lax.GatherScatterMode.CLIP
    else:
        keeps = False
    return [0] if keeps else []


def aligned_shape(eqn: JaxprEqn, operand: int) -> tuple[int, ...]:
    """Returns an operand's shape with its axes aligned to the result's. Broadcast axes are 1."""
    if eqn.primitive.name != "broadcast_in_dim":
        return in_shape(eqn, operand)
    sizes = dict(zip(eqn.params["broadcast_dimensions"], in_shape(eqn), strict=True))
    return tuple(sizes.get(axis, 1) for axis in range(len(out_shape(eqn))))


def on_rows(
    eqn: JaxprEqn, inputs: Sequence[Value], rows: dict[int, Array], ids: Array, depth: int
) -> Array:
    """Computes the result's rows at ``ids`` from the same ``rows`` of ``operands_with_rows``."""
    name, params = eqn.primitive.name, eqn.params
    leading = ids.shape[0], *[1] * (depth - 1)
    shape = *leading, *out_shape(eqn)[depth:]
    if name != "convert_element_type":
        ids, rows = jax.tree.map(on_every_device, (ids, rows))
    arrays = meshes.varying_alike(
        *(
            rows[n].reshape(*leading, *aligned_shape(eqn, n)[depth:]) if n in rows else x.array
            for n, x in enumerate(inputs)
        )
    )
    if name == "broadcast_in_dim":
        return jnp.broadcast_to(arrays[0], shape)
    if name == "convert_element_type":
        return lax.convert_element_type(arrays[0], params["new_dtype"])
    if name == "pvary":
        return meshes.varying(arrays[0], params["axes"])
    if name in _SINGLE_ROW_SCATTERS:
        old, (index,), row = arrays
        new = row[None] if name == "scatter" else old * row[None]
        return jnp.where(per_row(ids == index.astype(ids.dtype), old.ndim), new, old)
    changes: dict[str, object] = {}
    if name == "slice":
        changes["limit_indices"] = (*leading, *params["limit_indices"][depth:])
    if name == "gather":
        changes["slice_sizes"] = (*leading, *params["slice_sizes"][depth:])
    return bind_on_rows(eqn, *arrays, **changes)


def bind_on_rows(eqn: JaxprEqn, *arrays: Any, **changes: object) -> Any:
    """Runs an equation on some rows instead of the whole table, replicated on every device."""
    if eqn.params.get("out_sharding") is not None:
        changes["out_sharding"] = None
    return bind(eqn, *meshes.varying_alike(*map(on_every_device, arrays)), **changes)


def on_every_device(x: Any) -> Any:
    sharding = meshes.explicit_sharding(x)
    is_split = sharding and any(sharding.spec)
    return jax.reshard(x, meshes.replicated_sharding(sharding)) if sharding and is_split else x
