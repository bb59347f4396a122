"""Flushing: catching up every row of a leaf, and storing the new weights and slots."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.backends import dispatch, xla
from gradtx.backends.batch import Batch, Member, Result
from gradtx.backends.dispatch import Kernels
from gradtx.base import dtypes
from gradtx.base.jax_internals import CPU_KEEPS_BARRIERS, Tracer
from gradtx.base.paths import Path
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.rows import HISTORY
from gradtx.engine.flow import Leaf
from gradtx.engine.leaf_step import LeafStep
from gradtx.engine.reuse import is_safe_to_cache
from gradtx.rule.slots import Arrays
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, coalesced_rows, row_count, zero_rows
from gradtx.storage.weights import add_update, followed

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**20, 2**17

_ParamAndSlots: TypeAlias = tuple[Array, dict[str, Arrays]]


class Tables(NamedTuple):
    """The arrays of one leaf that a flush changes.

    Attributes:
        param: The weights.
        rounded: The model's low-precision weights, if ``param`` is a master copy.
        slots: The slots and timestamps, by stage.
    """

    param: Array
    rounded: Array | None
    slots: Mapping[str, Arrays]


def flush_tables(lagging: LaggingRows) -> None:
    """Flushes the flow's leaves. Large ones go in chunks, to keep temporary memory small."""
    leaves = filter(lagging.tracks, lagging.flow)
    _flush(lagging, [in_chunks(lagging, leaf) for leaf in leaves], None)


def flush_dense_leaves(lagging: LaggingRows, *, may_fuse: bool) -> None:
    """Flushes without chunks, for use inside a step, where it seldom runs and must compile fast."""
    leaves = [_with_dense_update(leaf) for leaf in lagging.flow if lagging.tracks(leaf)]
    _flush(lagging, leaves, Kernels() if may_fuse else None)


def _flush(lagging: LaggingRows, leaves: Sequence[Leaf], kernels: Kernels | None) -> None:
    """Flushes the leaves if any of them lags, and otherwise runs nothing."""
    if not leaves:
        return
    any_lag, tables = lagging.any_lag(leaves), {x.path: tables_of(lagging, x) for x in leaves}
    by_type: dict[Hashable, list[Leaf]] = {}
    for leaf in leaves:
        arrays, structure = jax.tree.flatten(leaf.member(lagging.slots(leaf)))
        by_type.setdefault((structure, *map(jax.typeof, arrays)), []).append(leaf)

    def run(old: dict[Path, Tables]) -> dict[Path, Tables]:
        new: dict[Path, Tables] = {}
        for group in by_type.values():
            step, batch = lagging.catch_up_step(group, only_reads=False)
            new |= caught_up(step, batch, {leaf.path: old[leaf.path] for leaf in group}, kernels)
        return new

    if isinstance(any_lag, Tracer):
        tables = lax.cond(any_lag, run, lambda old: old, tables)
    elif any_lag:
        tables = run(tables)
    for path, flushed in tables.items():
        store_flushed(lagging, lagging.flow.leaves[path], flushed)


def tables_of(lagging: LaggingRows, leaf: Leaf) -> Tables:
    slots = {key: store.get(leaf) for key, store in lagging.stores(leaf).items()}
    return jax.tree.map(jnp.asarray, Tables(leaf.param, leaf.rounded, slots))


def store_flushed(lagging: LaggingRows, leaf: Leaf, flushed: Tables) -> None:
    """Writes a flush's result into the leaf and the stores."""
    leaf.param, leaf.rounded = flushed.param, flushed.rounded
    for key, store in lagging.stores(leaf).items():
        store.put(leaf, flushed.slots[key])
    lagging.mark_flushed(leaf)


def in_chunks(lagging: LaggingRows, leaf: Leaf) -> Leaf:
    """Returns the leaf with a blank update of one chunk's rows, or a dense one if it is small."""
    shape, dtype = dtypes.shape_of(leaf.param), dtypes.dtype_of(leaf.param)
    for depth in range(indexing.guess_depth(shape), 0, -1):
        row_size = math.prod(shape[depth:])
        size = (
            min(max(_CHUNK_ELEMENTS // row_size, 1), _CHUNK_ROWS)
            if isinstance(row_size, int)
            else 1
        )
        # If XLA keeps optimization barriers, a dense pass is in place, and so needs less memory
        # than a chunk of one huge row.
        is_huge = CPU_KEEPS_BARRIERS and indexing.is_known_greater(row_size, _CHUNK_ELEMENTS)
        if is_huge or not indexing.is_known_greater(math.prod(shape[:depth]), size):
            break
        rows = zero_rows(jnp.zeros(size, jnp.int32), shape, depth, dtype)
        if found := lagging.in_rows(leaf, rows):
            return found
    return _with_dense_update(leaf)


def _with_dense_update(leaf: Leaf) -> Leaf:
    return dataclasses.replace(leaf, update=jnp.asarray(leaf.param))


def caught_up(
    step: LeafStep, batch: Batch, tables: Mapping[Path, Tables], kernels: Kernels | None
) -> dict[Path, Tables]:
    """Runs a ``LaggingRows.catch_up_step`` on ``tables``, instead of on the batch's arrays."""
    members = [
        member._replace(param=_with_edits(old), rounded=None, slots={**member.slots, **old.slots})
        for member, old in zip(batch.members, tables.values(), strict=True)
    ]
    batch = batch._replace(members=members)
    if isinstance(members[0].grad, SparseRows):
        results = [_chunk_by_chunk(step, batch.only(n, n + 1)) for n in range(len(members))]
    else:
        reusable = is_safe_to_cache(step.rules)
        done = dispatch.run(step, batch, list(tables), kernels, reusable=reusable)
        results = list(map(_applied, members, done))
    return {
        path: Tables(
            param, old.rounded if old.rounded is None else param.astype(old.rounded.dtype), slots
        )
        for (path, old), (param, slots) in zip(tables.items(), results, strict=True)
    }


def _with_edits(tables: Tables) -> Array:
    return tables.param if tables.rounded is None else followed(tables.param, tables.rounded)


def _applied(member: Member, result: Result) -> _ParamAndSlots:
    param = (
        add_update(member.param, result.update, member.seed)
        if result.param is None
        else result.param
    )
    return param, dict(result.slots)


def _chunk_by_chunk(step: LeafStep, batch: Batch) -> _ParamAndSlots:
    (member,) = batch.members
    size, total = len(member.grad.indices), row_count(member.grad.num_rows)

    def chunk(number: Array, tables: _ParamAndSlots) -> _ParamAndSlots:
        dtype, (param, slots) = indexing.id_dtype(total), tables
        ids = indexing.clean_ids(number.astype(dtype) * size + jnp.arange(size, dtype=dtype), total)
        rows = coalesced_rows(ids, member.grad.values, member.grad.num_rows)
        own = member._replace(grad=rows, param=param, slots={**member.slots, **slots})
        return _applied(own, xla.run_directly(step, batch._replace(members=[own])))

    slots = {key: arrays for key, arrays in member.slots.items() if key != HISTORY}
    return lax.fori_loop(0, -(-total // size), chunk, (member.param, slots))
