"""The line search transformations, and ``value_and_grad_from_state``."""

import math
from collections.abc import Callable
from typing import Any, Literal, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, OptState, Params, Scalar, Updates
from gradtx.base.paths import Leaves, quote
from gradtx.core.tree_rule import TreeRule
from gradtx.engine import nested
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.line_search import wolfe
from gradtx.line_search.line import Grads, Line, excess
from gradtx.rule.fields import hyperparameter, momentum_rate, non_negative, one_of, whole_number
from gradtx.rule.slots import IS_SET, Slot, Slots

LossFn = TypeAliasType("LossFn", Callable[..., ArrayLike])
"""A function ``(params, *args, **kwargs) -> loss``."""

ValueAndGradFn = TypeAliasType("ValueAndGradFn", Callable[..., tuple[Array, Updates]])
"""A function ``(params, *args, state, **kwargs) -> (loss, grads)``."""

_SAVED_GRADIENT = {"grad": Slot(), IS_SET: Slot(real=True, axes=())}


class ZoomLinesearchInfo(NamedTuple):
    """Diagnostics of the last search, kept as ``info`` by ``scale_by_zoom_linesearch``.

    Both errors are those of the last step size that the search tried.

    Attributes:
        num_linesearch_steps: The number of step sizes that the search tried.
        decrease_error: By how much the sufficient decrease condition failed, or 0 if it held.
        curvature_error: By how much the curvature condition failed, or 0 if it held.
    """

    num_linesearch_steps: ArrayLike
    decrease_error: ArrayLike
    curvature_error: ArrayLike


class BacktrackingLinesearchInfo(NamedTuple):
    """Diagnostics of the last search, kept as ``info`` by ``scale_by_backtracking_linesearch``.

    Attributes:
        num_linesearch_steps: The number of step sizes that the search tried.
        decrease_error: By how much the last of them failed the sufficient decrease condition, not
            counting ``atol``, or 0 if the condition held.
    """

    num_linesearch_steps: ArrayLike
    decrease_error: ArrayLike


class _SearchResult(NamedTuple):
    size: Array
    value: Array
    grads: Grads | None
    info: Any


class _LineSearch(TreeRule):
    reads_loss = reads_objective = True

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> dict[str, Any]:
        if flow.is_dry_run:
            return {}
        flow.check_not_split(stage.user_facing_name)
        last = jnp.asarray(state["learning_rate"])
        store = stage.store(flow, state) if stage.codecs else None
        line = Line(flow, stage.user_facing_name, last.dtype)
        # A search that met only NaN ended at size 0, which cannot grow, so start again from 1.
        found = stage.in_force(state, last.dtype)._search(line, jnp.where(last > 0, last, 1))
        for leaf in flow:
            leaf.values = (found.size * leaf.values).astype(leaf.dtype)
            if store and store.holds(leaf):
                is_set = jnp.ones((1,) * leaf.update.ndim)
                store.write(leaf, {"grad": found.grads[leaf.path], IS_SET: is_set})
        kept = {"learning_rate": found.size, "value": found.value, "info": found.info}
        return kept | (store.state() if store else {})


