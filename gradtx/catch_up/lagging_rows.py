"""The catch-up state of one chain during one call.

A row *lags* when sparse gradients have skipped it, and it has not yet made up those steps.
``clock.py`` describes the timestamps and histories from which it does so.
"""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.batch import Batch
from gradtx.base import dtypes
from gradtx.base.paths import Leaves, join, quote
from gradtx.catch_up.clock import LAST_FLUSH, Clock
from gradtx.catch_up.overdue_rows import add_overdue_rows, first_overdue_rows
from gradtx.catch_up.rows import CLOCK, HISTORY, CatchUp, ClockValues
from gradtx.engine import matching
from gradtx.engine.bound_rule import BoundRule
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.leaf_step import LeafStep, Scalars
from gradtx.engine.rule_step import RuleScalars
from gradtx.engine.store import SlotStore, leaf_indices
from gradtx.rule.slots import Arrays, StageState
from gradtx.sparse.rows import SparseRows, row_shape, was_read_without_catch_up
from gradtx.storage.rounding import seed_of

_DISTANT = 2**30


class LaggingRows:
    """Holds what lagging rows need to catch up: timestamps, histories and the rules' slots.

    Args:
        clock: The chain's clock.
        flow: The leaves of this call.
        states: The state of each stage of the chain, and of the clock.
        stepping: The chain's rules that also take a step in this pass over the leaves.
    """

    def __init__(
        self,
        clock: Clock,
        flow: Flow,
        states: Mapping[str, StageState],
        stepping: Sequence[BoundRule] = (),
    ) -> None:
        self.clock, self.flow, self.states = clock, flow, states
        self._stepping = {each.key: each for each in stepping}
        self.parts = [
            self._stepping.get(key) or BoundRule(key, runner, flow, states[key], steps=False)
            for key, runner in clock.rules.items()
            if runner.codecs
        ]
        self.store = clock.store(flow, states[CLOCK])
        self.histories = dict(Leaves(states[CLOCK][HISTORY]))
        self.last_flush = jnp.asarray(states[CLOCK][LAST_FLUSH])
        self._first_overdue = functools.cache(
            lambda span: first_overdue_rows(self.store.counts, self.last_flush, span)
        )
        self._flushed: dict[int, bool | Array] = {}

    def tracks(self, leaf: Leaf) -> bool:
        """Returns whether the leaf has rows that can lag. Scalars and empty arrays have none."""
        return self.store.holds(leaf) and self.histories.get(leaf.path) is not None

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
        own = {x.key: x.store for x in self.parts if x.store and x.store.holds(leaf)}
        return {**own, CLOCK: self.store}

    def slots(self, leaf: Leaf) -> dict[str, Arrays]:
        """Returns every array that the leaf's catch-up reads, in the form that back ends take."""
        stored = {key: store.get(leaf) for key, store in self.stores(leaf).items()}
        return {**stored, HISTORY: {HISTORY: self._history(leaf).ravel()}}

    def plan(
        self, leaf: Leaf, *, ticks: bool
    ) -> tuple[CatchUp, ClockValues, dict[str, RuleScalars]]:
        """Returns the catch-up function and its scalar inputs, for all leaves of this leaf's type.

        ``ticks`` says whether the call is a sparse step, which advances the timestamps.
        """
        parts = [each for each in self.parts if each.key in self.stores(leaf)]
        links = tuple(each.link(leaf, leaf.dtype) for each in parts)
        numbers = {x.key: x.numbers(leaf, link.dtype) for x, link in zip(parts, links, strict=True)}
        (stamp,) = self.store.formats(leaf)
        catch_up = CatchUp(
            self.clock.history_layout, links, stamp, self.clock.moves_idle_rows, ticks
        )
        return catch_up, ClockValues(self.store.counts, np.int32(self.span(leaf))), numbers

    def catch_up_step(self, leaves: Sequence[Leaf], *, only_reads: bool) -> tuple[LeafStep, Batch]:
        """Returns a step that only catches rows up, with its operands, for leaves of one type.

        Each leaf's ``update`` selects the rows. With ``only_reads``, the step returns the caught-up
        weights, and changes no slot.
        """
        catch_up, time, numbers = self.plan(first := leaves[0], ticks=False)
        members = [x.member(self.slots(x), None if only_reads else self.seed(x)) for x in leaves]
        batch = Batch(
            Scalars(numbers, time, (), None), leaf_indices(self.stores(first), leaves), members
        )
        return LeafStep((), catch_up, True, only_reads, not only_reads, first.path), batch

    def in_rows(self, leaf: Leaf, rows: SparseRows) -> Leaf | None:
        """Returns a copy of the leaf with ``rows`` as its update.

        Returns ``None`` if those rows cannot catch up alone, since they share slots with others.
        """
        leaf = dataclasses.replace(leaf, update=rows)
        return (
            leaf
            if all(x.keeps_stacked_rows_apart(leaf) for x in self.stores(leaf).values())
            else None
        )

    def begin_sparse_step(self, leaf: Leaf) -> None:
        """Adds overdue rows to the leaf's update, and starts recording the step for its history."""
        if self.clock.moves_idle_rows and was_read_without_catch_up(self.flow.grads.get(leaf.path)):
            raise ValueError(
                f"the gradient of {quote(leaf.path)} was taken from rows that have yet to catch "
                "up, so training would differ from dense training, and might diverge.\n"
                "  Differentiate gradtx.up_to_date(loss, tx, state), or use gradtx.TrainState. "
                "For NNX, that is gradtx.nnx.up_to_date(loss, optimizer)."
            )
        (stamps,), leaf_index = self.store.get(leaf).values(), self.store.positions[leaf.path]
        add_overdue_rows(
            leaf,
            dtypes.shape_of(stamps),
            self._first_overdue(self.span(leaf)),
            leaf_index,
            self.span(leaf),
        )
        leaf.records, leaf.row_shape = (), row_shape(leaf.update)
        self.store.count_step(leaf)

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
        shape, rows = (
            dtypes.shape_of(self.histories[leaf.path]),
            len(self.clock.history_layout.start()),
        )
        if len(shape) != 2 or shape[0] != rows or shape[1].bit_count() != 1 or shape[1] == 1:
            raise matching.foreign_state_error(
                f"the history of {quote(leaf.path)} in {CLOCK} has shape {shape}, but this chain "
                f"needs shape ({rows}, n), where n is a power of two"
            )
        return jnp.asarray(self.histories[leaf.path])


Action: TypeAlias = Callable[[LaggingRows], None]
"""Acts on one chain's lagging rows outside a step, for example by flushing them."""
