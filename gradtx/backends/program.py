"""A ``LeafStep`` traced once, for all the leaves of one type.

Each leaf has its own step count. Values that depend only on that count, such as a bias correction,
are computed for all the leaves at once, as a vector. The remaining work is the same for each leaf,
so a compiler can use one kernel for all of them.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from jax.tree_util import PyTreeDef

from gradtx.backends.batch import Batch
from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.engine.leaf_step import Inputs, LeafStep, Outputs, Scalars
from gradtx.engine.rule_step import LeafIndex
from gradtx.rule.step import Step


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The jaxpr of a step.

    Attributes:
        arguments: The tree structure of the step's arguments.
        results: The tree structure of its ``Outputs``.
        obstacle: Why the jaxpr is not valid for every leaf of its type, or ``None`` if it is.
    """

    step: LeafStep
    jaxpr: Any
    arguments: PyTreeDef
    results: PyTreeDef
    obstacle: str | None


def traced(step: LeafStep, batch: Batch, like: Inputs[Array]) -> tuple[Trace, list[Array]]:
    """Traces the step. Also returns the arrays that its rules closed over, which may be tracers."""
    read = set()

    class WatchedStep(Step):
        def __getattribute__(self, name: str) -> object:
            read.add(name)
            return object.__getattribute__(self, name)

    def run(
        scalars: Scalars, leaf_indices: Mapping[str, LeafIndex], inputs: Inputs[Array]
    ) -> Outputs[Array]:
        return step(scalars, leaf_indices, inputs, WatchedStep)

    arguments = batch.scalars, dict.fromkeys(batch.leaf_indices, np.uint32(0)), like
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(*arguments)
    obstacle = "its rule reads step.path" if "path" in read else None
    if closed.effects:
        obstacle = "its rule has a side effect, such as printing"
    structures = jax.tree.structure(arguments), jax.tree.structure(shapes)
    return Trace(step, closed, *structures, obstacle), list(closed.consts)


class Program:
    """A traced step as a graph of nodes.

    Attributes:
        shared: The input nodes that all leaves share: closed-over arrays, and then the ``Scalars``.
        leaf_indices: The input node for the leaf's position in each stage's ``leaf_counts``.
        inputs: The step's ``Inputs``, with nodes in place of arrays.
        outputs: The step's ``Outputs``, with nodes in place of arrays.
        nodes: All the nodes that the outputs need, operands first.
        varies: The nodes that depend on ``leaf_indices``, and so differ between leaves.
        numbers: The nodes that depend on none of the leaf's arrays: ``shared``, ``leaf_indices``,
            and the scalars computed from them.
    """

    def __init__(self, trace: Trace, calls: Mapping[str, str] = jaxprs.CALLS) -> None:
        constants = [Node(jax.typeof(x)) for x in trace.jaxpr.consts]
        arguments = [Node(aval) for aval in trace.jaxpr.in_avals]
        scalars, leaf_indices, inputs = jax.tree.unflatten(trace.arguments, arguments)
        outputs = jaxprs.graph(trace.jaxpr, [*constants, *arguments], calls)
        self.shared: list[Node] = [*constants, *jax.tree.leaves(scalars)]
        self.leaf_indices: dict[str, Node] = leaf_indices
        self.inputs: Inputs[Node] = inputs
        self.outputs: Outputs[Node] = jax.tree.unflatten(trace.results, outputs)
        self.nodes = jaxprs.needed(outputs)
        self.varies = jaxprs.downstream(self.nodes, leaf_indices.values())
        self.numbers = {*self.shared, *leaf_indices.values()}
        for node in self.nodes:
            known = all(x in self.numbers or x.constant is not None for x in node.operands)
            if node.eqn and known and all(size_of(each) == 1 for each in node.results):
                self.numbers.add(node)

    def numbers_for(self, targets: Sequence[Node]) -> list[Node]:
        """Returns the ``numbers`` needed, besides the leaf's arrays, to compute the targets."""
        return [node for node in jaxprs.needed(targets, self.numbers) if node in self.numbers]

    def compute(
        self, numbers: Sequence[Node], constants: list[Array], batch: Batch
    ) -> dict[Node, Array]:
        """Evaluates these nodes. One that differs between leaves gives a vector over members."""
        known = dict(zip(self.shared, jax.tree.leaves((constants, batch.scalars)), strict=True))
        common = [node for node in numbers if node not in self.varies]
        per_leaf = [node for node in numbers if node in self.varies]

        def of_one_leaf(leaf_indices: Mapping[str, Array | np.ndarray]) -> list[Array]:
            values = known | {node: leaf_indices[key] for key, node in self.leaf_indices.items()}
            return [jnp.reshape(value, ()) for value in jaxprs.evaluate(per_leaf, values)]

        values = jaxprs.evaluate(common, known)
        values += jax.vmap(of_one_leaf)(batch.leaf_indices) if per_leaf else []
        return dict(zip([*common, *per_leaf], values, strict=True))


def size_of(node: Node) -> int:
    return math.prod(node.aval.shape)
