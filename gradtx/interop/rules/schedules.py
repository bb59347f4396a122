"""Schedules for runs imported from elsewhere. Configs can name them, but they are not exported."""

import math
from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import Scalar, Schedule
from gradtx.rule.fields import as_function, checked, level, non_negative, whole_number
from gradtx.schedules.base import Counts, Curve
from gradtx.schedules.smooth import half_cosine

_LAST_STEP = 2**31 - 1


class cosine_cycles_schedule(Curve):
    """A repeating cosine decay from ``init_value`` to ``end_value`` over ``period`` steps.

    Each cycle is ``period_factor`` times as long as the one before. With ``restarts=False``, the
    value climbs back along the cosine instead of jumping, and ``period_factor`` is ignored.
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    period: int = whole_number(at_least=1)
    period_factor: int = whole_number(at_least=1, default=1)
    restarts: bool = True

    def __call__(self, count: Counts) -> Array:
        remaining = half_cosine(self._progress(jnp.asarray(count, int)))
        return jnp.asarray(self.init_value * remaining + self.end_value * (1 - remaining), float)

    def _progress(self, count: Array) -> Array:
        def ratio(steps: Array, length: int) -> Array:
            return steps.astype(float) / float(length)

        if not self.restarts:
            from_the_end = jnp.abs(count % (2 * self.period) - self.period)
            return 1 - ratio(from_the_end, self.period)
        fraction, start, length = ratio(count % self.period, self.period), 0, self.period
        while self.period_factor > 1 and (start := start + length) <= _LAST_STEP:
            length *= self.period_factor
            fraction = jnp.where(count >= start, ratio(count - start, length), fraction)
        return fraction


class rescaled_schedule(Curve):
    """Scales a schedule that counts epochs: ``factor * schedule(step // steps_per_epoch)``."""

    schedule: Schedule = checked(as_function)
    factor: Scalar = non_negative(default=1.0)
    steps_per_epoch: int = whole_number(at_least=1, default=1)

    def __call__(self, count: Counts) -> Array:
        epoch = jnp.asarray(count, int) // self.steps_per_epoch
        return self.factor * jnp.asarray(self.schedule(epoch), float)

    def levels(self) -> Iterator[Scalar]:
        inner = self.schedule.levels() if isinstance(self.schedule, Curve) else ()
        return (self.factor * x for x in inner)


class windowed_schedule(Curve):
    """Multiplies the distance of ``schedule`` from ``floor``, as a scheduler of mmengine does.

    A step comes at the last of its ``batches_per_step`` batches, and the scheduler's count rises
    every ``batches_per_count`` batches. ``multiplier`` starts at the count ``begin``, and keeps its
    last value from the count ``end`` on.
    """

    schedule: Schedule = checked(as_function)
    multiplier: Schedule = checked(as_function)
    floor: Scalar = level()
    begin: int = whole_number(at_least=0)
    end: int | None = whole_number(at_least=1, default=None)
    batches_per_count: int = whole_number(at_least=1, default=1)
    batches_per_step: int = whole_number(at_least=1, default=1)

    def __call__(self, count: Counts) -> Array:
        batch = (jnp.asarray(count, int) + 1) * self.batches_per_step - 1
        own = jnp.minimum(batch // self.batches_per_count, (self.end or _LAST_STEP) - 1)
        factor = jnp.where(own < self.begin, 1, self.multiplier(jnp.maximum(own - self.begin, 0)))
        return jnp.asarray(factor * self.schedule(count) + (1 - factor) * self.floor, float)


class deepspeed_schedule(Curve):
    """DeepSpeed's ``WarmupLR``, with the decay of ``WarmupDecayLR`` if ``total_steps`` is given.

    With ``cosine_end_value`` too, it is ``WarmupCosineLR``, whose first step has the rate 0.
    DeepSpeed's count is one behind the optimizer's, so the warm-up starts at the second step.
    """

    init_value: Scalar = level()
    peak_value: Scalar = level()
    warmup_steps: int = whole_number(at_least=2)
    logarithmic: bool = True
    total_steps: int | None = whole_number(at_least=1, default=None)
    cosine_end_value: Scalar | None = non_negative(default=None)

    def at(self, count: Array) -> Scalar:
        def between(low: Scalar, height: Array) -> Array:
            return low * (1 - height) + self.peak_value * height

        own, length = jnp.maximum(count - 1, 0), self.warmup_steps
        rise = jnp.log1p(own) / math.log(length) if self.logarithmic else own / length
        rising, decay_steps = (
            between(self.init_value, rise),
            max((self.total_steps or 0) - length, 1),
        )
        after: Scalar = self.peak_value
        if self.cosine_end_value is not None:
            rising = jnp.where(count < 1, 0, rising)
            after = between(self.cosine_end_value, half_cosine((count - length) / decay_steps))
        elif self.total_steps:
            after = between(self.init_value, jnp.maximum(self.total_steps - own, 0) / decay_steps)
        return jnp.where(own < length, rising, after)
