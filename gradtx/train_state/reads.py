"""Remembering the trees that were read from a state, and noticing edits that were made to them."""

import operator
from typing import Any, NamedTuple

import jax

from gradtx.base import jax_internals
from gradtx.base.aliases import PyTree


class Read(NamedTuple):
    """A tree that a user has read, with its leaves and structure as they were then.

    Attributes:
        trace: The trace in which the tree may be used again, or ``None`` if it is concrete.
    """

    name: str
    tree: PyTree
    leaves: list[Any]
    structure: Any
    trace: object

    @classmethod
    def of(cls, name: str, tree: PyTree) -> "Read":
        leaves, structure = jax.tree.flatten(tree)
        trace = jax_internals.current_trace() if jax_internals.is_traced(leaves) else None
        return cls(name, tree, leaves, structure, trace)

    @property
    def is_usable(self) -> bool:
        return self.trace is None or self.trace == jax_internals.current_trace()

    @property
    def is_edited(self) -> bool:
        """Whether the user has changed the tree, as with ``opt_state.hyperparams[name] = x``."""
        leaves, structure = jax.tree.flatten(self.tree)
        return structure != self.structure or any(map(operator.is_not, leaves, self.leaves))
