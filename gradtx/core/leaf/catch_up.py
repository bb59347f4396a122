"""Making up for the steps that rows have missed, from their stamps and the leaf's history."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf.codec import Format
from gradtx.core.leaf.history import WEIGHTS, Ledger, Name
from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.leaf.link import Link, Numbers, leaf_count
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.marks import COEFFICIENT, marked
from gradtx.core.spec.slots import Arrays, incremented

CLOCK = "catch_up"
LAST_STEP, HISTORY = "last_step", "history"


class Time(NamedTuple):
    """The clock's numbers for leaves of one type.

    Attributes:
        leaf_counts: Each leaf's sparse steps so far.
        span: The columns of the history, a power of two. One kernel serves every value.
    """

    leaf_counts: Array
    span: Any


class CaughtUp(NamedTuple):
    """Some rows after the steps that they missed.

    Attributes:
        lagging: Which of them missed any.
        drift: How far that moved the weights, if a rule moves them.
        slots: Each part's.
        stamps: The clock's entries, as they are stored.
    """

    lagging: Array
    drift: Array | None
    slots: dict[str, Arrays]
    stamps: Arrays


@dataclasses.dataclass(frozen=True)
class CatchUp:
    """The catch-up of one type of leaf.

    Attributes:
        parts: The rules whose slots catch up, wherever in the chain they are.
        moves: Whether any rule moves a row that has no gradient.
        ticks: Whether the leaf's count of sparse steps goes up, and so the rows' stamps with it.
    """

    ledger: Ledger
    parts: tuple[Link, ...]
    stamp: Format
    moves: bool
    ticks: bool

    def __call__(
        self,
        time: Time,
        leaf_index: Any,
        stamps: Array,
        history: Array,
        numbers: Mapping[str, Numbers],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> CaughtUp:
        """``history`` is flat, and the stamps have the parameter's rank."""
        count = leaf_count(time.leaf_counts, leaf_index)
        lagging, column = stamps < count, stamps & (time.span - 1)

        @functools.cache
        def recorded(row: int) -> Array:
            at = history.at[row * time.span + column]
            return marked(
                at.get(mode="promise_in_bounds", wrap_negative_indices=False), COEFFICIENT
            )

        def ended(link: Link, variable: Name) -> tuple[Any, Arrays]:
            ledger, rule = self.ledger, bound(link.rule, numbers[link.key].in_force)
            factors = {x[1]: recorded(n) for x, n in ledger.factor_rows.items() if x[0] == link.key}
            terms = (x for x in ledger.terms if x[0] == link.key)
            sums = {x[1]: recorded(ledger.row_of(variable, x)) for x in terms}
            return rule.idle_end(slots[link.key], factors, sums)

        drift = self._combined(WEIGHTS, recorded, ended, slots, weights) if self.moves else None
        caught_up = {}
        for link in self.parts:
            old = slots[link.key]
            if link.role in (Idle.FADES, Idle.COASTS):
                _, new = ended(link, WEIGHTS)
            else:
                new = {
                    x: self._combined((link.key, x), recorded, ended, slots, weights) for x in old
                }
            caught_up[link.key] = {name: jnp.where(lagging, new[name], old[name]) for name in old}
        now = incremented(count) if self.ticks else jnp.maximum(stamps, count)
        stored = self.stamp.encode(jnp.broadcast_to(now, stamps.shape))
        drift = None if drift is None else jnp.where(lagging, drift, 0)
        return CaughtUp(lagging, drift, caught_up, stored)

    def _combined(
        self,
        variable: Name,
        recorded: Callable[[int], Array],
        ended: Callable[[Link, Name], tuple[Any, Arrays]],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> Any:
        """A linear slot's new value, or the weights' change."""
        sources = {} if weights is None else {WEIGHTS: weights}
        parts = []
        for link in self.parts:
            if link.role is Idle.COASTS:
                parts.append(ended(link, variable)[0])
            elif link.role is Idle.LINEAR or link.key == variable[0]:
                sources |= {(link.key, name): x for name, x in slots[link.key].items()}
        for source, value in sources.items():
            share = recorded(self.ledger.row_of(variable, source))
            parts.append(jnp.where(share == 0, 0, share * value))  # A weight may be infinite.
        return functools.reduce(jnp.add, parts) if parts else None
