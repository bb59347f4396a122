"""The line searches as stages, and the reuse of their last evaluation."""

import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax

from gradtx import dtypes
from gradtx.aliases import PyTree, Scalar
from gradtx.core.spec.fields import (
    hyperparameter,
    momentum_rate,
    non_negative,
    one_of,
    whole_number,
)
from gradtx.core.spec.slots import IS_SET, Slot, Slots
from gradtx.core.tree import nested
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule
from gradtx.line_search import wolfe
from gradtx.line_search.line import Grads, Line, excess
from gradtx.paths import Leaves, quote

_SAVED_GRADIENT = {"grad": Slot(), IS_SET: Slot(real=True, axes=())}


class ZoomLinesearchInfo(NamedTuple):
    """How the last zoom search went. An error is 0 where its condition was met."""

    num_linesearch_steps: Any
    decrease_error: Any
    curvature_error: Any


class BacktrackingLinesearchInfo(NamedTuple):
    """How the last backtracking search went."""

    num_linesearch_steps: Any
    decrease_error: Any


class _Found(NamedTuple):
    size: Array
    value: Array
    grads: Grads | None
    info: Any


class _LineSearch(TreeRule):
    reads_loss = reads_objective = True

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        if flow.kernels and flow.kernels.is_dry_run:
            return {}
        last = jnp.asarray(state["learning_rate"])
        store = runner.store(flow, state) if runner.codecs else None
        line = Line(flow, runner.user_facing_name, last.dtype)
        # A search that met only NaN took no step, and nothing grows from a size of 0.
        found = runner.in_force(state, last.dtype)._search(line, jnp.where(last > 0, last, 1))
        for leaf in flow:
            leaf.values = (found.size * leaf.values).astype(leaf.dtype)
            if store and store.holds(leaf):
                is_set = jnp.ones((1,) * leaf.update.ndim)
                store.write(leaf, {"grad": found.grads[leaf.path], IS_SET: is_set})
        kept = {"learning_rate": found.size, "value": found.value, "info": found.info}
        return kept | (store.state() if store else {})


class scale_by_zoom_linesearch(_LineSearch):
    """Scales the update by a step size that meets the strong Wolfe conditions.

    It goes after an optimizer that gives a descent direction. With ``f(t)`` the loss after ``t``
    times that update, it looks for ``f(t) <= f(0) + slope_rtol * t * f'(0)`` and
    ``|f'(t)| <= curv_rtol * |f'(0)|`` (Nocedal and Wright, 2006, section 3.5). It needs dense
    gradients, and ``update(grads, state, params, value=loss, grad=grads, value_fn=loss_fn)``. Other
    keywords go to ``value_fn``. ``train_step`` passes all that.

    Args:
        max_linesearch_steps: The most evaluations in one search. If none meets both conditions, it
            takes one that meets the first, or else the last. The state's ``info`` tells.
        max_learning_rate: The largest step size, if there is one.
        tol: By how much a condition may be missed.
        increase_factor: How fast the step size grows until it is too large.
        slope_rtol: See above.
        curv_rtol: See above.
        approx_dec_rtol: Where the loss changes by less than this share, the slope decides whether
            it has fallen (Hager and Zhang, 2005). ``None`` turns that off.
        stepsize_precision: The search ends when the interval is this short.
        initial_guess_strategy: Whether to try ``"one"`` first, or to ``"keep"`` the last size.
        verbose: Whether to print a line when a search fails.

    >>> import gradtx
    >>> tx = gradtx.chain(gradtx.sgd(1.0), scale_by_zoom_linesearch(10))
    >>> step, x = gradtx.train_step(lambda x: 4 * x**2, tx), jnp.ones(())
    >>> print(step(x, tx.init(x))[0])
    0.0
    """

    max_linesearch_steps: int = whole_number(at_least=1)
    max_learning_rate: Scalar | None = hyperparameter(None, above=0, at_most=math.inf)
    tol: Scalar = non_negative(default=0.0)
    increase_factor: Scalar = hyperparameter(2.0, above=0)
    slope_rtol: Scalar = momentum_rate(default=1e-4)
    curv_rtol: Scalar = hyperparameter(0.9, at_least=0, at_most=math.inf)
    approx_dec_rtol: Scalar | None = hyperparameter(1e-6, at_least=0, optional=True)
    stepsize_precision: Scalar = non_negative(default=1e-5)
    initial_guess_strategy: str = one_of("keep", "one", default="keep")
    verbose: bool = False

    def slots(self) -> Slots:
        return _SAVED_GRADIENT

    def shared(self) -> dict[str, Any]:
        info = ZoomLinesearchInfo(np.int32(0), math.inf, math.inf)
        return {"learning_rate": 1.0, "value": math.inf, "info": info}

    def _search(self, line: Line, last: Array) -> _Found:
        first = last if self.initial_guess_strategy == "keep" else jnp.ones_like(last)
        (point, grads), end = wolfe.search(line, first, self)
        info = ZoomLinesearchInfo(end.rounds, end.decrease_error, end.curvature_error)
        if self.verbose:
            _report(end.gave_up, line, point.size, info)
        return _Found(point.size, point.value, grads, info)


