"""Names for values inside a step. They change no number, and a back end may act on them."""

from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.jaxprs import Node

GUARDED = "gradtx.guarded"
"""The gradient, after the guard against squares that overflow."""
COEFFICIENT = "gradtx.coefficient"
"""A number for each row, looked up in the leaf's history."""


def marked(value: Array, mark: str) -> Array:
    return checkpoint_name(value, mark)


def mark_of(node: Node) -> str | None:
    return node.eqn.params["name"] if node.eqn and node.operation == "name" else None
