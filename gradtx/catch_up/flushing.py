"""Flushing: catching up every row of a leaf, and storing the new weights and slots."""

import dataclasses
import math
from collections.abc import Hashable, Sequence
from typing import Any, TypeAlias, cast

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.backends import xla
from gradtx.base import dtypes, meshes
from gradtx.base.branching import changed_if
from gradtx.base.jax_internals import CPU_KEEPS_BARRIERS, Tracer
from gradtx.base.paths import Path
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.engine.backend import Backend
from gradtx.engine.flow import Leaf
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, coalesced_rows, row_count, zero_rows
from gradtx.storage.weights import add_update, followed

_CHUNK_ELEMENTS, _CHUNK_ROWS = 2**20, 2**17

_Leaf: TypeAlias = LeafArrays[Array]


def flush_tables(lagging: LaggingRows) -> None:
    """Flushes the flow's leaves. Large ones go in chunks, to keep temporary memory small."""
    _flush(lagging, [in_chunks(lagging, leaf) for leaf in lagging.leaves()], xla.Xla())


def flush_dense_leaves(lagging: LaggingRows, backend: Backend) -> None:
    """Flushes without chunks, for use inside a step, where it seldom runs and must compile fast."""
    _flush(lagging, list(map(_with_dense_update, lagging.leaves())), backend)


def _flush(lagging: LaggingRows, leaves: Sequence[Leaf], backend: Backend) -> None:
    """Flushes the leaves if any of them lags, and otherwise runs nothing."""
    if not leaves:
        return
    any_lag, tables = lagging.any_lag(leaves), {x.path: tables_of(lagging, x) for x in leaves}
    by_type: dict[Hashable, list[Leaf]] = {}
    for leaf in leaves:
        arrays, structure = jax.tree.flatten(lagging.arrays(leaf))
        by_type.setdefault((structure, *map(jax.typeof, arrays)), []).append(leaf)

    def run(old: dict[Path, _Leaf]) -> dict[Path, _Leaf]:
        new: dict[Path, _Leaf] = {}
        for group in by_type.values():
            step = lagging.step_without_rules(group, Goal.FLUSH)
            arrays = [lagging.arrays(leaf, lagging.seed(leaf)) for leaf in group]
            flushed = caught_up(step, arrays, [old[leaf.path] for leaf in group], backend)
            new |= zip(step.paths, flushed, strict=True)
        return new

    if isinstance(any_lag, Tracer):
        tables = changed_if(any_lag, run, tables)
    elif any_lag:
        tables = run(tables)
    for path, flushed in tables.items():
        store_flushed(lagging, lagging.flow.leaves[path], flushed)


def tables_of(lagging: LaggingRows, leaf: Leaf) -> _Leaf:
    """Returns the arrays that a flush changes: the weights, the slots and the timestamps."""
    slots = {key: store.get(leaf) for key, store in lagging.stores(leaf).items()}
    return jax.tree.map(jnp.asarray, LeafArrays(None, slots, leaf.param, rounded=leaf.rounded))


def store_flushed(lagging: LaggingRows, leaf: Leaf, flushed: _Leaf) -> None:
    """Writes a flush's result into the leaf and the stores."""
    leaf.param, leaf.rounded = flushed.param, flushed.rounded
    for key, store in lagging.stores(leaf).items():
        store.put(leaf, flushed.slots[key])
    lagging.mark_flushed(leaf)


def in_chunks(lagging: LaggingRows, leaf: Leaf) -> Leaf:
    """Returns the leaf with a blank update of one chunk's rows, or a dense one if it is small."""
    shape, dtype = dtypes.shape_of(leaf.param), dtypes.dtype_of(leaf.param)
    if meshes.is_partitioned(leaf.param):  # Each chunk would be sent to every device.
        return _with_dense_update(leaf)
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
    step: LeafStep, leaves: Sequence[_Leaf], tables: Sequence[_Leaf], backend: Backend
) -> list[_Leaf]:
    """Runs a flush's step on ``leaves``, with their weights and slots taken from ``tables``."""
    given = [
        leaf._replace(param=_with_edits(old), rounded=None, slots=old.slots)
        for leaf, old in zip(leaves, tables, strict=True)
    ]
    if isinstance(given[0].update, SparseRows):
        results = [_chunk_by_chunk(step.only([n]), leaf) for n, leaf in enumerate(given)]
    else:
        results = list(map(_applied, given, backend.run(step, given)))
    return [
        new
        if old.rounded is None
        else new._replace(rounded=jnp.asarray(new.param, old.rounded.dtype))
        for old, new in zip(tables, results, strict=True)
    ]


def _with_edits(tables: LeafArrays[Any]) -> Any:
    return (
        tables.param
        if tables.rounded is None
        else followed(cast(Array, tables.param), tables.rounded)
    )


def _applied(old: _Leaf, new: _Leaf) -> _Leaf:
    param = add_update(old.param, new.update, old.seed) if new.param is None else new.param
    return LeafArrays(None, {**old.slots, **new.slots}, param)


def _chunk_by_chunk(step: LeafStep, leaf: _Leaf) -> _Leaf:
    blank = leaf.update
    size, total = len(blank.indices), row_count(blank.num_rows)

    def chunk(number: Array, tables: _Leaf) -> _Leaf:
        dtype = indexing.id_dtype(total)
        ids = indexing.clean_ids(number.astype(dtype) * size + jnp.arange(size, dtype=dtype), total)
        rows = coalesced_rows(ids, blank.values, blank.num_rows)
        own = leaf._replace(update=rows, param=tables.param, slots=tables.slots)
        return _applied(own, xla.run_directly(step, own))

    return lax.fori_loop(0, -(-total // size), chunk, LeafArrays(None, leaf.slots, leaf.param))