class scale_by_backtracking_linesearch(_LineSearch):
    """Shrinks the update until it lowers the loss enough (Armijo, 1966).

    With ``f(t)`` the loss after ``t`` times the update, it looks for
    ``f(t) <= (1 + rtol) * f(0) + slope_rtol * t * f'(0) + atol``. It takes the same place and the
    same keywords as ``scale_by_zoom_linesearch``.

    Args:
        max_backtracking_steps: How often the step size may shrink in one search.
        slope_rtol: See above.
        decrease_factor: What it is multiplied by each time.
        increase_factor: Each search starts from the last step size times this.
        max_learning_rate: The largest step size.
        atol: See above.
        rtol: See above.
        store_grad: Whether to keep the gradient at the new parameters, for
            ``value_and_grad_from_state``.
        verbose: Whether to print a line when a search fails.

    >>> import gradtx
    >>> tx = gradtx.chain(gradtx.sgd(1.0), scale_by_backtracking_linesearch(9, decrease_factor=0.5))
    >>> step, x = gradtx.train_step(lambda x: 4 * x**2, tx), jnp.ones(())
    >>> print(step(x, tx.init(x))[0])
    0.0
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

    def _search(self, line: Line, last: Array) -> _Found:
        start = line.start

        def goes_on(now: _Found) -> Array:
            rounds, error = now.info
            return (error > self.atol) & (rounds <= self.max_backtracking_steps)

        def one_round(now: _Found) -> _Found:
            rounds = now.info.num_linesearch_steps
            size = jnp.where(rounds > 0, self.decrease_factor, 1) * now.size
            value = line.value_at(size)
            error = value - (1 + self.rtol) * start.value - size * self.slope_rtol * start.slope
            return _Found(size, value, None, BacktrackingLinesearchInfo(rounds + 1, excess(error)))

        first = jnp.minimum(self.increase_factor * last, self.max_learning_rate)
        info = BacktrackingLinesearchInfo(jnp.int32(0), jnp.full_like(first, jnp.inf))
        end = lax.while_loop(goes_on, one_round, _Found(first, start.value, None, info))
        is_lost = jnp.isinf(end.info.decrease_error)
        size, value = jnp.where(is_lost, 0, end.size), jnp.where(is_lost, start.value, end.value)
        if self.verbose:
            _report(end.info.decrease_error > self.atol, line, size, end.info)
        return _Found(size, value, line.at(size)[1] if self.store_grad else None, end.info)


def _report(failed: Array, line: Line, size: Array, info: Any) -> None:
    text = (
        "The line search failed, and takes the step size {}: {}. The loss was {}, with a slope of "
        "{} along the update, which must be negative."
    )
    numbers = size, info, line.start.value, line.start.slope
    lax.cond(failed, lambda: jax.debug.print(text, *numbers), lambda: None)


def value_and_grad_from_state(value_fn: Callable[..., Any]) -> Callable[..., tuple[Any, PyTree]]:
    """``jax.value_and_grad(value_fn)``, but with the last evaluation of a line search reused.

    The result is called as ``f(params, *args, state=state, **kwargs)``. The saved evaluation is
    right only if the loss and its data are the same in each step, and nothing but the line search
    has moved the parameters.

    >>> import gradtx
    >>> loss, tx, x = lambda x: (x - 3) ** 2, gradtx.lbfgs(), jnp.zeros(())
    >>> state = tx.init(x)
    >>> for _ in range(2):
    ...     value, grad = value_and_grad_from_state(loss)(x, state=state)
    ...     update, state = tx.update(grad, state, x, value=value, grad=grad, value_fn=loss)
    ...     x = gradtx.apply_updates(x, update)
    >>> print(x)
    3.0
    """

    def value_and_grad(params: PyTree, *args: Any, state: Any, **kwargs: Any) -> tuple[Any, PyTree]:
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

        def computed() -> tuple[Any, PyTree]:
            new, grads = jax.value_and_grad(value_fn)(params, *args, **kwargs)
            return jnp.asarray(new, value.dtype), grads

        def saved() -> tuple[Any, PyTree]:
            given = ((path, x) for path, x in leaves.items() if x is not None)
            grads = {path: jnp.asarray(stored[path], dtypes.dtype_of(x)) for path, x in given}
            return value, leaves.rebuild(grads)

        is_whole = jnp.all(jnp.array(jax.tree.leaves(own[IS_SET])) > 0)
        return lax.cond(jnp.isfinite(value) & is_whole, saved, computed)

    return value_and_grad
