"""Recording what each step does to a row that has no gradient.

Rows that were last touched in the same step form a cohort. What has become of such a row since is a
function of its old weights and slots, with a few coefficients that the whole cohort shares. A leaf's
history holds those, in one column for each of its last steps. Every step sends the columns through
the same rules as the gradient, with the hyperparameters that are then in force. So the record is
right whatever changes them.
"""

import dataclasses
import functools
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.leaf.link import Link, Numbers
from gradtx.core.spec.idle import INERT, Idle
from gradtx.core.spec.slots import Arrays
from gradtx.core.spec.step import Step

Name: TypeAlias = tuple[str, str]
"""A rule's key, and the name of one of its slots, terms or factors."""

WEIGHTS: Name = ("", "")


@dataclasses.dataclass(frozen=True)
class Ledger:
    """The meaning of a history's rows: a matrix from sources to variables, and then the factors.

    Attributes:
        variables: The weights and the linear rules' slots. Of the weights it keeps the change, which
            float32 would round away beside a 1.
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


@functools.partial(
    jax.tree_util.register_dataclass,
    data_fields=["variables", "factors", "update"],
    meta_fields=["ledger"],
)
@dataclasses.dataclass(frozen=True)
class Cohorts:
    """A history on its way through the stages of a step.

    Attributes:
        variables: For each, an array of shape ``[sources, cohorts]``.
        update: In that shape too, the update so far, or ``None`` while it is zero.
    """

    ledger: Ledger
    variables: dict[Name, Array]
    factors: dict[Name, Array]
    update: Array | None

    def scaled(self, factor: Array) -> "Cohorts":
        update = None if self.update is None else factor * self.update
        return dataclasses.replace(self, update=update)

    def through(self, link: Link, numbers: Numbers, place: Any) -> "Cohorts":
        """After one more rule."""
        if link.role in INERT and self.update is None:
            return self
        change = self.variables[WEIGHTS]
        weights = self.ledger.unit(WEIGHTS, change.dtype) + change
        rule = bound(link.rule, numbers.in_force)
        step = Step(link.count(numbers, place), (), numbers.shared, lambda: weights)
        if link.role in (Idle.FADES, Idle.COASTS):
            terms, factors = rule.idle_step(_of(link.key, self.factors), step)
            own = (x for x in self.ledger.terms if x[0] == link.key)
            parts = [self.ledger.unit(x, change.dtype) * _as_row(terms[x[1]], change) for x in own]
            update = functools.reduce(jnp.add, parts) if parts else None
            return Cohorts(
                self.ledger, self.variables, self.factors | _as(link.key, factors), update
            )
        grad = jnp.zeros_like(change) if self.update is None else self.update
        update, slots = rule.apply(grad, _of(link.key, self.variables), step)
        return Cohorts(self.ledger, self.variables | _as(link.key, slots), self.factors, update)


@jax.jit(static_argnums=0, inline=True)
def opened(ledger: Ledger, history: Array, count: Array) -> Cohorts:
    """The cohorts of the step after ``count``, where the newest takes the oldest one's column."""
    span, width = history.shape[1], len(ledger.sources)
    is_new = jnp.arange(span, dtype=jnp.int32)[None] == (count & (span - 1))
    rows = jnp.where(is_new, ledger.start()[:, None].astype(history.dtype), history)
    variables = {x: rows[n * width : (n + 1) * width] for n, x in enumerate(ledger.variables)}
    return Cohorts(ledger, variables, {x: rows[n] for x, n in ledger.factor_rows.items()}, None)


def advanced(
    links: Sequence[Link],
    cohorts: Cohorts,
    numbers: Mapping[str, Numbers],
    places: Mapping[str, Any],
) -> Cohorts:
    for link in links:
        cohorts = cohorts.through(link, numbers[link.key], places.get(link.key))
    return cohorts


@jax.jit(static_argnums=1, inline=True)
def closed(cohorts: Cohorts, dtype: Any) -> Array:
    """The history, once the update has been through the last stage."""
    variables, like = dict(cohorts.variables), cohorts.variables[WEIGHTS]
    if cohorts.update is not None:
        variables[WEIGHTS] = like + cohorts.update
    matrix = (variables[name] for name in cohorts.ledger.variables)
    factors = (_as_row(cohorts.factors[name], like) for name in cohorts.ledger.factor_rows)
    return jnp.concatenate([rows.astype(dtype) for rows in (*matrix, *factors)])


def term_names(rule: Any, factors: Sequence[str], shared: Arrays) -> list[str]:
    """What ``idle_step`` returns, found without computing it."""

    def no_weights() -> Array:
        raise TypeError(f"{type(rule).__name__}.idle_step cannot read step.param.")

    def run(number: Array, live: Callable[[Array], Any]) -> Any:
        step = Step(number, (), shared, no_weights)
        return live(number).idle_step(dict.fromkeys(factors, number[None]), step)

    names = [name for name, value in rule._hyperparameters().items() if value is not None]
    with jax.numpy_dtype_promotion("standard"):
        terms, new = jax.eval_shape(
            lambda x: run(x, lambda x: bound(rule, dict.fromkeys(names, (x, x)))), np.float32(0)
        )
    if not isinstance(terms, dict) or set(new) != set(factors):
        raise TypeError(
            f"{type(rule).__name__}.idle_step must return (dict of terms, dict of new factors), "
            f"with the factors {sorted(factors)} that idle_start gives."
        )
    return list(terms)


def _as_row(value: Any, like: Array) -> Array:
    return jnp.broadcast_to(value, like.shape[1:])[None]


def _of(key: str, values: Mapping[Name, Array]) -> Arrays:
    return {name: value for (owner, name), value in values.items() if owner == key}


def _as(key: str, values: Arrays) -> dict[Name, Array]:
    return {(key, name): value for name, value in values.items()}
