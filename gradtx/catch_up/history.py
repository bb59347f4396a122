"""The history of catch-up: a record of what each step does to a row that has no gradient.

A row's current weights and slots are a function of their values when the row was last updated. The
function has a few coefficients, which are the same for all rows that were last updated in the same
step. A leaf's history is a ring buffer of those coefficients, with one column for each recent step.
Every step sends all the columns through the same rules as the gradient, with that step's
hyperparameters. The record is therefore right however the hyperparameters change.
"""

import dataclasses
import functools
import math
from collections.abc import Callable, Mapping, Sequence
from typing import Any, NamedTuple, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx.base import jax_internals
from gradtx.base.aliases import ArrayLike, DType, PyTree
from gradtx.base.paths import Path
from gradtx.engine.rule_step import Position, RuleStep
from gradtx.rule.hyperparameters import with_current_values
from gradtx.rule.idle import INERT, Idle
from gradtx.rule.slots import Arrays, Shape
from gradtx.rule.step import Step
from gradtx.rule.value import hyperparameters_of

Name: TypeAlias = tuple[str, str]
"""A rule's key, and the name of one of its slots, terms or factors."""

WEIGHTS: Name = ("", "")
"""The name of the parameter itself, which belongs to no rule."""


@jax.tree_util.register_static
@dataclasses.dataclass(frozen=True)
class HistoryLayout:
    """The layout of a history: which coefficient each of its rows holds.

    The first rows are a flattened matrix that maps the sources to the variables' current values.
    The sources are the variables' old values and the terms. The factors come after the matrix.

    Attributes:
        variables: The weights, and the slots of ``Idle.LINEAR`` rules. For the weights the matrix
            gives the change and not the new value, since float32 would round ``1 + tiny`` to 1.
        terms: The terms that ``idle_step`` returns, for an ``Idle.COASTS`` rule.
        factors: The factors of ``Idle.FADES`` and ``Idle.COASTS`` rules, with their initial values.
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
        """Returns the column for rows that have missed no step."""
        matrix = [float(x == y != WEIGHTS) for x in self.variables for y in self.sources]
        return np.array([*matrix, *(value for _, value in self.factors)])

    def unit(self, source: Name, dtype: DType) -> np.ndarray:
        """Returns the one-hot column vector that selects ``source``."""
        return np.array([[x == source] for x in self.sources], dtype)


class LeafIdentity(NamedTuple):
    """What a user's rule can observe about a leaf, and so must also see when run on its history."""

    path: Path
    row_shape: Shape


def record_step(
    layout: HistoryLayout,
    identity: LeafIdentity | None,
    history: Array,
    count: Array,
    changes: Sequence[RuleStep | Array],
    positions: Sequence[Position],
) -> Array:
    """Records one step in a leaf's history, and returns the new history.

    Args:
        layout: What each row of the history holds.
        identity: The leaf's path and row shape, if a user's rule may depend on them.
        history: The coefficients, of shape ``[coefficients, span]``.
        count: How many sparse steps the leaf took before this one.
        changes: The ``change`` of each of the step's records.
        positions: The ``position`` of each.
    """
    recorder = _HistoryStep(layout, history, count, identity)
    for change, position in zip(changes, positions, strict=True):
        if isinstance(change, RuleStep):
            recorder.apply_rule(change, position)
        elif recorder.update is not None:
            recorder.update *= change
    return recorder.history().astype(history.dtype)


