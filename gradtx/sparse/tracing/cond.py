"""Lookups inside ``lax.cond`` and ``lax.switch``.

If a result is sparse or zero in every branch, each branch returns ids and rows for that result,
padded to the same number of ids.
"""

import functools
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import meshes
from gradtx.base.jax_internals import JaxprEqn, jaxpr_as_fun
from gradtx.sparse.indexing import PADDING, id_dtype
from gradtx.sparse.tracing import terms
from gradtx.sparse.tracing.values import Dense, Lazy, Rows, Term, Value, for_inner_trace

Evaluate = Callable[[Any, Sequence[Value]], list[Value]]


class _Branch:
    """One branch, traced once with both dense and sparse results. XLA drops the unused form."""

    def __init__(self, evaluate: Callable[[], list[Value]]) -> None:
        # Their arrays belong to the branch's trace. Outside it, read only their sizes and causes.
        self.results: list[Value] = []
        self.terms: dict[int, Term] = {}

        def both_forms() -> Any:
            self.results = evaluate()
            for n, result in enumerate(self.results):
                if isinstance(result, Rows) and result.terms:
                    self.terms[n] = terms.joined(result.terms, result.aval)
            rows = {n: (term.ids.get(), term.values.get()) for n, term in self.terms.items()}
            return [result.array for result in self.results], rows

        self._jaxpr, shapes = jax.make_jaxpr(both_forms, return_shape=True)()
        self._structure = jax.tree.structure(shapes)

    def run(self, avals: Sequence[Any], sizes: dict[int, tuple[int, int]]) -> list[Any]:
        """Runs the branch. ``sizes`` has each sparse result's number of ids and of rows."""
        results, rows = jax.tree.unflatten(self._structure, jaxpr_as_fun(self._jaxpr)())
        for n, (size, num_rows) in sizes.items():
            shape = terms.row_shape(avals[n].shape, num_rows)
            ids, values = jnp.zeros(0, id_dtype(num_rows)), jnp.zeros((0, *shape), avals[n].dtype)
            if n in rows:
                own = terms.from_pair(Lazy.of(rows[n]), self.terms[n].size, self.terms[n].num_rows)
                ids, values = (x.get() for x in terms.split_rows(own, num_rows)[:2])
            padded = _padded(ids, size, PADDING), _padded(terms.as_rows(shape, values), size, 0)
            results[n] = [meshes.varying(x, avals[n].manual_axis_type.varying) for x in padded]
        return results


def run(eqn: JaxprEqn, inputs: Sequence[Value], evaluate: Evaluate) -> list[Value]:
    index, *operands = map(for_inner_trace, inputs)
    avals: list[Any] = [var.aval for var in eqn.outvars]
    with eqn.ctx.manager:
        branches = [
            _Branch(functools.partial(evaluate, x, operands)) for x in eqn.params["branches"]
        ]
        sizes = {}
        for n in range(len(avals)):
            found = [branch.terms[n] for branch in branches if n in branch.terms]
            if found and all(isinstance(branch.results[n], Rows) for branch in branches):
                num_rows = max(term.num_rows for term in found)
                sizes[n] = max(terms.split_rows(term, num_rows).size for term in found), num_rows
        runs = [functools.partial(branch.run, avals, sizes) for branch in branches]
        arrays = lax.switch(index.array, runs)

    def result(n: int) -> Value:
        if n in sizes:
            term = terms.from_pair(Lazy.of(arrays[n]), *sizes[n])
            return Rows(avals[n], terms.as_array(term, avals[n]), (term,))
        own = [branch.results[n] for branch in branches]
        is_cotangent = any(value.is_cotangent for value in own)
        causes = (x.cause for x in own if isinstance(x, Dense) and x.cause)
        if all(isinstance(value, Rows) for value in own):
            return Rows(avals[n], Lazy.of(arrays[n]))
        return Dense(arrays[n], next(causes, eqn), is_cotangent)

    return list(map(result, range(len(avals))))


def _padded(x: Array, size: int, value: int) -> Array:
    widths = [(0, size - x.shape[0]), *[(0, 0)] * (x.ndim - 1)]
    return jnp.pad(x, widths, constant_values=value)
