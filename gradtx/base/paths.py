"""Pytrees as mappings from paths to leaves. A path is a tuple of keys, as strings.

Parameters, gradients and optimizer state are matched by path, not by tree structure. So an error
can name the key that differs, and ``None`` can replace any leaf. Paths also ignore Flax's boxes
(wrappers such as ``nnx.Param``), which NNX passes to ``init`` but not to ``update``.
"""

from collections.abc import Container, Iterable, Iterator, Mapping
from typing import Any, TypeAlias

import jax

from gradtx.base.aliases import PyTree
from gradtx.interop import frameworks
from gradtx.interop.frameworks import Static, is_masked

Path: TypeAlias = tuple[str, ...]


class Atom:
    """The base class of pytree nodes that count as one leaf, such as ``SparseRows``."""


class Leaves(Mapping[Path, Any]):
    """The leaves of a pytree by path. ``None`` and each ``Atom`` count as leaves.

    A ``MaskedNode`` appears as ``None``. With ``static_floats``, a Python float inside an Equinox
    module appears wrapped in ``Static``.
    """

    def __init__(self, tree: PyTree, *, static_floats: bool = False) -> None:
        self.tree = tree
        box_types = frameworks.box_types()

        def is_box(node: object) -> bool:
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
        """Returns the path of the leaf at ``path`` or at a prefix of it, or else ``None``."""
        prefixes = (path[:length] for length in range(len(path), -1, -1))
        return next((prefix for prefix in prefixes if prefix in self._leaves), None)

    def rebuild(self, values: Mapping[Path, Any], *, unboxed: Container[Path] = ()) -> PyTree:
        """Builds a tree of this structure from ``values``, with ``None`` for each missing path.

        A Flax box describes its array's axes, so list a path in ``unboxed`` if its new value has
        another shape.
        """
        nodes = []
        for path in self._leaves:
            value = frameworks.unwrapped(values.get(path))
            value = self._masked.get(path) if value is None else value
            if not (value is None or is_masked(value) or path in unboxed) and path in self._boxes:
                value = self._boxes[path].unflatten([value])
            nodes.append(value)
        return self._structure.unflatten(nodes)


def with_leaves(tree: PyTree, leaves: Mapping[int, Any]) -> PyTree:
    """Returns a copy of the tree with new leaves at these positions of its flattened form."""
    old, structure = jax.tree.flatten(tree)
    return jax.tree.unflatten(structure, [leaves.get(*pair) for pair in enumerate(old)])


def path_of(keys: Iterable[object]) -> Path:
    """Converts one of JAX's key paths to a ``Path``."""
    return tuple(jax.tree_util.keystr((key,), simple=True) for key in keys)


def join(path: Path) -> str:
    """Formats a path as ``"a/b/c"``, the text that globs match."""
    return "/".join(path)


def quote(path: Path) -> str:
    """Formats a path for an error message."""
    return repr(join(path)) if path else "the root leaf"


def quote_all(paths: Iterable[Path], limit: int = 8) -> str:
    names = [quote(path) for path in paths]
    rest = f" and {len(names) - limit} more" if len(names) > limit else ""
    return (", ".join(names[:limit]) or "none") + rest


def _is_leaf(node: object) -> bool:
    return node is None or isinstance(node, Atom) or is_masked(node)
