"""Finding a step that meets the strong Wolfe conditions.

These are algorithms 3.5 and 3.6 of Nocedal and Wright, Numerical Optimization, as one loop with one
evaluation in each round. The step grows until an interval is known to hold a good one, and then the
interval shrinks.
"""

from typing import Any, NamedTuple

import jax.numpy as jnp
from jax import Array, lax

from gradtx.line_search.line import Grads, Line, Point, choose, excess


class Interval(NamedTuple):
    """``low`` has the least loss so far. Once ``is_closed``, a good step lies towards ``high``.

    ``dropped`` is the last end to be replaced, and serves as a third point to interpolate.
    """

    low: Point
    high: Point
    dropped: Point
    is_closed: Array


class Search(NamedTuple):
    """``fallback`` is a step that lowers the loss enough, in case none meets both conditions."""

    rounds: Array
    interval: Interval
    latest: tuple[Point, Grads]
    fallback: tuple[Point, Grads]
    decrease_error: Array
    curvature_error: Array
    succeeded: Array
    gave_up: Array


def search(line: Line, first_size: Array, settings: Any) -> tuple[tuple[Point, Grads], Search]:
    """The step to take, and how the search ended. ``settings`` is the stage, as it is in force."""
    largest = jnp.inf if settings.max_learning_rate is None else settings.max_learning_rate

    def one_round(now: Search) -> Search:
        old, is_first = now.interval, now.rounds == 0
        grown = jnp.where(is_first, first_size, settings.increase_factor * old.low.size)
        size = jnp.where(old.is_closed, _interpolated(old), jnp.minimum(grown, largest))
        latest = point, _ = line.at(size)
        decrease = _decrease_error(line.start, point, settings)
        curvature = excess(jnp.abs(point.slope) - settings.curv_rtol * jnp.abs(line.start.slope))
        overshoots = (decrease > 0) | (~is_first & (point.value >= old.low.value))
        interval = _narrowed(old, point, overshoots)
        is_best = ~old.is_closed | (point.value < now.fallback[0].value)
        fallback = choose((decrease <= settings.tol) & is_best, latest, now.fallback)
        at_limit = ~interval.is_closed & (grown >= largest)
        succeeded = (jnp.maximum(decrease, curvature) <= settings.tol) | at_limit
        is_tiny = jnp.abs(old.high.size - old.low.size) <= settings.stepsize_precision
        settles = old.is_closed & is_tiny & (fallback[0].size > 0)
        gave_up = ~succeeded & (settles | (now.rounds + 1 >= settings.max_linesearch_steps))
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
    """Armijo's condition or, where rounding hides the fall, Hager and Zhang's on the slope."""
    rise = point.value - start.value
    error = rise - settings.slope_rtol * point.size * start.slope
    if settings.approx_dec_rtol is not None:
        by_slope = point.slope + (1 - 2 * settings.slope_rtol) * start.slope
        beyond_rounding = rise - settings.approx_dec_rtol * jnp.abs(start.value)
        error = jnp.minimum(error, jnp.maximum(by_slope, beyond_rounding))
    return excess(error)


def _narrowed(old: Interval, point: Point, overshoots: Array) -> Interval:
    towards_high = jnp.where(old.is_closed, old.high.size - old.low.size, 1)
    turns_back = ~overshoots & (point.slope * towards_high >= 0)
    low = choose(overshoots, old.low, point)
    high = choose(overshoots, point, choose(turns_back, old.low, old.high))
    dropped = choose(old.is_closed, choose(overshoots | turns_back, old.high, old.low), low)
    return Interval(low, high, dropped, old.is_closed | overshoots | turns_back)


def _interpolated(interval: Interval) -> Array:
    """The least point of a cubic or else of a parabola, if it is well inside. Or the middle."""
    low, high, third, _ = interval
    width, reach = high.size - low.size, third.size - low.size
    # The loss less its tangent at `low`, over the squared distance, is linear for a cubic.
    bend_high = (high.value - low.value - low.slope * width) / width**2
    bend_third = (third.value - low.value - low.slope * reach) / reach**2
    cubic = (bend_high - bend_third) / (width - reach)
    square = bend_high - cubic * width
    by_cubic = (jnp.sqrt(square**2 - 3 * cubic * low.slope) - square) / (3 * cubic)
    by_parabola = -low.slope / (2 * bend_high)

    def is_inside(offset: Array, margin: float) -> Array:
        return (margin < offset / width) & (offset / width < 1 - margin)

    offset = jnp.where(is_inside(by_parabola, 0.1), by_parabola, width / 2)
    return low.size + jnp.where(is_inside(by_cubic, 0.2), by_cubic, offset)
