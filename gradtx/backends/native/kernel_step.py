"""Turning the step of some leaves into one operation that calls a native kernel."""

import functools
import math
from typing import Any

import jax
from jax import Array

from gradtx.backends import xla
from gradtx.backends.native import build
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.call import Call
from gradtx.backends.native.choice import native_or_xla
from gradtx.backends.native.emit import emit
from gradtx.backends.native.lookup import MOST_IDS
from gradtx.backends.native.operations import value_type
from gradtx.backends.native.split import Split
from gradtx.backends.program import Trace, traced
from gradtx.base import dtypes
from gradtx.engine.leaf_step import APPLIED, Goal, LeafArrays, LeafStep, split_by_row
from gradtx.sparse.rows import SparseRows, coalesced_rows, leading_sizes, row_count, row_shape
from gradtx.storage.weights import add_update

_Leaf = LeafArrays[Array]


def run(
    step: LeafStep, leaves: list[_Leaf], required: bool, *, in_place: bool
) -> tuple[list[_Leaf], str]:
    """Returns each leaf's result and the kernel's source, or raises ``Unavailable``."""
    first = leaves[0]
    sparse = isinstance(first.update, SparseRows)
    value_type(first.update.dtype)  # Refuses complex leaves before they are traced.
    for leaf in leaves if sparse else [first]:
        _check_shapes(step, leaf)
    if jax.sharding.get_abstract_mesh().manual_axes:  # Slower, but it keeps the varying axes.
        like = jax.eval_shape(lambda leaf: step.inputs(xla.coalesced([leaf])[0]), first)
    else:
        like = jax.eval_shape(step.inputs, _as_if_coalesced(first))
    trace, constants = traced(step, like)
    if trace.obstacle:
        raise Unavailable(trace.obstacle)
    split = Split(trace, step, rounds=first.seed is not None)
    kernel = emit(split, sparse=sparse)
    target = build.kernel_target(kernel.source)
    native, stacked = (
        Call(split, kernel, target, in_place=in_place, stacked=x) for x in (False, True)
    )
    types = [_result_type(split, step, leaf) for leaf in leaves]
    with_xla = functools.partial(_with_xla, trace)
    results = native_or_xla(
        native, with_xla, types, constants, step, leaves, required=required, under_pmap=stacked
    )
    return results, kernel.source


def sizes_of(grad: Array | SparseRows) -> tuple[int, ...]:
    return (*grad.shape, *(grad.indices.shape if isinstance(grad, SparseRows) else ()))


def _check_shapes(step: LeafStep, leaf: _Leaf) -> None:
    """Checks the shapes that the kernel's loops rely on to stay inside their arrays."""
    grad = leaf.update
    if not all(isinstance(size, int) for size in sizes_of(grad)):
        raise Unavailable("its shape is symbolic")
    if not isinstance(grad, SparseRows):
        return
    if math.prod(grad.indices.shape) > MOST_IDS:
        raise Unavailable(f"it has more than {MOST_IDS:,} ids")
    if leaf.bags and leaf.bags.rows.dtype != dtypes.wide(grad.dtype):
        raise Unavailable("its bags have another dtype than its gradient")
    tables = [leaf.param, leaf.rounded] + [
        split_by_row(key, array, grad)
        for stage, arrays in leaf.slots.items()
        for key, array in arrays.items()
        if step.has_rows(stage, key)
    ]
    leading = leading_sizes(grad.num_rows)
    if any(table.shape[: len(leading)] != leading for table in tables if table is not None):
        raise Unavailable("its state does not have the shapes that init gives")


def _as_if_coalesced(leaf: _Leaf) -> _Leaf:
    """Gives a sparse gradient the shapes and dtypes that coalescing would, for tracing."""
    if not isinstance(rows := leaf.update, SparseRows):
        return leaf
    count = min(len(rows.indices), row_count(rows.num_rows))
    ids: Any = jax.ShapeDtypeStruct((count,), rows.indices.dtype)
    values: Any = jax.ShapeDtypeStruct((count, *row_shape(rows)), dtypes.wide(rows.dtype))
    return leaf._replace(update=coalesced_rows(ids, values, rows.num_rows))


def _result_type(split: Split, step: LeafStep, leaf: _Leaf) -> _Leaf:
    outputs = split.program.outputs
    slots = {stage: leaf.slots[stage] for stage in outputs.slots}
    if step.goal in APPLIED:
        return LeafArrays(None, slots, leaf.param)
    if step.goal is Goal.READ and leaf.bags:
        return LeafArrays(leaf.bags.rows)
    update, drift = outputs.update.aval, outputs.drift.aval if outputs.drift else None
    if isinstance(leaf.update, SparseRows):
        update = coalesced_rows(_as_if_coalesced(leaf).update.indices, update, leaf.update.num_rows)
    return LeafArrays(update, slots, drift=drift)


def _with_xla(
    trace: Trace, constants: list[Array], step: LeafStep, leaves: list[_Leaf]
) -> list[_Leaf]:
    results = xla.run_trace(trace, constants, step, xla.coalesced(leaves))
    if step.goal not in APPLIED:
        return results
    pairs = zip(leaves, results, strict=True)
    return [
        LeafArrays(None, new.slots, add_update(old.param, new.update, old.seed))
        for old, new in pairs
    ]
