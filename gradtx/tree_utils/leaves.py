"""Maps over pytrees, treating each ``SparseRows`` as one leaf."""

from collections.abc import Callable
from typing import Any

import jax

from gradtx.base.aliases import PyTree
from gradtx.sparse.rows import is_rows as is_rows
from gradtx.sparse.rows import with_values


def dense(leaf: Any) -> Any:
    return leaf.to_dense() if is_rows(leaf) else leaf


def leaves_of(tree: PyTree) -> list[Any]:
    return jax.tree.leaves(tree, is_rows)


def map_leaves(f: Callable[..., Any], *trees: PyTree, with_none: bool = False) -> PyTree:
    return jax.tree.map(f, *trees, is_leaf=lambda x: is_rows(x) or (with_none and x is None))


def on_values(f: Callable[[Any], Any], leaf: Any) -> Any:
    """Applies ``f`` to an array, or to the values of ``SparseRows``. ``f`` must map 0 to 0."""
    return with_values(leaf, f(leaf.values)) if is_rows(leaf) else f(leaf)


def each_value(f: Callable[[Any], Any], tree: PyTree) -> PyTree:
    return map_leaves(lambda leaf: on_values(f, leaf), tree)
