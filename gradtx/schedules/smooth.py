"""Schedules of one formula."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.spec.fields import finite, level, non_negative, steps
from gradtx.schedules.base import Composite, Curve


class constant_schedule(Curve):
    """``value`` at every step.

    >>> schedule = constant_schedule(0.5)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [0.5, 0.5, 0.5]
    """

    value: Scalar = level()

    def at(self, count: Array) -> Any:
        return self.value


class polynomial_schedule(Curve):
    """``(init_value - end_value) * (1 - progress)**power + end_value``.

    ``progress`` runs from 0 to 1 in the ``transition_steps`` after ``transition_begin``. As in
    optax, ``transition_steps`` of 0 or less holds ``init_value``.

    >>> print(polynomial_schedule(1.0, 0.0, 2, 4)(2))
    0.25
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    power: Scalar = non_negative()
    transition_steps: Any = steps()
    transition_begin: Any = steps(default=0)

    def at(self, count: Array) -> Any:
        done = progress(count, self.transition_begin, self.transition_steps)
        left = (1 - jnp.minimum(done, 1)) ** self.power
        return self.init_value * left + self.end_value * (1 - left)


class linear_schedule(Composite):
    """``polynomial_schedule`` with a power of 1.

    >>> schedule = linear_schedule(1.0, 0.0, 10)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [1.0, 0.5, 0.0]
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    transition_steps: Any = steps()
    transition_begin: Any = steps(default=0)

    def parts(self) -> Curve:
        return polynomial_schedule(
            self.init_value, self.end_value, 1, self.transition_steps, self.transition_begin
        )


class exponential_decay(Curve):
    """``init_value * decay_rate**((step - transition_begin) / transition_steps)``.

    As in optax, a ``decay_rate`` of 0, or ``transition_steps`` of 0 or less, holds ``init_value``.

    Args:
        staircase: Whether the exponent is rounded down.
        end_value: Where the decay, or the growth, stops.

    >>> schedule = exponential_decay(1.0, 5, 0.5)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [1.0, 0.5, 0.25]
    """

    init_value: Scalar = level()
    transition_steps: Any = steps()
    decay_rate: Scalar = non_negative()
    transition_begin: Any = steps(default=0)
    staircase: bool = False
    end_value: Scalar | None = level(default=None)

    def at(self, count: Array) -> Any:
        power = progress(count, self.transition_begin, self.transition_steps, self.staircase)
        value = self.init_value * self.decay_rate**power
        if self.end_value is not None:
            falls = self.decay_rate < 1
            value = jnp.where((value < self.end_value) == falls, self.end_value, value)
        moves = jnp.logical_and(self.decay_rate > 0, self.transition_steps > 0)
        return jnp.where(moves, value, self.init_value)


class cosine_decay_schedule(Curve):
    """``init_value * ((1 - alpha) * ((1 + cos(pi * step / decay_steps)) / 2)**exponent + alpha)``.

    From Loshchilov and Hutter, 2017. After ``decay_steps`` it holds ``init_value * alpha``.

    >>> schedule = cosine_decay_schedule(1.0, 10)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [1.0, 0.5, 0.0]
    """

    init_value: Scalar = level()
    decay_steps: Any = steps(above=0)
    alpha: Scalar = finite(default=0.0)
    exponent: Scalar = non_negative(default=1.0)

    def at(self, count: Array) -> Any:
        left = half_cosine(progress(count, 0, self.decay_steps)) ** self.exponent
        return self.init_value * ((1 - self.alpha) * left + self.alpha)

    def levels(self) -> Any:
        return iter((self.init_value, self.init_value * self.alpha))


class inverse_time_schedule(Curve):
    """``init_value / (1 + decay_rate * step / transition_steps)``.

    With ``staircase``, ``step / transition_steps`` is rounded down.

    >>> print(inverse_time_schedule(1.0, 0.5)(2))
    0.5
    """

    init_value: Scalar = non_negative()
    decay_rate: Scalar = non_negative()
    _: KW_ONLY
    transition_steps: Any = steps(default=1, above=0)
    staircase: bool = False

    def at(self, count: Array) -> Any:
        periods = progress(count, 0, self.transition_steps, self.staircase)
        return self.init_value / (1 + periods * self.decay_rate)


def half_cosine(done: Array) -> Array:
    """From 1 at the start to 0 where ``done`` is 1, and after it."""
    return jnp.where(done < 1, (1 + jnp.cos(jnp.pi * done)) / 2, 0)


def progress(count: Array, begin: Any, length: Any, whole: bool = False) -> Array:
    """The steps since ``begin`` in units of ``length``, and 0 if that is not positive."""
    since = jnp.maximum(count - jnp.maximum(jnp.asarray(begin, count.dtype), 0), 0)
    period = jnp.where(length > 0, jnp.asarray(length, count.dtype), jnp.inf)
    # XLA divides by a constant through its reciprocal, so that floor(41 / 41) could be 0.
    return since // period if whole else jnp.where(since == period, 1, since / period)
