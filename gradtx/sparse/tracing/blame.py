"""Telling the user which operation made a gradient dense, and where they wrote it."""

from jax.extend.core import JaxprEqn

from gradtx.jaxprs import source_line
from gradtx.sparse.tracing.values import Dense, Value


def why_dense(gradient: Value) -> str:
    if not isinstance(gradient, Dense):
        return "the loss does not depend on it"
    if gradient.cause is None:
        return "it is not read by a row lookup"
    return f"it is used whole: its gradient comes from {_operation(gradient.cause)}"


def _operation(eqn: JaxprEqn) -> str:
    name = eqn.params.get("name") if eqn.primitive.name == "jit" else None
    place = source_line(eqn)
    return f"`{name or eqn.primitive.name}`" + (f" at {place}" if place else "")
