"""Finds a stage's entries in a state, without the optimizer that made the state."""

import dataclasses
import functools
from collections.abc import Iterable, Mapping
from typing import Any

import numpy as np

from gradtx.base import dtypes
from gradtx.base.aliases import OptState
from gradtx.base.paths import Leaves, Path
from gradtx.engine.store import counted_paths
from gradtx.interop.optax_states import COUNTERPARTS, recognized_by
from gradtx.rule.slots import COUNT, LEAF_COUNTS, OVERRIDES


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """A subtree of the old state: its path, ``keys``, and its arrays by relative path."""

    keys: Path
    arrays: Mapping[Path, Any]

    def find(self, *path: str) -> Path | None:
        """Returns the path as it is stored, or ``None`` if it is absent.

        In a checkpoint restored with no template, a Flax box adds a last key, ``value``.
        """
        return next((x for x in (path, (*path, "value")) if x in self.arrays), None)

    def get(self, *path: str) -> Any:
        found = self.find(*path)
        return None if found is None else self.arrays[found]

    def position(self, path: Path, slots: Iterable[str]) -> int:
        """Returns a leaf's index in ``leaf_counts``, given the names of the stage's slots."""
        trees = ({p[1:]: x for p, x in self.arrays.items() if p[0] == name} for name in slots)
        counted = counted_paths(trees)
        return counted.index(path if path in counted else (*path, "value"))


class OldState:
    """A gradtx or optax state, live or restored as nested dicts, indexed by path."""

    def __init__(self, state: OptState) -> None:
        self.arrays = {path: x for path, x in Leaves(state).items() if x is not None}
        self.children: dict[Path, set[str]] = {}
        for path in self.arrays:
            for depth, key in enumerate(path):
                self.children.setdefault(path[:depth], set()).add(key)
        gradtx_keys = {LEAF_COUNTS, OVERRIDES}
        self.is_optax = not any(keys & gradtx_keys for keys in self.children.values())
        if self.is_optax:  # optax stores float16 as plain values, where gradtx may store a root.
            halves = {p: x for p, x in self.arrays.items() if dtypes.dtype_of(x) == np.float16}
            self.arrays |= {path: x.astype(np.float32) for path, x in halves.items()}
        self.node = functools.cache(self._node)

    def is_concrete(self) -> bool:
        """Returns whether the tree looks like an optimizer's state."""
        return bool(
            self.holding({COUNT}) or any(self.from_optax(name, True) for name in COUNTERPARTS)
        )

    def named(self, name: str) -> list[Node]:
        """Returns the subtrees under the key ``name``, at any depth."""
        return [self.node(keys) for keys in self.children if keys[-1:] == (name,)]

    def holding(self, fields: set[str]) -> list[Node]:
        """Returns the subtrees that have all of ``fields`` as keys."""
        return [self.node(keys) for keys, children in self.children.items() if fields <= children]

    def from_optax(self, stage_name: str, needs_count: bool) -> list[Node]:
        """Returns the subtrees of an optax state that correspond to a gradtx stage.

        ``needs_count`` is whether the stage has bias correction. Only then does optax keep a count.
        """
        forms = recognized_by(stage_name, needs_count) if self.is_optax else []
        return [self.node(keys) for keys, children in self.children.items() if children in forms]

    @functools.cached_property
    def steps(self) -> int:
        """The number of steps that an optax run has taken, or 0 if its state has no count."""
        nodes = (node.get(COUNT) for node in self.holding({COUNT}))
        return max((int(x) for x in nodes if x is not None and np.ndim(x) == 0), default=0)

    def bare_counts(self) -> set[Path]:
        """Returns the paths of the counts that are alone in their subtree, as a schedule's is."""
        return {(*keys, COUNT) for keys, children in self.children.items() if children == {COUNT}}

    def _node(self, keys: Path) -> Node:
        below = ((path, x) for path, x in self.arrays.items() if path[: len(keys)] == keys)
        return Node(keys, {path[len(keys) :]: x for path, x in below})
