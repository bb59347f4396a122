"""Rules for the backward pass: operations that make ``Rows``, or keep them rows.

Each rule takes an equation and its inputs, and returns ``None`` where it does not apply.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import JaxprEqn, Literal

from gradtx import dtypes, meshes
from gradtx.sparse import indexing
from gradtx.sparse.collective import gathered
from gradtx.sparse.tracing.values import Dense, Rows, Term, Value, bind_rows, replay

SOURCES = frozenset({"scatter-add", "dynamic_update_slice", "pad"})
"""The transposes of ``table[ids]``, ``table[traced_id]`` and ``table[3]``."""


def _rows(eqn: JaxprEqn, inputs: Sequence[Value], *terms: Term) -> Rows:
    def in_context(term: Term) -> tuple[Array, Array]:
        with eqn.ctx.manager:
            return term()

    deferred = tuple(functools.partial(in_context, term) for term in terms)
    return Rows(eqn.outvars[0].aval, deferred, (lambda: replay(eqn, inputs),))


def _plain(value: Value) -> bool:
    return isinstance(value, Rows) and not value.accumulators


def _is_literal_zero(atom: Any) -> bool:
    return isinstance(atom, Literal) and np.ndim(atom.val) == 0 and bool(atom.val == 0)


def _zeros(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    aval = eqn.outvars[0].aval
    if _is_literal_zero(eqn.invars[0]) and dtypes.shape_of(aval) and dtypes.is_trainable(aval):
        return _rows(eqn, inputs)
    return None


def _add(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    left, right = inputs
    if isinstance(left, Rows) and isinstance(right, Rows) and left.aval.shape == right.aval.shape:
        return Rows(
            eqn.outvars[0].aval,
            left.terms + right.terms,
            left.summands + right.summands,
            left.accumulators + right.accumulators,
        )
    return None


def _scatter_add(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    table, indices, updates = inputs
    dims = eqn.params["dimension_numbers"]
    if not isinstance(table, Rows) or 0 not in dims.scatter_dims_to_operand_dims:
        return None
    window = dtypes.shape_of(eqn.invars[2].aval)
    if 0 not in dims.inserted_window_dims and window[dims.update_window_dims[0]] != 1:
        return None
    num_rows, *row_shape = table.aval.shape
    column = dims.scatter_dims_to_operand_dims.index(0)

    def term() -> tuple[Array, Array]:
        starts, values = meshes.replicated(indices.array), meshes.replicated(updates.array)
        ids = starts[..., column].ravel()
        if eqn.params["mode"] == lax.GatherScatterMode.CLIP:
            ids = jnp.clip(ids, 0, min(num_rows - 1, np.iinfo(ids.dtype).max))
        ids = indexing.clean_ids(ids, num_rows)
        if starts.shape[-1] == 1 and values.shape == (*starts.shape[:-1], *row_shape):
            trailing = tuple(range(starts.ndim - 1, values.ndim))
            if dims.update_window_dims == trailing and not dims.operand_batching_dims:
                return ids, values.reshape(ids.size, *row_shape)
        # Any other layout: let the same scatter fill a small table that has one row for each id.
        own_rows = jnp.arange(ids.size, dtype=ids.dtype).reshape(starts.shape[:-1])
        starts = starts.astype(ids.dtype).at[..., column].set(own_rows)
        small = jnp.zeros((ids.size, *row_shape), values.dtype)
        if ids.size == 0:
            return ids, small
        return ids, bind_rows(eqn, small, starts, values, indices_are_sorted=False)

    found = _rows(eqn, inputs, *table.terms, term)
    found.accumulators = table.accumulators
    return found


def _dynamic_update_slice(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    table, update, *starts = inputs
    if not (isinstance(table, Rows) and table.is_zero):
        return None
    if dtypes.shape_of(eqn.invars[1].aval)[0] != 1:
        return None
    num_rows, *row_shape = table.aval.shape

    def term() -> tuple[Array, Array]:
        start = jnp.asarray(starts[0].array)
        row_id = jnp.clip(start, 0, min(num_rows - 1, np.iinfo(start.dtype).max))
        row = jnp.zeros((1, *row_shape), table.aval.dtype)
        row = bind_rows(eqn, row, update.array, *(start.array for start in starts))
        return indexing.clean_ids(row_id[None], num_rows), row

    return _rows(eqn, inputs, term)


def _pad(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    config = eqn.params["padding_config"]
    if not _is_literal_zero(eqn.invars[1]) or dtypes.shape_of(eqn.invars[0].aval)[:1] != (1,):
        return None
    before, after, _ = config[0]
    if min(before, after) < 0 or before + after == 0:
        return None

    def term() -> tuple[Array, Array]:
        arrays = (value.array for value in inputs)
        row = bind_rows(eqn, *arrays, padding_config=((0, 0, 0), *config[1:]))
        return jnp.full(1, before, indexing.id_dtype(before + 1 + after)), row

    return _rows(eqn, inputs, term)


def _mapped(
    eqn: JaxprEqn, inputs: Sequence[Value], source: Value, change: Callable[[Array, Array], Array]
) -> Value | None:
    """The result of a linear operation that treats each row of ``source`` on its own."""
    shape = dtypes.shape_of(eqn.outvars[0].aval)
    if not (isinstance(source, Rows) and _plain(source) and shape[:1] == source.aval.shape[:1]):
        return None
    if source.is_zero:
        return _rows(eqn, inputs)
    return _rows(eqn, inputs, lambda: (source.rows[0], change(*source.rows)))


def _cast(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    if not dtypes.is_trainable(eqn.outvars[0].aval):
        return None
    dtype = eqn.params["new_dtype"]
    return _mapped(eqn, inputs, inputs[0], lambda _, rows: lax.convert_element_type(rows, dtype))


def _same(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    return _mapped(eqn, inputs, inputs[0], lambda _, rows: rows)


def _reshard(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    """The rows stay whole on every device, but the mesh's axes may turn Auto or Explicit."""
    aval: Any = eqn.outvars[0].aval
    source, whole = inputs[0], meshes.everywhere(aval.sharding)
    if not (isinstance(source, Rows) and _plain(source)):
        return None

    def moved(term: Term) -> tuple[Array, Array]:
        return jax.reshard(term(), whole)

    return _rows(eqn, inputs, *(functools.partial(moved, term) for term in source.terms))