class scale_by_zoom_linesearch(_LineSearch):
    """Scales the update by a step size that meets the strong Wolfe conditions.

    This is the default line search of ``lbfgs``, and suits full-batch training. Put it after an
    optimizer whose update is a descent direction. With ``f(t)`` the loss at
    ``params + t * update``, it looks for a step size ``t`` such that:

        f(t) <= f(0) + slope_rtol * t * f'(0)       # sufficient decrease
        abs(f'(t)) <= curv_rtol * abs(f'(0))        # curvature

    If the search fails, it takes a step that meets the first condition, or else the last step that
    it tried, unless the loss there is NaN or infinite.

    Call ``update(grads, state, params, value=loss, grad=grads, value_fn=loss_fn)``, where
    ``loss_fn`` maps the parameters to the loss. Any other keywords are passed to ``value_fn``.
    ``train_step`` passes what the search needs. The state holds the chosen step size as
    ``learning_rate``, and diagnostics as ``info``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Papers: Nocedal and Wright, 1999, Numerical Optimization, algorithms 3.5 and 3.6,
    https://doi.org/10.1007/978-0-387-40065-5, and for ``approx_dec_rtol`` Hager and Zhang, 2006,
    https://doi.org/10.1145/1132973.1132979

    Args:
        max_linesearch_steps: The most step sizes to try in one search. Each costs an evaluation of
            the loss and its gradient.
        max_learning_rate: The largest step size. By default there is no limit.
        tol: By how much each condition may be missed.
        increase_factor: The factor by which the step size grows until it overshoots.
        slope_rtol: The fraction of the decrease predicted by the slope that a step must achieve.
        curv_rtol: The fraction of the initial slope that may remain. Lower values give a more exact
            search.
        approx_dec_rtol: Where the loss rises by less than this fraction, as rounding may cause, a
            test on the slope can stand in for the first condition. ``None`` turns that test off.
        stepsize_precision: The search gives up when its interval is this short, provided that some
            step has met the first condition.
        initial_guess_strategy: The first step size to try: ``"one"``, or ``"keep"`` for the result
            of the previous search.
        verbose: Whether to print a line when a search fails.

    Examples:
        The full step of -8 would overshoot. The search finds the minimum, an eighth of the way.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> def loss(x):
        ...     return 4 * x**2
        >>> search = gradtx.scale_by_zoom_linesearch(max_linesearch_steps=10)
        >>> tx, x = gradtx.chain(gradtx.sgd(1.0), search), jnp.ones(())
        >>> value, grad = jax.value_and_grad(loss)(x)
        >>> update, state = tx.update(grad, tx.init(x), x, value=value, grad=grad, value_fn=loss)
        >>> print(f"{update:.2f} {state['scale_by_zoom_linesearch']['learning_rate']:.3f}")
        -1.00 0.125
    """

    max_linesearch_steps: int = whole_number(at_least=1)
    max_learning_rate: Scalar | None = hyperparameter(None, above=0, at_most=math.inf)
    tol: Scalar = non_negative(default=0.0)
    increase_factor: Scalar = hyperparameter(2.0, above=0)
    slope_rtol: Scalar = momentum_rate(default=1e-4)
    curv_rtol: Scalar = hyperparameter(0.9, at_least=0, at_most=math.inf)
    approx_dec_rtol: Scalar | None = hyperparameter(1e-6, at_least=0, optional=True)
    stepsize_precision: Scalar = non_negative(default=1e-5)
    initial_guess_strategy: Literal["keep", "one"] = one_of("keep", "one", default="keep")
    verbose: bool = False

    def slots(self) -> Slots:
        return _SAVED_GRADIENT

    def shared(self) -> dict[str, Any]:
        info = ZoomLinesearchInfo(np.int32(0), math.inf, math.inf)
        return {"learning_rate": 1.0, "value": math.inf, "info": info}

    def _search(self, line: Line, last: Array) -> _SearchResult:
        first = last if self.initial_guess_strategy == "keep" else jnp.ones_like(last)
        (point, grads), end = wolfe.search(line, first, self)
        info = ZoomLinesearchInfo(end.rounds, end.decrease_error, end.curvature_error)
        if self.verbose:
            _print_if_failed(end.gave_up, line, point.size, info)
        return _SearchResult(point.size, point.value, grads, info)


