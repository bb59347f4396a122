"""Catching every row up, a bounded number at a time."""

import dataclasses
import math
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.backends import xla
from gradtx.core.backends.batch import Batch
from gradtx.core.leaf.catch_up import HISTORY
from gradtx.core.leaf.step import LeafStep
from gradtx.core.leaf.weights import moved
from gradtx.core.spec.slots import Arrays
from gradtx.core.tree.arrears import Arrears
from gradtx.core.tree.flow import Leaf
from gradtx.core.tree.reuse import once_for_each_type
from gradtx.paths import Path
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, blank_rows, distinct_rows, row_count

_ELEMENTS, _ROWS = 2**20, 2**17  # In a chunk.


class Tables(NamedTuple):
    """What a flush changes of one leaf."""

    param: Array
    rounded: Array | None
    slots: Mapping[str, Arrays]


def flush_leaves(arrears: Arrears) -> None:
    """Brings the flow's leaves up to date. Where none of them lags, it runs nothing."""
    if not (leaves := list(filter(arrears.tracks, arrears.flow))):
        return

    def run(old: dict[Path, Tables]) -> dict[Path, Tables]:
        return {leaf.path: flusher(arrears, leaf)(old[leaf.path]) for leaf in leaves}

    lagging, tables = arrears.any_lag(leaves), {x.path: tables_of(arrears, x) for x in leaves}
    if isinstance(lagging, jax.core.Tracer):
        tables = lax.cond(lagging, run, lambda old: old, tables)
    elif lagging:
        tables = run(tables)
    else:
        return
    for leaf in leaves:
        take(arrears, leaf, tables[leaf.path])


def tables_of(arrears: Arrears, leaf: Leaf) -> Tables:
    slots = {key: store.get(leaf) for key, store in arrears.stores(leaf).items()}
    return jax.tree.map(jnp.asarray, Tables(leaf.param, leaf.rounded, slots))


def take(arrears: Arrears, leaf: Leaf, flushed: Tables) -> None:
    leaf.param, leaf.rounded = flushed.param, flushed.rounded
    for key, store in arrears.stores(leaf).items():
        store.put(leaf, flushed.slots[key])
    arrears.mark_flushed(leaf)


def flusher(arrears: Arrears, leaf: Leaf) -> Callable[..., Tables]:
    """The function that flushes a leaf's tables, perhaps up to another count, by another history."""
    step, batch = arrears.alone(_in_chunks(arrears, leaf), only_reads=False)
    (member,), flushed = batch.members, once_for_each_type(_flushed, step.rules)

    def run(old: Tables, counts: Array | None = None, history: Array | None = None) -> Tables:
        time: Any = batch.scalars.time
        scalars = batch.scalars._replace(
            time=time if counts is None else time._replace(leaf_counts=counts)
        )
        record = member.slots[HISTORY] if history is None else {HISTORY: history.ravel()}
        own = member._replace(param=old.param, slots={**old.slots, HISTORY: record})
        param, slots = flushed(step, Batch(scalars, batch.places, [own]))
        return Tables(
            param, None if old.rounded is None else param.astype(old.rounded.dtype), slots
        )

    return run


def _in_chunks(arrears: Arrears, leaf: Leaf) -> Leaf:
    """With an update of as many rows as a chunk has, or a dense one if that is all of them."""
    shape, dtype = dtypes.shape_of(leaf.param), dtypes.dtype_of(leaf.param)
    for depth in range(indexing.usual_depth(shape), 0, -1):
        row_size = math.prod(shape[depth:])
        size = min(max(_ELEMENTS // row_size, 1), _ROWS) if isinstance(row_size, int) else 1
        if not indexing.is_more(math.prod(shape[:depth]), size):
            break
        if found := arrears.in_rows(
            leaf, blank_rows(jnp.zeros(size, jnp.int32), shape, depth, dtype)
        ):
            return found
    return dataclasses.replace(leaf, update=jnp.asarray(leaf.param))


def _flushed(step: LeafStep, batch: Batch) -> tuple[Array, dict[str, Arrays]]:
    (member,) = batch.members
    slots = {key: arrays for key, arrays in member.slots.items() if key != HISTORY}

    def caught_up(grad: Any, param: Any, slots: Any) -> Any:
        own = member._replace(grad=grad, param=param, slots={**member.slots, **slots})
        result = xla.run_directly(step, batch._replace(members=[own]))
        moves = step.catch_up and step.catch_up.moves
        return moved(param, result.update, None) if moves else param, dict(result.slots)

    if not isinstance(rows := member.grad, SparseRows):
        return caught_up(jnp.zeros_like(rows), member.param, slots)
    size, total = len(rows.indices), row_count(rows.num_rows)

    def chunk(number: Array, tables: Any) -> Any:
        dtype = indexing.id_dtype(total)
        ids = indexing.clean_ids(number.astype(dtype) * size + jnp.arange(size, dtype=dtype), total)
        return caught_up(distinct_rows(ids, jnp.zeros_like(rows.values), rows.num_rows), *tables)

    return lax.fori_loop(0, -(-total // size), chunk, (member.param, slots))
