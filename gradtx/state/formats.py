"""The state's earlier formats, which no other file knows. docs/state.md describes them.

``migrate`` and ``flush`` convert such a state with these functions. Everything else refuses it.
"""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backends.xla import Xla
from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params
from gradtx.base.paths import Path, quote
from gradtx.catch_up import flushing, history
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.optimizer import flushed
from gradtx.catch_up.rows import LAST_STEP
from gradtx.engine.flow import Leaf
from gradtx.engine.leaf_step import Goal, LeafArrays
from gradtx.engine.pipeline import Pipeline
from gradtx.rule.slots import CLOCK, COUNT, LEAF_COUNTS, Arrays
from gradtx.sparse.indexing import PADDING
from gradtx.state.old_state import Node, OldState
from gradtx.storage.codec import SCALES, Codec


def slot_in_current_format(
    node: Node, codec: Codec, leaf: Path, fresh: Mapping[Path, Any]
) -> Arrays:
    """Returns a leaf's stored arrays for one slot by key, or none if ``node`` lacks them.

    ``fresh`` has the new stage's initial arrays, by their paths within its state.
    """
    stored = {key: x for key in codec.any_keys if (x := node.get(key, *leaf)) is not None}
    if (array := stored.get(codec.name)) is None:
        return {}
    like = fresh[codec.name, *leaf]
    if _has_old_codes(array, stored.get(codec.name + SCALES)):
        return {codec.name: _decoded(array, stored[codec.name + SCALES], codec.slot.real)}
    if codec.slot.per_row and np.ndim(array) == 1 < like.ndim:  # One number for a stacked table.
        return {codec.name: jnp.repeat(jnp.asarray(array)[:, None], like.shape[1], 1)}
    buffer = codec.name, *leaf[:-1]
    ids, values = node.get(*buffer, "indices"), node.get(*buffer, "values")
    if ids is not None and (rows := fresh.get((*buffer, "values"))) is not None:
        old = np.shape(values)
        if len(old) > rows.ndim and (old[0], *old[3:]) == (rows.shape[0], *rows.shape[2:]):
            return {codec.name: _buffer_of_rows(ids, values, rows.shape[1], leaf[:-1])[leaf[-1]]}
    return stored


def check_no_old_codes(stage: Mapping[str, Any], key: str) -> None:
    """Raises an error if this entry of a stage's state is a slot that only ``migrate`` can read."""
    if any(_has_old_codes(x, stage.get(key + SCALES)) for x in jax.tree.leaves(stage[key])):
        raise ValueError(
            f"the slot {key!r} is in the 8-bit format of an earlier release. Convert the state "
            "with gradtx.migrate(state, tx, params)."
        )


def _has_old_codes(array: object, scales: object) -> bool:
    """Tells whether this is ``"int8"`` as formats 1 and 2 stored it."""
    return scales is not None and dtypes.dtype_of(array) == np.int8


def _decoded(codes: Array, scales: Array, squares: bool) -> Array:
    blocks = jnp.asarray(codes, jnp.float32).reshape(*scales.shape, -1)
    size = (blocks * (1 / 127)) ** (4 if squares else 2)
    return (jnp.sign(blocks) * size * scales[..., None]).reshape(codes.shape)


def _buffer_of_rows(ids: Any, tables: Any, max_rows: int, leaf: Path) -> dict[str, Any]:
    """Converts a ``MultiSteps`` buffer of format 1, which held a whole table for each id."""
    ids, tables = np.asarray(ids), np.asarray(tables)
    batches, _, vocabulary, *row_shape = tables.shape
    is_used = (ids >= 0)[..., None] & (tables != 0).reshape(*tables.shape[:3], -1).any(-1)
    if (most := is_used.sum((1, 2)).max()) > max_rows:
        raise ValueError(
            f"migrate: MultiSteps has accumulated a batch with {most} rows of {quote(leaf)}, but "
            f"max_rows allows {max_rows}. Raise it to {most}."
        )
    new_ids = np.full((batches, max_rows), PADDING)
    rows = np.zeros((batches, max_rows, *row_shape), tables.dtype)
    for batch in range(batches):
        entry, row = np.nonzero(is_used[batch])
        new_ids[batch, : len(row)] = ids[batch, entry] * vocabulary + row
        rows[batch, : len(row)] = tables[batch, entry, row]
    return {"indices": new_ids, "values": rows}


