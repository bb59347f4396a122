"""Dividing a step between the kernel and XLA.

The kernel computes whatever depends on the gradient, the parameter or a slot that has rows. XLA
computes the rest and passes it in: hyperparameters, schedules and bias corrections. Those may
therefore use any operation, and one kernel serves all their values.
"""

import dataclasses
import enum

import jax

from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.operations import no_translation
from gradtx.backends.program import Program, Trace, size_of
from gradtx.base import jaxprs
from gradtx.base.jax_internals import ShapedArray
from gradtx.base.jaxprs import Node
from gradtx.engine.leaf_step import APPLIED, Goal, LeafStep
from gradtx.storage.weights import added

LAYOUT_OPERATIONS = frozenset(
    {"reshape", "squeeze", "broadcast_in_dim", "name", "copy", "stop_gradient", "pvary"}
)
"""Operations that only rearrange or repeat their operand."""


class Kind(enum.Enum):
    """Where a kernel finds a value."""

    NUMBER = enum.auto()  # One scalar for all leaves.
    NUMBER_OF_LEAF = enum.auto()  # A vector with an entry for each leaf.
    SCALAR = enum.auto()  # One of the leaf's own inputs, of size 1.
    GRAD = enum.auto()  # The gradient, with the values of repeated ids summed.
    TABLE = enum.auto()  # The parameter or a slot, at the row's id.
    COALESCED = enum.auto()  # An array with a row for each row of the coalesced gradient.
    HISTORY = enum.auto()  # The leaf's history, in which catch-up looks up coefficients.
    INDEX = enum.auto()  # No array: the element's index in its table.
    TRUE = enum.auto()  # No array: `real_rows` is always true, since a kernel skips padding.


@dataclasses.dataclass(frozen=True)
class Output:
    """A value that the kernel writes.

    Attributes:
        over: The input array that the value overwrites. With ``None``, the value goes to a new
            array, which in a sparse step holds only the coalesced rows.
    """

    value: Node
    over: Node | None = None


class Split:
    """What a kernel reads, computes and writes.

    Attributes:
        reads: The kernel's inputs, and where it finds each.
        computed: The nodes that the kernel computes from its inputs, operands first.
        outputs: The slots that have rows, followed by the new parameter in a final step, and by the
            update and the drift otherwise.
        rowless_slots: The new values of the slots that have no rows, which XLA computes.
        seed: The input for rounding the new parameter, if it is narrow.
    """

    def __init__(self, trace: Trace, step: LeafStep, *, rounds: bool) -> None:
        self.program = program = Program(trace, jaxprs.CALLS_WITH_DERIVATIVES)
        inputs = program.inputs
        results = program.outputs
        shape = inputs.update.aval.shape
        self.only_reads = step.goal is Goal.READ
        self.rows = shape[0] if shape else 1
        self.seed, self._index = (
            Node(ShapedArray(x, "uint32")) if rounds else None for x in ((), shape)
        )
        tables = {
            node
            for stage, arrays in inputs.slots.items()
            for key, node in arrays.items()
            if step.has_rows(stage, key) or not shape
        }
        slots = [
            Output(node, inputs.slots[stage][key])
            for stage, arrays in results.slots.items()
            for key, node in arrays.items()
        ]
        self.outputs = [slot for slot in slots if slot.over in tables]
        self.rowless_slots = [slot.value for slot in slots if slot.over not in tables]
        if step.goal in APPLIED:
            self.outputs.append(Output(self._new_param(), inputs.param))
        else:
            self.outputs += [Output(x) for x in (results.update, results.drift) if x is not None]

        fixed = (
            (inputs.update, Kind.GRAD),
            (inputs.param, Kind.TABLE),
            (inputs.real_rows, Kind.TRUE),
        )
        more = (
            (inputs.rounded, Kind.TABLE),
            (self._index, Kind.INDEX),
            (inputs.history, Kind.HISTORY),
        )
        self._kinds = {node: kind for node, kind in (*fixed, *more) if node is not None}
        self._kinds |= dict.fromkeys(inputs.indices.values(), Kind.INDEX)
        self._kinds |= dict.fromkeys(tables, Kind.TABLE)
        nodes = jaxprs.needed([*jax.tree.leaves(results), *(x.value for x in self.outputs)])
        self._depends_on_leaf = jaxprs.downstream(nodes, self._kinds)
        self._depends_on_coalesced = jaxprs.downstream(nodes, filter(None, [inputs.drift]))
        self._depends_on_input = jaxprs.downstream(nodes, (x for x in nodes if x.is_input))
        self.reads: dict[Node, Kind] = {}
        self.computed: list[Node] = []
        self._walk()
        if not self._depends_on_leaf.isdisjoint(self.rowless_slots):
            raise Unavailable("its rule keeps a slot that reduces over all the rows")

    def _new_param(self) -> Node:
        nodes = self.program.inputs.param, self.program.outputs.update, self.seed, self._index
        closed = jax.make_jaxpr(added)(*jax.tree.map(lambda node: node.aval, nodes))
        return jaxprs.graph(closed, jax.tree.leaves(nodes), jaxprs.CALLS_WITH_DERIVATIVES)[0]

    def _walk(self) -> None:
        seen, waiting = set(), [output.value for output in self.outputs]
        while waiting:
            if (node := waiting.pop()) in seen:
                continue
            seen.add(node)
            if kind := self._kind_of(node):
                self.reads[node] = kind
            elif node.eqn:
                self.computed.append(node)
                waiting.extend(node.operands)
            elif size_of(node) != 1:
                raise Unavailable("its rule reads an array that is not the leaf's")
        self.reads = dict(sorted(self.reads.items(), key=lambda item: item[0].serial))
        self.computed.sort(key=lambda node: node.serial)

    def _kind_of(self, node: Node) -> Kind | None:
        """Returns where the kernel finds the node, or ``None`` if it is computed or constant."""
        if node in self._depends_on_leaf:
            return self._kinds.get(node)
        if node.operation in LAYOUT_OPERATIONS and size_of(node.operands[0]) == 1:
            return None
        if node in self._depends_on_coalesced and (node.is_input or size_of(node) == self.rows):
            return Kind.COALESCED
        if node.eqn and not node.operands:
            raise no_translation(node)
        if size_of(node) != 1 or node not in self._depends_on_input:
            return None
        if node not in self.program.numbers:
            return Kind.SCALAR
        return Kind.NUMBER_OF_LEAF if node in self.program.varies else Kind.NUMBER
