"""Schedules for runs imported from PyTorch. Configs can name them, but they are not exported."""

from collections.abc import Iterator

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar, Schedule
from gradtx.core.spec.fields import as_function, checked, level, non_negative, whole_number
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
