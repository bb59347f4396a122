"""Catch-up: applying to a row the steps that it missed while it had no gradient.

Each row has a timestamp, the leaf's count of sparse steps when the row was last updated. A row lags
if its timestamp is behind the leaf's count. The timestamp selects a column of the leaf's history
(see ``history.py``), whose coefficients turn the row's old values into current ones.

The count wraps around at the limit of int32, so only differences between counts have a meaning.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base.aliases import ArrayLike
from gradtx.catch_up.history import WEIGHTS, HistoryLayout, Name
from gradtx.engine.rule_step import LeafIndex, Link, RuleScalars, leaf_count
from gradtx.rule.hyperparameters import with_current_values
from gradtx.rule.idle import Idle
from gradtx.rule.marks import COEFFICIENT, marked
from gradtx.rule.slots import Arrays
from gradtx.storage.codec import Format

CLOCK = "catch_up"
"""The state key of the clock, which holds the rows' timestamps and the leaves' histories."""
LAST_STEP, HISTORY = "last_step", "history"


class ClockValues(NamedTuple):
    """The clock's traced values, for leaves of one type.

    Attributes:
        leaf_counts: How many sparse steps each leaf has taken.
        span: The number of columns in the history, a power of two. It is traced so that one kernel
            serves every span.
    """

    leaf_counts: Array
    span: np.int32 | Array


class CaughtUp(NamedTuple):
    """Some rows of a leaf, after the steps that they missed.

    Attributes:
        lagging: Which of the rows had missed a step.
        drift: How far the missed steps moved the weights, or ``None`` if no rule moves them.
        slots: The caught-up slots of each rule, decoded.
        stamps: The rows' new timestamps, as they are stored.
    """

    lagging: Array
    drift: Array | None
    slots: dict[str, Arrays]
    stamps: Arrays


@dataclasses.dataclass(frozen=True)
class CatchUp:
    """The catch-up of one type of leaf, as a pure function.

    Attributes:
        history_layout: The layout of the history.
        parts: The rules whose slots catch up, wherever in the chain they are.
        stamp: How the timestamps are stored.
        moves: Whether any rule moves a row that has no gradient.
        ticks: Whether this call is a sparse step, which adds 1 to the leaf's count and so to the
            new timestamps.
    """

    history_layout: HistoryLayout
    parts: tuple[Link, ...]
    stamp: Format
    moves: bool
    ticks: bool

    def __call__(
        self,
        time: ClockValues,
        leaf_index: LeafIndex,
        stamps: Array,
        history: Array,
        numbers: Mapping[str, RuleScalars],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> CaughtUp:
        """Catches up some rows. ``history`` is flat, and ``stamps`` has the parameter's rank."""
        count = leaf_count(time.leaf_counts, leaf_index)
        lagging, column = count - stamps > 0, stamps & (time.span - 1)

        @functools.cache
        def recorded(row: int) -> Array:
            at = history.at[row * time.span + column]
            return marked(
                at.get(mode="promise_in_bounds", wrap_negative_indices=False), COEFFICIENT
            )

        def idle_end(link: Link, variable: Name) -> tuple[ArrayLike, Arrays]:
            history_layout, rule = (
                self.history_layout,
                with_current_values(link.rule, numbers[link.key].in_force),
            )
            factors = {
                x[1]: recorded(n) for x, n in history_layout.factor_rows.items() if x[0] == link.key
            }
            terms = (x for x in history_layout.terms if x[0] == link.key)
            sums = {x[1]: recorded(history_layout.row_of(variable, x)) for x in terms}
            return rule.idle_end(slots[link.key], factors, sums)

        drift = (
            self._linear_combination(WEIGHTS, recorded, idle_end, slots, weights)
            if self.moves
            else None
        )
        caught_up = {}
        for link in self.parts:
            old = slots[link.key]
            if link.role in (Idle.FADES, Idle.COASTS):
                _, new = idle_end(link, WEIGHTS)
            else:
                new = {
                    x: self._linear_combination((link.key, x), recorded, idle_end, slots, weights)
                    for x in old
                }
            caught_up[link.key] = {name: jnp.where(lagging, new[name], old[name]) for name in old}
        now = count + 1 if self.ticks else jnp.where(lagging, count, stamps)
        stored = self.stamp.encode(jnp.broadcast_to(now, stamps.shape))
        drift = None if drift is None else jnp.where(lagging, drift, 0)
        return CaughtUp(lagging, drift, caught_up, stored)

    def _linear_combination(
        self,
        variable: Name,
        recorded: Callable[[int], Array],
        idle_end: Callable[[Link, Name], tuple[ArrayLike, Arrays]],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> Any:
        """Returns the new value of a linear rule's slot, or for ``WEIGHTS`` the weights' change."""
        sources = {} if weights is None else {WEIGHTS: weights}
        parts = []
        for link in self.parts:
            if link.role is Idle.COASTS:
                parts.append(idle_end(link, variable)[0])
            elif link.role is Idle.LINEAR or link.key == variable[0]:
                sources |= {(link.key, name): x for name, x in slots[link.key].items()}
        for source, value in sources.items():
            coefficient = recorded(self.history_layout.row_of(variable, source))
            # A weight may be infinite, and 0 * inf is NaN.
            parts.append(jnp.where(coefficient == 0, 0, coefficient * value))
        return functools.reduce(jnp.add, parts) if parts else None
