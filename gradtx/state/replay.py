"""Rebuilds the catch-up history for a state of format 1, which did not store one.

Format 1 caught a row up by evaluating the optimizer's schedules at the steps that the row had
missed. This module replays those steps in the same way.
"""

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.aliases import OptState
from gradtx.core.backends.batch import Batch
from gradtx.core.leaf import history
from gradtx.core.leaf.catch_up import HISTORY, LAST_STEP, Time
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS
from gradtx.core.tree import flushing
from gradtx.core.tree.active import Active
from gradtx.core.tree.arrears import Arrears
from gradtx.core.tree.flow import Leaf
from gradtx.paths import quote


def record(arrears: Arrears) -> None:
    """Fills in the histories. Raises if a row has missed more than half a history's span."""
    for leaf in filter(arrears.tracks, arrears.flow):
        count, oldest = arrears.count(leaf), _oldest_stamp(arrears, leaf)
        if count - oldest > arrears.span(leaf) // 2:
            raise ValueError(
                f"migrate: rows of {quote(leaf.path)} have missed {count - oldest} steps in a "
                "state of format 1, so their weights must catch up too. Convert both, with "
                "params, state = gradtx.flush(tx, params, old_state)."
            )
        if count > oldest:
            arrears.histories[leaf.path] = _replayed(arrears, leaf, oldest, count)


def flush(arrears: Arrears) -> None:
    """Flushes rows that have missed any number of steps, one history's span at a time."""
    for leaf in filter(arrears.tracks, arrears.flow):
        flushing.take(arrears, leaf, _flushed(arrears, leaf))


def _flushed(arrears: Arrears, leaf: Leaf) -> flushing.Tables:
    step, batch = arrears.alone([flushing.in_chunks(arrears, leaf)], only_reads=False)
    count, (member,) = arrears.count(leaf), batch.members

    def next_window(carry: tuple[Array, flushing.Tables]) -> tuple[Array, flushing.Tables]:
        start, tables = carry
        stop = start + jnp.minimum(count - start, arrears.span(leaf))
        time = Time(jnp.full_like(arrears.store.counts, stop), np.int32(arrears.span(leaf)))
        slots = {**member.slots, HISTORY: {HISTORY: _replayed(arrears, leaf, start, stop).ravel()}}
        batch_at_stop = Batch(
            batch.scalars._replace(time=time), batch.leaf_indices, [member._replace(slots=slots)]
        )
        return stop, flushing.caught_up(step, batch_at_stop, {leaf.path: tables}, None)[leaf.path]

    first = _oldest_stamp(arrears, leaf), flushing.tables_of(arrears, leaf)
    return lax.while_loop(lambda carry: carry[0] < count, next_window, first)[1]


def _oldest_stamp(arrears: Arrears, leaf: Leaf) -> Array:
    return jnp.min(jnp.asarray(arrears.store.get(leaf)[LAST_STEP]))


def _replayed(arrears: Arrears, leaf: Leaf, start: Array, stop: Array) -> Array:
    """Returns the leaf's history after replaying its steps from ``start`` up to ``stop``."""
    clock, count = arrears.clock, arrears.count(leaf)

    def state_at(state: OptState, step: Array) -> OptState:
        # If the leaf skipped steps because of None gradients, assume they were evenly spaced.
        stride = jnp.maximum(state[COUNT] / count.astype(float), 1)
        ago = jnp.round((count - step) * stride).astype(jnp.int32)
        own = {LEAF_COUNTS: state[LEAF_COUNTS] - (count - step)} if LEAF_COUNTS in state else {}
        return {**state, **own, COUNT: jnp.maximum(state[COUNT] - ago, 0)}

    def advanced(step: Array, old: Array) -> Array:
        passages = []
        for key, runner in clock.rules.items():
            state = state_at(jax.tree.map(jnp.asarray, arrears.states[key]), step)
            if leaf.path in (rule := Active(key, runner, arrears.flow, state, steps=True)).paths:
                link = rule.link(leaf, leaf.dtype)
                passages.append(rule.passage(leaf, link, rule.numbers(leaf, link.dtype)))
        _, links, numbers, leaf_indices = zip(*passages, strict=True) if passages else [()] * 4
        return history.advanced((clock.ledger, links, None), old, step, numbers, leaf_indices)

    return lax.fori_loop(start, stop, advanced, jnp.asarray(arrears.histories[leaf.path]))
