"""Finding a stage's entries in a state that comes without its optimizer."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx import dtypes
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS, OVERRIDES
from gradtx.core.tree.store import counted_paths
from gradtx.paths import Leaves, Path

# The fields of optax's states that hold what these stages' slots do.
_IN_OPTAX = {
    "trace": [{"trace"}],
    "scale_by_rms": [{"nu"}, {COUNT, "nu"}],
    "scale_by_stddev": [{"mu", "nu"}, {COUNT, "mu", "nu"}],
    "scale_by_adam": [{COUNT, "mu", "nu"}],
    "scale_by_rss": [{"sum_of_squares"}],
}


@dataclasses.dataclass(frozen=True, eq=False)
class Node:
    """The arrays below one place in the old state, by their paths from there."""

    keys: Path
    arrays: Mapping[Path, Any]

    def find(self, *path: str) -> Path | None:
        """The path as it is stored: restored with no template, a Flax box is a level ``value``."""
        return next((x for x in (path, (*path, "value")) if x in self.arrays), None)

    def get(self, *path: str) -> Any:
        found = self.find(*path)
        return None if found is None else self.arrays[found]

    def position(self, path: Path, slots: Any) -> int:
        """A leaf's place in ``leaf_counts``."""
        trees = ({p[1:]: x for p, x in self.arrays.items() if p[0] == name} for name in slots)
        counted = counted_paths(trees)
        return counted.index(path if path in counted else (*path, "value"))


class OldState:
    def __init__(self, state: Any) -> None:
        self.arrays = {path: x for path, x in Leaves(state).items() if x is not None}
        self.children: dict[Path, set[str]] = {}
        for path in self.arrays:
            for depth, key in enumerate(path):
                self.children.setdefault(path[:depth], set()).add(key)
        own_keys = {LEAF_COUNTS, OVERRIDES}
        self.is_optax = not any(keys & own_keys for keys in self.children.values())
        if self.is_optax:  # Its float16 arrays are plain numbers, and not gradtx's narrow format.
            halves = {p: x for p, x in self.arrays.items() if dtypes.dtype_of(x) == np.float16}
            self.arrays |= {path: x.astype(np.float32) for path, x in halves.items()}
        self.node = functools.cache(self._node)

    def is_known(self) -> bool:
        return bool(self.holding({COUNT}) or any(self.from_optax(name, True) for name in _IN_OPTAX))

    def named(self, name: str) -> list[Node]:
        """The stages of this name, wherever they are."""
        return [self.node(keys) for keys in self.children if keys[-1:] == (name,)]

    def holding(self, fields: set[str]) -> list[Node]:
        return [self.node(keys) for keys, own in self.children.items() if fields <= own]

    def from_optax(self, stage_name: str, counts: bool) -> list[Node]:
        """``counts`` says whether the stage reads its count, which optax keeps only then."""
        forms = _IN_OPTAX.get(stage_name, []) if self.is_optax else []
        if stage_name == "scale_by_stddev" and not counts:
            forms = forms[:1]  # The other is Adam's too.
        return [self.node(keys) for keys, own in self.children.items() if own in forms]

    @functools.cached_property
    def steps(self) -> int:
        """The steps that an optax run has taken, or 0 if it did not count them."""
        nodes = (node.get(COUNT) for node in self.holding({COUNT}))
        return max((int(x) for x in nodes if x is not None and np.ndim(x) == 0), default=0)

    def bare_counts(self) -> set[Path]:
        """Where optax keeps a count and nothing else, as it does for a schedule."""
        return {(*keys, COUNT) for keys, own in self.children.items() if own == {COUNT}}

    def _node(self, keys: Path) -> Node:
        below = ((path, x) for path, x in self.arrays.items() if path[: len(keys)] == keys)
        return Node(keys, {path[len(keys) :]: x for path, x in below})
