"""A pytree as a flat dict of arrays, which any checkpoint library can save."""

import dataclasses
from collections.abc import Mapping
from typing import Any, TypeAlias

import jax

from gradtx.base import dtypes
from gradtx.base.aliases import PyTree
from gradtx.base.paths import join, path_of
from gradtx.interop import frameworks

Flat: TypeAlias = dict[str, Any]
"""Arrays by their paths, such as ``"dense/kernel"``."""


@dataclasses.dataclass(frozen=True)
class Form:
    """All of a tree but its arrays: the containers, and leaves such as a module's functions."""

    structure: Any
    keys: tuple[str, ...]

    def tree(self, arrays: Mapping[str, Any]) -> PyTree:
        leaves = [arrays[key] for key in self.keys]
        return frameworks.without_static_leaves(jax.tree.unflatten(self.structure, leaves))


def flattened(tree: PyTree) -> tuple[Flat, Form]:
    """Splits a tree. Linen's boxes stay around their arrays, where Flax finds the shardings."""
    boxes = frameworks.loaded("flax.core.meta", "AxisMetadata")
    leaves, structure = jax.tree.flatten_with_path(
        frameworks.with_static_leaves(tree), lambda node: isinstance(node, boxes)
    )
    keys = tuple(join(path_of(keys)) or "root" for keys, _ in leaves)
    arrays = {key: leaf for key, (_, leaf) in zip(keys, leaves, strict=True)}
    if len(arrays) < len(keys):
        twice = next(key for key in keys if keys.count(key) > 1)
        raise ValueError(f"TrainState: two leaves have the path {twice!r}. Rename one of them.")
    return arrays, Form(structure, keys)


def mismatch(given: Mapping[str, Any], wanted: Mapping[str, Any]) -> str | None:
    """Describes the first difference in keys or shapes, or returns ``None`` if there is none."""
    for key in sorted(wanted.keys() ^ given.keys()):
        return f"{key!r} is {'missing' if key in wanted else 'not expected'}"
    for key in wanted:
        got, want = (dtypes.shape_of(jax.tree.leaves(x[key])[0]) for x in (given, wanted))
        if got != want:
            return f"{key!r} has shape {got}, where {want} is needed"
    return None
