"""Pytrees as mappings from paths to leaves.

Parameters, gradients and slots are matched by path, not by tree structure. That lets an error name
the key that differs, lets ``None`` stand for any leaf, and sees through Flax's boxes, which NNX
shows to ``init`` but not to ``update``.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax

from gradtx import frameworks
from gradtx.aliases import PyTree
from gradtx.frameworks import Static
from gradtx.masked_node import is_masked

Path: TypeAlias = tuple[str, ...]


class Atom:
    """A pytree node that stands for a single array, and so has a path of its own."""


class Leaves(Mapping[Path, Any]):
    """The leaves of a pytree by path, ``None`` and atoms included.

    A ``MaskedNode`` shows as ``None``. With ``static_floats``, a Python float inside an Equinox
    module shows as ``Static``.
    """

    def __init__(self, tree: PyTree, *, static_floats: bool = False) -> None:
        self.tree = tree
        box_types = frameworks.box_types()

        def is_box(node: Any) -> bool:
            return isinstance(node, box_types) and len(jax.tree.leaves(node, _is_leaf)) == 1

        self._structure: Any
        nodes, self._structure = jax.tree.flatten_with_path(
            tree, lambda node: _is_leaf(node) or is_box(node)
        )
        self._leaves: dict[Path, Any] = {}
        self._boxes: dict[Path, Any] = {}
        self._masked: dict[Path, Any] = {}
        has_floats = static_floats and any(type(node) in (float, complex) for _, node in nodes)
        modules = frameworks.equinox_modules(tree) if has_floats else []
        for keys, node in nodes:
            path = path_of(keys)
            if is_box(node):
                (node,), self._boxes[path] = jax.tree.flatten(node, _is_leaf)
            if is_masked(node):
                node, self._masked[path] = None, node
            if type(node) in (float, complex) and any(keys[: len(x)] == x for x in modules):
                node = Static(node)
            self._leaves[path] = node

    def __getitem__(self, path: Path) -> Any:
        return self._leaves[path]

    def __iter__(self) -> Iterator[Path]:
        return iter(self._leaves)

    def __len__(self) -> int:
        return len(self._leaves)

    def covering(self, path: Path) -> Path | None:
        """The leaf at ``path`` or above it, where this tree is a prefix of another."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((prefix for prefix in prefixes if prefix in self._leaves), None)

    def rebuild(self, values: Mapping[Path, Any], *, unboxed: Container[Path] = ()) -> PyTree:
        """The same tree holding ``values``, with ``None`` wherever they have no entry.

        A box describes its array's axes, so values of another shape must be ``unboxed``.
        """
        nodes = []
        for path in self._leaves:
            value = frameworks.unwrapped(values.get(path))
            value = self._masked.get(path) if value is None else value
            if not (value is None or is_masked(value) or path in unboxed) and path in self._boxes:
                value = self._boxes[path].unflatten([value])
            nodes.append(value)
        return self._structure.unflatten(nodes)


def path_of(keys: Iterable[Any]) -> Path:
    """From JAX's key path."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def join(path: Path) -> str:
    """The text that globs match."""
    return "/".join(path)


def quote(path: Path) -> str:
    """A path as error messages show it."""
    return repr(join(path)) if path else "the root leaf"


def quote_all(paths: Iterable[Path], limit: int = 8) -> str:
    names = [quote(path) for path in paths]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + rest


def _is_leaf(node: Any) -> bool:
    return node is None or isinstance(node, Atom) or is_masked(node)