class scale_by_backtracking_linesearch(_LineSearch):
    """Shrinks the update until it lowers the loss enough (Armijo's condition).

    Each trial costs only a loss and no gradient, so a trial is cheaper than in
    ``scale_by_zoom_linesearch``. Put it after an optimizer whose update is a descent direction.
    With ``f(t)`` the loss at ``params + t * update``, it shrinks the step size ``t`` until:

        f(t) <= (1 + rtol) * f(0) + slope_rtol * t * f'(0) + atol

    If the search fails, it takes the last step that it tried, or no step if the loss there is NaN
    or infinite.

    Call ``update(grads, state, params, value=loss, grad=grads, value_fn=loss_fn)``, where
    ``loss_fn`` maps the parameters to the loss. Any other keywords are passed to ``value_fn``.
    ``train_step`` passes what the search needs. The state holds the chosen step size as
    ``learning_rate``, and diagnostics as ``info``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Armijo, 1966. See also Nocedal and Wright, 1999, Numerical Optimization, chapter 3,
    https://doi.org/10.1007/978-0-387-40065-5

    Args:
        max_backtracking_steps: The most times that the step size may shrink in one search.
        slope_rtol: The fraction of the decrease predicted by the slope that a step must achieve.
        decrease_factor: The factor that multiplies the step size after each failed trial, in (0,
            1].
        increase_factor: Each search starts from the previous step size times this factor.
        max_learning_rate: The largest step size.
        atol: The absolute amount by which the condition may be missed.
        rtol: The amount by which the condition may be missed, as a fraction of the loss.
        store_grad: Whether to compute the gradient at the new parameters and keep it in the state,
            for ``value_and_grad_from_state``.
        verbose: Whether to print a line when a search fails.

    Examples:
        The steps -8, -4 and -2 do not lower the loss, so the search takes its fourth trial.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> def loss(x):
        ...     return 4 * x**2
        >>> search = gradtx.scale_by_backtracking_linesearch(10, decrease_factor=0.5)
        >>> tx, x = gradtx.chain(gradtx.sgd(1.0), search), jnp.ones(())
        >>> value, grad = jax.value_and_grad(loss)(x)
        >>> update, state = tx.update(grad, tx.init(x), x, value=value, grad=grad, value_fn=loss)
        >>> print(f"{update:.2f}", gradtx.tree.get(state, "info").num_linesearch_steps)
        -1.00 4
    """

    max_backtracking_steps: int = whole_number(at_least=0)
    slope_rtol: Scalar = momentum_rate(default=1e-4)
    decrease_factor: Scalar = hyperparameter(0.8, above=0, at_most=1)
    increase_factor: Scalar = hyperparameter(1.5, above=0, at_most=math.inf)
    max_learning_rate: Scalar = hyperparameter(1.0, above=0, at_most=math.inf)
    atol: Scalar = non_negative(default=0.0)
    rtol: Scalar = non_negative(default=0.0)
    store_grad: bool = False
    verbose: bool = False

    def slots(self) -> Slots:
        return _SAVED_GRADIENT if self.store_grad else {}

    def shared(self) -> dict[str, Any]:
        info = BacktrackingLinesearchInfo(np.int32(0), math.inf)
        return {"learning_rate": 1.0, "value": math.inf, "info": info}

    def _search(self, line: Line, last: Array) -> _SearchResult:
        start = line.start

        def should_continue(now: _SearchResult) -> Array:
            rounds, error = now.info
            return (error > self.atol) & (rounds <= self.max_backtracking_steps)

        def one_round(now: _SearchResult) -> _SearchResult:
            rounds = now.info.num_linesearch_steps
            size = jnp.where(rounds > 0, self.decrease_factor, 1) * now.size
            value = line.value_at(size)
            error = value - (1 + self.rtol) * start.value - size * self.slope_rtol * start.slope
            return _SearchResult(
                size, value, None, BacktrackingLinesearchInfo(rounds + 1, excess(error))
            )

        first = jnp.minimum(self.increase_factor * last, self.max_learning_rate)
        info = BacktrackingLinesearchInfo(jnp.int32(0), jnp.full_like(first, jnp.inf))
        end = lax.while_loop(
            should_continue, one_round, _SearchResult(first, start.value, None, info)
        )
        is_not_finite = jnp.isinf(end.info.decrease_error)
        size, value = (
            jnp.where(is_not_finite, 0, end.size),
            jnp.where(is_not_finite, start.value, end.value),
        )
        if self.verbose:
            _print_if_failed(end.info.decrease_error > self.atol, line, size, end.info)
        return _SearchResult(size, value, line.at(size)[1] if self.store_grad else None, end.info)


