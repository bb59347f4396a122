"""The XLA back end, which runs a step as ordinary JAX operations on any device."""

import itertools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import jaxprs
from gradtx.core.backends import unshared
from gradtx.core.backends.batch import Batch, Member, Result, has_rows, in_rows, inputs_of
from gradtx.core.backends.groups import in_groups, opaque, over_group
from gradtx.core.backends.program import Program, Trace, size_of, traced
from gradtx.core.leaf import narrow
from gradtx.core.leaf.step import Inputs, LeafStep, Outputs
from gradtx.core.spec import marks
from gradtx.jaxprs import Node
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart, fence
from gradtx.sparse.rows import SparseRows, depth_of, distinct_rows, row_count

_MANY = 3  # From this many leaves on, sharing their kernels saves more than it costs.
_LARGE = 16_384  # Above this many elements, a temporary costs more than avoiding it does.

_Values = dict[Node, Any]


def run(step: LeafStep, batch: Batch) -> list[Result] | None:
    """From one trace, or ``None`` if each leaf needs its own. Rows must be coalesced."""
    trace, constants = traced(step, batch, inputs_of(step, batch.members[0]))
    return None if trace.obstacle else run_trace(trace, constants, batch)


def run_directly(step: LeafStep, batch: Batch) -> Result:
    """For a batch of one leaf. Outside ``jit``, its rules see concrete arrays."""
    (member,), leaf_indices = (
        batch.members,
        {key: vector[0] for key, vector in batch.leaf_indices.items()},
    )
    return _written(step, member, step(batch.scalars, leaf_indices, inputs_of(step, member)))


def run_trace(trace: Trace, constants: list[Any], batch: Batch) -> list[Result]:
    program, step, members = Program(trace), trace.step, batch.members
    numbers = program.numbers_for(jax.tree.leaves(program.outputs))
    sparse = isinstance(members[0].grad, SparseRows)
    if len(members) >= _MANY and not sparse:
        inputs = [inputs_of(step, member) for member in members]
        outputs = _alike(program, program.compute(numbers, constants, batch), inputs)
        return [_written(step, *pair) for pair in zip(members, outputs, strict=True)]
    shared = dict(zip(program.shared, jax.tree.leaves((constants, batch.scalars)), strict=True))
    jaxprs.evaluate([node for node in numbers if node not in program.varies], shared)

    def one(position: int, member: Member) -> Result:
        leaf_indices = [batch.leaf_indices[key][position] for key in program.leaf_indices]
        leaf_indices = opaque(leaf_indices) if sparse and step.catch_up else leaf_indices
        values = shared | dict(zip(program.leaf_indices.values(), leaf_indices, strict=True))
        jaxprs.evaluate(numbers, values)
        if sparse:
            return _on_rows(program, step, member, values)
        values |= _by_node(program, inputs_of(step, member))
        return _written(step, member, _on_whole_leaf(program, values))

    return list(itertools.starmap(one, enumerate(members)))


def _alike(program: Program, numbers: _Values, inputs: list[Inputs]) -> list[Outputs]:
    """XLA compiles a kernel once for equal operations, so a leaf's position must be an operand."""
    numbers = dict(zip(numbers, fence(list(numbers.values())), strict=True))
    used = sorted({*program.nodes} & {*jax.tree.leaves(program.inputs)}, key=lambda x: x.serial)

    @jax.jit(inline=True)
    def one(position: Array, arrays: list[Array]) -> Outputs:
        values = numbers | dict(zip(used, arrays, strict=True))
        for node in program.varies.intersection(numbers):
            own = lax.dynamic_slice(numbers[node], [position], [1])
            values[node] = own.reshape(node.aval.shape)
        return _on_whole_leaf(program, values)

    # A run with no slots joins the kernel that applies its update, and would gain nothing.
    # Under vmap, a branch would become a select that computes both sides.
    branches = any(node.operation == "cond" for node in program.nodes)
    run = over_group(one, may_stack=bool(program.outputs.slots) and not branches)
    operands = [[by_node[x] for x in used] for by_node in (_by_node(program, x) for x in inputs)]
    groups = in_groups([np.uint32(n) for n in range(len(inputs))])
    return [x for group in groups for x in run(list(group), [operands[n] for n in group])]


def _by_node(program: Program, inputs: Inputs) -> _Values:
    return dict(zip(jax.tree.leaves(program.inputs), jax.tree.leaves(inputs), strict=True))


def _on_whole_leaf(program: Program, values: _Values) -> Outputs:
    nodes, structure = jax.tree.flatten(program.outputs)

    def together() -> list[Any]:
        return jaxprs.evaluate(nodes, dict(values), _coefficients_apart)

    size = size_of(program.inputs.grad)  # type: ignore[arg-type]
    if (size > _LARGE or program.inputs.indices) and (part := unshared.elementwise_part(program)):
        arrays = lax.platform_dependent(
            cpu=lambda: unshared.evaluate(program, part, dict(values), _coefficients_apart),
            default=together,
        )
    else:
        arrays = together()
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays))


def _on_rows(program: Program, step: LeafStep, member: Member, numbers: _Values) -> Result:
    """Gathers are memory-bound: a shorter loop body keeps more cache misses in flight.

    So whatever two of XLA's kernels would each repeat gets a kernel of its own.
    """
    nodes, structure = jax.tree.flatten(program.outputs)
    rows, values = member.grad, numbers | _by_node(program, inputs_of(step, member))
    reread = {x for node in program.nodes for x in node.operands if x.aval.dtype == narrow.BITS}

    num_rows = row_count(rows.num_rows)

    def apart(node: Node, value: Any) -> Any:
        guards = marks.mark_of(node) == marks.GUARDED and len(rows.indices) < num_rows
        shared = guards or (node in nodes and node in reread)
        return computed_apart(value) if shared else _coefficients_apart(node, value)

    arrays = jaxprs.evaluate(nodes, values, apart)
    return _written(step, member, jax.tree.unflatten(structure, map(jnp.asarray, arrays)))


def _coefficients_apart(node: Node, value: Any) -> Any:
    """XLA would otherwise look each one up again for every element of its row."""
    return computed_apart(value) if marks.mark_of(node) == marks.COEFFICIENT else value


def _written(step: LeafStep, member: Member, outputs: Outputs) -> Result:
    if not isinstance(member.grad, SparseRows):
        return Result(outputs.slots, outputs.update, outputs.drift)
    ids, formats = member.grad.indices, step.formats
    is_gathered = len(ids) < row_count(member.grad.num_rows) or depth_of(member.grad) > 1
    update, drift, rows = fence(outputs) if outputs.slots and is_gathered else outputs

    def write(stage: str, key: str, new: Array) -> Array:
        if not has_rows(formats[stage], key):
            return new
        old = member.slots[stage][key]
        table = in_rows(key, old, member.grad)
        return indexing.write_rows(table, ids, new, depth_of(member.grad)).reshape(old.shape)

    slots = {stage: {k: write(stage, k, x) for k, x in own.items()} for stage, own in rows.items()}
    return Result(slots, distinct_rows(ids, update, member.grad.num_rows), drift)
