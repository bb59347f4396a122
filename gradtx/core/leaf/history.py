"""Recording what each step does to a row that has no gradient.

Rows that were last touched in the same step form a cohort. What has become of such a row since is a
function of its old weights and slots, with a few coefficients that the whole cohort shares. A
leaf's history holds those, in one column for each of its last steps. Every step sends the columns
through the same rules as the gradient, with the hyperparameters that are then in force. So the
record is right whatever changes them.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Hashable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import jax_internals
from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.leaf.link import Link, Numbers
from gradtx.core.spec.idle import INERT, Idle
from gradtx.core.spec.slots import Arrays, Shape
from gradtx.core.spec.step import Step
from gradtx.core.spec.value import hyperparameters_of
from gradtx.paths import Path

Name: TypeAlias = tuple[str, str]
"""A rule's key, and the name of one of its slots, terms or factors."""

WEIGHTS: Name = ("", "")


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The meaning of a history's rows: a matrix from sources to variables, and then the factors.

    Attributes:
        variables: The weights and the linear rules' slots. Of the weights it keeps the change,
            which float32 would round away beside a 1.
        terms: Those of a rule that coasts. They and the variables' old values are the sources.
        factors: Those of the rules that fade or coast, each with its first value.
    """

    variables: tuple[Name, ...]
    terms: tuple[Name, ...]
    factors: tuple[tuple[Name, float], ...]

    @property
    def sources(self) -> tuple[Name, ...]:
        return *self.variables, *self.terms

    def row_of(self, variable: Name, source: Name) -> int:
        return self.variables.index(variable) * len(self.sources) + self.sources.index(source)

    @property
    def factor_rows(self) -> dict[Name, int]:
        first = len(self.variables) * len(self.sources)
        return {name: row for row, (name, _) in enumerate(self.factors, first)}

    def start(self) -> np.ndarray:
        """The column of rows that have missed nothing."""
        matrix = [float(x == y != WEIGHTS) for x in self.variables for y in self.sources]
        return np.array([*matrix, *(value for _, value in self.factors)])

    def unit(self, source: Name, dtype: Any) -> np.ndarray:
        return np.array([[x == source] for x in self.sources], dtype)


class Passage(NamedTuple):
    """What one stage did to a leaf in this step, to be done to its cohorts too.

    Attributes:
        kind: Equal for passages that differ at most in ``leaf_index``.
        link: The rule, or ``None`` for a plain scaling.
        numbers: The rule's, or the factor of that scaling.
        leaf_index: The leaf's position in the rule's ``leaf_counts``.
    """

    kind: Hashable
    link: Link | None
    numbers: Any
    leaf_index: Any = 0


class Likeness(NamedTuple):
    """What a user's rule can tell about a leaf, and so must find the same in its history."""

    path: Path
    row_shape: Shape


def advanced(
    plan: tuple[Ledger, Sequence[Link | None], Likeness | None],
    history: Array,
    count: Array,
    numbers: Sequence[Any],
    leaf_indices: Sequence[Any],
) -> Array:
    """The history after the step that follows ``count``. The sequences are its passages'."""
    ledger, links, likeness = plan
    cohorts = _Cohorts(ledger, history, count, likeness)
    for link, own, leaf_index in zip(links, numbers, leaf_indices, strict=True):
        if link:
            cohorts.send_through(link, own, leaf_index)
        elif cohorts.update is not None:
            cohorts.update *= own
    return cohorts.history().astype(history.dtype)