def _print_if_failed(failed: Array, line: Line, size: Array, info: object) -> None:
    text = (
        "The line search failed, and takes the step size {}: {}. The loss was {}, with a slope of "
        "{} along the update, which must be negative."
    )
    numbers = size, info, line.start.value, line.start.slope
    lax.cond(failed, lambda: jax.debug.print(text, *numbers), lambda: None)


def value_and_grad_from_state(value_fn: LossFn) -> ValueAndGradFn:
    """Makes a ``jax.value_and_grad`` that reuses the last evaluation of a line search.

    A line search has already computed the loss and the gradient at the parameters that it chose, so
    reading them from its state saves one evaluation in each step. They are computed only when the
    state has none, as in the first step.

    The saved values are right only if the loss and its data are the same in every step, and nothing
    but the line search has moved the parameters.

    Args:
        value_fn: The loss, as a function ``value_fn(params, *args, **kwargs)``.

    Returns:
        A function ``f(params, *args, state, **kwargs) -> (loss, grads)``. The keyword ``state``
        must hold exactly one line search that keeps its gradient: ``scale_by_zoom_linesearch``, as
        in ``lbfgs``, or ``scale_by_backtracking_linesearch`` with ``store_grad=True``.

    Examples:
        Minimize a quadratic with L-BFGS. The second step reads its gradient from the state.

        >>> import jax, jax.numpy as jnp, gradtx
        >>> loss, tx, x = lambda x: (x - 3) ** 2, gradtx.lbfgs(), jnp.zeros(())
        >>> @jax.jit
        ... def step(x, state):
        ...     value, grad = gradtx.value_and_grad_from_state(loss)(x, state=state)
        ...     update, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
        ...     return gradtx.apply_updates(x, update), state
        >>> x, state = step(*step(x, tx.init(x)))
        >>> print(f"{x:.2f}")
        3.00
    """

    def value_and_grad(
        params: Params, *args: Any, state: OptState, **kwargs: Any
    ) -> tuple[Array, Updates]:
        found = list(nested.holding(state, {"value", "grad", "learning_rate", "info"}))
        if len(found) != 1 or nested.get(found[0], ("grad",)) is None:
            raise ValueError(
                "value_and_grad_from_state needs the state of one line search that keeps its "
                "gradient: scale_by_zoom_linesearch, as in lbfgs, or "
                "scale_by_backtracking_linesearch with store_grad=True."
            )
        own, leaves = nested.entries(found[0]), Leaves(params)
        value, stored = jnp.asarray(own["value"]), Leaves(own["grad"])
        for path in (x for x in leaves if leaves[x] is not None and stored.get(x) is None):
            raise ValueError(
                f"value_and_grad_from_state: the line search does not see {quote(path)}, so it has "
                "no gradient for it. Use jax.value_and_grad."
            )

        def computed() -> tuple[Array, Updates]:
            new, grads = jax.value_and_grad(value_fn)(params, *args, **kwargs)
            return jnp.asarray(new, value.dtype), grads

        def saved() -> tuple[Array, Updates]:
            given = ((path, x) for path, x in leaves.items() if x is not None)
            grads = {path: jnp.asarray(stored[path], dtypes.dtype_of(x)) for path, x in given}
            return value, leaves.rebuild(grads)

        has_every_gradient = jnp.all(jnp.array(jax.tree.leaves(own[IS_SET])) > 0)
        return lax.cond(jnp.isfinite(value) & has_every_gradient, saved, computed)

    return value_and_grad
