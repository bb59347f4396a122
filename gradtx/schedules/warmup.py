"""Schedules that start with a linear warm-up. With ``warmup_steps=0`` they start at the peak."""

from __future__ import annotations

import itertools
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, Literal

from jax import Array

from gradtx.base.aliases import Scalar
from gradtx.base.selectors import FrozenMap
from gradtx.rule.fields import checked, level, non_negative, one_of, steps
from gradtx.schedules.base import Composite, Curve, Steps
from gradtx.schedules.piecewise import as_tuple, join_schedules
from gradtx.schedules.smooth import (
    constant_schedule,
    exponential_decay,
    half_cosine,
    linear_schedule,
    progress,
)


class _CosineBetween(Curve):
    start: Scalar = level()
    end: Scalar = level()
    length: Steps = steps()
    exponent: Scalar = non_negative(default=1.0)

    def at(self, count: Array) -> Scalar:
        remaining = half_cosine(progress(count, 0, self.length)) ** self.exponent
        return self.start * remaining + self.end * (1 - remaining)


class warmup_constant_schedule(Composite):
    """A schedule that warms up linearly, and then stays at its peak.

    A warm-up keeps the first steps small, while an adaptive optimizer's moments are still
    unreliable. With ``step`` counted from 0:

        if step < warmup_steps:
            value = init_value + (peak_value - init_value) * step / warmup_steps
        else:
            value = peak_value

    Args:
        init_value: The value at step 0.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up. With 0, the schedule starts at ``peak_value``.

    Examples:
        Warm up over 100 steps.

        >>> import gradtx
        >>> schedule = gradtx.warmup_constant_schedule(0.0, 1.0, warmup_steps=100)
        >>> [round(float(schedule(step)), 3) for step in (0, 25, 100, 1000)]
        [0.0, 0.25, 1.0, 1.0]
    """

    init_value: Scalar = level()
    peak_value: Scalar = level()
    warmup_steps: Steps = steps(at_least=0)

    def parts(self) -> Curve:
        rise = linear_schedule(self.init_value, self.peak_value, self.warmup_steps)
        return join_schedules([rise, self.after_warmup()], [self.warmup_steps])

    def after_warmup(self) -> Curve:
        """Returns the schedule that follows the warm-up, which counts from its own step 0."""
        return constant_schedule(self.peak_value)


class warmup_cosine_decay_schedule(warmup_constant_schedule):
    """A linear warm-up followed by a cosine decay, the usual schedule for transformers.

    ``decay_steps`` includes the warm-up, so set it to the length of the whole run. With ``step``
    counted from 0:

        if step < warmup_steps:
            value = init_value + (peak_value - init_value) * step / warmup_steps
        else:
            progress = min((step - warmup_steps) / (decay_steps - warmup_steps), 1)
            cosine = (1 + cos(pi * progress)) / 2
            value = end_value + (peak_value - end_value) * cosine**exponent

    As in optax, a ``peak_value`` of 0 stays 0 after the warm-up, whatever ``end_value`` is.

    Paper: Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983

    Args:
        init_value: The value at step 0.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up. With 0, the schedule starts at ``peak_value``.
        decay_steps: The step at which the decay ends. It must be above ``warmup_steps``.
        end_value: The value at ``decay_steps``, and afterward.
        exponent: The power of the cosine. A larger value decays sooner.

    Examples:
        Warm up for 10 steps, and reach the end value at step 110.

        >>> import gradtx
        >>> schedule = gradtx.warmup_cosine_decay_schedule(0.0, 1.0, 10, 110, end_value=0.1)
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 60, 110, 500)]
        [0.0, 0.5, 1.0, 0.55, 0.1, 0.1]
    """

    decay_steps: Steps = steps(above=0)
    end_value: Scalar = level(default=0.0)
    exponent: Scalar = non_negative(default=1.0)

    def after_warmup(self) -> Curve:
        length = self.decay_steps - self.warmup_steps
        if isinstance(length, int | float) and length <= 0:
            raise ValueError(
                "warmup_cosine_decay_schedule: decay_steps includes the warm-up, so it must be "
                f"above warmup_steps={self.warmup_steps}, got {self.decay_steps}."
            )
        # optax computes the end as a fraction of the peak, so a peak of 0 stays 0.
        is_zero = isinstance(self.peak_value, float) and self.peak_value == 0
        end_value = 0.0 if is_zero else self.end_value
        return _CosineBetween(self.peak_value, end_value, length, self.exponent)


