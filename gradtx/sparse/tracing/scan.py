"""Lookups inside ``lax.scan``.

The backward scan carries the table's gradient and adds to it in each iteration. Here that carry
is taken out, and each iteration emits its rows as outputs instead.
"""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.extend.core import JaxprEqn

from gradtx import dtypes, meshes
from gradtx.sparse import indexing
from gradtx.sparse.tracing.values import Accumulator, Dense, Rows, Value


class Scan:
    """One scan equation, run again with ``body`` in place of its jaxpr."""

    def __init__(
        self, eqn: JaxprEqn, inputs: Sequence[Value], body: Callable[[list[Value]], list[Value]]
    ) -> None:
        self.eqn, self.body = eqn, body
        # scan's parameters differ between JAX versions, but what is scanned over always has one
        # more axis outside than inside.
        inner = eqn.params["jaxpr"]
        num_xs = _count_stacked(eqn.invars, inner.in_avals)
        num_carry = len(eqn.outvars) - _count_stacked(eqn.outvars, inner.out_avals)
        num_consts = len(inputs) - num_xs - num_carry
        self.consts = [x if isinstance(x, Dense) else Dense(x.array) for x in inputs[:num_consts]]
        self.carries = list(inputs[num_consts : num_consts + num_carry])
        self.xs = [x.array for x in inputs[num_consts + num_carry :]]
        self.sparse = {i for i, carry in enumerate(self.carries) if isinstance(carry, Rows)}
        self.causes: dict[int, JaxprEqn | None] = {}
        self.looked_up: set[int] = set()

    def run(self) -> list[Value]:
        # A carry that turns out to be dense can make another one dense, so try until none does.
        while self.sparse:
            before = set(self.sparse)
            jax.eval_shape(self._trial)
            if self.sparse == before:
                break
        dense = {i: carry.array for i, carry in enumerate(self.carries) if i not in self.sparse}
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        with self.eqn.ctx.manager:
            dense, (ys, rows) = lax.scan(self._iterate, dense, self.xs, **options)
        carries = [
            self._gathered(carry, rows[i], i in self.looked_up)
            if isinstance(carry, Rows) and i in self.sparse
            else Dense(dense[i], self.causes.get(i) or self.eqn)
            for i, carry in enumerate(self.carries)
        ]
        return [*carries, *(Dense(y, self.eqn) for y in ys)]

    def _trial(self) -> None:
        avals = self.eqn.params["jaxpr"].in_avals[len(self.consts) :]
        blanks = [_zeros(aval) for aval in avals]
        self._iterate(dict(enumerate(blanks)), blanks[len(self.carries) :])

    def _iterate(self, dense: dict[int, Array], xs: list[Array]) -> tuple[Any, Any]:
        accumulators = {i: Accumulator() for i in self.sparse}
        carries = [
            _placeholder(carry.aval, accumulators[i])
            if isinstance(carry, Rows) and i in accumulators
            else Dense(dense[i])
            for i, carry in enumerate(self.carries)
        ]
        outputs = self.body([*self.consts, *carries, *map(Dense, xs)])
        dense, rows = {}, {}
        for i, output in enumerate(outputs[: len(carries)]):
            if isinstance(output, Rows) and _only_adds_to(output, accumulators.get(i)):
                rows[i] = output.rows
                if output.terms:
                    self.looked_up.add(i)
            else:
                dense[i] = output.array
                self.causes[i] = output.cause if isinstance(output, Dense) else None
        ys = [output.array for output in outputs[len(carries) :]]
        self.sparse = {i for i in rows if not accumulators[i].misused}
        return dense, (ys, rows)

    @staticmethod
    def _gathered(start: Rows, rows: tuple[Array, Array], looked_up: bool) -> Rows:
        if not looked_up:
            return start
        ids, values = rows[0].ravel(), rows[1].reshape(rows[0].size, *start.aval.shape[1:])

        def whole() -> Array:
            return indexing.scatter_add(start.array, ids, values)

        return Rows(start.aval, (*start.terms, lambda: (ids, values)), (whole,), start.accumulators)


def _count_stacked(outer: Sequence[Any], inner_avals: Sequence[Any]) -> int:
    pairs = zip(outer, inner_avals, strict=True)
    return sum(len(dtypes.shape_of(var.aval)) > len(dtypes.shape_of(aval)) for var, aval in pairs)


def _zeros(aval: Any) -> Array:
    zeros = jnp.zeros(aval.shape, aval.dtype)
    if not aval.sharding.mesh.empty and jax.typeof(zeros).sharding != aval.sharding:
        zeros = jax.reshard(zeros, aval.sharding)
    return meshes.varying(zeros, aval.manual_axis_type.varying)


def _placeholder(aval: Any, accumulator: Accumulator) -> Rows:
    return Rows(aval, (), (lambda: _zeros(aval),), (accumulator,))


def _only_adds_to(output: Rows, accumulator: Accumulator | None) -> bool:
    return len(output.accumulators) == 1 and output.accumulators[0] is accumulator
