"""Telling the user which operation made a gradient dense, and on which source line."""

from collections.abc import Sequence

from gradtx.base.jax_internals import JaxprEqn
from gradtx.base.jaxprs import source_line
from gradtx.sparse.tracing.values import Dense, Value

# These operations only pass a gradient on, so a dense gradient is blamed on the one before them.
_PASSIVE = frozenset(
    {"add_any", "transpose", "reshape", "convert_element_type", "copy", "reshard", "squeeze"}
)


def blame(eqn: JaxprEqn, inputs: Sequence[Value]) -> JaxprEqn:
    """Returns the equation to report if the result of ``eqn`` becomes a dense gradient."""
    if eqn.primitive.name == "scatter-add":
        inputs = inputs[:1]
    elif eqn.primitive.name not in _PASSIVE:
        return eqn
    causes = (value.cause for value in inputs if isinstance(value, Dense))
    return next((cause for cause in causes if cause is not None), eqn)


def why_dense(gradient: Value) -> str:
    """Returns the reason that a leaf has no sparse gradient, as a clause about that leaf."""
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
