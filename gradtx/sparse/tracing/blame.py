"""Telling the user which operation made a gradient dense, and where they wrote it."""

from collections.abc import Sequence

from gradtx.jax_internals import JaxprEqn
from gradtx.jaxprs import source_line
from gradtx.sparse.tracing.values import Dense, Value

# These only pass a gradient on, so the blame for a dense one goes to the operation before them.
_PASSIVE = frozenset(
    {"add_any", "transpose", "reshape", "convert_element_type", "copy", "reshard", "squeeze"}
)


def blame(eqn: JaxprEqn, inputs: Sequence[Value]) -> JaxprEqn:
    """The equation to name, should the result of this one become a dense gradient."""
    if eqn.primitive.name == "scatter-add":
        inputs = inputs[:1]
    elif eqn.primitive.name not in _PASSIVE:
        return eqn
    causes = (value.cause for value in inputs if isinstance(value, Dense))
    return next((cause for cause in causes if cause is not None), eqn)


def why_dense(gradient: Value) -> str:
    if not isinstance(gradient, Dense):
        in_rows = "its lookups select something other than rows of a table, or of stacked tables"
        return in_rows if gradient.terms else "the loss does not depend on it"
    if gradient.cause is None:
        return "it is not read by a row lookup"
    return f"it is used whole: its gradient comes from {_operation(gradient.cause)}"


def _operation(eqn: JaxprEqn) -> str:
    name = eqn.params.get("name") if eqn.primitive.name == "jit" else None
    place = source_line(eqn)
    return f"`{name or eqn.primitive.name}`" + (f" at {place}" if place else "")