def _reshape(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    if eqn.params["dimensions"] is not None:
        return None
    row_shape = eqn.params["new_sizes"][1:]
    return _mapped(eqn, inputs, inputs[0], lambda ids, rows: rows.reshape(ids.size, *row_shape))


def _scale(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    second = eqn.primitive.name == "mul" and not isinstance(inputs[0], Rows)
    source = inputs[1] if second else inputs[0]

    def scaled(ids: Array, rows: Array) -> Array:
        operands = [rows if x is source else _rows_of(x.array, ids) for x in inputs]
        return bind_rows(eqn, *operands)

    return _mapped(eqn, inputs, source, scaled)


def _rows_of(factor: Any, ids: Array) -> Any:
    shared_by_all_rows = dtypes.shape_of(factor)[:1] in ((), (1,))
    return factor if shared_by_all_rows else indexing.gather(factor, ids)


def _reduce_sum(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    """Gives the gradient of a learned scale on a table."""
    (source,) = inputs
    if 0 not in eqn.params["axes"]:
        return _mapped(eqn, inputs, source, lambda _, rows: bind_rows(eqn, rows))
    if isinstance(source, Rows) and _plain(source):
        return Dense(bind_rows(eqn, indexing.zero_padding(*source.rows)), eqn)
    return None


def _vary(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    """Inside ``shard_map``, marks a value that the devices share as each one's own."""
    return _mapped(eqn, inputs, inputs[0], lambda _, rows: meshes.varying(rows, eqn.params["axes"]))


def _sum_over_devices(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    """Inside ``shard_map``, the gradient of a table that the devices share."""
    source, axes = inputs[0], eqn.params["axes"]
    if len(inputs) > 1 or not (isinstance(source, Rows) and _plain(source)) or source.is_zero:
        return None
    return _rows(
        eqn, inputs, lambda: (gathered(source.rows[0], axes), gathered(source.rows[1], axes))
    )


RULES: dict[str, Callable[[JaxprEqn, Sequence[Value]], Value | None]] = {
    "broadcast_in_dim": _zeros,
    "add_any": _add,
    "add": _add,
    "scatter-add": _scatter_add,
    "dynamic_update_slice": _dynamic_update_slice,
    "pad": _pad,
    "convert_element_type": _cast,
    "copy": _same,
    "reshard": _reshard,
    "sharding_constraint": _same,
    "pvary": _vary,
    "psum_invariant": _sum_over_devices,
    "reshape": _reshape,
    "mul": _scale,
    "div": _scale,
    "neg": _scale,
    "reduce_sum": _reduce_sum,
}
