"""Lookups inside ``lax.scan``.

In JAX, the backward scan carries the table's dense gradient and adds to it in each iteration. Here
that carry is removed, and each iteration outputs its rows instead. If the rows of all iterations
would be larger than the table, they are summed into a table-sized carry as the loop runs.
"""

import dataclasses
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import jax_internals, meshes
from gradtx.base.jax_internals import JaxprEqn
from gradtx.sparse import device_rows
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
    """Reruns one scan equation, calling ``body`` instead of the equation's jaxpr."""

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
        # Their arrays belong to the body's trace. Outside it, read only their sizes.
        self.added_terms: dict[int, Term] = {}

    def run(self) -> list[Value]:
        # A carry that turns out to be dense can make another carry dense, so repeat until stable.
        while self.sparse:
            before = len(self.sparse)
            jax.eval_shape(self._find_dense_carries)
            if len(self.sparse) == before:
                break
        dense = {i: carry.array for i, carry in enumerate(self.carries) if i not in self.sparse}
        options = {name: self.eqn.params[name] for name in ("length", "reverse", "unroll")}
        with self.eqn.ctx.manager:
            start = dense, self._totals()
            (dense, totals), (ys, rows) = lax.scan(self._iterate, start, self.xs, **options)
        carries = [
            self._final_carry(i, rows.get(i), totals.get(i))
            if i in self.sparse
            else Dense(dense[i], self.causes.get(i) or self.eqn, self.is_backward)
            for i in range(len(self.carries))
        ]
        return [*carries, *(Dense(y, self.eqn, self.is_backward) for y in ys)]

    def _totals(self) -> dict[int, Total]:
        """Returns an empty running sum for each carry whose rows would exceed the table's size."""
        totals = {}
        for i, carry in self.sparse.items():
            term, aval = self.added_terms.get(i), carry.aval
            if term and terms.exceed_table_size([term], aval.shape, self.eqn.params["length"]):
                shape = terms.row_shape(aval.shape, term.num_rows)
                empty = Total.empty(term.num_rows, shape, aval.dtype)
                totals[i] = Total(
                    *(meshes.varying(x, aval.manual_axis_type.varying) for x in empty)
                )
        return totals

    def _find_dense_carries(self) -> None:
        """Traces one iteration, which drops from ``self.sparse`` the carries that must be dense."""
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
                    self.added_terms[i] = term = terms.joined(output.terms, output.aval)
                    rows[i] = term.ids.get(), term.values.get()
            else:
                dense[i] = output.array
                self.causes[i] = output.cause if isinstance(output, Dense) else None
        ys = [output.array for output in outputs[len(carries) :]]
        self.sparse = {i: self.sparse[i] for i in kept if not accumulators[i].misused}
        totals = {i: total.added(*rows.pop(i)) for i, total in totals.items()}
        return (dense, totals), (ys, rows)

    def _final_carry(self, i: int, rows: tuple[Array, Array] | None, total: Total | None) -> Rows:
        """Returns a sparse carry's initial value plus the rows that all iterations added."""
        start = self.sparse[i]
        if total:
            term = terms.from_total(Lazy.of(total), len(total.sums), start.aval.dtype)
        elif rows:
            ids, values = (device_rows.flattened(x, start.aval.sharding.mesh) for x in rows)
            term = Term(Lazy.of(ids), Lazy.of(values), ids.size, self.added_terms[i].num_rows)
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
    """Stands in for a sparse carry, and records whether the body reads it as a dense array."""

    def misuse() -> Array:
        accumulator.misused = True
        return _zeros(aval)

    return Rows(aval, Lazy(misuse), (), (accumulator,))