def lacks_histories(state: OptState) -> bool:
    """Returns whether the state has a catch-up clock of format 1.

    That format caught a row up by evaluating the optimizer's schedules at the steps that the row
    had missed. The next two functions replay those steps in the same way.
    """
    old = OldState(state)
    return any("last_tree_step" in old.children[node.keys] for node in old.named(CLOCK))


def with_histories(pipeline: Pipeline, params: Params, state: OptState) -> OptState:
    """Fills in a migrated state's histories. Raises if a row is older than half of their span."""
    return flushed(pipeline, params, state, action=_record)[1]


def flushed_without_histories(
    pipeline: Pipeline, params: Params, state: OptState
) -> tuple[Params, OptState]:
    """Flushes a migrated state, whose rows may have missed any number of steps."""
    return flushed(pipeline, params, state, action=_flush)


def _record(lagging: LaggingRows) -> None:
    for leaf in lagging.leaves():
        count, oldest = lagging.count(leaf), _oldest_stamp(lagging, leaf)
        if count - oldest > lagging.span(leaf) // 2:
            raise ValueError(
                f"migrate: rows of {quote(leaf.path)} have missed {count - oldest} steps in a "
                "state of format 1, so their weights must catch up too. Convert both, with "
                "params, state = gradtx.flush(tx, params, old_state)."
            )
        if count > oldest:
            lagging.histories[leaf.path] = _replayed(lagging, leaf, oldest, count)


def _flush(lagging: LaggingRows) -> None:
    for leaf in lagging.leaves():
        flushing.store_flushed(lagging, leaf, _flushed_span_by_span(lagging, leaf))


def _flushed_span_by_span(lagging: LaggingRows, leaf: Leaf) -> LeafArrays[Array]:
    chunk, count = flushing.in_chunks(lagging, leaf), lagging.count(leaf)
    step = lagging.step_without_rules([chunk], Goal.FLUSH)
    arrays, catch_up = lagging.arrays(chunk, lagging.seed(leaf)), lagging.for_step(chunk)

    def next_span(carry: tuple[Array, LeafArrays[Array]]) -> tuple[Array, LeafArrays[Array]]:
        start, tables = carry
        stop = start + jnp.minimum(count - start, lagging.span(leaf))
        at_stop = dataclasses.replace(catch_up, counts=jnp.full_like(catch_up.counts, stop))
        own = arrays._replace(history=_replayed(lagging, leaf, start, stop).ravel())
        step_to_stop = dataclasses.replace(step, catch_up=at_stop)
        return stop, flushing.caught_up(step_to_stop, [own], [tables], Xla())[0]

    first = _oldest_stamp(lagging, leaf), flushing.tables_of(lagging, leaf)
    return lax.while_loop(lambda carry: carry[0] < count, next_span, first)[1]


def _oldest_stamp(lagging: LaggingRows, leaf: Leaf) -> Array:
    return jnp.min(jnp.asarray(lagging.store.get(leaf)[LAST_STEP]))


def _replayed(lagging: LaggingRows, leaf: Leaf, start: Array, stop: Array) -> Array:
    """Returns the leaf's history after replaying its steps from ``start`` up to ``stop``."""
    count = lagging.count(leaf)

    def state_at(state: OptState, step: Array) -> OptState:
        # If the leaf skipped steps because of None gradients, assume they were evenly spaced.
        stride = jnp.maximum(state[COUNT] / count.astype(float), 1)
        ago = jnp.round((count - step) * stride).astype(jnp.int32)
        own = {LEAF_COUNTS: state[LEAF_COUNTS] - (count - step)} if LEAF_COUNTS in state else {}
        return {**state, **own, COUNT: jnp.maximum(state[COUNT] - ago, 0)}

    def advanced(step: Array, old: Array) -> Array:
        records = []
        for key, stage in lagging.rules.items():
            state = state_at(jax.tree.map(jnp.asarray, lagging.states[key]), step)
            if leaf.path in (rule := stage.stepping(key, lagging.flow, state)).flow.leaves:
                records.append(rule.record(leaf, rule.step_for(leaf, leaf.dtype)))
        changes, positions = [x.change for x in records], [x.position for x in records]
        return history.record_step(lagging.layout, None, old, step, changes, positions)

    return lax.fori_loop(start, stop, advanced, jnp.asarray(lagging.histories[leaf.path]))
