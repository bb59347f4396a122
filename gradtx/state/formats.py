"""Rebuilds the catch-up history for a state of format 1, which did not store one.

Format 1 caught a row up by evaluating the optimizer's schedules at the steps that the row had
missed. This module replays those steps in the same way.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backends.batch import Batch
from gradtx.base.aliases import OptState
from gradtx.base.paths import quote
from gradtx.catch_up import flushing, history
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.rows import HISTORY, LAST_STEP, ClockValues
from gradtx.engine.bound_rule import BoundRule
from gradtx.engine.flow import Leaf
from gradtx.rule.slots import COUNT, LEAF_COUNTS


def record(lagging: LaggingRows) -> None:
    """Fills in the histories. Raises if a row has missed more than half a history's span."""
    for leaf in filter(lagging.tracks, lagging.flow):
        count, oldest = lagging.count(leaf), _oldest_stamp(lagging, leaf)
        if count - oldest > lagging.span(leaf) // 2:
            raise ValueError(
                f"migrate: rows of {quote(leaf.path)} have missed {count - oldest} steps in a "
                "state of format 1, so their weights must catch up too. Convert both, with "
                "params, state = gradtx.flush(tx, params, old_state)."
            )
        if count > oldest:
            lagging.histories[leaf.path] = _replayed(lagging, leaf, oldest, count)


def flush(lagging: LaggingRows) -> None:
    """Flushes rows that have missed any number of steps, one history's span at a time."""
    for leaf in filter(lagging.tracks, lagging.flow):
        flushing.store_flushed(lagging, leaf, _flushed(lagging, leaf))


def _flushed(lagging: LaggingRows, leaf: Leaf) -> flushing.Tables:
    step, batch = lagging.catch_up_step([flushing.in_chunks(lagging, leaf)], only_reads=False)
    count, (member,) = lagging.count(leaf), batch.members

    def next_window(carry: tuple[Array, flushing.Tables]) -> tuple[Array, flushing.Tables]:
        start, tables = carry
        stop = start + jnp.minimum(count - start, lagging.span(leaf))
        time = ClockValues(jnp.full_like(lagging.store.counts, stop), np.int32(lagging.span(leaf)))
        slots = {**member.slots, HISTORY: {HISTORY: _replayed(lagging, leaf, start, stop).ravel()}}
        batch_at_stop = Batch(
            batch.scalars._replace(time=time), batch.leaf_indices, [member._replace(slots=slots)]
        )
        return stop, flushing.caught_up(step, batch_at_stop, {leaf.path: tables}, None)[leaf.path]

    first = _oldest_stamp(lagging, leaf), flushing.tables_of(lagging, leaf)
    return lax.while_loop(lambda carry: carry[0] < count, next_window, first)[1]


def _oldest_stamp(lagging: LaggingRows, leaf: Leaf) -> Array:
    return jnp.min(jnp.asarray(lagging.store.get(leaf)[LAST_STEP]))


def _replayed(lagging: LaggingRows, leaf: Leaf, start: Array, stop: Array) -> Array:
    """Returns the leaf's history after replaying its steps from ``start`` up to ``stop``."""
    clock, count = lagging.clock, lagging.count(leaf)

    def state_at(state: OptState, step: Array) -> OptState:
        # If the leaf skipped steps because of None gradients, assume they were evenly spaced.
        stride = jnp.maximum(state[COUNT] / count.astype(float), 1)
        ago = jnp.round((count - step) * stride).astype(jnp.int32)
        own = {LEAF_COUNTS: state[LEAF_COUNTS] - (count - step)} if LEAF_COUNTS in state else {}
        return {**state, **own, COUNT: jnp.maximum(state[COUNT] - ago, 0)}

    def advanced(step: Array, old: Array) -> Array:
        records = []
        for key, runner in clock.rules.items():
            state = state_at(jax.tree.map(jnp.asarray, lagging.states[key]), step)
            if leaf.path in (rule := BoundRule(key, runner, lagging.flow, state, steps=True)).paths:
                link = rule.link(leaf, leaf.dtype)
                records.append(rule.record(leaf, link, rule.numbers(leaf, link.dtype)))
        _, links, numbers, leaf_indices = zip(*records, strict=True) if records else [()] * 4
        return history.record_step(
            (clock.history_layout, links, None), old, step, numbers, leaf_indices
        )

    return lax.fori_loop(start, stop, advanced, jnp.asarray(lagging.histories[leaf.path]))
