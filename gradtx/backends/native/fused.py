"""Turning a step and a batch into one operation that runs them in a native kernel."""

import functools
import math
from typing import Any

import jax
from jax import Array

from gradtx.backends import xla
from gradtx.backends.batch import Batch, Member, Result, has_rows, inputs_of, split_by_row
from gradtx.backends.native import build
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.call import Call
from gradtx.backends.native.choice import native_or_xla
from gradtx.backends.native.emit import emit
from gradtx.backends.native.operations import value_type
from gradtx.backends.native.split import Split
from gradtx.backends.program import Trace, traced
from gradtx.base import dtypes
from gradtx.engine.leaf_step import LeafStep
from gradtx.sparse.rows import SparseRows, coalesced_rows, leading_sizes, row_count, row_shape
from gradtx.storage.weights import add_update

_MOST_IDS = 2**28  # The runtime indexes the ids with 32-bit integers.


def run(
    step: LeafStep, batch: Batch, required: bool, *, in_place: bool
) -> tuple[list[Result], str]:
    """Returns each member's result and the kernel's source, or raises ``Unavailable``."""
    first = batch.members[0]
    sparse = isinstance(first.grad, SparseRows)
    value_type(first.grad.dtype)  # Refuses complex leaves before they are traced.
    for member in batch.members if sparse else [first]:
        _check_shapes(step, member)
    like = jax.eval_shape(functools.partial(inputs_of, step), _as_if_coalesced(first))
    trace, constants = traced(step, batch, like)
    if trace.obstacle:
        raise Unavailable(trace.obstacle)
    split = Split(trace, rounds=first.seed is not None)
    kernel = emit(split, sparse=sparse)
    native = Call(split, kernel, build.kernel_target(kernel.source), in_place=in_place)
    types = [_result_type(split, member, step.is_final) for member in batch.members]
    with_xla = functools.partial(_with_xla, trace)
    return native_or_xla(
        native, with_xla, types, constants, batch, required=required
    ), kernel.source


def is_empty(grad: Array | SparseRows) -> bool:
    """Tells whether the gradient has no elements, which leaves a kernel nothing to do."""
    return 0 in _sizes(grad)


def _sizes(grad: Array | SparseRows) -> tuple[int, ...]:
    return (*grad.shape, *(grad.indices.shape if isinstance(grad, SparseRows) else ()))


def _check_shapes(step: LeafStep, member: Member) -> None:
    """Checks the shapes that the kernel's loops rely on to stay inside their arrays."""
    grad, formats = member.grad, step.formats
    if not all(isinstance(size, int) for size in _sizes(grad)):
        raise Unavailable("its shape is symbolic")
    if not isinstance(grad, SparseRows):
        return
    if math.prod(grad.indices.shape) > _MOST_IDS:
        raise Unavailable(f"it has more than {_MOST_IDS:,} ids")
    tables = [member.param, member.rounded] + [
        split_by_row(key, array, grad)
        for stage, arrays in member.slots.items()
        for key, array in arrays.items()
        if has_rows(formats[stage], key)
    ]
    leading = leading_sizes(grad.num_rows)
    if any(table.shape[: len(leading)] != leading for table in tables if table is not None):
        raise Unavailable("its state does not have the shapes that init gives")


def _as_if_coalesced(member: Member) -> Member:
    """Gives a sparse gradient the shapes and dtypes that coalescing would, for tracing."""
    if not isinstance(rows := member.grad, SparseRows):
        return member
    count = min(len(rows.indices), row_count(rows.num_rows))
    ids: Any = jax.ShapeDtypeStruct((count,), rows.indices.dtype)
    values: Any = jax.ShapeDtypeStruct((count, *row_shape(rows)), dtypes.wide(rows.dtype))
    return member._replace(grad=coalesced_rows(ids, values, rows.num_rows))


def _result_type(split: Split, member: Member, applies: bool) -> Result:
    outputs = split.program.outputs
    slots = {stage: member.slots[stage] for stage in outputs.slots}
    if applies:
        return Result(slots, param=member.param)
    update, drift = outputs.update.aval, outputs.drift.aval if outputs.drift else None
    if isinstance(member.grad, SparseRows):
        update = coalesced_rows(_as_if_coalesced(member).grad.indices, update, member.grad.num_rows)
    return Result(slots, update, drift)


def _with_xla(trace: Trace, constants: list[Array], batch: Batch) -> list[Result]:
    results = xla.run_trace(trace, constants, batch.coalesced())
    if not trace.step.is_final:
        return results
    pairs = zip(batch.members, results, strict=True)
    return [
        Result(x.slots, param=add_update(member.param, x.update, member.seed))
        for member, x in pairs
    ]