class _Cohorts:
    """A history on its way through the stages. The newest cohort takes the oldest one's column.

    Attributes:
        variables: For each, an array of shape ``[sources, cohorts]``.
        update: In that shape too, the update so far, or ``None`` while it is zero.
    """

    def __init__(
        self, ledger: Ledger, history: Array, count: Array, likeness: Likeness | None
    ) -> None:
        self.span, width = history.shape[1], len(ledger.sources)
        is_new = jnp.arange(self.span, dtype=jnp.int32)[None] == (count & (self.span - 1))
        rows = jnp.where(is_new, ledger.start()[:, None].astype(history.dtype), history)
        self.ledger, self.dtype, self.likeness = ledger, history.dtype, likeness
        self.variables = {x: rows[n * width :][:width] for n, x in enumerate(ledger.variables)}
        self.factors = {name: rows[n] for name, n in ledger.factor_rows.items()}
        self.update: Array | None = None

    def send_through(self, link: Link, numbers: Numbers, leaf_index: Any) -> None:
        if link.role in INERT and self.update is None:
            return
        change, key = self.variables[WEIGHTS], link.key
        weights = self.ledger.unit(WEIGHTS, self.dtype) + change
        rule = bound(link.rule, numbers.in_force)
        path = self.likeness.path if self.likeness else ()
        step = Step(
            link.count(numbers, leaf_index), path, numbers.shared, lambda: self._wide(weights)
        )
        if link.role in (Idle.FADES, Idle.COASTS):
            terms, factors = self._on_rows(
                rule.idle_step, step, (self.span,), _of(key, self.factors)
            )
            own = (name for name in self.ledger.terms if name[0] == key)
            parts = [self.ledger.unit(x, self.dtype) * self._as_row(terms[x[1]]) for x in own]
            self.update = functools.reduce(jnp.add, parts) if parts else None
            self.factors |= _as(key, factors)
        else:
            grad = jnp.zeros_like(change) if self.update is None else self.update
            self.update, slots = self._on_rows(
                rule.apply, step, grad.shape, grad, _of(key, self.variables)
            )
            self.variables |= _as(key, slots)

    def history(self) -> Array:
        change, *slots = (self.variables[name] for name in self.ledger.variables)
        factors = (self._as_row(self.factors[name]) for name in self.ledger.factor_rows)
        change = change if self.update is None else change + self.update
        return jnp.concatenate([change, *slots, *factors])

    def _on_rows(self, method: Callable[..., Any], step: Step, shape: Shape, *arrays: Any) -> Any:
        """With each number as a whole row of the leaf. XLA computes only the kept element."""
        if not self.likeness:
            return method(*arrays, step)
        rows, first = (
            (math.prod(shape), *self.likeness.row_shape),
            [0] * len(self.likeness.row_shape),
        )
        results = method(*jax.tree.map(self._wide, arrays), step)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, rows)[:, *first].reshape(shape), results)

    def _wide(self, x: Array) -> Array:
        if not self.likeness:
            return x
        return lax.broadcast_in_dim(jnp.ravel(x), (x.size, *self.likeness.row_shape), [0])

    def _as_row(self, value: Any) -> Array:
        return jnp.broadcast_to(value, (1, self.span))


def term_names(rule: Any, factors: Sequence[str], shared: Arrays) -> list[str]:
    """What ``idle_step`` returns, found without computing it."""

    def no_weights() -> Array:
        raise TypeError(f"{type(rule).__name__}.idle_step cannot read step.param.")

    def run(number: Array) -> Any:
        live = (name for name, value in hyperparameters_of(rule).items() if value is not None)
        now = bound(rule, dict.fromkeys(live, (number, number)))
        return now.idle_step(
            dict.fromkeys(factors, number[None]), Step(number, (), shared, no_weights)
        )

    with jax.numpy_dtype_promotion("standard"):
        terms, new = jax.eval_shape(run, np.float32(0))
    if not isinstance(terms, dict) or set(new) != set(factors):
        raise TypeError(
            f"{type(rule).__name__}.idle_step must return (dict of terms, dict of new factors), "
            f"with the factors {sorted(factors)} that idle_start gives."
        )
    return list(terms)


def read_at_the_end(rule: Any, factors: Sequence[str], terms: Sequence[str]) -> list[str]:
    """The hyperparameters that ``idle_end`` reads. A history has no record of their old values."""
    live = [name for name, value in hyperparameters_of(rule).items() if value is not None]

    def run(*values: Array) -> Any:
        now = bound(rule, {name: (x, x) for name, x in zip(live, values, strict=True)})
        ones = jnp.ones((1, 1))
        return now.idle_end(*(dict.fromkeys(x, ones) for x in (rule.slots(), factors, terms)))

    with jax.numpy_dtype_promotion("standard"):
        jaxpr, _ = jax_internals.opened(jax.make_jaxpr(run)(*[np.float32(0)] * len(live)))
    used = {id(x) for eqn in jaxpr.eqns for x in eqn.invars}
    return [name for name, x in zip(live, jaxpr.invars, strict=True) if id(x) in used]


def _of(key: str, values: Mapping[Name, Array]) -> Arrays:
    return {name: value for (owner, name), value in values.items() if owner == key}


def _as(key: str, values: Arrays) -> dict[Name, Array]:
    return {(key, name): value for name, value in values.items()}
