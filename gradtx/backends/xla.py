"""The XLA back end, which runs a step as ordinary JAX operations on any device."""

import itertools

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backends import unshared
from gradtx.backends.batch import Batch, Member, Result, has_rows, inputs_of, split_by_row
from gradtx.backends.groups import in_groups, opaque, over_group
from gradtx.backends.program import Program, Trace, size_of, traced
from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.engine.leaf_step import Inputs, LeafStep, Outputs
from gradtx.rule import marks
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart, fence
from gradtx.sparse.rows import SparseRows, coalesced_rows, depth_of, row_count
from gradtx.storage import narrow

_MANY_LEAVES = 3  # With at least this many, sharing kernels saves more than it costs.
_LARGE_LEAF = 16_384  # Above this many elements, a temporary costs more than recomputing it.

_Values = dict[Node, Array]


def run(step: LeafStep, batch: Batch) -> list[Result] | None:
    """Runs all members from one trace, or returns ``None`` if each leaf needs its own trace.

    Sparse gradients must be coalesced.
    """
    trace, constants = traced(step, batch, inputs_of(step, batch.members[0]))
    return None if trace.obstacle else run_trace(trace, constants, batch)


def run_directly(step: LeafStep, batch: Batch) -> Result:
    """Calls the step on a batch of one leaf. Outside ``jit``, its rules see concrete arrays."""
    (member,) = batch.members
    leaf_indices = {key: vector[0] for key, vector in batch.leaf_indices.items()}
    return _write_back(step, member, step(batch.scalars, leaf_indices, inputs_of(step, member)))


def run_trace(trace: Trace, constants: list[Array], batch: Batch) -> list[Result]:
    program, step, members = Program(trace), trace.step, batch.members
    numbers = program.numbers_for(jax.tree.leaves(program.outputs))
    sparse = isinstance(members[0].grad, SparseRows)
    if len(members) >= _MANY_LEAVES and not sparse:
        inputs = [inputs_of(step, member) for member in members]
        outputs = _on_many_leaves(program, program.compute(numbers, constants, batch), inputs)
        return [_write_back(step, *pair) for pair in zip(members, outputs, strict=True)]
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
        return _write_back(step, member, _on_whole_leaf(program, values))

    return list(itertools.starmap(one, enumerate(members)))


def _on_many_leaves(
    program: Program, numbers: _Values, inputs: list[Inputs[Array]]
) -> list[Outputs[Array]]:
    """Runs the step on many dense leaves, which share their compiled kernels.

    XLA compiles identical operations only once, so a leaf's position must be an operand and not a
    constant.
    """
    numbers = dict(zip(numbers, fence(list(numbers.values())), strict=True))
    used = sorted({*program.nodes} & {*jax.tree.leaves(program.inputs)}, key=lambda x: x.serial)

    @jax.jit(inline=True)
    def one(position: Array, arrays: list[Array]) -> Outputs[Array]:
        values = numbers | dict(zip(used, arrays, strict=True))
        for node in program.varies.intersection(numbers):
            entry = lax.dynamic_slice(numbers[node], [position], [1])
            values[node] = entry.reshape(node.aval.shape)
        return _on_whole_leaf(program, values)

    # A run with no slots is fused with the addition of its update, so stacking would gain nothing.
    # Under vmap, a branch would become a select that computes both sides.
    branches = any(node.operation == "cond" for node in program.nodes)
    run = over_group(one, may_stack=bool(program.outputs.slots) and not branches)
    operands = [[by_node[x] for x in used] for by_node in (_by_node(program, x) for x in inputs)]
    groups = in_groups([np.uint32(n) for n in range(len(inputs))])
    return [x for group in groups for x in run(list(group), [operands[n] for n in group])]


def _by_node(program: Program, inputs: Inputs[Array]) -> _Values:
    return dict(zip(jax.tree.leaves(program.inputs), jax.tree.leaves(inputs), strict=True))


def _on_whole_leaf(program: Program, values: _Values) -> Outputs[Array]:
    nodes, structure = jax.tree.flatten(program.outputs)

    def together() -> list[Array]:
        return jaxprs.evaluate(nodes, dict(values), _coefficients_apart)

    size = size_of(program.inputs.grad)
    if (size > _LARGE_LEAF or program.inputs.indices) and (
        part := unshared.elementwise_part(program)
    ):
        arrays = lax.platform_dependent(
            cpu=lambda: unshared.evaluate(program, part, dict(values), _coefficients_apart),
            default=together,
        )
    else:
        arrays = together()
    return jax.tree.unflatten(structure, map(jnp.asarray, arrays))


def _on_rows(program: Program, step: LeafStep, member: Member, numbers: _Values) -> Result:
    """Runs the step on the rows of a sparse gradient.

    Gathers are memory-bound: a shorter loop body keeps more cache misses in flight. So a value that
    two of XLA's kernels would each recompute gets a kernel of its own.
    """
    nodes, structure = jax.tree.flatten(program.outputs)
    rows, values = member.grad, numbers | _by_node(program, inputs_of(step, member))
    reread = {x for node in program.nodes for x in node.operands if x.aval.dtype == narrow.BITS}

    num_rows = row_count(rows.num_rows)

    def apart(node: Node, value: Array) -> Array:
        guards = marks.mark_of(node) == marks.GUARDED and len(rows.indices) < num_rows
        shared = guards or (node in nodes and node in reread)
        return computed_apart(value) if shared else _coefficients_apart(node, value)

    arrays = jaxprs.evaluate(nodes, values, apart)
    return _write_back(step, member, jax.tree.unflatten(structure, map(jnp.asarray, arrays)))


def _coefficients_apart(node: Node, value: Array) -> Array:
    """Looks up a history coefficient once per row. XLA would repeat that for every element."""
    return computed_apart(value) if marks.mark_of(node) == marks.COEFFICIENT else value


def _write_back(step: LeafStep, member: Member, outputs: Outputs[Array]) -> Result:
    """Builds the member's result. In a sparse step, it scatters the new rows into the slots."""
    if not isinstance(member.grad, SparseRows):
        return Result(outputs.slots, outputs.update, outputs.drift)
    ids, formats = member.grad.indices, step.formats
    is_gathered = len(ids) < row_count(member.grad.num_rows) or depth_of(member.grad) > 1
    update, drift, rows = fence(outputs) if outputs.slots and is_gathered else outputs

    def write(stage: str, key: str, new: Array) -> Array:
        if not has_rows(formats[stage], key):
            return new
        old = member.slots[stage][key]
        table = split_by_row(key, old, member.grad)
        return indexing.write_rows(table, ids, new, depth_of(member.grad)).reshape(old.shape)

    slots = {stage: {k: write(stage, k, x) for k, x in own.items()} for stage, own in rows.items()}
    return Result(slots, coalesced_rows(ids, update, member.grad.num_rows), drift)
