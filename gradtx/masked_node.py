"""``MaskedNode``: optax's placeholder for a leaf that belongs to another optimizer."""

import collections
from typing import Any

from gradtx.frameworks import loaded


class _SharedWithOptax(type):
    """Two classes of placeholder would give different structures, so optax's is used if loaded."""

    def __call__(cls) -> Any:
        theirs = loaded("optax", "MaskedNode")
        return theirs[0]() if theirs else super().__call__()

    def __instancecheck__(cls, instance: Any) -> bool:
        return is_masked(instance)


class MaskedNode(collections.namedtuple("MaskedNode", ()), metaclass=_SharedWithOptax):
    """What a pair of your own sees in place of the leaves that a mask or a partition leaves out.

    It is an empty pytree, so ``jax.tree.map`` passes it by. It is interchangeable with optax's.

    >>> import jax
    >>> jax.tree.map(abs, {"mine": -1, "theirs": MaskedNode()})
    {'mine': 1, 'theirs': MaskedNode()}
    """

    __slots__ = ()


def is_masked(node: Any) -> bool:
    return type(node).__name__ == "MaskedNode" and isinstance(node, tuple)
