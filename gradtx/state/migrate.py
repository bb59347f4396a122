"""Carrying a state over to an edited chain or model."""

import dataclasses
import warnings
from collections.abc import Iterable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.combinators.wrapper import Wrapper
from gradtx.core.catching_up import flushed
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.catch_up import CLOCK, HISTORY, LAST_STEP
from gradtx.core.leaf.codec import Codec
from gradtx.core.leaf.narrow import MARKER
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS, OVERRIDES, ShapedSlot, Slot
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.layout import Role, codecs_of, keys_of, with_role
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.stage import Part
from gradtx.core.tree.store import counted_paths
from gradtx.paths import Leaves, Path, join, quote_all
from gradtx.state import histories, replay
from gradtx.state.old_state import Node, OldState

_CLIMBER = "adv_state"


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
    that has grown keeps its old rows. Slots are converted to the new ``state_dtype``. Rows that
    have yet to catch up do so under the new optimizer. If it cannot do that, an error asks for a
    ``flush`` first.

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
    state, report = carried_over(old_state, transform, params)
    if histories.is_format_1(OldState(old_state)):
        _, state = flushed(transform, params, state, action=replay.record)
    return state, report


def carried_over(old_state: Any, tx: Transform, params: PyTree) -> tuple[Any, Report]:
    """``migrate``, but a catch-up of format 1 has its stamps and no history yet."""
    fresh = Leaves(tx.init(params))
    migration = _Migration(OldState(old_state), fresh)
    for part in pipeline_of(tx).parts():
        migration.carry(part)
    migration.check_nothing_is_owed(Leaves(params))
    return fresh.rebuild({**fresh, **migration.carried}), migration.report()


