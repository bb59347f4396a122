"""The XLA back end, which runs a step as ordinary JAX operations on any device."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import jaxprs
from gradtx.core.backends import unshared
from gradtx.core.backends.batch import Batch, Member, Result, has_rows, inputs_of
from gradtx.core.backends.groups import in_groups, over_group
from gradtx.core.backends.program import Program, Trace, size_of, traced
from gradtx.core.leaf.step import Inputs, LeafStep, Outputs
from gradtx.core.spec import marks
from gradtx.jaxprs import Node
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart, fence
from gradtx.sparse.rows import SparseRows, distinct_rows

_MANY = 3  # From this many leaves on, sharing their kernels saves more than it costs.
_LARGE = 16_384  # Above this many elements, a temporary costs more than avoiding it does.

_Values = dict[Node, Any]


def run(step: LeafStep, batch: Batch) -> list[Result] | None:
    """From one trace, or ``None`` if each leaf needs its own. Rows must be coalesced."""
    trace, constants = traced(step, batch, inputs_of(step, batch.members[0]))
    return None if trace.obstacle else run_trace(trace, constants, batch)


def run_directly(step: LeafStep, batch: Batch) -> Result:
    """For a batch of one leaf. Outside ``jit``, its rules see concrete arrays."""
    (member,), places = batch.members, {key: vector[0] for key, vector in batch.places.items()}
    return _written(step, member, step(batch.scalars, places, inputs_of(step, member)))


def run_trace(trace: Trace, constants: list[Any], batch: Batch) -> list[Result]:
    program, step, members = Program(trace), trace.step, batch.members
    numbers = program.numbers_for(jax.tree.leaves(program.outputs))
    first = members[0].grad
    if isinstance(first, SparseRows):
        evaluate = functools.partial(_on_rows, program, len(first.indices) < first.num_rows)
    else:
        evaluate = functools.partial(_on_whole_leaf, program)
    inputs = [inputs_of(step, member) for member in members]
    if len(members) >= _MANY and not isinstance(first, SparseRows):
        outputs = _alike(program, evaluate, program.compute(numbers, constants, batch), inputs)
    else:
        shared = dict(zip(program.shared, jax.tree.leaves((constants, batch.scalars)), strict=True))
        jaxprs.evaluate([node for node in numbers if node not in program.varies], shared)
        outputs = []
        for position, own in enumerate(inputs):
            values = shared | {x: batch.places[key][position] for key, x in program.places.items()}
            jaxprs.evaluate(numbers, values)
            outputs.append(evaluate(values | _by_node(program, own)))
    return [_written(step, *pair) for pair in zip(members, outputs, strict=True)]


def _alike(
    program: Program, evaluate: Callable[[_Values], Outputs], numbers: _Values, inputs: list[Inputs]
) -> list[Outputs]:
    """XLA compiles a kernel once for equal operations, so a leaf's position must be an operand."""
    numbers = dict(zip(numbers, fence(list(numbers.values())), strict=True))
    used = [node for node in program.nodes if node in _by_node(program, inputs[0])]

    @jax.jit(inline=True)
    def one(position: Array, arrays: list[Array]) -> Outputs:
        values = numbers | dict(zip(used, arrays, strict=True))
        for node in program.varies.intersection(numbers):
            values[node] = lax.dynamic_slice(numbers[node], [position], [1]).reshape(
                node.aval.shape
            )
        return evaluate(values)

    # A run with no slots joins the kernel that applies its update, and would gain nothing.
    run = over_group(one, may_stack=bool(program.outputs.slots))
    operands = [[by_node[x] for x in used] for by_node in (_by_node(program, x) for x in inputs)]
    groups = in_groups([np.uint32(n) for n in range(len(inputs))])
    return [x for group in groups for x in run(list(group), [operands[n] for n in group])]


def _by_node(program: Program, inputs: Inputs) -> _Values:
    return dict(zip(jax.tree.leaves(program.inputs), jax.tree.leaves(inputs), strict=True))


def _on_whole_leaf(program: Program, values: _Values) -> Outputs:
    nodes, structure = jax.tree.flatten(program.outputs)
    replace = functools.partial(_kept_apart, {marks.TERMS: fence})

    def together() -> list[Any]:
        return jaxprs.evaluate(nodes, dict(values), replace)

    size = size_of(program.inputs.grad)  # type: ignore[arg-type]
    worthwhile = program.outputs.slots and (size > _LARGE or program.inputs.indices)
    if worthwhile and (part := unshared.elementwise_part(program)):
        arrays = lax.platform_dependent(
            cpu=lambda: unshared.evaluate(program, part, dict(values), replace), default=together
        )
    else:
        arrays = together()
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays))


def _on_rows(program: Program, gathers: bool, values: _Values) -> Outputs:
    nodes, structure = jax.tree.flatten(program.outputs)
    apart: dict[str, Any] = {marks.TERMS: fence, marks.DRIFT: fence}
    apart |= {marks.GUARDED: computed_apart} if gathers else {}
    arrays = jaxprs.evaluate(nodes, values, functools.partial(_kept_apart, apart))
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays))


def _kept_apart(by_mark: dict[str, Callable[[Any], Any]], node: Node, value: Any) -> Any:
    mark = marks.mark_of(node)
    return by_mark[mark](value) if mark in by_mark else value


def _written(step: LeafStep, member: Member, outputs: Outputs) -> Result:
    if not isinstance(member.grad, SparseRows):
        return Result(outputs.slots, outputs.update, outputs.drift)
    ids, formats = member.grad.indices, step.formats
    update, drift, rows = fence(outputs) if outputs.slots else outputs
    assert update is not None  # Only a flush has none, and its leaves are dense.

    def write(stage: str, key: str, new: Array) -> Array:
        by_row = has_rows(formats[stage], key)
        return indexing.write_rows(member.slots[stage][key], ids, new) if by_row else new

    slots = {stage: {k: write(stage, k, x) for k, x in own.items()} for stage, own in rows.items()}
    return Result(slots, distinct_rows(ids, update, member.grad.num_rows), drift)
