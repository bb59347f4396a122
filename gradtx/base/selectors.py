"""Selectors, which pick leaves of a tree: globs, trees of booleans, functions, and lists."""

import dataclasses
import difflib
import fnmatch
from collections.abc import Iterator, Mapping, Sequence
from typing import Any, TypeVar

import jax
import numpy as np

from gradtx.base.aliases import PyTree, Selector
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Leaves, Path, join, quote, quote_all
from gradtx.interop import containers

T = TypeVar("T")


@dataclasses.dataclass(frozen=True, repr=False)
class FrozenTree:
    """A tree of booleans or labels, in a form that can be hashed and compared."""

    entries: Any  # A tuple of (path, leaf) pairs. OmegaConf would reject that annotation.

    @classmethod
    def of(cls, tree: PyTree) -> "FrozenTree":
        def plain(leaf: Any) -> Any:
            return leaf.item() if isinstance(leaf, np.generic | np.ndarray | jax.Array) else leaf

        leaves = Leaves(tree)
        return cls(tuple((path, plain(leaves[path])) for path in sorted(leaves)))

    def thaw(self) -> PyTree:
        """Returns nested dicts. Trees are matched by path, so container types do not matter."""
        root: dict[str, Any] = {}
        for path, leaf in self.entries:
            if not path:
                return leaf
            node = root
            for key in path[:-1]:
                node = node.setdefault(key, {})
            node[path[-1]] = leaf
        return root

    def __repr__(self) -> str:
        return repr(self.thaw())


class FrozenMap(Mapping[Any, Any]):
    """A hashable dict. By default it keeps its order, since the first selector to match wins."""

    def __init__(self, entries: Mapping[Any, Any], *, ordered: bool = True) -> None:
        self.ordered = ordered
        self._entries = {
            key: entries[key] for key in (entries if ordered else sorted(entries, key=str))
        }

    def __getitem__(self, key: Any) -> Any:
        return self._entries[key]

    def __iter__(self) -> Iterator[Any]:
        return iter(self._entries)

    def __len__(self) -> int:
        return len(self._entries)

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Mapping) and list(self.items()) == list(other.items())

    def __hash__(self) -> int:
        return hash(tuple(self.items()))

    def __repr__(self) -> str:
        return repr(self._entries)


def freeze_selector(selector: Selector, what: str) -> Selector:
    """Checks a selector and makes it hashable. ``what`` names the argument in errors."""
    if isinstance(selector := containers.plain(selector), str | FrozenTree):
        return selector
    if isinstance(selector, list | tuple) and all(isinstance(glob, str) for glob in selector):
        return tuple(selector)
    # Test for a tree before a function, because an Equinox module of booleans is callable.
    if selector is not None and all(map(_is_boolean, jax.tree.leaves(selector))):
        return FrozenTree.of(selector)
    if callable(selector):
        return selector
    if isinstance(selector, list | tuple) and all(type(x) is str or callable(x) for x in selector):
        return tuple(selector)
    raise TypeError(
        f"{what} must be a glob such as '*/embedding', a list of globs, a tree of booleans or a "
        f"function that returns one, got {selector!r}."
    )


def select(selector: Selector, leaves: Leaves, what: str, *, whole: bool = True) -> set[Path]:
    """Returns the paths of the leaves that a selector from ``freeze_selector`` picks.

    With ``whole=False``, ``leaves`` may be only some of the parameters, so a glob that matches
    nothing is not an error.
    """
    if not leaves:  # tree_map_params calls init with an empty placeholder.
        return set()
    if callable(selector):
        result = selector(leaves.tree)
        selector = freeze_selector(result, f"the result of {what}")
        if callable(selector):
            raise TypeError(f"{what} must return a tree of booleans, got {result!r}.")
    if isinstance(selector, FrozenTree):
        flags = broadcast_prefix(selector.thaw(), leaves, what, whole=whole)
        return {path for path, flag in flags.items() if flag}
    entries = (selector,) if isinstance(selector, str) else selector
    picked: set[Path] = set(leaves) if entries and _excludes(entries[0]) else set()
    for entry in entries:
        if not isinstance(entry, str):
            picked |= select(entry, leaves, what, whole=whole)
            continue
        glob = entry.removeprefix("!")
        matches = {path for path in leaves if fnmatch.fnmatchcase(join(path), glob)}
        if whole and not matches:
            raise ValueError(f"{what}: the glob {glob!r} matches nothing. {_advice(glob, leaves)}")
        picked = picked - matches if _excludes(entry) else picked | matches
    return {path for path in picked if leaves[path] is not None}


def first_matches(picks: Sequence[tuple[T, set[Path]]], what: str, *, whole: bool) -> dict[Path, T]:
    """Maps each leaf to the name of the first selector that picks it.

    If the selectors saw the ``whole`` tree, it is an error for one to be left with no leaf.
    """
    chosen: dict[Path, T] = {}
    for name, paths in picks:
        if whole and not paths:
            raise ValueError(f"{what}: the selector for {name!r} picks no leaf. Remove it.")
        if whole and paths <= chosen.keys():
            raise ValueError(
                f"{what}: every leaf of {name!r} belongs to an earlier group, and the first match "
                f"wins: {chosen[min(paths)]!r} has {quote(min(paths))}. Put {name!r} earlier, or "
                "remove it."
            )
        chosen = dict.fromkeys(paths, name) | chosen
    return chosen


def broadcast_prefix(
    prefix: PyTree, leaves: Leaves, what: str, *, whole: bool = True
) -> dict[Path, Any]:
    """Broadcasts the tree ``prefix`` to ``leaves``: each gets the entry at or above its path."""
    if not leaves:
        return {}
    entries = Leaves(prefix)
    sources = {path: entries.covering(path) for path in leaves if leaves[path] is not None}
    spread_out = {}
    for path, source in sources.items():
        if source is None:
            raise ValueError(
                f"{what} has no entry for {quote(path)}. It must be shaped like the parameters, "
                f"or like a prefix of that tree; its entries are {quote_all(entries)}."
            )
        spread_out[path] = entries[source]
    if whole:
        known = {(), *(path[:length] for path in leaves for length in range(len(path) + 1))}
        for path in entries:
            if path not in known and leaves.covering(path) is None:
                raise ValueError(
                    f"{what} has an entry {quote(path)}, which is not among the parameters: "
                    f"{quote_all(leaves)}."
                )
    return spread_out


def _excludes(entry: object) -> bool:
    return isinstance(entry, str) and entry.startswith("!")


def _is_boolean(leaf: Any) -> bool:
    concrete = isinstance(leaf, bool | np.generic | np.ndarray | jax.Array) and not isinstance(
        leaf, Tracer
    )
    return concrete and np.ndim(leaf) == 0 and np.asarray(leaf).dtype == bool


def _advice(glob: str, leaves: Leaves) -> str:
    names = [join(path) for path in leaves]
    widened = [g for g in (f"*/{glob}", f"{glob}/*") if fnmatch.filter(names, g)]
    guesses = widened or difflib.get_close_matches(glob, names, n=1)
    guess = f"Did you mean {guesses[0]!r}? " if guesses else ""
    return f"{guess}The paths are {quote_all(leaves)}."
