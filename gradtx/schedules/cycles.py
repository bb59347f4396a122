"""Schedules that only imported runs use. Configs hold them by name, and they are not exported."""

from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.spec.fields import as_function, checked, level, non_negative, whole_number
from gradtx.schedules.base import Curve
from gradtx.schedules.smooth import half_cosine

_LAST_STEP = 2**31 - 1


class cosine_cycles_schedule(Curve):
    """Half a cosine from ``init_value`` to ``end_value`` in ``period`` steps, again and again.

    Each cycle is ``period_factor`` times as long as the one before. With ``restarts=False`` it
    climbs back along the cosine, and does not jump.
    """

    init_value: Scalar = level()
    end_value: Scalar = level()
    period: int = whole_number(at_least=1)
    period_factor: int = whole_number(at_least=1, default=1)
    restarts: bool = True

    def __call__(self, count: Any) -> Array:
        left = half_cosine(self._progress(jnp.asarray(count, int)))
        return jnp.asarray(self.init_value * left + self.end_value * (1 - left), float)

    def _progress(self, count: Array) -> Array:
        def share(steps: Array, length: int) -> Array:
            return steps.astype(float) / float(length)

        if not self.restarts:
            from_the_end = jnp.abs(count % (2 * self.period) - self.period)
            return 1 - share(from_the_end, self.period)
        done, start, length = share(count % self.period, self.period), 0, self.period
        while self.period_factor > 1 and (start := start + length) <= _LAST_STEP:
            length *= self.period_factor
            done = jnp.where(count >= start, share(count - start, length), done)
        return done


class rescaled_schedule(Curve):
    """``factor * schedule(step // steps_per_epoch)``."""

    schedule: Any = checked(as_function)
    factor: Scalar = non_negative(default=1.0)
    steps_per_epoch: int = whole_number(at_least=1, default=1)

    def __call__(self, count: Any) -> Array:
        epoch = jnp.asarray(count, int) // self.steps_per_epoch
        return self.factor * jnp.asarray(self.schedule(epoch), float)

    def levels(self) -> Iterator[Any]:
        inner = self.schedule.levels() if isinstance(self.schedule, Curve) else ()
        return (self.factor * x for x in inner)
