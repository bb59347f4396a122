"""Schedules that start with a linear warm-up. With ``warmup_steps=0`` they start at the peak."""

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any

from gradtx.aliases import Scalar
from gradtx.core.spec.fields import checked, level, non_negative, one_of, steps
from gradtx.schedules.base import Composite, Curve
from gradtx.schedules.piecewise import as_tuple, join_schedules
from gradtx.schedules.smooth import (
    constant_schedule,
    exponential_decay,
    half_cosine,
    linear_schedule,
    progress,
)
from gradtx.selectors import FrozenMap


class _CosineBetween(Curve):
    start: Scalar = level()
    end: Scalar = level()
    length: Any = steps()
    exponent: Scalar = non_negative(default=1.0)

    def at(self, count: Any) -> Any:
        left = half_cosine(progress(count, 0, self.length)) ** self.exponent
        return self.start * left + self.end * (1 - left)


class warmup_constant_schedule(Composite):
    """From ``init_value`` to ``peak_value`` in ``warmup_steps``, and then constant.

    >>> print(warmup_constant_schedule(0.0, 1.0, 4)(1), warmup_constant_schedule(0.0, 1.0, 0)(0))
    0.25 1.0
    """

    init_value: Scalar = level()
    peak_value: Scalar = level()
    warmup_steps: Any = steps(at_least=0)

    def parts(self) -> Curve:
        rise = linear_schedule(self.init_value, self.peak_value, self.warmup_steps)
        return join_schedules([rise, self.after_warmup()], [self.warmup_steps])

    def after_warmup(self) -> Curve:
        return constant_schedule(self.peak_value)


class warmup_cosine_decay_schedule(warmup_constant_schedule):
    """A warm-up, then a cosine to ``end_value``. ``decay_steps`` includes the warm-up.

    >>> schedule = warmup_cosine_decay_schedule(0.0, 1.0, 5, 10)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [0.0, 1.0, 0.0]
    """

    decay_steps: Any = steps(above=0)
    end_value: Scalar = level(default=0.0)
    exponent: Scalar = non_negative(default=1.0)

    def after_warmup(self) -> Curve:
        length = self.decay_steps - self.warmup_steps
        if isinstance(length, int | float) and length <= 0:
            raise ValueError(
                "warmup_cosine_decay_schedule: decay_steps includes the warm-up, so it must be "
                f"above warmup_steps={self.warmup_steps}, got {self.decay_steps}."
            )
        # As in optax, where the end is a share of the peak, a peak of 0 stays 0.
        is_zero = isinstance(self.peak_value, float) and self.peak_value == 0
        end_value = 0.0 if is_zero else self.end_value
        return _CosineBetween(self.peak_value, end_value, length, self.exponent)


class warmup_exponential_decay_schedule(warmup_constant_schedule):
    """A warm-up, then ``exponential_decay`` from the peak, with its steps counted from there.

    >>> schedule = warmup_exponential_decay_schedule(0.0, 1.0, 5, 5, 0.5)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [0.0, 1.0, 0.5]
    """

    transition_steps: Any = steps()
    decay_rate: Scalar = non_negative()
    transition_begin: Any = steps(default=0)
    staircase: bool = False
    end_value: Scalar | None = level(default=None)

    def after_warmup(self) -> Curve:
        return exponential_decay(
            self.peak_value,
            self.transition_steps,
            self.decay_rate,
            self.transition_begin,
            self.staircase,
            self.end_value,
        )


class warmup_stable_decay_schedule(warmup_constant_schedule):
    """A warm-up, ``stable_steps`` at the peak, and ``decay_steps`` more down to ``end_value``.

    From Hu et al., 2024. ``decay_type`` is ``"linear"`` or ``"cosine"``.

    >>> print(warmup_stable_decay_schedule(0.0, 1.0, 2, 10, 4)(13))
    0.75
    """

    stable_steps: Any = steps(at_least=0)
    decay_steps: Any = steps(above=0)
    end_value: Scalar = level(default=0.0)
    _: KW_ONLY
    decay_type: str = one_of("linear", "cosine", default="linear")

    def after_warmup(self) -> Curve:
        kind = linear_schedule if self.decay_type == "linear" else _CosineBetween
        decay = kind(self.peak_value, self.end_value, self.decay_steps)
        return join_schedules([constant_schedule(self.peak_value), decay], [self.stable_steps])


def _cycles(value: Any, what: str) -> tuple[FrozenMap, ...]:
    cycles = as_tuple(value, what)
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise TypeError(f"{what} must be a list of dicts, one for each cycle, got {value!r}.")
    built = [(cycle, warmup_cosine_decay_schedule(**cycle)) for cycle in cycles]
    return tuple(FrozenMap({k: getattr(x, k) for k in cycle}, ordered=False) for cycle, x in built)


class sgdr_schedule(Composite):
    """Warm restarts (Loshchilov and Hutter, 2017).

    ``cosine_kwargs`` has the arguments of a ``warmup_cosine_decay_schedule`` for each cycle.

    >>> cycle = dict(init_value=0, peak_value=1, warmup_steps=5, decay_steps=10)
    >>> [float(sgdr_schedule([cycle, cycle])(step)) for step in (5, 10, 15)]
    [1.0, 0.0, 1.0]
    """

    cosine_kwargs: Sequence[Mapping[str, Any]] = checked(_cycles)

    def parts(self) -> Curve:
        cycles = [warmup_cosine_decay_schedule(**cycle) for cycle in self.cosine_kwargs]
        return join_schedules(cycles, list(itertools.accumulate(x.decay_steps for x in cycles)))
