"""The arithmetic that brings some rows of a leaf up to date.

Each row has a timestamp, the leaf's count of sparse steps when the row was last updated. A row lags
if its timestamp is behind the leaf's count. The timestamp selects a column of the leaf's history
(see ``history.py``), whose coefficients turn the row's old values into current ones.

The count wraps around at the limit of int32, so only differences between counts have a meaning.
"""

import dataclasses
import functools
import math
from collections.abc import Mapping
from typing import Any, cast

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.base.aliases import ArrayLike
from gradtx.catch_up.history import WEIGHTS, HistoryLayout, Name
from gradtx.engine.leaf_step import COEFFICIENT, CaughtUp, LeafArrays
from gradtx.engine.rule_step import STATIC, Position, RuleStep
from gradtx.rule.idle import Idle
from gradtx.rule.slots import CLOCK, Arrays
from gradtx.sparse.indexing import per_row
from gradtx.storage.codec import Format

LAST_STEP, LAST_FLUSH, HISTORY = "last_step", "last_flush", "history"
"""Keys of the clock's state."""


@jax.tree_util.register_dataclass
@dataclasses.dataclass(frozen=True)
class CatchUp:
    """The catch-up of one type of leaf, as a pure function. It is a pytree of the first three.

    Attributes:
        counts: How many sparse steps each leaf has taken.
        span: The number of columns in the history, a power of two. It is traced so that one kernel
            serves every span.
        resting: Those of the rules that do not run in the same step.
        keys: All the rules whose slots catch up, in the order of the chain.
        layout: The layout of the history.
        stamp: How the timestamps are stored.
        moves: Whether any rule moves a row that has no gradient.
        ticks: Whether this is a sparse step, which adds 1 to the leaf's count and so to the new
            timestamps.
    """

    counts: Array
    span: np.int32 | Array
    resting: tuple[RuleStep, ...]
    keys: tuple[str, ...] = dataclasses.field(metadata=STATIC)
    layout: HistoryLayout = dataclasses.field(metadata=STATIC)
    stamp: Format = dataclasses.field(metadata=STATIC)
    moves: bool = dataclasses.field(metadata=STATIC)
    ticks: bool = dataclasses.field(metadata=STATIC)

    def __call__(
        self,
        rules: Mapping[str, RuleStep],
        positions: Mapping[str, Position],
        inputs: LeafArrays[Array],
        slots: Mapping[str, Arrays],
        weights: Array | None,
    ) -> CaughtUp:
        """Catches up the rows in ``inputs``, whose decoded slots are ``slots``."""
        layout, parts = self.layout, [rules[key] for key in self.keys]
        stamps = self.stamp.decode(inputs.slots[CLOCK], inputs.update.ndim, jnp.int32)
        count = jnp.asarray(self.counts)[positions[CLOCK]]
        lagging, column = count - stamps > 0, stamps & (self.span - 1)

        @functools.cache
        def recorded(row: int) -> Array:
            at = cast(Array, inputs.history).at[row * self.span + column]
            found = at.get(mode="promise_in_bounds", wrap_negative_indices=False)
            return checkpoint_name(found, COEFFICIENT)

        def idle_end(rule: RuleStep, variable: Name) -> tuple[ArrayLike, Arrays]:
            factors = {x[1]: recorded(n) for x, n in layout.factor_rows.items() if x[0] == rule.key}
            terms = (x for x in layout.terms if x[0] == rule.key)
            sums = {x[1]: recorded(layout.row_of(variable, x)) for x in terms}
            return rule.current.idle_end(slots[rule.key], factors, sums)

        def linear_combination(variable: Name) -> Any:
            """Returns the new value of a linear rule's slot, or for ``WEIGHTS`` their change."""
            sources, terms = {} if weights is None else {WEIGHTS: weights}, []
            for rule in parts:
                if rule.role is Idle.COASTS:
                    terms.append(idle_end(rule, variable)[0])
                elif rule.role is Idle.LINEAR or rule.key == variable[0]:
                    sources |= {(rule.key, name): x for name, x in slots[rule.key].items()}
            for source, value in sources.items():
                coefficient = recorded(layout.row_of(variable, source))
                # A weight may be infinite, and 0 * inf is NaN.
                terms.append(jnp.where(coefficient == 0, 0, coefficient * value))
            return functools.reduce(jnp.add, terms) if terms else None

        drift, current = linear_combination(WEIGHTS) if self.moves else None, {}
        for rule in parts:
            old = slots[rule.key]
            if rule.role in (Idle.FADES, Idle.COASTS):
                _, new = idle_end(rule, WEIGHTS)
            else:
                new = {name: linear_combination((rule.key, name)) for name in old}
            current[rule.key] = {name: jnp.where(lagging, new[name], old[name]) for name in old}
        now = count + 1 if self.ticks else jnp.where(lagging, count, stamps)
        stored = {CLOCK: self.stamp.encode(jnp.broadcast_to(now, stamps.shape))}
        drift = None if drift is None else jnp.where(lagging, drift, 0)
        for rule in (x for x in self.resting if x.formats):
            noise = rule.noise(positions[rule.key], inputs.indices)
            encoded = (x.encode(current[rule.key][x.name], noise) for x in rule.formats)
            new = {name: array for arrays in encoded for name, array in arrays.items()}
            stored[rule.key] = _where_lagging(lagging, new, inputs.slots[rule.key])
        return CaughtUp(drift, current, stored)


def _where_lagging(lagging: Array, new: Arrays, old: Arrays) -> Arrays:
    """Takes the new slots only for lagging rows, so that up-to-date rows keep their exact bits."""
    stacked = math.prod(lagging.shape[1:]) > 1
    rows = lagging.reshape(lagging.shape[: 1 + stacked])

    def lags(x: Array) -> Array:
        # The scales of stacked tables have each row's blocks side by side.
        mask = jnp.repeat(rows, x.shape[1] // rows.shape[1], 1) if stacked else rows
        return per_row(mask, x.ndim)

    return {key: jnp.where(lags(x), x, old[key]) for key, x in new.items()}
