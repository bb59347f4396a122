"""The search for a step size that meets the strong Wolfe conditions.

These are algorithms 3.5 and 3.6 of Nocedal and Wright, Numerical Optimization, as one loop with one
evaluation of the loss in each round. The step size grows until an interval is known to bracket an
acceptable step, and then the interval shrinks (the zoom phase).
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gradtx.line_search.line import Grads, Line, Point, choose, excess


class Interval(NamedTuple):
    """The range of step sizes that is still being searched.

    Attributes:
        low: The end with the lowest loss so far. It may be the larger step size.
        high: The other end.
        dropped: The end that was replaced last, which is the third point of the cubic
            interpolation.
        is_bracketed: Whether an acceptable step is known to lie between ``low`` and ``high``.
    """

    low: Point
    high: Point
    dropped: Point
    is_bracketed: Array


class Search(NamedTuple):
    """The state of the search loop.

    ``fallback`` is a step that lowers the loss enough, in case no step meets both conditions.
    """

    rounds: Array
    interval: Interval
    latest: tuple[Point, Grads]
    fallback: tuple[Point, Grads]
    decrease_error: Array
    curvature_error: Array
    succeeded: Array
    gave_up: Array


def search(line: Line, first_size: Array, settings: Any) -> tuple[tuple[Point, Grads], Search]:
    """Returns the step to take, and the final state of the loop.

    ``settings`` is the ``scale_by_zoom_linesearch``, with the current values of its
    hyperparameters.
    """
    largest = jnp.inf if settings.max_learning_rate is None else settings.max_learning_rate

    def one_round(now: Search) -> Search:
        old, is_first = now.interval, now.rounds == 0
        grown = jnp.where(is_first, first_size, settings.increase_factor * old.low.size)
        size = jnp.where(old.is_bracketed, _interpolated(old), jnp.minimum(grown, largest))
        latest = point, _ = line.at(size)
        decrease = _decrease_error(line.start, point, settings)
        curvature = excess(jnp.abs(point.slope) - settings.curv_rtol * jnp.abs(line.start.slope))
        overshoots = (decrease > 0) | (~is_first & (point.value >= old.low.value))
        interval = _narrowed(old, point, overshoots)
        is_best = ~old.is_bracketed | (point.value < now.fallback[0].value)
        fallback = choose((decrease <= settings.tol) & is_best, latest, now.fallback)
        at_limit = ~interval.is_bracketed & (grown >= largest)
        succeeded = (jnp.maximum(decrease, curvature) <= settings.tol) | at_limit
        is_tiny = jnp.abs(old.high.size - old.low.size) <= settings.stepsize_precision
        has_converged = old.is_bracketed & is_tiny & (fallback[0].size > 0)
        gave_up = ~succeeded & (has_converged | (now.rounds + 1 >= settings.max_linesearch_steps))
        return Search(
            now.rounds + 1, interval, latest, fallback, decrease, curvature, succeeded, gave_up
        )

    start, no = (line.start, line.grads), jnp.array(False)
    unknown = jnp.full_like(line.start.value, jnp.inf)
    interval = Interval(line.start, line.start, line.start, no)
    before = Search(jnp.int32(0), interval, start, start, unknown, unknown, no, no)
    end = lax.while_loop(lambda now: ~(now.succeeded | now.gave_up), one_round, before)
    falls_back = end.gave_up & ((end.fallback[0].size > 0) | jnp.isinf(end.decrease_error))
    return choose(falls_back, end.fallback, end.latest), end


def _decrease_error(start: Point, point: Point, settings: Any) -> Array:
    """Measures by how much a step fails to lower the loss enough (Armijo's condition).

    Where rounding hides the change in the loss, Hager and Zhang's condition on the slope counts
    too.
    """
    rise = point.value - start.value
    error = rise - settings.slope_rtol * point.size * start.slope
    if settings.approx_dec_rtol is not None:
        by_slope = point.slope + (1 - 2 * settings.slope_rtol) * start.slope
        beyond_rounding = rise - settings.approx_dec_rtol * jnp.abs(start.value)
        error = jnp.minimum(error, jnp.maximum(by_slope, beyond_rounding))
    return excess(error)


def _narrowed(old: Interval, point: Point, overshoots: Array) -> Interval:
    toward_high = jnp.where(old.is_bracketed, old.high.size - old.low.size, 1)
    turns_back = ~overshoots & (point.slope * toward_high >= 0)
    low = choose(overshoots, old.low, point)
    high = choose(overshoots, point, choose(turns_back, old.low, old.high))
    dropped = choose(old.is_bracketed, choose(overshoots | turns_back, old.high, old.low), low)
    return Interval(low, high, dropped, old.is_bracketed | overshoots | turns_back)


def _interpolated(interval: Interval) -> Array:
    """Picks the next step size to try within the interval.

    The choice is the minimum of a cubic fit, or else of a quadratic fit, if that minimum is well
    inside the interval. Otherwise it is the midpoint.
    """
    low, high, third, _ = interval
    width, reach = high.size - low.size, third.size - low.size
    # For a cubic, (loss - tangent at `low`) / distance**2 is linear in the distance.
    curvature_high = (high.value - low.value - low.slope * width) / width**2
    curvature_third = (third.value - low.value - low.slope * reach) / reach**2
    cubic = (curvature_high - curvature_third) / (width - reach)
    square = curvature_high - cubic * width
    by_cubic = (jnp.sqrt(square**2 - 3 * cubic * low.slope) - square) / (3 * cubic)
    by_parabola = -low.slope / (2 * curvature_high)

    def is_inside(offset: Array, margin: float) -> Array:
        return (margin < offset / width) & (offset / width < 1 - margin)

    offset = jnp.where(is_inside(by_parabola, 0.1), by_parabola, width / 2)
    return low.size + jnp.where(is_inside(by_cubic, 0.2), by_cubic, offset)
