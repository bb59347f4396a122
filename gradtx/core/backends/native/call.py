"""Passing a batch's arrays to its kernel."""

import math
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import jaxprs
from gradtx.core.backends.batch import Batch, Member, Result
from gradtx.core.backends.native.emit import Kernel
from gradtx.core.backends.native.split import Split
from gradtx.core.leaf.weights import rounding_noise
from gradtx.jaxprs import Node
from gradtx.sparse.rows import SparseRows, distinct_rows, row_count

# A call takes dense leaves up to this many elements: enough work for every thread, while it need
# not wait for all the gradients.
_ELEMENTS_A_CALL = 2**22
_LEAVES_A_CALL = 16  # XLA's time to compile a call grows with the square of its operands.

_Values = dict[Node, Any]


class Call:
    """``call(constants, batch)`` runs a kernel on every member.

    With ``in_place``, a dense leaf's outputs share the buffers of its inputs, which XLA first
    copies unless they are donated. A sparse leaf's always do.
    """

    def __init__(self, split: Split, kernel: Kernel, target: str, *, in_place: bool) -> None:
        self.split, self.kernel, self.target, self.in_place = split, kernel, target, in_place
        self.program = split.program
        self.from_xla = [*kernel.prepared, *split.rowless_slots]

    def __call__(self, constants: list[Any], batch: Batch) -> list[Result]:
        program, kernel, members = self.program, self.kernel, batch.members
        early = program.numbers_for(self.from_xla)
        numbers = program.compute(list(dict.fromkeys([*kernel.numbers, *early])), constants, batch)
        shared = [numbers[node] for node in kernel.numbers]
        sparse = isinstance(members[0].grad, SparseRows)
        fitting = math.ceil(_ELEMENTS_A_CALL / (kernel.rows * kernel.widths[-1]))
        each = 1 if sparse else min(fitting, _LEAVES_A_CALL)

        def own(node: Node, position: int) -> Array:
            value = numbers[node]
            return value[position].reshape(node.aval.shape) if node in program.varies else value

        results = []
        for first in range(0, len(members), each):
            group = members[first : first + each]
            values = [
                self._prepare(member, {node: own(node, position) for node in early})
                for position, member in enumerate(group, first)
            ]
            results += self._invoke(shared, group, values, first)
        return results

    def _given(self, member: Member) -> _Values:
        """The whole array behind each input of the program."""
        inputs: Any = self.program.inputs
        grad = member.grad
        grad = grad.values.astype(inputs.grad.aval.dtype) if isinstance(grad, SparseRows) else grad
        slots = zip(jax.tree.leaves(inputs.slots), jax.tree.leaves(member.slots), strict=True)
        return {inputs.grad: grad, inputs.param: member.param, inputs.drift: member.drift} | dict(
            slots
        )

    def _prepare(self, member: Member, numbers: _Values) -> _Values:
        """What XLA computes for one member."""
        if not (wanted := self.from_xla):
            return {}
        inputs: Any = self.program.inputs
        values = self._given(member) | numbers
        if self.split.noise:
            values[self.split.noise] = rounding_noise(member.key, inputs.grad.aval.shape)
        return dict(zip(wanted, map(jnp.asarray, jaxprs.evaluate(wanted, values)), strict=True))

    def _invoke(
        self, shared: list[Array], group: list[Member], prepared: list[_Values], first: int
    ) -> list[Result]:
        kernel, outputs = self.kernel, self.split.outputs
        rows = group[0].grad if isinstance(group[0].grad, SparseRows) else None
        operands, aliases = list(shared), {}
        types: list[jax.ShapeDtypeStruct] = []
        for member, own in zip(group, prepared, strict=True):
            given = self._given(member)
            for output in outputs:
                if output.over and (self.in_place or rows is not None):
                    aliases[len(operands) + kernel.place_of(output.over)] = len(types)
                like = given[output.over] if output.over else output.value.aval
                types.append(jax.ShapeDtypeStruct(like.shape, like.dtype))
            operands += [own[node] for node in kernel.prepared]
            operands += [given[node] for node in kernel.arrays]
        if rows is not None:
            operands.append(rows.indices)
            if not outputs[-1].over:
                types.append(jax.ShapeDtypeStruct((self.split.rows,), rows.indices.dtype))
        count = kernel.rows if rows is None else row_count(rows.num_rows)
        sizes = np.array([first, len(group), count, kernel.widths[-1], *kernel.widths], np.int64)
        call = jax.ffi.ffi_call(self.target, types, input_output_aliases=aliases)
        arrays = iter(call(*operands, sizes=sizes))
        return [self._result(arrays, own, rows) for own in prepared]

    def _result(
        self, arrays: Iterator[Array], prepared: _Values, rows: SparseRows | None
    ) -> Result:
        inputs: Any = self.program.inputs
        outputs: Any = self.program.outputs
        written = {output.over: next(arrays) for output in self.split.outputs if output.over}
        slots = {
            stage: {
                key: written[old] if (old := inputs.slots[stage][key]) in written else prepared[new]
                for key, new in own.items()
            }
            for stage, own in outputs.slots.items()
        }
        if inputs.param in written:
            return Result(slots, param=written[inputs.param])
        update, drift = next(arrays), outputs.drift and next(arrays)
        if rows is None:
            return Result(slots, update, drift)
        return Result(slots, distinct_rows(next(arrays), update, rows.num_rows), drift)
