"""Schedules that follow a single formula."""

from collections.abc import Iterator
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import Scalar
from gradtx.rule.fields import finite, level, non_negative, steps
from gradtx.schedules.base import Composite, Curve, Steps


class constant_schedule(Curve):
    """A schedule that has the same value at every step.

    Use it as one phase of ``join_schedules``, or wherever a function of the step is required.
    Optimizers also accept a plain number.

    Args:
        value: The value at every step.

    Examples:
        The value never changes.

        >>> import gradtx
        >>> schedule = gradtx.constant_schedule(0.5)
        >>> [round(float(schedule(step)), 3) for step in (0, 10, 1000)]
        [0.5, 0.5, 0.5]
    """

    value: Scalar = level()

    def at(self, count: Array) -> Scalar:
        return self.value


class polynomial_schedule(Curve):
    """A schedule that moves from one value to another along a power curve, and then stays there.

    Use it for polynomial learning rate decay. With ``step`` counted from 0:

        progress = clip((step - transition_begin) / transition_steps, 0, 1)
        value = (init_value - end_value) * (1 - progress)**power + end_value

    Args:
        init_value: The value at step 0.
        end_value: The value at the end of the transition, and afterward.
        power: The exponent. 1 gives a straight line, and a larger value changes faster at first.
        transition_steps: The length of the transition. As in optax, with 0 or less the value stays
            at ``init_value``.
        transition_begin: The step at which the change starts. Until then the value is
            ``init_value``. A negative step counts as 0.

    Examples:
        A quadratic decay has fallen to a quarter by its midpoint.

        >>> import gradtx
        >>> schedule = gradtx.polynomial_schedule(1.0, 0.0, power=2, transition_steps=100)
        >>> [round(float(schedule(step)), 3) for step in (0, 50, 100, 200)]
        [1.0, 0.25, 0.0, 0.0]
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    power: Scalar = non_negative()
    transition_steps: Steps = steps()
    transition_begin: Steps = steps(default=0)

    def at(self, count: Array) -> Scalar:
        fraction = progress(count, self.transition_begin, self.transition_steps)
        remaining = (1 - jnp.minimum(fraction, 1)) ** self.power
        return self.init_value * remaining + self.end_value * (1 - remaining)


class linear_schedule(Composite):
    """A schedule that moves from one value to another in a straight line, and then stays there.

    Use it for a linear decay or a linear warm-up. With ``step`` counted from 0:

        progress = clip((step - transition_begin) / transition_steps, 0, 1)
        value = init_value + (end_value - init_value) * progress

    Args:
        init_value: The value at step 0.
        end_value: The value at the end of the transition, and afterward.
        transition_steps: The length of the transition. As in optax, with 0 or less the value stays
            at ``init_value``.
        transition_begin: The step at which the change starts. Until then the value is
            ``init_value``. A negative step counts as 0.

    Examples:
        Hold the value for 50 steps, and then decay it over 100.

        >>> import gradtx
        >>> schedule = gradtx.linear_schedule(1.0, 0.2, transition_steps=100, transition_begin=50)
        >>> [round(float(schedule(step)), 3) for step in (0, 50, 100, 150, 500)]
        [1.0, 1.0, 0.6, 0.2, 0.2]
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    transition_steps: Steps = steps()
    transition_begin: Steps = steps(default=0)

    def parts(self) -> Curve:
        return polynomial_schedule(
            self.init_value, self.end_value, 1, self.transition_steps, self.transition_begin
        )


class exponential_decay(Curve):
    """A schedule that multiplies its value by ``decay_rate`` every ``transition_steps`` steps.

    The decay is smooth by default, and has no fixed end. With ``step`` counted from 0:

        periods = max(step - transition_begin, 0) / transition_steps
        value = init_value * decay_rate**periods

    As in optax, the value stays at ``init_value`` if ``decay_rate`` is 0, or if
    ``transition_steps`` is 0 or less.

    Args:
        init_value: The value at step 0.
        transition_steps: The length of one period.
        decay_rate: The factor for each period. Above 1, the value grows.
        transition_begin: The step at which the change starts. Until then the value is
            ``init_value``. A negative step counts as 0.
        staircase: Whether to round ``periods`` down, so that the value changes only once every
            ``transition_steps`` steps.
        end_value: A bound at which the value stops: a lower bound if ``decay_rate`` is below 1, and
            otherwise an upper bound. By default there is none.

    Examples:
        Halve the value every 100 steps, down to a floor of 0.2.

        >>> import gradtx
        >>> schedule = gradtx.exponential_decay(1.0, 100, decay_rate=0.5, end_value=0.2)
        >>> [round(float(schedule(step)), 2) for step in (0, 50, 100, 200, 300)]
        [1.0, 0.71, 0.5, 0.25, 0.2]
    """

    init_value: Scalar = level()
    transition_steps: Steps = steps()
    decay_rate: Scalar = non_negative()
    transition_begin: Steps = steps(default=0)
    staircase: bool = False
    end_value: Scalar | None = level(default=None)

    def at(self, count: Array) -> Scalar:
        power = progress(count, self.transition_begin, self.transition_steps, self.staircase)
        value = self.init_value * self.decay_rate**power
        if self.end_value is not None:
            falls = self.decay_rate < 1
            value = jnp.where((value < self.end_value) == falls, self.end_value, value)
        moves = jnp.logical_and(self.decay_rate > 0, self.transition_steps > 0)
        return jnp.where(moves, value, self.init_value)


