"""The catch-up state of one chain during one call.

A row *lags* when sparse gradients have skipped it, and it has not yet made up those steps.
``clock.py`` describes the timestamps and histories from which it does so.
"""

import dataclasses
import functools
import math
import operator
from collections.abc import Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.paths import Leaves, join, quote
from gradtx.catch_up.history import HistoryLayout
from gradtx.catch_up.overdue_rows import add_overdue_rows, first_overdue_rows
from gradtx.catch_up.rows import HISTORY, LAST_FLUSH, CatchUp
from gradtx.engine import matching
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep, Paths
from gradtx.engine.rule_stage import BoundRule, RuleStage
from gradtx.engine.store import SlotStore, positions_of
from gradtx.rule.idle import INERT, MOVES_IDLE_ROWS
from gradtx.rule.slots import CLOCK, Shape, StageState
from gradtx.sparse.rows import SparseRows, row_shape, was_read_without_catch_up
from gradtx.storage.rounding import seed_of

_DISTANT = 2**30


class LaggingRows:
    """Holds what lagging rows need to catch up: timestamps, histories and the rules' slots.

    Args:
        rules: The chain's rules that take part in catch-up.
        layout: What each row of a history holds.
        store: The timestamps.
        flow: The leaves of this call.
        states: The state of each stage of the chain, and of the clock.
        stepping: The chain's rules that also take a step in this pass over the leaves.

    Attributes:
        parts: Those of the rules that have slots.
        moves: Whether the weights of an idle row lag, and not only its slots.
    """

    def __init__(
        self,
        rules: Mapping[str, RuleStage],
        layout: HistoryLayout,
        store: SlotStore,
        flow: Flow,
        states: Mapping[str, StageState],
        stepping: Sequence[BoundRule],
    ) -> None:
        self.rules, self.layout, self.store, self.flow, self.states = (
            rules,
            layout,
            store,
            flow,
            states,
        )
        self.moves = any(stage.when_idle in MOVES_IDLE_ROWS for stage in rules.values())
        self._stepping = {each.key: each for each in stepping}
        self.parts = [
            self._stepping.get(key) or stage.at_rest(key, flow, states[key])
            for key, stage in rules.items()
            if stage.codecs
        ]
        self.histories = dict(Leaves(states[CLOCK][HISTORY]))
        self.last_flush = jnp.asarray(states[CLOCK][LAST_FLUSH])
        self._first_overdue = functools.cache(
            lambda span: first_overdue_rows(self.store.counts, self.last_flush, span)
        )
        self._flushed: dict[int, bool | Array] = {}

    def tracks(self, leaf: Leaf) -> bool:
        """Returns whether the leaf has rows that can lag. Scalars and empty arrays have none."""
        return self.store.holds(leaf) and self.histories.get(leaf.path) is not None

    def leaves(self) -> list[Leaf]:
        return list(filter(self.tracks, self.flow))

    def count(self, leaf: Leaf) -> Array:
        """Returns the number of sparse steps that the leaf has taken."""
        return self.store.counts[self.store.positions[leaf.path]]

    def seed(self, leaf: Leaf) -> Array | None:
        """Returns the seed for rounding a narrow leaf's caught-up rows, in a read or a flush."""
        narrow = dtypes.is_narrow(leaf.param)
        return seed_of(join((CLOCK, *leaf.path)), self.count(leaf), 0) if narrow else None

    def span(self, leaf: Leaf) -> int:
        """Returns the number of steps that the leaf's history covers."""
        return self._history(leaf).shape[1]

    def any_lag(self, leaves: Sequence[Leaf]) -> Array:
        """Returns whether any of these leaves has had a sparse step since its last flush."""
        positions = np.array([self.store.positions[leaf.path] for leaf in leaves])
        return jnp.any((self.store.counts != self.last_flush)[positions])

    def stores(self, leaf: Leaf) -> dict[str, SlotStore]:
        """Returns the stores that hold the leaf's slots and timestamps, by stage."""
        if not self.tracks(leaf):
            return {}
        own = {x.key: x.store for x in self.parts if x.store and x.store.holds(leaf)}
        return {**own, CLOCK: self.store}

    def arrays(self, leaf: Leaf, seed: Array | None = None) -> LeafArrays[Array]:
        """Returns every array that the leaf's catch-up reads, in the form that back ends take."""
        slots = {key: store.get(leaf) for key, store in self.stores(leaf).items()}
        return leaf.arrays(slots, history=self._history(leaf).ravel(), seed=seed)

    def for_step(self, leaf: Leaf) -> CatchUp:
        parts, (stamp,) = (
            [x for x in self.parts if x.key in self.stores(leaf)],
            self.store.formats(leaf),
        )
        return CatchUp(
            counts=self.store.counts,
            span=np.int32(self.span(leaf)),
            resting=tuple(
                x.step_for(leaf, leaf.dtype) for x in parts if x.key not in self._stepping
            ),
            keys=tuple(x.key for x in parts),
            layout=self.layout,
            stamp=stamp,
            moves=self.moves,
            ticks=leaf.is_sparse and bool(self._stepping),
        )

    def step_without_rules(self, leaves: Sequence[Leaf], goal: Goal) -> LeafStep:
        """Returns a step that only catches up the rows in the ``update`` of leaves of one type."""
        return LeafStep(
            catch_up=self.for_step(leaves[0]),
            positions=positions_of(self.stores(leaves[0]), leaves),
            goal=goal,
            paths=Paths(leaf.path for leaf in leaves),
            owners=leaves[0].owners,
        )

    def in_rows(self, leaf: Leaf, rows: SparseRows) -> Leaf | None:
        """Returns a copy of the leaf with ``rows`` as its update.

        Returns ``None`` if those rows cannot catch up alone, since they share slots with others.
        """
        leaf = dataclasses.replace(leaf, update=rows)
        are_apart = all(x.keeps_stacked_rows_apart(leaf) for x in self.stores(leaf).values())
        return leaf if are_apart else None

    def begin_step(self, leaf: Leaf) -> Array:
        if leaf.is_sparse:
            self._begin_sparse_step(leaf)
        else:
            self.mark_flushed(leaf)
        return self._history(leaf).ravel()

    def _begin_sparse_step(self, leaf: Leaf) -> None:
        """Adds overdue rows to the leaf's update, and starts recording the step for its history."""
        if self.moves and was_read_without_catch_up(self.flow.grads.get(leaf.path)):
            raise ValueError(
                f"the gradient of {quote(leaf.path)} was taken from rows that have yet to catch "
                "up, so training would differ from dense training, and might diverge.\n"
                "  Differentiate gradtx.up_to_date(loss, tx, state), or use gradtx.TrainState. "
                "For NNX, that is gradtx.nnx.up_to_date(loss, optimizer)."
            )
        if leaf.pending and any(rule.role not in INERT for rule in leaf.pending.rules):
            leaf.resolve()  # Pending rules without catch_up must not see the overdue rows.
        (stamps,), span = self.store.get(leaf).values(), self.span(leaf)
        first, position = self._first_overdue(span), self.store.positions[leaf.path]
        shape = dtypes.shape_of(stamps)
        longest = self._longest.get((span, leaf.update.shape[1:]), 0) if len(shape) == 1 else 0
        add_overdue_rows(leaf, shape, first, position, span, longest or math.prod(shape))
        leaf.records, leaf.row_shape = (), row_shape(leaf.update)
        self.store.count_step(leaf)

    @functools.cached_property
    def _longest(self) -> dict[tuple[int, Shape], int]:
        """The most rows of any table with a sparse gradient, by its span and its rows' shape."""
        tables = ((x.update.shape, self.span(x)) for x in self.leaves() if x.is_sparse)
        known = sorted(x for x in tables if all(isinstance(size, int) for size in x[0]))
        return {(span, shape[1:]): shape[0] for shape, span in known}

    def mark_flushed(self, leaf: Leaf) -> None:
        self._flushed[self.store.positions[leaf.path]] = leaf.if_enabled(True, False)

    def next_states(self) -> dict[str, Any]:
        """Returns the new states of the clock, and of its rules that took no step in this pass."""
        flushed = [self._flushed.get(n, False) for n in range(len(self.last_flush))]
        convert = (np if all(isinstance(x, bool) for x in flushed) else jnp).array
        old = self.states[CLOCK]
        counts = self.store.counts
        # A distant flush is moved closer, or the count would wrap around and meet it again.
        last_flush = counts - jnp.minimum(counts - self.last_flush, _DISTANT)
        clock = {
            **self.store.state(operator.add),
            LAST_FLUSH: jnp.where(convert(flushed), counts, last_flush),
            HISTORY: Leaves(old[HISTORY]).rebuild(self.histories),
        }
        others = {x.key: x.next_state() for x in self.parts if x.key not in self._stepping}
        return {**others, CLOCK: clock}

    def _history(self, leaf: Leaf) -> Array:
        shape, rows = dtypes.shape_of(self.histories[leaf.path]), len(self.layout.start())
        if len(shape) != 2 or shape[0] != rows or shape[1].bit_count() != 1 or shape[1] == 1:
            raise matching.foreign_state_error(
                f"the history of {quote(leaf.path)} in {CLOCK} has shape {shape}, but this chain "
                f"needs shape ({rows}, n), where n is a power of two"
            )
        return jnp.asarray(self.histories[leaf.path])
