"""``Xla``: the back end that runs a step as ordinary JAX operations, on any device."""

import functools
from collections.abc import Callable, Iterable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.backends import unshared
from gradtx.backends.groups import in_groups, opaque, over_group
from gradtx.backends.program import Program, Trace, label_of, size_of, traced
from gradtx.base import jax_internals, jaxprs
from gradtx.base.jaxprs import Node
from gradtx.engine.backend import Backend
from gradtx.engine.leaf_step import COEFFICIENT, Goal, LeafArrays, LeafStep, split_by_row
from gradtx.engine.rule_step import GUARDED, RuleStep
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart, fence
from gradtx.sparse.rows import SparseRows, coalesced_rows, coalesced_together, depth_of, row_count
from gradtx.storage import narrow

_MANY_LEAVES = 3  # With at least this many, sharing kernels saves more than it costs.
_LARGE_LEAF = 16_384  # Above this many elements, a temporary costs more than recomputing it.

T = TypeVar("T")
_Values = dict[Node, Array]
_Leaf = LeafArrays[Array]


class Xla(Backend):
    """Calls the step on each leaf, or traces it and rearranges the jaxpr where that is faster."""

    def run(self, step: LeafStep, leaves: list[_Leaf]) -> list[_Leaf]:
        leaves, one = coalesced(leaves), run_directly
        if not jax_internals.is_staging():
            one = jit_if_reusable(run_directly, step.all_rules)
        elif _gains_from_a_trace(step, leaves):
            trace, constants = traced(step, step.inputs(leaves[0]))
            if not trace.obstacle:
                return run_trace(trace, constants, step, leaves)
        return list(map(one, (step.only([n]) for n in range(len(leaves))), leaves))


def coalesced(leaves: list[_Leaf]) -> list[_Leaf]:
    """Sums the values of repeated ids in each sparse gradient."""
    if not isinstance(leaves[0].update, SparseRows):
        return leaves
    updates = coalesced_together([leaf.update for leaf in leaves])
    return [leaf._replace(update=x) for leaf, x in zip(leaves, updates, strict=True)]


def run_directly(step: LeafStep, leaf: _Leaf, table_ids: Array | None = None) -> _Leaf:
    """Calls the step of a single leaf. Outside ``jit``, its rules see concrete arrays."""
    positions = {key: vector[0] for key, vector in step.positions.items()}
    return _write_back(step, leaf, step(step.inputs(leaf, table_ids), positions))


def jit_if_reusable(fn: Callable[..., T], rules: Iterable[RuleStep]) -> Callable[..., T]:
    """Returns ``fn`` under ``jit`` if its trace may be reused for equal rules, and else ``fn``."""
    return (
        _jitted(fn) if all(x.is_reusable for x in rules) and not jax.config.jax_debug_nans else fn
    )


