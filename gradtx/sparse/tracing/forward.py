"""Rules for the forward pass: look rows up first, and cast or scale them afterwards.

XLA does that itself for a single lookup. With two, or in a loop, it builds the whole cast table.
The whole array is still staged here, and is dropped as dead code if nothing else needs it.
"""

from collections.abc import Callable, Sequence

import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradtx import dtypes
from gradtx.sparse.tracing.values import Dense, Lookup, Value, bind, replay

LOOKUPS = frozenset({"gather", "dynamic_slice", "slice"})


def parameter(array: Array) -> Dense:
    return Dense(array, read=lambda lookup: lookup(array))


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
    if not isinstance(table, Dense) or table.read is None or table.cause is None:
        return None
    where = [value.array for value in rest]
    if eqn.params.get("mode") != lax.GatherScatterMode.FILL_OR_DROP:
        return Dense(table.read(lambda array: bind(eqn, array, *where)), eqn)
    # The fill value must not be scaled with the rows.
    rows = table.read(lambda array: bind(eqn, array, *where, fill_value=1))
    inside = bind(eqn, jnp.ones(table.array.shape, bool), *where, fill_value=False)
    return Dense(jnp.where(inside, rows, jnp.array(eqn.params["fill_value"], rows.dtype)), eqn)


RULES: dict[str, Callable[[JaxprEqn, Sequence[Value]], Value | None]] = {
    **dict.fromkeys(["convert_element_type", "mul", "div", "neg"], _elementwise),
    **dict.fromkeys(LOOKUPS, _lookup),
}
