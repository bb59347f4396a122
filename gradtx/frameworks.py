"""What gradtx knows about the objects of other libraries, none of which it imports."""

import dataclasses
import sys
from collections.abc import Callable
from typing import Any

import jax


def loaded(module: str, *names: str) -> tuple[Any, ...]:
    """A library's classes. If the program has not imported it, no object can be one of them."""
    found = (getattr(sys.modules.get(module), name, None) for name in names)
    return tuple(kind for kind in found if kind is not None)


def box_types() -> tuple[type, ...]:
    """Flax's wrappers around one array."""
    return loaded("flax.nnx", "Variable") + loaded("flax.core.meta", "AxisMetadata")


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True, eq=False)
class Static:
    """A value that is part of the program, and so is neither traced nor trained."""

    value: Any

    def __eq__(self, other: object) -> bool:
        same_type = isinstance(other, Static) and type(other.value) is type(self.value)
        return same_type and bool(other.value == self.value)  # type: ignore[attr-defined]

    def __hash__(self) -> int:
        return hash(self.value)


def equinox_modules(tree: Any) -> list[tuple[Any, ...]]:
    """The key paths of the outermost ones."""
    if not (modules := loaded("equinox", "Module")):
        return []
    nodes = jax.tree.leaves_with_path(tree, lambda node: isinstance(node, modules))
    return [keys for keys, node in nodes if isinstance(node, modules)]


def with_static_leaves(tree: Any) -> Any:
    """The tree as ``jit`` can take it, with ``Static`` around each leaf that is not a number.

    Inside an Equinox module, Python's own numbers and flags are static too.
    """
    modules = loaded("equinox", "Module")

    def wrapped(node: Any) -> Any:
        if isinstance(node, modules):
            return jax.tree.map(lambda x: x if is_array(x) else Static(x), node)
        return node if is_array(node) or isinstance(node, int | float | complex) else Static(node)

    return jax.tree.map(wrapped, tree, is_leaf=lambda node: isinstance(node, modules))


def without_static_leaves(tree: Any, is_leaf: Callable[[Any], bool] = lambda node: False) -> Any:
    return jax.tree.map(unwrapped, tree, is_leaf=lambda x: isinstance(x, Static) or is_leaf(x))


def unwrapped(leaf: Any) -> Any:
    return leaf.value if isinstance(leaf, Static) else leaf


def is_array(leaf: Any) -> bool:
    return hasattr(leaf, "dtype") and hasattr(leaf, "shape") and not isinstance(leaf, type)
