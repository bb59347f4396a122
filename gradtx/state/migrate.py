"""Carries an optimizer's state over to an edited chain or model."""

from __future__ import annotations

import dataclasses
import operator
from collections.abc import Iterable, Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import ArrayLike, OptState, Params, TransformationLike
from gradtx.base.paths import Leaves, Path, join, quote_all
from gradtx.catch_up import edits
from gradtx.catch_up.clock import Clock
from gradtx.catch_up.rows import HISTORY, LAST_STEP
from gradtx.core.foreign import as_member
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import slow_weights
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Role, codecs_of, keys_of, with_role
from gradtx.engine.pipeline import Part
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.store import counted_paths
from gradtx.interop.adapters import own_form, users_form
from gradtx.rule.slots import CLOCK, COUNT, LEAF_COUNTS, OVERRIDES, Arrays, ShapedSlot, Slot
from gradtx.sparse.indexing import Shape, guess_depth
from gradtx.state import formats
from gradtx.state.old_state import Node, OldState
from gradtx.state.origins import Origins
from gradtx.state.places import Place, places_of
from gradtx.storage.codec import Codec
from gradtx.storage.narrow import MARKER


@dataclasses.dataclass(frozen=True)
class Report:
    """What ``migrate`` did with each entry of the state. Print it for a summary.

    Entries are named by their paths in the state, such as ``"scale_by_adam/mu/dense/kernel"``.

    Attributes:
        kept: The entries that were carried over.
        grown: The kept entries that have new rows. Those rows have their initial values.
        fresh: The entries that have their initial values from ``tx.init``.
        dropped: The old state's entries that were not used.
    """

    kept: tuple[str, ...]
    grown: tuple[str, ...]
    fresh: tuple[str, ...]
    dropped: tuple[str, ...]

    def __str__(self) -> str:
        return "\n".join(f"{key}: {', '.join(x) or 'nothing'}" for key, x in vars(self).items())


def migrate(
    old_state: OptState,
    tx: TransformationLike,
    params: Params,
    *,
    old_tx: TransformationLike | None = None,
) -> tuple[OptState, Report]:
    """Builds the state for a changed optimizer or model, and keeps what fits from the old state.

    Use it to continue training after you add or remove stages or layers, grow a vocabulary, change
    ``state_dtype``, or switch from optax.

    Stages are matched by kind, even if a wrapper was added or removed, and parameters by path. A
    table that has grown keeps the state of its old rows, and so do stacked tables whose vocabulary
    has. A parameter with any other new shape starts fresh. Moments are converted to the new
    ``state_dtype``. With ``catch_up=True``, rows that lag will catch up under the new optimizer.

    Args:
        old_state: A state from gradtx, or from one of optax's common ones, such as Adam's. It may
            also be a checkpoint that was restored with no template, as nested dicts.
        tx: The new optimizer.
        params: The new parameters.
        old_tx: The optimizer that made ``old_state``. Pass it if you add, remove or reorder stages
            of one kind, such as two ``ema``. They are then matched by their arguments and their
            neighbours. A state alone does not show that two of them have changed places.

    Returns:
        ``(state, report)``. The state shares no buffer with ``old_state``. The report's ``kept``,
        ``grown``, ``fresh`` and ``dropped`` list paths in the state, and printing it shows all
        four.

    Raises:
        ValueError: If ``old_state`` is not an optimizer's state, or if rows lag and ``tx`` cannot
            catch them up, or their table was renamed or shrunk. In that case, call ``gradtx.flush``
            with the old optimizer first. Also if it is unclear which old stage a new one continues,
            and the choice would change the updates.

    Examples:
        Add a row to a table and a new parameter, and keep the momentum.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, params = gradtx.sgd(0.1, momentum=0.9), {"table": jnp.ones(2)}
        >>> _, state = tx.update({"table": jnp.array([3.0, 4.0])}, tx.init(params))
        >>> state, report = gradtx.migrate(state, tx, {"table": jnp.ones(3), "bias": 0.0})
        >>> print(state["trace"]["trace"]["table"])
        [3. 4. 0.]
        >>> report.grown, report.fresh
        (('trace/trace/table',), ('trace/trace/bias',))
    """
    state, report, _ = migrated(own_form(old_tx, old_state), tx, params, old_tx)
    return users_form(tx, state, params), report


def migrated(
    old_state: OptState, tx: TransformationLike, params: Params, old_tx: TransformationLike | None
) -> tuple[OptState, Report, dict[Path, Path]]:
    """Does the work of ``migrate``, and also returns the old keys of each stage by its new ones."""
    transform = as_member(tx, "migrate: tx")
    former = None if old_tx is None else as_member(old_tx, "migrate: old_tx")
    state, report, old_keys = carry_over(old_state, transform, params, former)
    if formats.lacks_histories(old_state):
        state = formats.with_histories(pipeline_of(transform), params, state)
    return state, report, old_keys