class _Migration:
    def __init__(self, old: OldState, fresh: Leaves) -> None:
        self.old = old
        self.fresh = {path: x for path, x in fresh.items() if x is not None}
        self.carried: dict[Path, Any] = {}
        self.used: set[Path] = set()
        self.old_rows: dict[Path, int] = {}

    def carry(self, part: Part) -> None:
        own, layout = self._own(part), part.entries
        names = [codec.name for codec in codecs_of(layout)]
        nodes = sorted(self._candidates(part, own), key=lambda node: node.keys != part.keys)
        leaves = counted_paths({p[1:]: x for p, x in own.items() if p[0] == k} for k in names)
        sources = {
            leaf: next((node for node in nodes if self._carry_leaf(part, leaf, node)), None)
            for leaf in leaves
        }
        # A stage that is still in its old place keeps its entries for itself.
        free = [x for x in nodes if x.keys == part.keys or (*x.keys, COUNT) not in self.fresh]
        main = next((x for x in nodes if x in free or x in sources.values()), None)
        if main:
            # Where several stages could be the source, it is not known whose settings these are.
            ambiguous = [Role.SETTING] if main.keys != part.keys and len(nodes) > 1 else []
            others = keys_of(
                with_role(layout, Role.SLOT, Role.STAMP, Role.LEAF_COUNT, Role.HISTORY, *ambiguous)
            )
            for path in (path for path in own if others.isdisjoint(path[:1])):
                self._carry_entry(part, path, main)
        if isinstance(part.stage, Runner) and self.old.is_optax and self.old.steps:
            self._set((*part.keys, COUNT), self.old.steps)
            self.used |= self.old.bare_counts()
        if any(sources.values()):
            self._carry_counts(part, own, sources)
        if main:
            self._stamp_new_rows(part, list(sources))
        for leaf, node in sources.items():
            if (
                node
                and (path := (*part.keys, HISTORY, *leaf)) in self.fresh
                and part.stage.is_clock
            ):
                self._carry_history(path, leaf, node)

    def check_nothing_is_owed(self, params: Leaves) -> None:
        """Refuses to drop the steps that a leaf's rows have missed, unless the leaf has gone."""
        for node in self.old.named(CLOCK):
            for leaf in histories.lagging_leaves(node):
                stamps = (*node.keys, LAST_STEP, *leaf)
                leaf = leaf if leaf in params else leaf[:-1] if leaf[-1:] == ("value",) else leaf
                kept, rows = node.find(HISTORY, *leaf), np.shape(self.old.arrays[stamps])[:1]
                if (node.keys + kept if kept else stamps) in self.used:
                    continue
                if dtypes.shape_of(params.get(leaf))[:1] >= rows:
                    raise histories.unflushed_error(leaf)
                new = (x for x in params if node.find(LAST_STEP, *x) is None)
                if params.get(leaf) is not None or any(
                    np.shape(params[x])[:1] == rows for x in new
                ):
                    warnings.warn(histories.renamed_warning(leaf), stacklevel=4)

    def report(self) -> Report:
        if self.old.arrays and not self.old.is_known():
            raise ValueError(
                "migrate: old_state is no state that it knows. "
                f"It holds {quote_all(self.old.arrays)}. Call migrate(old_state, tx, params)."
            )

        def names(paths: Iterable[Path], arrays: Any) -> tuple[str, ...]:
            # An override that was never set is not worth a line, and nor is a marker.
            paths = (p for p in paths if not (p and p[-1].startswith(MARKER)))
            return tuple(join(p) for p in sorted(paths) if OVERRIDES not in p or np.any(arrays[p]))

        return Report(
            kept=names(self.carried, self.carried),
            grown=names(self.old_rows, self.carried),
            fresh=names(self.fresh.keys() - self.carried.keys(), self.fresh),
            dropped=names(self.old.arrays.keys() - self.used, self.old.arrays),
        )

    def _own(self, part: Part) -> dict[Path, Any]:
        """The part's fresh entries by their paths within it, without those of what it wraps."""
        depth, inners = len(part.keys), part.stage.inners()
        below = {path[depth:]: x for path, x in self.fresh.items() if path[:depth] == part.keys}
        return {p: x for p, x in below.items() if not any(p[: len(at)] == at for at in inners)}

    def _candidates(self, part: Part, own: dict[Path, Any]) -> list[Node]:
        if part.stage.is_foreign:
            return self.old.named(part.name) or [self.old.node(())]
        if isinstance(part.stage, Wrapper) and part.stage.state_type:
            trees = {codec.name for codec in codecs_of(part.entries)}
            return self.old.holding({path[0] for path in own if len(path) == 1} - trees)
        counts = getattr(part.stage.value, "bias_correction", False)
        nodes = self.old.named(part.name) + self.old.from_optax(part.name, counts)
        # SAM's two optimizers may have stages of one name, and only one of them descends.
        return [x for x in nodes if (_CLIMBER in x.keys) == (_CLIMBER in part.keys)]

    def _carry_entry(self, part: Part, path: Path, node: Node) -> None:
        found = node.find(*path)
        if found is not None and np.shape(node.arrays[found]) == self.fresh[part.keys + path].shape:
            self._set(part.keys + path, node.arrays[found])
            self.used.add(node.keys + found)

    def _carry_leaf(self, part: Part, leaf: Path, node: Node) -> bool:
        """Takes all of a leaf's slots, or none, since they only make sense together.

        A stamp may be missing: the rows are then taken to be up to date.
        """
        codecs = [x for x in codecs_of(part.entries) if (*part.keys, x.name, *leaf) in self.fresh]
        stamps = with_role(part.entries, Role.STAMP)
        for name, slot in ((codec.name, codec.slot) for codec in codecs):
            old, new = node.get(name, *leaf), self.fresh[*part.keys, name, *leaf]
            if node.keys != part.keys and (*node.keys, name, *leaf) in self.fresh:
                return False
            if old is not None and _buffers_whole_tables(node, (name, *leaf), new.shape):
                self._set((*part.keys, name, *leaf), old)
                self.used.add((*node.keys, name, *leaf))
                return True
            if name not in stamps if old is None else not _fits(old, new, slot):
                return False
        found = [codec for codec in codecs if node.find(codec.name, *leaf)]
        for codec in found:
            self._carry_slot(part, codec, leaf, node)
        return bool(found)

    def _carry_slot(self, part: Part, codec: Codec, leaf: Path, node: Node) -> None:
        paths = {key: path for key in codec.any_keys if (path := node.find(key, *leaf))}
        stored = {key: jnp.asarray(node.arrays[path]) for key, path in paths.items()}
        for key, array in codec.convert(stored, self.fresh[*part.keys, codec.name, *leaf]).items():
            path = (*part.keys, key, *leaf)
            if array.shape != self.fresh[path].shape:
                self.old_rows[path] = len(array)
                array = jnp.concatenate([array, self.fresh[path][len(array) :]])
            self._set(path, array)
        self.used |= {node.keys + path for path in paths.values()}

    def _carry_counts(self, part: Part, own: Any, sources: dict[Path, Node | None]) -> None:
        names = [codec.name for codec in codecs_of(part.entries)]
        for key in with_role(part.entries, Role.LEAF_COUNT):
            entries = np.array(own[key,])
            for position, (leaf, node) in enumerate(sources.items()):
                if node and (found := node.find(key)):
                    entries[position] = np.asarray(node.arrays[found])[node.position(leaf, names)]
                    self.used.add(node.keys + found)
                elif node and key == LEAF_COUNTS:
                    entries[position] = self.old.steps
            self._set((*part.keys, key), entries)

    def _carry_history(self, path: Path, leaf: Path, node: Node) -> None:
        if (history := histories.carried(node, leaf, self.fresh[path])) is not None:
            self._set(path, history)
            self.used.add(node.keys + (node.find(HISTORY, *leaf) or ()))

    def _stamp_new_rows(self, part: Part, leaves: list[Path]) -> None:
        """Marks the rows that were not carried over as up to date."""
        for name, entry in with_role(part.entries, Role.STAMP).items():
            now = {**self.fresh, **self.carried}
            for position, leaf in enumerate(leaves):
                path = (*part.keys, name, *leaf)
                stamp = now[*part.keys, entry.source][position]
                if path in self.old_rows:
                    self._set(path, now[path].at[self.old_rows[path] :].set(stamp))
                elif path not in self.carried:
                    self._set(path, jnp.full_like(now[path], stamp))

    def _set(self, path: Path, value: Any) -> None:
        like = self.fresh[path]
        array = jnp.array(value, like.dtype)
        self.carried[path] = jax.device_put(array, like.sharding) if like.committed else array


def _buffers_whole_tables(node: Node, path: Path, shape: tuple[int, ...]) -> bool:
    """Whether gradients of stacked tables wait here in format 1, whose shape they then keep."""
    ids, old = node.get(*path[:-1], "indices"), np.shape(node.get(*path))
    fits = path[-1:] == ("values",) and old != shape == old[:2] + old[3:]
    return fits and ids is not None and bool(np.any(np.asarray(ids) >= 0))


def _fits(old: Any, new: Any, slot: Slot) -> bool:
    shape, loses_a_part = np.shape(old), jnp.iscomplexobj(old) and not jnp.iscomplexobj(new)
    if isinstance(slot, ShapedSlot):
        return shape == new.shape and not loses_a_part
    if slot.per_row and len(shape) == 1 < new.ndim:  # Stacked tables, in state format 1.
        shape += new.shape[1:]
    return (
        len(shape) == new.ndim
        and shape[1:] == new.shape[1:]
        and shape[:1] <= new.shape[:1]
        and not loses_a_part
    )
