"""Catching every row up."""

import dataclasses
import math
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.core.backends import dispatch, xla
from gradtx.core.backends.batch import Batch, Member, Result
from gradtx.core.backends.dispatch import Kernels
from gradtx.core.leaf.catch_up import HISTORY
from gradtx.core.leaf.step import LeafStep
from gradtx.core.leaf.weights import moved
from gradtx.core.spec.slots import Arrays
from gradtx.core.tree.arrears import Arrears
from gradtx.core.tree.flow import Leaf
from gradtx.core.tree.reuse import is_plain_data
from gradtx.jax_internals import CPU_KEEPS_BARRIERS
from gradtx.paths import Path
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, blank_rows, distinct_rows, row_count

_ELEMENTS, _ROWS = 2**20, 2**17  # In a chunk.


class Tables(NamedTuple):
    """What a flush changes of one leaf."""

    param: Array
    rounded: Array | None
    slots: Mapping[str, Arrays]


def flush_tables(arrears: Arrears) -> None:
    """Brings the flow's leaves up to date, large ones in chunks, so that scratch stays small."""
    leaves = filter(arrears.tracks, arrears.flow)
    _flush(arrears, [in_chunks(arrears, leaf) for leaf in leaves], None)


def flush_dense_leaves(arrears: Arrears, *, may_fuse: bool) -> None:
    """The same within a step, where it seldom runs and must be quick to compile."""
    leaves = [_whole(leaf) for leaf in arrears.flow if arrears.tracks(leaf)]
    _flush(arrears, leaves, Kernels() if may_fuse else None)


def _flush(arrears: Arrears, leaves: Sequence[Leaf], kernels: Kernels | None) -> None:
    """Where none of the leaves lags, it runs nothing."""
    if not leaves:
        return
    lagging, tables = arrears.any_lag(leaves), {x.path: tables_of(arrears, x) for x in leaves}
    alike: dict[Hashable, list[Leaf]] = {}
    for leaf in leaves:
        arrays, structure = jax.tree.flatten(leaf.member(arrears.slots(leaf)))
        alike.setdefault((structure, *map(jax.typeof, arrays)), []).append(leaf)

    def run(old: dict[Path, Tables]) -> dict[Path, Tables]:
        new: dict[Path, Tables] = {}
        for group in alike.values():
            step, batch = arrears.alone(group, only_reads=False)
            new |= caught_up(step, batch, {leaf.path: old[leaf.path] for leaf in group}, kernels)
        return new

    if isinstance(lagging, jax.core.Tracer):
        tables = lax.cond(lagging, run, lambda old: old, tables)
    elif lagging:
        tables = run(tables)
    for path, flushed in tables.items():
        take(arrears, arrears.flow.leaves[path], flushed)


def tables_of(arrears: Arrears, leaf: Leaf) -> Tables:
    slots = {key: store.get(leaf) for key, store in arrears.stores(leaf).items()}
    return jax.tree.map(jnp.asarray, Tables(leaf.param, leaf.rounded, slots))


def take(arrears: Arrears, leaf: Leaf, flushed: Tables) -> None:
    leaf.param, leaf.rounded = flushed.param, flushed.rounded
    for key, store in arrears.stores(leaf).items():
        store.put(leaf, flushed.slots[key])
    arrears.mark_flushed(leaf)


def in_chunks(arrears: Arrears, leaf: Leaf) -> Leaf:
    """With an update of as many rows as a chunk has, or a dense one if that is all of them."""
    shape, dtype = dtypes.shape_of(leaf.param), dtypes.dtype_of(leaf.param)
    for depth in range(indexing.usual_depth(shape), 0, -1):
        row_size = math.prod(shape[depth:])
        size = min(max(_ELEMENTS // row_size, 1), _ROWS) if isinstance(row_size, int) else 1
        # Where XLA keeps barriers, a pass over the whole leaf is in place, and beats one huge row.
        is_huge = CPU_KEEPS_BARRIERS and indexing.is_more(row_size, _ELEMENTS)
        if is_huge or not indexing.is_more(math.prod(shape[:depth]), size):
            break
        rows = blank_rows(jnp.zeros(size, jnp.int32), shape, depth, dtype)
        if found := arrears.in_rows(leaf, rows):
            return found
    return _whole(leaf)


def _whole(leaf: Leaf) -> Leaf:
    return dataclasses.replace(leaf, update=jnp.asarray(leaf.param))


def caught_up(
    step: LeafStep, batch: Batch, tables: Mapping[Path, Tables], kernels: Kernels | None
) -> dict[Path, Tables]:
    """Runs a step from ``Arrears.alone`` on these arrays, in place of its members' own."""
    members = [
        member._replace(param=old.param, slots={**member.slots, **old.slots})
        for member, old in zip(batch.members, tables.values(), strict=True)
    ]
    batch = batch._replace(members=members)
    if isinstance(members[0].grad, SparseRows):
        results = [_chunk_by_chunk(step, batch.only(n, n + 1)) for n in range(len(members))]
    else:
        reusable = is_plain_data(step.rules)
        done = dispatch.run(step, batch, list(tables), kernels, reusable=reusable)
        results = list(map(_applied, members, done))
    return {
        path: Tables(
            param, old.rounded if old.rounded is None else param.astype(old.rounded.dtype), slots
        )
        for (path, old), (param, slots) in zip(tables.items(), results, strict=True)
    }


def _applied(member: Member, result: Result) -> tuple[Array, dict[str, Arrays]]:
    param = moved(member.param, result.update, None) if result.param is None else result.param
    return param, dict(result.slots)


def _chunk_by_chunk(step: LeafStep, batch: Batch) -> tuple[Array, dict[str, Arrays]]:
    (member,) = batch.members
    size, total = len(member.grad.indices), row_count(member.grad.num_rows)

    def chunk(number: Array, tables: Any) -> Any:
        dtype, (param, slots) = indexing.id_dtype(total), tables
        ids = indexing.clean_ids(number.astype(dtype) * size + jnp.arange(size, dtype=dtype), total)
        rows = distinct_rows(ids, member.grad.values, member.grad.num_rows)
        own = member._replace(grad=rows, param=param, slots={**member.slots, **slots})
        return _applied(own, xla.run_directly(step, batch._replace(members=[own])))

    slots = {key: arrays for key, arrays in member.slots.items() if key != HISTORY}
    return lax.fori_loop(0, -(-total // size), chunk, (member.param, slots))
