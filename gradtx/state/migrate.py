"""Carrying a state over to an edited chain or model."""

import dataclasses
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.combinators.wrapper import Wrapper
from gradtx.core import storage
from gradtx.core.catch_up.clock import TOTAL
from gradtx.core.foreign import Foreign, as_transform
from gradtx.core.layout import Part, parts
from gradtx.core.slots import COUNT, LEAF_COUNTS, OVERRIDES, Slot, scales_of, to_nearest
from gradtx.core.store import counted_paths
from gradtx.core.tunable import Tunable
from gradtx.paths import Leaves, Path, PyTree, join, quote_all
from gradtx.state.old_state import Node, OldState


@dataclasses.dataclass(frozen=True)
class Report:
    """What ``migrate`` did, as slash-joined paths in the state.

    Attributes:
        kept: The entries that were carried over.
        grown: Those of them that have new rows, which start fresh.
        fresh: The entries that start as ``init`` makes them.
        dropped: The old state's entries that were not used.
    """

    kept: tuple[str, ...]
    grown: tuple[str, ...]
    fresh: tuple[str, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(f"{key}: {', '.join(x) or 'nothing'}" for key, x in vars(self).items())


def migrate(old_state: Any, tx: Any, params: PyTree) -> tuple[Any, Report]:
    """The state of ``tx`` for ``params``, with what fits taken from ``old_state``, and a report.

    Stages are matched by name, also where a wrapper has come or gone, and leaves by path. A table
    that has grown keeps its old rows. Slots are converted to the new ``state_dtype``. If the old
    optimizer caught up, ``flush`` it before dropping ``catch_up``.

    Args:
        old_state: A state of gradtx, or of optax's SGD, RMSProp, Adagrad, Adam or AdamW. It may be
            live, or restored with no template. It shares no buffer with the result.

    >>> import gradtx
    >>> old = gradtx.trace(0.9).init({"a": 0.0})
    >>> state, report = migrate(old, gradtx.trace(0.9), {"a": 0.0, "b": 0.0})
    >>> report.fresh
    ('trace/trace/b',)
    """
    transform = as_transform(tx, "migrate: tx")
    fresh = Leaves(transform.init(params))
    migration = _Migration(OldState(old_state), fresh)
    for part in parts(transform):
        migration.carry(part)
    return fresh.rebuild({**fresh, **migration.carried}), migration.report()


class _Migration:
    def __init__(self, old: OldState, fresh: Leaves) -> None:
        self.old = old
        self.fresh = {path: x for path, x in fresh.items() if x is not None}
        self.carried: dict[Path, Any] = {}
        self.used: set[Path] = set()
        self.old_rows: dict[Path, int] = {}

    def carry(self, part: Part) -> None:
        own = self._own(part)
        nodes = sorted(self._candidates(part, own), key=lambda node: node.keys != part.keys)
        leaves = counted_paths({p[1:]: x for p, x in own.items() if p[0] == k} for k in part.slots)
        sources = {
            leaf: next((node for node in nodes if self._carry_leaf(part, leaf, node)), None)
            for leaf in leaves
        }
        # A stage that is still in its old place keeps its entries for itself.
        free = [x for x in nodes if x.keys == part.keys or (*x.keys, COUNT) not in self.fresh]
        main = next((x for x in nodes if x in free or x in sources.values()), None)
        trees = {key for name in part.slots for key in (name, scales_of(name))}
        if main:
            ambiguous = [OVERRIDES] if main.keys != part.keys and len(nodes) > 1 else []
            for path in own:
                if not set(path[:1]) & {*trees, LEAF_COUNTS, TOTAL, *ambiguous}:
                    self._carry_entry(part, path, main)
        if isinstance(part.stage, Tunable) and self.old.is_optax and self.old.steps:
            self._set((*part.keys, COUNT), self.old.steps)
            self.used |= self.old.bare_counts()
        if part.slots and any(sources.values()):
            self._carry_counts(part, own, sources)
        if part.stage is None and main:
            self._start_new_rows(part, sources)

    def report(self) -> Report:
        if self.old.arrays and not self.old.is_known():
            raise ValueError(
                "migrate: old_state is no state that it knows. "
                f"It holds {quote_all(self.old.arrays)}. Call migrate(old_state, tx, params)."
            )

        def names(paths: Iterable[Path], arrays: Any) -> tuple[str, ...]:
            # An override that was never set is not worth a line.
            return tuple(join(p) for p in sorted(paths) if OVERRIDES not in p or np.any(arrays[p]))

        return Report(
            kept=names(self.carried, self.carried),
            grown=names(self.old_rows, self.carried),
            fresh=names(self.fresh.keys() - self.carried.keys(), self.fresh),
            dropped=names(self.old.arrays.keys() - self.used, self.old.arrays),
        )

    def _own(self, part: Part) -> dict[Path, Any]:
        """The part's fresh entries by their paths within it, without those of what it wraps."""
        depth, inners = len(part.keys), part.stage.inners() if part.stage else ()
        below = {path[depth:]: x for path, x in self.fresh.items() if path[:depth] == part.keys}
        return {p: x for p, x in below.items() if not any(p[: len(at)] == at for at in inners)}

    def _candidates(self, part: Part, own: dict[Path, Any]) -> list[Node]:
        if isinstance(part.stage, Foreign):
            return self.old.named(part.name) or [self.old.node(())]
        if isinstance(part.stage, Wrapper) and part.stage.state_type:
            return self.old.holding({path[0] for path in own if len(path) == 1} - part.slots.keys())
        counts = getattr(part.stage, "bias_correction", False)
        return self.old.named(part.name) + self.old.from_optax(part.name, counts)

    def _carry_entry(self, part: Part, path: Path, node: Node) -> None:
        found = node.find(*path)
        if found is not None and np.shape(node.arrays[found]) == self.fresh[part.keys + path].shape:
            self._set(part.keys + path, node.arrays[found])
            self.used.add(node.keys + found)

    def _carry_leaf(self, part: Part, leaf: Path, node: Node) -> bool:
        """Takes all of a leaf's slots, or none, since they only make sense together."""
        names = [name for name in part.slots if (*part.keys, name, *leaf) in self.fresh]
        for name in names:
            old, new = node.get(name, *leaf), self.fresh[*part.keys, name, *leaf]
            if node.keys != part.keys and (*node.keys, name, *leaf) in self.fresh:
                return False
            if name != "log_decay" and (old is None or not _fits(old, new)):
                return False
        for name in (name for name in names if node.find(name, *leaf)):
            keys = name, scales_of(name)
            olds, news = [node.get(x, *leaf) for x in keys], [(*part.keys, x, *leaf) for x in keys]
            slot = part.slots[name]
            if self.old.is_optax and olds[0].dtype == storage.HALF:
                olds[0] = olds[0].astype(np.float32)  # A plain float16, not gradtx's format.
            converted = _converted(slot, *olds, stored=self.fresh[news[0]].dtype)
            for path, array in zip(news, converted, strict=True):
                if array is not None and array.shape != self.fresh[path].shape:
                    self.old_rows[path] = len(array)
                    array = jnp.concatenate([array, self.fresh[path][len(array) :]])
                if array is not None:
                    self._set(path, array)
            self.used |= {node.keys + found for x in keys if (found := node.find(x, *leaf))}
        return True

    def _carry_counts(self, part: Part, own: Any, sources: dict[Path, Node | None]) -> None:
        for key in (key for key in (LEAF_COUNTS, TOTAL) if (key,) in own):
            entries = np.array(own[key,])
            for position, (leaf, node) in enumerate(sources.items()):
                if node and (found := node.find(key)):
                    entries[position] = np.asarray(node.arrays[found])[
                        node.position(leaf, part.slots)
                    ]
                    self.used.add(node.keys + found)
                elif node and key == LEAF_COUNTS:
                    entries[position] = self.old.steps
            self._set((*part.keys, key), entries)

    def _start_new_rows(self, part: Part, sources: dict[Path, Node | None]) -> None:
        """Marks the rows that a clock has not seen as up to date."""
        now = {**self.fresh, **self.carried}
        for position, leaf in enumerate(sources):
            marks = {"last_step": now[*part.keys, LEAF_COUNTS][position]}
            marks["last_tree_step"] = now[*part.keys, COUNT]
            if "log_decay" in part.slots:
                marks["log_decay"] = now[*part.keys, TOTAL][position, 0]
            for name, mark in marks.items():
                path = (*part.keys, name, *leaf)
                mark = mark.astype(now[path].dtype)
                if path in self.old_rows:
                    self._set(path, now[path].at[self.old_rows[path] :].set(mark))
                elif path not in self.carried:
                    self._set(path, jnp.full_like(now[path], mark))

    def _set(self, path: Path, value: Any) -> None:
        like = self.fresh[path]
        array = jnp.array(value, like.dtype)
        self.carried[path] = jax.device_put(array, like.sharding) if like.committed else array


def _fits(old: Any, new: Any) -> bool:
    shape, loses_a_part = np.shape(old), jnp.iscomplexobj(old) and not jnp.iscomplexobj(new)
    return (
        len(shape) == new.ndim
        and shape[1:] == new.shape[1:]
        and shape[:1] <= new.shape[:1]
        and not loses_a_part
    )


def _converted(slot: Slot, array: Any, scales: Any, *, stored: Any) -> tuple[Any, Any]:
    array, scales = jnp.asarray(array), None if scales is None else jnp.asarray(scales)
    if array.dtype == stored:
        return array, scales
    if slot.is_coded(array.dtype):
        array = storage.decode(array, scales, slot.real)
    return (
        to_nearest(array, stored, slot.real)
        if slot.is_coded(stored)
        else (array.astype(stored), None)
    )
