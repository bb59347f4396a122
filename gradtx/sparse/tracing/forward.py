"""Rules for the forward pass: look rows up first, and cast or scale them afterwards.

XLA does that itself for a single lookup. With two, or in a loop, it builds the whole cast table.
The whole array is still staged here, and is dropped as dead code if nothing else needs it.
"""

from collections.abc import Callable, Sequence
from typing import TypeAlias

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradtx import dtypes
from gradtx.jaxprs import bind
from gradtx.sparse import indexing
from gradtx.sparse.tracing.values import Dense, Lookup, Value, replay

LOOKUPS = frozenset({"gather", "dynamic_slice", "slice"})


RowReader: TypeAlias = Callable[[Array, Array], Array | None]
"""Takes a table and a vector of ids, and reads the rows faster than XLA, or returns ``None``."""


def parameter(array: Array, read_rows: RowReader | None = None) -> Dense:
    def read(lookup: Lookup) -> Array:
        rows = _whole_rows(lookup, array, read_rows) if read_rows else None
        return lookup(array) if rows is None else rows

    return Dense(array, read=read)


def _whole_rows(lookup: Lookup, table: Array, read_rows: RowReader) -> Array | None:
    """The result of a gather of whole rows, as ``table[ids]`` and ``jnp.take`` make."""
    params = {**lookup.eqn.params, **lookup.changes}
    if lookup.eqn.primitive.name != "gather":
        return None
    (indices,), dims = map(jnp.asarray, lookup.where), params["dimension_numbers"]
    shape = dtypes.shape_of(lookup.eqn.outvars[0].aval)
    if not (
        dims.start_index_map == dims.collapsed_slice_dims == (0,)
        and not dims.operand_batching_dims
        and dims.offset_dims == tuple(range(indices.ndim - 1, len(shape)))
        and params["slice_sizes"][1:] == table.shape[1:]
    ):
        return None
    if (rows := read_rows(table, indices.ravel())) is None:
        return None
    if params["mode"] == lax.GatherScatterMode.FILL_OR_DROP:
        inside = indexing.per_row(indexing.in_table(indices.ravel(), len(table)), rows.ndim)
        rows = jnp.where(inside, rows, jnp.array(params["fill_value"], rows.dtype))
    return rows.reshape(shape)


def is_table(value: Value) -> bool:
    return isinstance(value, Dense) and value.read is not None


def _elementwise(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    aval = eqn.outvars[0].aval
    shape = dtypes.shape_of(aval)
    readers = [
        value.read if isinstance(value, Dense) and dtypes.shape_of(value.array) == shape else None
        for value in inputs
    ]
    if not shape or not any(readers) or not dtypes.is_trainable(aval):
        return None
    arrays = [value.array for value in inputs]

    def read(lookup: Lookup) -> Array:
        operands = [
            reader(lookup) if reader else lookup(jnp.broadcast_to(x, shape)) if jnp.ndim(x) else x
            for reader, x in zip(readers, arrays, strict=True)
        ]
        if eqn.primitive.name == "convert_element_type":
            return lax.convert_element_type(operands[0], eqn.params["new_dtype"])
        return bind(eqn, *operands)

    return Dense(replay(eqn, inputs), eqn, read)


def _lookup(eqn: JaxprEqn, inputs: Sequence[Value]) -> Value | None:
    table, *rest = inputs
    if not isinstance(table, Dense) or table.read is None:
        return None
    where = [value.array for value in rest]
    if table.cause is None or eqn.params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
        return Dense(table.read(Lookup(eqn, where)), eqn)
    # The fill value must not be scaled with the rows.
    rows = table.read(Lookup(eqn, where, {"fill_value": 1}))
    inside = bind(eqn, jnp.ones(table.array.shape, bool), *where, fill_value=False)
    return Dense(jnp.where(inside, rows, jnp.array(eqn.params["fill_value"], rows.dtype)), eqn)


RULES: dict[str, Callable[[JaxprEqn, Sequence[Value]], Value | None]] = {
    **dict.fromkeys(["convert_element_type", "mul", "div", "neg"], _elementwise),
    **dict.fromkeys(LOOKUPS, _lookup),
}
