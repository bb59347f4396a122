"""Lookups inside ``lax.scan``.

The backward scan carries the table's gradient and adds to it in each iteration. Here that carry
is taken out, and each iteration emits its rows as outputs instead. If all the iterations' rows
would outgrow the table, they are added up as they come.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import jax_internals, meshes
from gradtx.jax_internals import JaxprEqn
from gradtx.sparse.duplicates import Total
from gradtx.sparse.tracing import terms
from gradtx.sparse.tracing.values import (
    Accumulator,
    Dense,
    Lazy,
    Rows,
    Term,
    Value,
    for_inner_trace,
)


class Scan:
    """One scan equation, run again with ``body`` in place of its jaxpr."""

    def __init__(
        self, eqn: JaxprEqn, inputs: Sequence[Value], body: Callable[[list[Value]], list[Value]]
    ) -> None:
        self.eqn, self.body = eqn, body
        num_consts, num_carry = jax_internals.scan_arity(eqn)
        self.consts = list(map(for_inner_trace, inputs[:num_consts]))
        self.carries = list(inputs[num_consts : num_consts + num_carry])
        self.xs = [x.array for x in inputs[num_consts + num_carry :]]
        self.is_backward = any(value.is_cotangent for value in inputs)
        self.sparse = {
            i: carry
            for i, carry in enumerate(self.carries)
            if isinstance(carry, Rows) and self.is_backward
        }
        self.causes: dict[int, JaxprEqn | None] = {}
        self.added: dict[int, Term] = {}  # Of these, only the sizes outlive an iteration.

    def run(self) -> list[Value]:
        # A carry that turns out to be dense can make another one dense, so try until none does.
        while self.sparse:
            before = len(self.sparse)
            jax.eval_shape(self._trial)
            if len(self.sparse) == before:
                break
        dense = {i: carry.array for i, carry in enumerate(self.carries) if i not in self.sparse}
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        with self.eqn.ctx.manager:
            start = dense, self._totals()
            (dense, totals), (ys, rows) = lax.scan(self._iterate, start, self.xs, **options)
        carries = [
            self._gathered(i, rows.get(i), totals.get(i))
            if i in self.sparse
            else Dense(dense[i], self.causes.get(i) or self.eqn, self.is_backward)
            for i in range(len(self.carries))
        ]
        return [*carries, *(Dense(y, self.eqn, self.is_backward) for y in ys)]

    def _totals(self) -> dict[int, Total]:
        totals = {}
        for i, carry in self.sparse.items():
            term, aval = self.added.get(i), carry.aval
            if term and terms.are_too_many([term], aval.shape, self.eqn.params["length"]):
                shape = terms.row_shape(aval.shape, term.num_rows)
                empty = Total.empty(term.num_rows, shape, aval.dtype)
                totals[i] = Total(
                    *(meshes.varying(x, aval.manual_axis_type.varying) for x in empty)
                )
        return totals

    def _trial(self) -> None:
        avals = self.eqn.params["jaxpr"].in_avals[len(self.consts) :]
        blanks = [_zeros(aval) for aval in avals]
        self._iterate((dict(enumerate(blanks)), {}), blanks[len(self.carries) :])

    def _iterate(self, carry: tuple[dict[int, Array], dict[int, Total]], xs: list[Array]) -> Any:
        dense, totals = carry
        accumulators = {i: Accumulator() for i in self.sparse}
        carries = [
            _placeholder(self.sparse[i].aval, accumulators[i])
            if i in accumulators
            else Dense(dense[i], is_cotangent=self.is_backward)
            for i in range(len(self.carries))
        ]
        scanned = (Dense(x, is_cotangent=self.is_backward) for x in xs)
        outputs = self.body([*self.consts, *carries, *scanned])
        dense, rows, kept = {}, {}, []
        for i, output in enumerate(outputs[: len(carries)]):
            if isinstance(output, Rows) and output.accumulators == (accumulators.get(i),):
                kept.append(i)
                if output.terms:
                    self.added[i] = term = terms.joined(output.terms, output.aval)
                    rows[i] = term.ids.get(), term.values.get()
            else:
                dense[i] = output.array
                self.causes[i] = output.cause if isinstance(output, Dense) else None
        ys = [output.array for output in outputs[len(carries) :]]
        self.sparse = {i: self.sparse[i] for i in kept if not accumulators[i].misused}
        totals = {i: total.added(*rows.pop(i)) for i, total in totals.items()}
        return (dense, totals), (ys, rows)

    def _gathered(self, i: int, rows: tuple[Array, Array] | None, total: Total | None) -> Rows:
        start = self.sparse[i]
        if total:
            term = terms.from_total(Lazy.of(total), len(total.sums), start.aval.dtype)
        elif rows:
            ids, values = rows[0].ravel(), rows[1].reshape(rows[0].size, *rows[1].shape[2:])
            term = Term(Lazy.of(ids), Lazy.of(values), ids.size, self.added[i].num_rows)
        else:
            return start
        whole = Lazy(jnp.add, start.whole, terms.as_array(term, start.aval))
        return dataclasses.replace(start, whole=whole, terms=(*start.terms, term))


def _zeros(aval: Any) -> Array:
    zeros = jnp.zeros(aval.shape, aval.dtype)
    # Some versions of JAX turn the axes Auto around a lookup, and save its ids that way.
    is_auto = aval.sharding.mesh.auto_axes and meshes.explicit_sharding(zeros)
    return meshes.typed_as(jax.reshard(zeros, aval.sharding) if is_auto else zeros, aval)


def _placeholder(aval: Any, accumulator: Accumulator) -> Rows:
    def misuse() -> Array:
        accumulator.misused = True
        return _zeros(aval)

    return Rows(aval, Lazy(misuse), (), (accumulator,))