class warmup_exponential_decay_schedule(warmup_constant_schedule):
    """A linear warm-up followed by an exponential decay, which needs no fixed length of the run.

    With ``step`` counted from 0:

        if step < warmup_steps:
            value = init_value + (peak_value - init_value) * step / warmup_steps
        else:
            periods = max(step - warmup_steps - transition_begin, 0) / transition_steps
            value = peak_value * decay_rate**periods

    As in optax, the value stays at ``peak_value`` if ``decay_rate`` is 0, or if
    ``transition_steps`` is 0 or less.

    Args:
        init_value: The value at step 0.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up. With 0, the schedule starts at ``peak_value``.
        transition_steps: The length of one period of the decay.
        decay_rate: The factor for each period. Above 1, the value grows.
        transition_begin: How many steps to stay at the peak before the decay starts.
        staircase: Whether to round ``periods`` down, so that the value changes only once every
            ``transition_steps`` steps.
        end_value: A bound at which the decay stops: a lower bound if ``decay_rate`` is below 1, and
            otherwise an upper bound. By default there is none.

    Examples:
        Warm up for 10 steps, and then halve the value every 100.

        >>> import gradtx
        >>> schedule = gradtx.warmup_exponential_decay_schedule(0.0, 1.0, 10, 100, decay_rate=0.5)
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 110, 210)]
        [0.0, 0.5, 1.0, 0.5, 0.25]
    """

    transition_steps: Steps = steps()
    decay_rate: Scalar = non_negative()
    transition_begin: Steps = steps(default=0)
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
    """A linear warm-up, a constant phase and a final decay, also known as WSD or trapezoidal.

    Use it when the length of the run is not known in advance: any checkpoint from the constant
    phase can be trained further, or finished with a short decay. The three phases follow each
    other, and ``end_value`` then holds:

        for warmup_steps:  from init_value to peak_value, in a straight line
        for stable_steps:  peak_value
        for decay_steps:   from peak_value to end_value, in the shape of decay_type

    Paper: Hu et al., 2024, https://arxiv.org/abs/2404.06395

    Args:
        init_value: The value at step 0.
        peak_value: The value at the end of the warm-up.
        warmup_steps: The length of the warm-up. With 0, the schedule starts at ``peak_value``.
        stable_steps: The length of the constant phase.
        decay_steps: The length of the decay alone. Unlike in ``warmup_cosine_decay_schedule``, it
            does not include the earlier phases.
        end_value: The value at the end of the decay, and afterward.
        decay_type: The shape of the decay: ``"linear"`` or ``"cosine"``.

    Examples:
        Warm up for 10 steps, hold for 70, and decay for 20.

        >>> import gradtx
        >>> schedule = gradtx.warmup_stable_decay_schedule(0.0, 1.0, 10, 70, 20)
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 80, 90, 100)]
        [0.0, 0.5, 1.0, 1.0, 0.5, 0.0]
    """

    stable_steps: Steps = steps(at_least=0)
    decay_steps: Steps = steps(above=0)
    end_value: Scalar = level(default=0.0)
    _: KW_ONLY
    decay_type: Literal["linear", "cosine"] = one_of("linear", "cosine", default="linear")

    def after_warmup(self) -> Curve:
        shape = linear_schedule if self.decay_type == "linear" else _CosineBetween
        decay = shape(self.peak_value, self.end_value, self.decay_steps)
        return join_schedules([constant_schedule(self.peak_value), decay], [self.stable_steps])


def _as_cycles(value: object, what: str) -> tuple[FrozenMap, ...]:
    cycles = as_tuple(value, what)
    if not cycles or not all(isinstance(cycle, Mapping) for cycle in cycles):
        raise TypeError(f"{what} must be a list of dicts, one for each cycle, got {value!r}.")
    built = [(cycle, warmup_cosine_decay_schedule(**cycle)) for cycle in cycles]
    return tuple(FrozenMap({k: getattr(x, k) for k in cycle}, ordered=False) for cycle, x in built)


class sgdr_schedule(Composite):
    """Cosine decay with warm restarts (SGDR): several cycles of warm-up and decay in a row.

    Each cycle is a ``warmup_cosine_decay_schedule`` that lasts for its ``decay_steps``, warm-up
    included. After the last cycle, the value stays at that cycle's ``end_value``.

    Paper: Loshchilov and Hutter, 2017, https://arxiv.org/abs/1608.03983

    Args:
        cosine_kwargs: A dict for each cycle, with the keys ``init_value``, ``peak_value``,
            ``warmup_steps`` and ``decay_steps``, and optionally ``end_value`` and ``exponent``.

    Examples:
        Restart at step 100, with half the peak and twice the length.

        >>> import gradtx
        >>> first = dict(init_value=0.0, peak_value=1.0, warmup_steps=0, decay_steps=100)
        >>> second = dict(first, peak_value=0.5, decay_steps=200)
        >>> schedule = gradtx.sgdr_schedule([first, second])
        >>> [round(float(schedule(step)), 2) for step in (0, 50, 99, 100, 200, 300)]
        [1.0, 0.5, 0.0, 0.5, 0.25, 0.0]
    """

    cosine_kwargs: Sequence[Mapping[str, Any]] = checked(_as_cycles)

    def parts(self) -> Curve:
        cycles = [warmup_cosine_decay_schedule(**cycle) for cycle in self.cosine_kwargs]
        return join_schedules(cycles, list(itertools.accumulate(x.decay_steps for x in cycles)))
