"""What the rows under one clock have missed, during one call."""

import dataclasses
import functools
import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core.backends.batch import Batch
from gradtx.core.leaf.catch_up import CLOCK, HISTORY, CatchUp, Time
from gradtx.core.leaf.link import Numbers
from gradtx.core.leaf.step import LeafStep, Scalars
from gradtx.core.spec.slots import Arrays
from gradtx.core.tree import matching
from gradtx.core.tree.active import Active
from gradtx.core.tree.clock import LAST_FLUSH, Clock
from gradtx.core.tree.flow import Flow, Leaf
from gradtx.core.tree.store import SlotStore, leaf_indices
from gradtx.core.tree.sweep import phases, sweep
from gradtx.paths import Leaves, quote
from gradtx.sparse.rows import is_from_stored_rows, row_shape


class Arrears:
    """It has the clock's entries, and the slots of every rule that catches up with it.

    Args:
        stepping: Those of the pipeline's rules that take a step in the same pass.
    """

    def __init__(
        self, clock: Clock, flow: Flow, states: Mapping[str, Any], stepping: Sequence[Active] = ()
    ) -> None:
        self.clock, self.flow, self.states = clock, flow, states
        self._stepping = {each.key: each for each in stepping}
        self.parts = [
            self._stepping.get(key) or Active(key, runner, flow, states[key], steps=False)
            for key, runner in clock.rules.items()
            if runner.codecs
        ]
        self.store = clock.store(flow, states[CLOCK])
        self.histories = dict(Leaves(states[CLOCK][HISTORY]))
        self.last_flush = jnp.asarray(states[CLOCK][LAST_FLUSH])
        self._phases = functools.cache(
            lambda span: phases(self.store.counts, self.last_flush, span)
        )
        self._flushed: dict[int, Any] = {}

    def tracks(self, leaf: Leaf) -> bool:
        """Whether it has rows that can lag, as a scalar or an empty array has not."""
        return self.store.holds(leaf) and self.histories.get(leaf.path) is not None

    def count(self, leaf: Leaf) -> Array:
        return self.store.counts[self.store.positions[leaf.path]]

    def span(self, leaf: Leaf) -> int:
        return self._history(leaf).shape[1]

    def any_lag(self, leaves: Sequence[Leaf]) -> Array:
        """Whether one of them has had a sparse step since all its rows were last up to date."""
        positions = np.array([self.store.positions[leaf.path] for leaf in leaves])
        return jnp.any((self.store.counts != self.last_flush)[positions])

    def stores(self, leaf: Leaf) -> dict[str, SlotStore]:
        own = {x.key: x.store for x in self.parts if x.store and x.store.holds(leaf)}
        return {**own, CLOCK: self.store}

    def slots(self, leaf: Leaf) -> dict[str, Arrays]:
        """All that the leaf's catch-up reads, as a back end takes it."""
        stored = {key: store.get(leaf) for key, store in self.stores(leaf).items()}
        return {**stored, HISTORY: {HISTORY: self._history(leaf).ravel()}}

    def plan(self, leaf: Leaf, *, ticks: bool) -> tuple[CatchUp, Time, dict[str, Numbers]]:
        """For leaves of this one's type."""
        parts = [each for each in self.parts if each.key in self.stores(leaf)]
        links = tuple(each.link(leaf, leaf.dtype) for each in parts)
        numbers = {x.key: x.numbers(leaf, link.dtype) for x, link in zip(parts, links, strict=True)}
        (stamp,) = self.store.formats(leaf)
        catch_up = CatchUp(self.clock.ledger, links, stamp, self.clock.moves, ticks)
        return catch_up, Time(self.store.counts, np.int32(self.span(leaf))), numbers

    def alone(self, leaves: Sequence[Leaf], *, only_reads: bool) -> tuple[LeafStep, Batch]:
        """A step that only catches up the rows of their updates, for leaves of one type."""
        catch_up, time, numbers = self.plan(first := leaves[0], ticks=False)
        members = [leaf.member(self.slots(leaf)) for leaf in leaves]
        batch = Batch(
            Scalars(numbers, time, (), None), leaf_indices(self.stores(first), leaves), members
        )
        return LeafStep((), catch_up, True, only_reads, not only_reads, first.path), batch

    def in_rows(self, leaf: Leaf, rows: Any) -> Leaf | None:
        """The leaf with this update, unless those rows share their slots with others."""
        leaf = dataclasses.replace(leaf, update=rows)
        return (
            leaf
            if all(x.keeps_stacked_rows_apart(leaf) for x in self.stores(leaf).values())
            else None
        )

    def begin_sparse_step(self, leaf: Leaf) -> None:
        if self.clock.moves and is_from_stored_rows(self.flow.grads.get(leaf.path)):
            warnings.warn(
                f"the gradient of {quote(leaf.path)} was taken from rows that have yet to catch "
                "up, so this run will stray from the dense one, and may diverge.\n"
                "  Differentiate gradtx.up_to_date(loss, tx, state), or use gradtx.train_step. "
                "For NNX, that is gradtx.nnx.up_to_date(loss, optimizer).",
                stacklevel=2,
            )
        (stamps,), leaf_index = self.store.get(leaf).values(), self.store.positions[leaf.path]
        sweep(
            leaf,
            dtypes.shape_of(stamps),
            self._phases(self.span(leaf)),
            leaf_index,
            self.span(leaf),
        )
        leaf.passages, leaf.row_shape = (), row_shape(leaf.update)
        self.store.tick(leaf)

    def mark_flushed(self, leaf: Leaf) -> None:
        self._flushed[self.store.positions[leaf.path]] = leaf.if_enabled(True, False)

    def next_states(self) -> dict[str, Any]:
        """Those of the clock, and of its rules that take no step."""
        flushed = [self._flushed.get(n, False) for n in range(len(self.last_flush))]
        convert: Any = np.array if all(isinstance(x, bool) for x in flushed) else jnp.array
        old = self.states[CLOCK]
        clock = {
            **self.store.state(),
            LAST_FLUSH: jnp.where(convert(flushed), self.store.counts, self.last_flush),
            HISTORY: Leaves(old[HISTORY]).rebuild(self.histories),
        }
        others = {x.key: x.next_state() for x in self.parts if x.key not in self._stepping}
        return {**others, CLOCK: clock}

    def _history(self, leaf: Leaf) -> Array:
        shape, rows = dtypes.shape_of(self.histories[leaf.path]), len(self.clock.ledger.start())
        if len(shape) != 2 or shape[0] != rows or shape[1].bit_count() != 1 or shape[1] == 1:
            raise matching.foreign_state_error(
                f"the history of {quote(leaf.path)} in {CLOCK} has shape {shape}, but this chain "
                f"keeps {rows} numbers for each of a power of two of steps"
            )
        return jnp.asarray(self.histories[leaf.path])


Action: TypeAlias = Callable[[Arrears], None]
"""Does something about the rows that lag, outside a step."""
