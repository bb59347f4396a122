"""Passing a batch's arrays to its kernel."""

import math
from collections.abc import Iterator

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.backends.batch import Batch, Member, Result
from gradtx.backends.native.emit import Kernel
from gradtx.backends.native.split import Split
from gradtx.base import jaxprs
from gradtx.base.jaxprs import Node
from gradtx.sparse.rows import SparseRows, coalesced_rows, row_count

# One call takes dense leaves with up to about this many elements in all. That is enough work for
# every thread, and few enough leaves that the call need not wait for the whole backward pass.
_ELEMENTS_PER_CALL = 2**22
_LEAVES_PER_CALL = 16  # XLA's time to compile a call grows with the square of its operands.

_Values = dict[Node, Array]


class Call:
    """``call(constants, batch)`` runs a kernel on every member.

    With ``in_place``, a dense leaf's outputs reuse the buffers of its inputs, which XLA first
    copies unless they are donated. A sparse leaf is always updated in place.
    """

    def __init__(self, split: Split, kernel: Kernel, target: str, *, in_place: bool) -> None:
        self.split, self.kernel, self.target, self.in_place = split, kernel, target, in_place
        self.program = split.program
        self.from_xla = [*kernel.prepared, *split.rowless_slots]

    def __call__(self, constants: list[Array], batch: Batch) -> list[Result]:
        program, kernel, members = self.program, self.kernel, batch.members
        early = program.numbers_for(self.from_xla)
        numbers = program.compute(list(dict.fromkeys([*kernel.numbers, *early])), constants, batch)
        shared = [numbers[node] for node in kernel.numbers]
        sparse = isinstance(members[0].grad, SparseRows)
        fitting = math.ceil(_ELEMENTS_PER_CALL / (kernel.rows * kernel.widths[-1]))
        per_call = 1 if sparse else min(fitting, _LEAVES_PER_CALL)

        def number_of(node: Node, position: int) -> Array:
            value = numbers[node]
            return value[position].reshape(node.aval.shape) if node in program.varies else value

        results = []
        for first in range(0, len(members), per_call):
            group = members[first : first + per_call]
            values = [
                self._prepare(member, {node: number_of(node, position) for node in early})
                for position, member in enumerate(group, first)
            ]
            results += self._invoke(shared, group, values, first)
        return results

    def _input_arrays(self, member: Member) -> _Values:
        """Maps each input node of the program to the member's whole array."""
        inputs = self.program.inputs
        grad = member.grad
        grad = grad.values.astype(inputs.grad.aval.dtype) if isinstance(grad, SparseRows) else grad
        slots = zip(jax.tree.leaves(inputs.slots), jax.tree.leaves(member.slots), strict=True)
        pairs = (inputs.grad, grad), (inputs.param, member.param), (inputs.drift, member.drift)
        more = (inputs.rounded, member.rounded), (self.split.seed, member.seed)
        return {k: x for k, x in (*pairs, *more, *slots) if k is not None and x is not None}

    def _prepare(self, member: Member, numbers: _Values) -> _Values:
        """Computes with XLA the member's values that the kernel does not compute."""
        if not (wanted := self.from_xla):
            return {}
        values = self._input_arrays(member) | numbers
        return dict(zip(wanted, map(jnp.asarray, jaxprs.evaluate(wanted, values)), strict=True))

    def _invoke(
        self, shared: list[Array], group: list[Member], prepared: list[_Values], first: int
    ) -> list[Result]:
        kernel, outputs = self.kernel, self.split.outputs
        rows = group[0].grad if isinstance(group[0].grad, SparseRows) else None
        operands, aliases = list(shared), {}
        types: list[jax.ShapeDtypeStruct] = []
        for member, from_xla in zip(group, prepared, strict=True):
            given = self._input_arrays(member)
            for output in outputs:
                if output.over and (self.in_place or rows is not None):
                    aliases[len(operands) + kernel.operand_index(output.over)] = len(types)
                like = given[output.over] if output.over else output.value.aval
                types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
            operands += [from_xla[node] for node in kernel.prepared]
            operands += [given[node] for node in kernel.arrays]
        if rows is not None:
            operands.append(rows.indices)
            if not outputs[-1].over:
                types.append(jax.ShapeDtypeStruct((self.split.rows,), rows.indices.dtype))
        count = kernel.rows if rows is None else row_count(rows.num_rows)
        sizes = np.array([first, len(group), count, kernel.widths[-1], *kernel.widths], np.int64)
        call = jax.ffi.ffi_call(self.target, types, input_output_aliases=aliases)
        arrays = iter(call(*operands, sizes=sizes))
        return [self._result(arrays, from_xla, rows) for from_xla in prepared]

    def _result(
        self, arrays: Iterator[Array], prepared: _Values, rows: SparseRows | None
    ) -> Result:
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
            return Result(slots, param=written[inputs.param])
        update, drift = next(arrays), next(arrays) if outputs.drift else None
        if rows is None:
            return Result(slots, update, drift)
        return Result(slots, coalesced_rows(next(arrays), update, rows.num_rows), drift)
