"""Evaluating a dense step so that XLA's CPU compiler needs no temporary of the leaf's size.

That compiler makes one loop for each output, and writes to memory any intermediate value that two
loops share. So here no two outputs share an intermediate value. Each output recomputes what it
needs from the inputs, or reads a new slot that has already been written.
"""

from collections.abc import Iterable

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.backends.program import Program, size_of
from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.rule.slots import CLOCK
from gradtx.sparse.fence import never_repeated


def elementwise_part(program: Program) -> set[Node] | None:
    """Returns the nodes that depend on the leaf's full-size arrays, if all are elementwise.

    Returns ``None`` otherwise, or if the step writes no slot. XLA writes the operand of a reduction
    to memory anyway, so recomputing that operand would only cost time.
    """
    inputs, size = program.inputs, size_of(program.inputs.update)
    slots = {key: arrays for key, arrays in inputs.slots.items() if key != CLOCK}
    arrays = jax.tree.leaves((inputs.update, inputs.param, inputs.drift, slots))
    part = jaxprs.downstream(program.nodes, (node for node in arrays if size_of(node) == size))
    is_elementwise = all(size_of(x) == size and x.operation != "dot_general" for x in part)
    return part if is_elementwise and program.outputs.slots else None


def evaluate(
    program: Program, part: set[Node], values: dict[Node, Array], replace: jaxprs.Replace
) -> list[Array]:
    """Returns the program's outputs, flattened. Each gets its own copy of the nodes in ``part``."""
    outputs, slots = jax.tree.leaves(program.outputs), program.outputs.slots
    olds = jax.tree.leaves({stage: program.inputs.slots[stage] for stage in slots})
    old_of = dict(zip(jax.tree.leaves(slots), olds, strict=True))
    loops = sorted({x for x in outputs if x in part and x.eqn}, key=lambda node: node.serial)
    jaxprs.evaluate([x for node in part for x in node.operands if x not in part], values, replace)
    # XLA would merge the duplicated arithmetic again, so each output selects its inputs with a
    # flag of its own. XLA cannot tell that the flags are all true.
    flags = lax.optimization_barrier([jnp.array(True)] * len(loops))
    written: dict[Node, Array] = {}
    computed: set[Node] = set()
    for output, flag in zip(loops, flags, strict=True):
        readable = _readable(output, written, old_of)
        known = values | {node: written[node] for node in readable}
        steps = [node for node in jaxprs.needed([output], known) if node not in known]
        # Written slots are flagged too, or XLA could simplify its way back to their operands.
        for node in jaxprs.needed([*computed.intersection(steps), *readable], known):
            if node in known and node in part:
                known[node] = jnp.where(flag, known[node], jnp.zeros((), node.aval.dtype))
        (value,) = jaxprs.evaluate([output], known, replace)
        is_read = output in old_of and any(output in node.operands for node in part)
        written[output] = never_repeated(value, flag) if is_read else value
        computed.update(steps)
    return jaxprs.evaluate(outputs, values | written, replace)


def _readable(output: Node, written: Iterable[Node], old_of: dict[Node, Node]) -> set[Node]:
    """Returns the new slots that ``output`` can read: those whose old value it does not need."""
    readable = {node for node in written if node in old_of}
    while True:
        used = set(jaxprs.needed([output], readable))
        if not (both := {node for node in readable if old_of[node] in used}):
            return readable
        readable -= both