def carry_over(
    old_state: OptState, tx: Transform, params: Params, old_tx: Transform | None = None
) -> tuple[OptState, Report, dict[Path, Path]]:
    """Does the work of ``migrated``, except that it makes up no missing history."""
    fresh, pipeline = Leaves(tx.init(params)), pipeline_of(tx)
    trained = params.fast if slow_weights.are_in_params(pipeline, params) else params
    places = places_of(pipeline, Flow.of_params(trained))
    migration = _Migration(OldState(old_state), old_tx, places, fresh, Leaves(trained))
    # A clock comes after its rules, since its history is valid only if they stay in place.
    for part in sorted((x.part for x in places if x.part), key=lambda x: x.stage.is_clock):
        migration.carry(part)
    migration.check_no_missed_steps_are_lost(Leaves(params))
    return fresh.rebuild({**fresh, **migration.carried}), migration.report(), migration.old_keys


class _Migration:
    """Collects the values that replace those of a fresh state.

    Attributes:
        old: The old state.
        fresh: The arrays from ``tx.init(params)``, by path.
        carried: The replacement values, by their paths in the new state.
        used: The paths in the old state that were read.
        params: The new parameters.
        old_shapes: The former shape of each entry that has grown.
        old_keys: The keys of the old stage that each new one continues.
    """

    def __init__(
        self,
        old: OldState,
        old_tx: Transform | None,
        places: list[Place],
        fresh: Leaves,
        params: Leaves,
    ) -> None:
        self.old, self.params = old, params
        self.fresh = {path: x for path, x in fresh.items() if x is not None}
        self.carried: dict[Path, Any] = {}
        self.used: set[Path] = set()
        self.old_shapes: dict[Path, Shape] = {}
        self.old_keys: dict[Path, Path] = {}
        self._origins = Origins(old, old_tx, places, self.fresh)

    def carry(self, part: Part) -> None:
        """Fills in one stage's entries from the old stages that match it."""
        own, layout = self._origins.entries(part), part.entries
        if not own:
            return
        names = [codec.name for codec in codecs_of(layout)]
        leaves = counted_paths({p[1:]: x for p, x in own.items() if p[0] == k} for k in names)
        sources: dict[Path, Node | None] = {}
        for leaf in leaves:
            node = self._origins.of_leaf(part, leaf)
            sources[leaf] = node if node and self._carry_leaf(part, leaf, node) else None
        main, has_settings = self._origins.of_stage(part, set(filter(None, sources.values())))
        if main:
            self.old_keys[part.keys] = main.keys
            skipped = [] if has_settings else [Role.SETTING]
            others = keys_of(
                with_role(layout, Role.SLOT, Role.STAMP, Role.LEAF_COUNT, Role.HISTORY, *skipped)
            )
            for path in (path for path in own if others.isdisjoint(path[:1])):
                self._carry_entry(part, path, main)
        if isinstance(part.stage, RuleStage) and self.old.is_optax and self.old.steps:
            self._set((*part.keys, COUNT), self.old.steps)
            self.used |= self.old.bare_counts()
        if any(sources.values()):
            self._carry_counts(part, own, sources)
        if main:
            self._stamp_new_rows(part, list(sources))
        if isinstance(part.stage, Clock) and self._has_the_same_order(part.keys, part.stage):
            for leaf, node in sources.items():
                if node and (path := (*part.keys, HISTORY, *leaf)) in self.fresh:
                    self._carry_history(path, leaf, node)

    def check_no_missed_steps_are_lost(self, params: Leaves) -> None:
        """Raises if lagging rows could never catch up, as those of a renamed leaf could not."""
        for node in self.old.named(CLOCK):
            for leaf in edits.lagging_leaves(node.arrays):
                stamps = (*node.keys, LAST_STEP, *leaf)
                leaf = leaf if leaf in params else leaf[:-1] if leaf[-1:] == ("value",) else leaf
                kept, rows = node.find(HISTORY, *leaf), np.shape(self.old.arrays[stamps])[:1]
                if (node.keys + kept if kept else stamps) in self.used:
                    continue
                if dtypes.shape_of(params.get(leaf))[:1] >= rows:
                    raise edits.unflushed_error(leaf)
                new = (x for x in params if node.find(LAST_STEP, *x) is None)
                if params.get(leaf) is not None or any(
                    np.shape(params[x])[:1] == rows for x in new
                ):
                    raise edits.renamed_error(leaf)

    def report(self) -> Report:
        if self.old.arrays and not self.old.is_concrete():
            raise ValueError(
                "migrate: old_state is not an optimizer state that gradtx recognizes. "
                f"It holds {quote_all(self.old.arrays)}. Call migrate(old_state, tx, params)."
            )

        def names(paths: Iterable[Path], arrays: Mapping[Path, Any]) -> tuple[str, ...]:
            # Leave out overrides that were never set, and the key that marks a state_dtype.
            paths = (p for p in paths if not (p and p[-1].startswith(MARKER)))
            return tuple(join(p) for p in sorted(paths) if OVERRIDES not in p or np.any(arrays[p]))

        return Report(
            kept=names(self.carried, self.carried),
            grown=names(self.old_shapes, self.carried),
            fresh=names(self.fresh.keys() - self.carried.keys(), self.fresh),
            dropped=names(self.old.arrays.keys() - self.used, self.old.arrays),
        )

    def _has_the_same_order(self, keys: Path, clock: Clock) -> bool:
        """Returns whether a clock's rules keep their names, and so their rows in its history."""
        rules = [(*keys[:-1], name) for name, runner in clock.rules.items() if runner.codecs]
        return all(self.old_keys.get(x, x)[-1:] == x[-1:] for x in rules)

    def _carry_entry(self, part: Part, path: Path, node: Node) -> None:
        found = node.find(*path)
        if found is not None and np.shape(node.arrays[found]) == self.fresh[part.keys + path].shape:
            self._set(part.keys + path, node.arrays[found])
            self.used.add(node.keys + found)

    def _carry_leaf(self, part: Part, leaf: Path, node: Node) -> bool:
        """Copies all of a leaf's slots from ``node`` or none, and returns whether it copied them.

        The slots only make sense together. The timestamps alone may be missing, and the rows then
        count as up to date.
        """
        codecs = [x for x in codecs_of(part.entries) if (*part.keys, x.name, *leaf) in self.fresh]
        stamps = with_role(part.entries, Role.STAMP)
        own = self._origins.entries(part)
        stored = {x.name: formats.slot_in_current_format(node, x, leaf, own) for x in codecs}
        for name, slot in ((codec.name, codec.slot) for codec in codecs):
            old = stored[name].get(name)
            shape = dtypes.shape_of(self.params.get(leaf))
            if name not in stamps if old is None else not _fits(old, own[name, *leaf], slot, shape):
                return False
        for codec in (x for x in codecs if stored[x.name]):
            self._carry_slot(part, codec, leaf, jax.tree.map(jnp.asarray, stored[codec.name]))
            self.used |= {node.keys + x for key in codec.any_keys if (x := node.find(key, *leaf))}
        return any(stored.values())

    def _carry_slot(self, part: Part, codec: Codec, leaf: Path, stored: Arrays) -> None:
        for key, array in codec.convert(stored, self.fresh[*part.keys, codec.name, *leaf]).items():
            path = (*part.keys, key, *leaf)
            if array.shape != self.fresh[path].shape:
                self.old_shapes[path] = array.shape
                array = _grown(array, self.fresh[path])
            self._set(path, array)

    def _carry_counts(
        self, part: Part, own: dict[Path, Any], sources: dict[Path, Node | None]
    ) -> None:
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
        if (
            history := edits.resized_history(node.get(HISTORY, *leaf), self.fresh[path])
        ) is not None:
            self._set(path, history)
            self.used.add(node.keys + (node.find(HISTORY, *leaf) or ()))

    def _stamp_new_rows(self, part: Part, leaves: list[Path]) -> None:
        """Marks the rows that were not carried over as up to date."""
        for name, entry in with_role(part.entries, Role.STAMP).items():
            now = {**self.fresh, **self.carried}
            for position, leaf in enumerate(leaves):
                path = (*part.keys, name, *leaf)
                stamp = now[*part.keys, entry.source][position]
                if path in self.old_shapes:
                    old = now[path][*map(slice, self.old_shapes[path])]
                    self._set(path, _grown(old, jnp.full_like(now[path], stamp)))
                elif path not in self.carried:
                    self._set(path, jnp.full_like(now[path], stamp))

    def _set(self, path: Path, value: ArrayLike) -> None:
        like = self.fresh[path]
        array = jnp.array(value, like.dtype)
        self.carried[path] = jax.device_put(array, like.sharding) if like.committed else array


def _fits(old: ArrayLike, new: jax.Array, slot: Slot, param_shape: Shape) -> bool:
    shape, drops_imaginary_part = np.shape(old), jnp.iscomplexobj(old) and not jnp.iscomplexobj(new)
    if isinstance(slot, ShapedSlot):
        return shape == new.shape and not drops_imaginary_part
    is_stack = guess_depth(param_shape) == 2 and (slot.kept_axes(param_shape) or ())[:2] == (0, 1)
    depth = 2 if is_stack else 1
    return (
        len(shape) == new.ndim
        and shape[depth:] == new.shape[depth:]
        and all(map(operator.le, shape, new.shape))
        and not drops_imaginary_part
    )


def _grown(old: jax.Array, fresh: jax.Array) -> jax.Array:
    """Returns ``fresh`` with the old values in its first rows."""
    corner = fresh.at[*map(slice, old.shape)]
    return corner.set(old.astype(fresh.dtype), out_sharding=meshes.explicit_sharding(fresh))