class cosine_decay_schedule(Curve):
    """A schedule that decays along half a cosine wave, and then stays at ``init_value * alpha``.

    Use it when the length of the run is known. ``warmup_cosine_decay_schedule`` adds a warm-up.
    With ``step`` counted from 0:

        progress = min(step / decay_steps, 1)
        cosine = (1 + cos(pi * progress)) / 2
        value = init_value * ((1 - alpha) * cosine**exponent + alpha)

    Paper: Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983

    Args:
        init_value: The value at step 0.
        decay_steps: The length of the decay. It must be positive.
        alpha: The final value, as a fraction of ``init_value``.
        exponent: The power of the cosine. A larger value decays sooner.

    Examples:
        Decay to a tenth over 100 steps.

        >>> import gradtx
        >>> schedule = gradtx.cosine_decay_schedule(1.0, decay_steps=100, alpha=0.1)
        >>> [round(float(schedule(step)), 2) for step in (0, 25, 50, 100, 200)]
        [1.0, 0.87, 0.55, 0.1, 0.1]
    """

    init_value: Scalar = level()
    decay_steps: Steps = steps(above=0)
    alpha: Scalar = finite(default=0.0)
    exponent: Scalar = non_negative(default=1.0)

    def at(self, count: Array) -> Scalar:
        remaining = half_cosine(progress(count, 0, self.decay_steps)) ** self.exponent
        return self.init_value * ((1 - self.alpha) * remaining + self.alpha)

    def levels(self) -> Iterator[Scalar]:
        return iter((self.init_value, self.init_value * self.alpha))


class inverse_time_schedule(Curve):
    """A schedule that decays like ``1 / step``, the classic decay for stochastic gradient descent.

    It corresponds to Keras's ``InverseTimeDecay``. With ``step`` counted from 0:

        periods = step / transition_steps
        value = init_value / (1 + decay_rate * periods)

    Args:
        init_value: The value at step 0.
        decay_rate: How much the denominator grows in each period.
        transition_steps: The length of one period. It must be positive.
        staircase: Whether to round ``periods`` down, so that the value changes only once every
            ``transition_steps`` steps.

    Examples:
        The value is a half after one period, and a quarter after three.

        >>> import gradtx
        >>> schedule = gradtx.inverse_time_schedule(1.0, decay_rate=1.0, transition_steps=100)
        >>> [round(float(schedule(step)), 3) for step in (0, 100, 300, 900)]
        [1.0, 0.5, 0.25, 0.1]
    """

    init_value: Scalar = non_negative()
    decay_rate: Scalar = non_negative()
    _: KW_ONLY
    transition_steps: Steps = steps(default=1, above=0)
    staircase: bool = False

    def at(self, count: Array) -> Scalar:
        periods = progress(count, 0, self.transition_steps, self.staircase)
        return self.init_value / (1 + periods * self.decay_rate)


def half_cosine(fraction: Array) -> Array:
    """Falls from 1 to 0 along a cosine as ``fraction`` goes from 0 to 1, and then stays at 0."""
    return jnp.where(fraction < 1, (1 + jnp.cos(jnp.pi * fraction)) / 2, 0)


def progress(count: Array, begin: Steps, length: Steps, staircase: bool = False) -> Array:
    """Returns ``(count - begin) / length``, rounded down with ``staircase``.

    The result is 0 before ``begin``, and at every step if ``length`` is not positive.
    """
    since = jnp.maximum(count - jnp.maximum(jnp.asarray(begin, count.dtype), 0), 0)
    period = jnp.where(length > 0, jnp.asarray(length, count.dtype), jnp.inf)
    # XLA turns division by a constant into a product, so 41 / 41 can come out just below 1.
    return since // period if staircase else jnp.where(since == period, 1, since / period)
