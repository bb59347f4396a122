"""Recognizes the objects of Flax, Equinox and other libraries, without importing them."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax

from gradtx.base.aliases import PyTree


def loaded(module: str, *names: str) -> tuple[Any, ...]:
    """Returns the named classes of ``module``, or ``()`` if the program has not imported it.

    No object can be an instance of a class that was never imported, so the result suits
    ``isinstance``.
    """
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def is_masked(node: object) -> bool:
    """Returns whether the node is optax's ``MaskedNode``, or gradtx's."""
    return type(node).__name__ == "MaskedNode" and isinstance(node, tuple)


def box_types() -> tuple[type, ...]:
    """Returns the classes of Flax's boxes, which wrap one array with its metadata."""
    return loaded("flax.nnx", "Variable") + loaded("flax.core.meta", "AxisMetadata")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """Wraps a value that is a compile-time constant, so it is neither traced nor trained."""

    value: Any

    def __eq__(self, other: object) -> bool:
        same_type = isinstance(other, Static) and type(other.value) is type(self.value)
        return same_type and bool(other.value == self.value)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.value)


def equinox_modules(tree: PyTree) -> list[jax.tree_util.KeyPath]:
    """Returns the key paths of the outermost Equinox modules in ``tree``."""
    if not (modules := loaded("equinox", "Module")):
        return []
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, modules))
    return [keys for keys, node in nodes if isinstance(node, modules)]


def with_static_leaves(tree: PyTree) -> PyTree:
    """Wraps each leaf that is not an array or a number in ``Static``, so ``jit`` accepts the tree.

    Inside an Equinox module, Python numbers and booleans are wrapped too.
    """
    modules = loaded("equinox", "Module")

    def wrapped(node: Any) -> Any:
        if isinstance(node, modules):
            return jax.tree.map(lambda x: x if is_array(x) else Static(x), node)
        return node if is_array(node) or isinstance(node, int | float | complex) else Static(node)

    return jax.tree.map(wrapped, tree, is_leaf=lambda node: isinstance(node, modules))


def without_static_leaves(
    tree: PyTree, is_leaf: Callable[[Any], bool] = lambda node: False
) -> PyTree:
    return jax.tree.map(unwrapped, tree, is_leaf=lambda x: isinstance(x, Static) or is_leaf(x))


def unwrapped(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Static) else leaf


def is_array(leaf: object) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)
