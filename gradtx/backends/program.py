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

from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.engine.leaf_step import LeafArrays, LeafStep
from gradtx.rule.step import Step


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The jaxpr of a step.

    Attributes:
        arguments: The tree structure of the step, a leaf's positions and its inputs.
        results: The tree structure of its result.
        obstacle: Why the jaxpr is not valid for every leaf of its type, or ``None`` if it is.
    """

    jaxpr: Any
    arguments: PyTreeDef
    results: PyTreeDef
    obstacle: str | None


def traced(step: LeafStep, like: LeafArrays[Array]) -> tuple[Trace, list[Array]]:
    """Traces the step. Also returns the arrays that its rules closed over, which may be tracers."""
    read = set()

    class WatchedStep(Step):
        def __getattribute__(self, name: str) -> object:
            read.add(name)
            return object.__getattribute__(self, name)

    # JAX gets only the arrays, since its caches would compare a user's rule and keep it alive.
    arrays, arguments = jax.tree.flatten(
        (_shared(step), dict.fromkeys(step.positions, np.uint32(0)), like)
    )

    def run(*arrays: Array) -> LeafArrays[Array]:
        step, positions, inputs = jax.tree.unflatten(arguments, arrays)
        return step(inputs, positions, WatchedStep)

    closed, shapes = jax.make_jaxpr(run, return_shape=True)(*arrays)
    obstacle = "its rule reads step.path" if "path" in read else None
    if closed.effects:
        obstacle = "its rule has a side effect, such as printing"
    return Trace(closed, arguments, jax.tree.structure(shapes), obstacle), list(closed.consts)


def _shared(step: LeafStep) -> LeafStep:
    return dataclasses.replace(step, positions={})


class Program:
    """A traced step as a graph of nodes.

    Attributes:
        shared: The input nodes that all leaves share: closed-over arrays, and the step's own.
        positions: The input node for the leaf's position in each stage's ``leaf_counts``.
        inputs: The step's inputs, with nodes in place of arrays.
        outputs: The step's result, with nodes in place of arrays.
        nodes: All the nodes that the outputs need, operands first.
        varies: The nodes that depend on ``positions``, and so differ between leaves.
        numbers: The nodes that depend on none of the leaf's arrays: ``shared``, ``positions``,
            and the scalars computed from them.
    """

    def __init__(self, trace: Trace, calls: Mapping[str, str] = jaxprs.CALLS) -> None:
        constants = [Node(jax.typeof(x)) for x in trace.jaxpr.consts]
        arguments = [Node(aval) for aval in trace.jaxpr.in_avals]
        step, positions, inputs = jax.tree.unflatten(trace.arguments, arguments)
        outputs = jaxprs.graph(trace.jaxpr, [*constants, *arguments], calls)
        self.shared: list[Node] = [*constants, *jax.tree.leaves(step)]
        self.positions: dict[str, Node] = positions
        self.inputs: LeafArrays[Node] = inputs
        self.outputs: LeafArrays[Node] = jax.tree.unflatten(trace.results, outputs)
        self.nodes = jaxprs.needed(outputs)
        self.varies = jaxprs.downstream(self.nodes, positions.values())
        self.numbers = {*self.shared, *positions.values()}
        for node in self.nodes:
            known = all(x in self.numbers or x.constant is not None for x in node.operands)
            if node.eqn and known and all(size_of(each) == 1 for each in node.results):
                self.numbers.add(node)

    def numbers_for(self, targets: Sequence[Node]) -> list[Node]:
        """Returns the ``numbers`` needed, besides the leaf's arrays, to compute the targets."""
        return [node for node in jaxprs.needed(targets, self.numbers) if node in self.numbers]

    def shared_values(self, constants: list[Array], step: LeafStep) -> dict[Node, Array]:
        return dict(zip(self.shared, jax.tree.leaves((constants, _shared(step))), strict=True))

    def compute(
        self, numbers: Sequence[Node], constants: list[Array], step: LeafStep
    ) -> dict[Node, Array]:
        """Evaluates these nodes. One that differs between leaves gives a vector over them."""
        known = self.shared_values(constants, step)
        common = [node for node in numbers if node not in self.varies]
        per_leaf = [node for node in numbers if node in self.varies]

        def of_one_leaf(positions: Mapping[str, Array | np.ndarray]) -> list[Array]:
            values = known | {node: positions[key] for key, node in self.positions.items()}
            return [jnp.reshape(value, ()) for value in jaxprs.evaluate(per_leaf, values)]

        values = jaxprs.evaluate(common, known)
        values += jax.vmap(of_one_leaf)(step.positions) if per_leaf else []
        return dict(zip([*common, *per_leaf], values, strict=True))


def size_of(node: Node) -> int:
    return math.prod(node.aval.shape)


def label_of(node: Node) -> str | None:
    """Returns the label that this node gives to its operand, if it is one that does."""
    return node.eqn.params["name"] if node.eqn and node.operation == "name" else None