@functools.cache
def _jitted(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(fn, inline=True)


def _gains_from_a_trace(step: LeafStep, leaves: list[_Leaf]) -> bool:
    grad = leaves[0].update
    if isinstance(grad, SparseRows) or step.catch_up or len(leaves) >= _MANY_LEAVES:
        return True
    is_narrow = any(x.needs_noise for formats in step.formats.values() for x in formats)
    return is_narrow or not isinstance(grad.size, int) or grad.size > _LARGE_LEAF


def run_trace(
    trace: Trace, constants: list[Array], step: LeafStep, leaves: list[_Leaf]
) -> list[_Leaf]:
    """Runs all the leaves from one trace. Sparse gradients must be coalesced."""
    program = Program(trace)
    numbers = program.numbers_for(jax.tree.leaves(program.outputs))
    sparse = isinstance(leaves[0].update, SparseRows)
    if len(leaves) >= _MANY_LEAVES and not sparse:
        inputs = list(map(step.inputs, leaves))
        return _on_many_leaves(program, program.compute(numbers, constants, step), inputs)
    shared = program.shared_values(constants, step)
    jaxprs.evaluate([node for node in numbers if node not in program.varies], shared)

    def one(number: int, leaf: _Leaf) -> _Leaf:
        positions = [step.positions[key][number] for key in program.positions]
        positions = opaque(positions) if sparse and step.catch_up else positions
        values = shared | dict(zip(program.positions.values(), positions, strict=True))
        jaxprs.evaluate(numbers, values)
        values |= _by_node(program, step.inputs(leaf))
        return _on_rows(program, step, leaf, values) if sparse else _on_whole_leaf(program, values)

    return [one(number, leaf) for number, leaf in enumerate(leaves)]


def _on_many_leaves(program: Program, numbers: _Values, inputs: list[_Leaf]) -> list[_Leaf]:
    """Runs the step on many dense leaves, which share their compiled kernels.

    XLA compiles identical operations only once, so a leaf's position must be an operand and not a
    constant.
    """
    numbers = dict(zip(numbers, fence(list(numbers.values())), strict=True))
    used = sorted({*program.nodes} & {*jax.tree.leaves(program.inputs)}, key=lambda x: x.serial)

    @jax.jit(inline=True)
    def one(position: Array, arrays: list[Array]) -> _Leaf:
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


def _by_node(program: Program, inputs: _Leaf) -> _Values:
    return dict(zip(jax.tree.leaves(program.inputs), jax.tree.leaves(inputs), strict=True))


def _on_whole_leaf(program: Program, values: _Values) -> _Leaf:
    nodes, structure = jax.tree.flatten(program.outputs)

    def together() -> list[Array]:
        return jaxprs.evaluate(nodes, dict(values), _coefficients_apart)

    size = size_of(program.inputs.update)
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


def _on_rows(program: Program, step: LeafStep, leaf: _Leaf, values: _Values) -> _Leaf:
    """Runs the step on the rows of a sparse gradient.

    Gathers are memory-bound: a shorter loop body keeps more cache misses in flight. So a value that
    two of XLA's kernels would each recompute gets a kernel of its own.
    """
    nodes, structure = jax.tree.flatten(program.outputs)
    rows = leaf.update
    reread = {x for node in program.nodes for x in node.operands if x.aval.dtype == narrow.BITS}

    num_rows = row_count(rows.num_rows)

    def apart(node: Node, value: Array) -> Array:
        guards = label_of(node) == GUARDED and len(rows.indices) < num_rows
        shared = guards or (node in nodes and node in reread)
        return computed_apart(value) if shared else _coefficients_apart(node, value)

    arrays = jaxprs.evaluate(nodes, values, apart)
    return _write_back(step, leaf, jax.tree.unflatten(structure, map(jnp.asarray, arrays)))


def _coefficients_apart(node: Node, value: Array) -> Array:
    """Looks up a history coefficient once per row. XLA would repeat that for every element."""
    return computed_apart(value) if label_of(node) == COEFFICIENT else value


def _write_back(step: LeafStep, leaf: _Leaf, outputs: _Leaf) -> _Leaf:
    """In a sparse step, scatters the new rows into the leaf's slots."""
    if not isinstance(rows := leaf.update, SparseRows):
        return outputs
    ids, depth = rows.indices, depth_of(rows)
    if step.goal is Goal.READ and leaf.bags:
        return LeafArrays(leaf.bags.pooled(ids, outputs.update))
    if outputs.slots and (len(ids) < row_count(rows.num_rows) or depth > 1):
        outputs = fence(outputs)

    def write(stage: str, key: str, new: Array) -> Array:
        if not step.has_rows(stage, key):
            return new
        old = leaf.slots[stage][key]
        return indexing.write_rows(split_by_row(key, old, rows), ids, new, depth).reshape(old.shape)

    slots = {
        stage: {key: write(stage, key, new) for key, new in arrays.items()}
        for stage, arrays in outputs.slots.items()
    }
    return outputs._replace(update=coalesced_rows(ids, outputs.update, rows.num_rows), slots=slots)
