"""Passing the leaves' arrays to their kernel."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.native.emit import Kernel
from gradtx.backends.native.lookup import members_of
from gradtx.backends.native.split import Split
from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.engine.leaf_step import LeafArrays, LeafStep
from gradtx.sparse.rows import SparseRows, coalesced_rows, row_count

# One call takes dense leaves with up to about this many elements in all. That is enough work for
# every thread, and few enough leaves that the call need not wait for the whole backward pass.
_ELEMENTS_PER_CALL = 2**22
_LEAVES_PER_CALL = 16  # XLA's time to compile a call grows with the square of its operands.

_Values = dict[Node, Array]
_Leaf = LeafArrays[Array]


class Call:
    """``call(constants, step, leaves)`` runs a kernel on every leaf.

    With ``in_place``, a dense leaf's outputs reuse the buffers of its inputs, which XLA first
    copies unless they are donated. A sparse leaf is always updated in place.

    XLA cannot write in place through a reshape. So with ``stacked``, those buffers get back the
    first axis of size 1 that ``pmap`` took off, and the two reshapes cancel.
    """

    def __init__(
        self, split: Split, kernel: Kernel, target: str, *, in_place: bool, stacked: bool
    ) -> None:
        self.split, self.kernel, self.target, self.in_place = split, kernel, target, in_place
        self.program, self.stacked = split.program, stacked
        self.from_xla = [*kernel.prepared, *split.rowless_slots]

    def __call__(self, constants: list[Array], step: LeafStep, leaves: list[_Leaf]) -> list[_Leaf]:
        program, kernel = self.program, self.kernel
        early = program.numbers_for(self.from_xla)
        numbers = program.compute(list(dict.fromkeys([*kernel.numbers, *early])), constants, step)
        shared = [numbers[node] for node in kernel.numbers]
        sparse = isinstance(leaves[0].update, SparseRows)
        fitting = math.ceil(_ELEMENTS_PER_CALL / (kernel.rows * kernel.widths[-1]))
        per_call = min(fitting, _LEAVES_PER_CALL)
        if sparse:  # Calls of equal size, so that each has enough tables for its threads.
            per_call = math.ceil(len(leaves) / math.ceil(len(leaves) / _LEAVES_PER_CALL))

        def number_of(node: Node, position: int) -> Array:
            value = numbers[node]
            return value[position].reshape(node.aval.shape) if node in program.varies else value

        results = []
        for first in range(0, len(leaves), per_call):
            group = leaves[first : first + per_call]
            values = [
                self._prepare(leaf, {node: number_of(node, position) for node in early})
                for position, leaf in enumerate(group, first)
            ]
            results += self._invoke(shared, group, values, first)
        return results

    def _input_arrays(self, leaf: _Leaf) -> _Values:
        """Maps each input node of the program to the leaf's whole array."""
        inputs = self.program.inputs
        grad = leaf.update
        if isinstance(grad, SparseRows):
            grad = (leaf.bags.rows if leaf.bags else grad.values).astype(inputs.update.aval.dtype)
        slots = zip(jax.tree.leaves(inputs.slots), jax.tree.leaves(leaf.slots), strict=True)
        pairs = (inputs.update, grad), (inputs.param, leaf.param), (inputs.drift, leaf.drift)
        more = (
            (inputs.rounded, leaf.rounded),
            (self.split.seed, leaf.seed),
            (inputs.history, leaf.history),
        )
        return {k: x for k, x in (*pairs, *more, *slots) if k is not None and x is not None}

    def _prepare(self, leaf: _Leaf, numbers: _Values) -> _Values:
        """Computes with XLA the leaf's values that the kernel does not compute."""
        if not (wanted := self.from_xla):
            return {}
        values = self._input_arrays(leaf) | numbers
        return dict(zip(wanted, map(jnp.asarray, jaxprs.evaluate(wanted, values)), strict=True))

    def _invoke(
        self, shared: list[Array], group: list[_Leaf], prepared: list[_Values], first: int
    ) -> list[_Leaf]:
        kernel, outputs = self.kernel, self.split.outputs
        sparse, operands, aliases = isinstance(group[0].update, SparseRows), list(shared), {}
        types: list[jax.ShapeDtypeStruct] = []
        for leaf, from_xla in zip(group, prepared, strict=True):
            given = self._input_arrays(leaf)
            for output in outputs:
                if output.over and (self.in_place or sparse):
                    aliases[len(operands) + kernel.operand_index(output.over)] = len(types)
                like = given[output.over] if output.over else output.value.aval
                like = leaf.bags.rows if leaf.bags and self.split.only_reads else like
                types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
            operands += [from_xla[node] for node in kernel.prepared]
            operands += [given[node] for node in kernel.arrays]
            if sparse:
                operands += [leaf.update.indices, *members_of(leaf.bags)]
            if sparse and not (outputs[-1].over or self._pools(leaf)):
                types.append(jax.ShapeDtypeStruct((self.split.rows,), leaf.update.indices.dtype))
        sizes = [first, len(group), kernel.rows, kernel.widths[-1], *kernel.widths]
        tables = [_table_sizes(leaf) for leaf in group] if sparse else [(0, 0)]
        shapes = [x.shape for x in types]
        for given_at, at in aliases.items() if self.stacked else ():
            operands[given_at] = operands[given_at].reshape(1, *shapes[at])
            types[at] = jax.ShapeDtypeStruct((1, *shapes[at]), types[at].dtype)
        call = jax.ffi.ffi_call(self.target, types, input_output_aliases=aliases)
        results = call(*operands, sizes=np.int64(sizes), tables=np.int64(tables).ravel())
        arrays = map(jnp.reshape, results, shapes)
        return [self._result(arrays, *pair) for pair in zip(prepared, group, strict=True)]

    def _pools(self, leaf: _Leaf) -> bool:
        return self.split.only_reads and leaf.bags is not None

    def _result(self, arrays: Iterator[Array], prepared: _Values, leaf: _Leaf) -> _Leaf:
        inputs = self.program.inputs
        outputs = self.program.outputs
        written = {output.over: next(arrays) for output in self.split.outputs if output.over}
        slots = {
            stage: {
                key: written[old] if (old := inputs.slots[stage][key]) in written else prepared[new]
                for key, new in new_slots.items()
            }
            for stage, new_slots in outputs.slots.items()
        }
        if inputs.param in written:
            return LeafArrays(None, slots, written[inputs.param])
        update, drift = next(arrays), next(arrays) if outputs.drift else None
        if not isinstance(rows := leaf.update, SparseRows) or self._pools(leaf):
            return LeafArrays(update, slots, drift=drift)
        return LeafArrays(coalesced_rows(next(arrays), update, rows.num_rows), slots, drift=drift)


def _table_sizes(leaf: _Leaf) -> tuple[int, int]:
    """Returns the numbers of rows that the leaf's ids and its bags' indices must stay below."""
    return row_count(leaf.update.num_rows), len(leaf.bags.rows) if leaf.bags else 0