class _HistoryStep:
    """A history on its way through the stages of one step, which reuses the oldest column.

    Attributes:
        variables: Each variable's coefficients, of shape ``[sources, span]``.
        update: The update so far, in the same shape, or ``None`` while it is zero.
    """

    def __init__(
        self,
        layout: HistoryLayout,
        history: Array,
        count: Array,
        identity: LeafIdentity | None,
    ) -> None:
        self.span, width = history.shape[1], len(layout.sources)
        is_new = jnp.arange(self.span, dtype=jnp.int32)[None] == (count & (self.span - 1))
        rows = jnp.where(is_new, layout.start()[:, None].astype(history.dtype), history)
        self.layout, self.dtype, self.identity = layout, history.dtype, identity
        self.variables = {x: rows[n * width :][:width] for n, x in enumerate(layout.variables)}
        self.factors = {name: rows[n] for name, n in layout.factor_rows.items()}
        self.update: Array | None = None

    def apply_rule(self, rule_step: RuleStep, position: Position) -> None:
        if rule_step.role in INERT and self.update is None:
            return
        change, key = self.variables[WEIGHTS], rule_step.key
        weights = self.layout.unit(WEIGHTS, self.dtype) + change
        rule = rule_step.current
        path = self.identity.path if self.identity else ()
        step = Step(
            rule_step.count(position),
            path,
            rule_step.shared,
            lambda: self._as_full_rows(weights),
        )
        if rule_step.role in (Idle.FADES, Idle.COASTS):
            terms, factors = self._call_on_full_rows(
                rule.idle_step, step, (self.span,), _entries_of(key, self.factors)
            )
            own_terms = (name for name in self.layout.terms if name[0] == key)
            parts = [self.layout.unit(x, self.dtype) * self._as_row(terms[x[1]]) for x in own_terms]
            self.update = functools.reduce(jnp.add, parts) if parts else None
            self.factors |= _keyed_by(key, factors)
        else:
            grad = jnp.zeros_like(change) if self.update is None else self.update
            self.update, slots = self._call_on_full_rows(
                rule.apply, step, grad.shape, grad, _entries_of(key, self.variables)
            )
            self.variables |= _keyed_by(key, slots)

    def history(self) -> Array:
        change, *slots = (self.variables[name] for name in self.layout.variables)
        factors = (self._as_row(self.factors[name]) for name in self.layout.factor_rows)
        change = change if self.update is None else change + self.update
        return jnp.concatenate([change, *slots, *factors])

    def _call_on_full_rows(
        self, method: Callable[..., PyTree], step: Step, shape: Shape, *arrays: PyTree
    ) -> PyTree:
        """Calls a rule's method, with each coefficient broadcast to a full row for a user's rule.

        Only the first element of each row is kept, so XLA computes no others.
        """
        if not self.identity:
            return method(*arrays, step)
        rows = math.prod(shape), *self.identity.row_shape
        first = [0] * len(self.identity.row_shape)
        results = method(*jax.tree.map(self._as_full_rows, arrays), step)
        return jax.tree.map(lambda x: jnp.broadcast_to(x, rows)[:, *first].reshape(shape), results)

    def _as_full_rows(self, x: Array) -> Array:
        if not self.identity:
            return x
        return lax.broadcast_in_dim(jnp.ravel(x), (x.size, *self.identity.row_shape), [0])

    def _as_row(self, value: ArrayLike) -> Array:
        return jnp.broadcast_to(value, (1, self.span))


def term_names(rule: Any, factors: Sequence[str], shared: Arrays) -> list[str]:
    """Returns the names of the terms that ``idle_step`` returns, found by tracing it."""

    def no_weights() -> Array:
        raise TypeError(f"{type(rule).__name__}.idle_step cannot read step.param.")

    def run(number: Array) -> PyTree:
        live = (name for name, value in hyperparameters_of(rule).items() if value is not None)
        now = with_current_values(rule, dict.fromkeys(live, (number, number)))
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


def read_by_idle_end(rule: Any, factors: Sequence[str], terms: Sequence[str]) -> list[str]:
    """Lists the hyperparameters that ``idle_end`` reads. The history lacks their past values."""
    live = [name for name, value in hyperparameters_of(rule).items() if value is not None]

    def run(*values: Array) -> PyTree:
        now = with_current_values(
            rule, {name: (x, x) for name, x in zip(live, values, strict=True)}
        )
        ones = jnp.ones((1, 1))
        return now.idle_end(*(dict.fromkeys(x, ones) for x in (rule.slots(), factors, terms)))

    with jax.numpy_dtype_promotion("standard"):
        jaxpr, _ = jax_internals.open_jaxpr(jax.make_jaxpr(run)(*[np.float32(0)] * len(live)))
    used = {id(x) for eqn in jaxpr.eqns for x in eqn.invars}
    return [name for name, x in zip(live, jaxpr.invars, strict=True) if id(x) in used]


def _entries_of(key: str, values: Mapping[Name, Array]) -> Arrays:
    return {name: value for (owner, name), value in values.items() if owner == key}


def _keyed_by(key: str, values: Arrays) -> dict[Name, Array]:
    return {(key, name): value for name, value in values.items()}
