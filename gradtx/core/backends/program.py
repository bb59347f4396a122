"""A ``LeafStep`` traced once, for all the leaves of one type.

Each leaf has its own step count. What depends on that alone, such as a bias correction, is computed
for all the leaves at once, as a vector. The rest is then the same work for each leaf, and a
compiler can use one kernel for all.
"""

import dataclasses
import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import jaxprs
from gradtx.core.backends.batch import Batch
from gradtx.core.leaf.step import Inputs, LeafStep, Outputs, Scalars
from gradtx.core.spec.step import Step
from gradtx.jaxprs import Node


@dataclasses.dataclass(frozen=True, eq=False)
class Trace:
    """The jaxpr of a step.

    Attributes:
        obstacle: Why the jaxpr cannot stand for the step of every leaf of its type, if it cannot.
    """

    step: LeafStep
    jaxpr: Any
    arguments: Any
    results: Any
    obstacle: str | None


def traced(step: LeafStep, batch: Batch, like: Inputs) -> tuple[Trace, list[Any]]:
    """The trace, and the arrays that the rules closed over, which may be tracers."""
    read = set()

    class WatchedStep(Step):
        def __getattribute__(self, name: str) -> Any:
            read.add(name)
            return object.__getattribute__(self, name)

    def run(scalars: Scalars, leaf_indices: Any, inputs: Inputs) -> Outputs:
        return step(scalars, leaf_indices, inputs, WatchedStep)

    arguments = batch.scalars, dict.fromkeys(batch.leaf_indices, np.uint32(0)), like
    closed, shapes = jax.make_jaxpr(run, return_shape=True)(*arguments)
    obstacle = "its rule reads step.path" if "path" in read else None
    if closed.effects:
        obstacle = "its rule has a side effect, such as printing"
    structures = jax.tree.structure(arguments), jax.tree.structure(shapes)
    return Trace(step, closed, *structures, obstacle), list(closed.consts)


class Program:
    """A trace as a graph. ``places``, ``inputs`` and ``outputs`` hold nodes in place of arrays."""

    def __init__(self, trace: Trace, calls: Mapping[str, str] = jaxprs.CALLS) -> None:
        constants = [Node(jax.typeof(x)) for x in trace.jaxpr.consts]
        arguments = [Node(aval) for aval in trace.jaxpr.in_avals]
        scalars, leaf_indices, inputs = jax.tree.unflatten(trace.arguments, arguments)
        outputs = jaxprs.graph(trace.jaxpr, [*constants, *arguments], calls)
        self.shared: list[Node] = [*constants, *jax.tree.leaves(scalars)]
        self.leaf_indices: dict[str, Node] = leaf_indices
        self.inputs: Inputs = inputs
        self.outputs: Outputs = jax.tree.unflatten(trace.results, outputs)
        self.nodes = jaxprs.needed(outputs)
        self.varies = jaxprs.downstream(self.nodes, leaf_indices.values())
        self.numbers = {*self.shared, *leaf_indices.values()}
        for node in self.nodes:
            known = all(x in self.numbers or x.constant is not None for x in node.operands)
            if node.eqn and known and all(size_of(each) == 1 for each in node.results):
                self.numbers.add(node)

    def numbers_for(self, targets: Sequence[Node]) -> list[Node]:
        """The numbers that these are computed from, together with the leaf's arrays."""
        return [node for node in jaxprs.needed(targets, self.numbers) if node in self.numbers]

    def compute(self, numbers: Sequence[Node], constants: Any, batch: Batch) -> dict[Node, Array]:
        """Their values. Those that vary between leaves are vectors over the members."""
        known = dict(zip(self.shared, jax.tree.leaves((constants, batch.scalars)), strict=True))
        common, each = (
            [x for x in numbers if (x in self.varies) is kind] for kind in (False, True)
        )

        def own(leaf_indices: Mapping[str, Array]) -> list[Array]:
            values = known | {node: leaf_indices[key] for key, node in self.leaf_indices.items()}
            return [jnp.reshape(value, ()) for value in jaxprs.evaluate(each, values)]

        values = jaxprs.evaluate(common, known) + (
            jax.vmap(own)(batch.leaf_indices) if each else []
        )
        return dict(zip([*common, *each], values, strict=True))


def size_of(node: Node) -> int:
    return math.prod(node.aval.shape)
