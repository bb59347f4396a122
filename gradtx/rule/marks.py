"""Labels on values inside a traced step. They change no number, and a back end may act on them."""

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.base.jaxprs import Node

GUARDED = "gradtx.guarded"
"""The gradient, after it has been clamped so that its square cannot overflow."""
COEFFICIENT = "gradtx.coefficient"
"""A catch-up coefficient for each row, looked up in the leaf's history."""


def marked(value: Array, mark: str) -> Array:
    return checkpoint_name(value, mark)


def mark_of(node: Node) -> str | None:
    """Returns the label that this node of a jaxpr applies, if it applies one."""
    return node.eqn.params["name"] if node.eqn and node.operation == "name" else None
