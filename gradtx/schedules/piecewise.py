"""Schedules that change course at given steps."""

from __future__ import annotations

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any, Literal

import jax.numpy as jnp
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base.aliases import Scalar, Schedule
from gradtx.base.selectors import FrozenMap
from gradtx.rule import fields
from gradtx.rule.fields import checked, hyperparameter, level, one_of, steps
from gradtx.schedules.base import Composite, Counts, Curve, Steps
from gradtx.schedules.smooth import constant_schedule, half_cosine

# A Mapping is invariant in its keys, so any narrower key type would reject a dict[int, float].
ScalesByStep = TypeAliasType("ScalesByStep", Mapping[Any, Scalar])
"""A dict from a step to the factor that applies at that step."""

_as_step = fields.check_of(steps(at_least=0))
_as_scale = fields.check_of(fields.non_negative())


def as_tuple(value: object, what: str) -> tuple[Any, ...]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a list, got {value!r}.")
    return tuple(value)


def _as_schedules(value: object, what: str) -> tuple[Schedule, ...]:
    given = enumerate(as_tuple(value, what))
    return tuple(fields.as_function(each, f"{what}[{n}]") for n, each in given)


def _as_boundaries(value: object, what: str) -> tuple[Steps, ...]:
    given = tuple(_as_step(each, what) for each in as_tuple(value, what))
    known = [each for each in given if isinstance(each, int | float)]
    if known != sorted(known):
        raise ValueError(f"{what} must rise, since each is counted from step 0, got {known}.")
    return given


def _as_scales(value: object, what: str) -> FrozenMap | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict from steps to factors, got {value!r}.")
    scales = {
        _as_step(k, f"a step of {what}"): _as_scale(x, f"{what}[{k}]") for k, x in value.items()
    }
    return FrozenMap(dict(sorted(scales.items())))


class join_schedules(Curve):
    """A schedule that runs several schedules one after another.

    Each schedule counts from its own step 0. From ``boundaries[i]`` until the next boundary:

        value = schedules[i + 1](step - boundaries[i])

    Args:
        schedules: The schedules, in order. Any function of the step that JAX can trace is allowed.
        boundaries: The step at which each schedule after the first takes over, counted from the
            start of training. As in optax, one extra boundary at the end is allowed and ignored.

    Raises:
        ValueError: If the boundaries decrease, or if their number does not fit the schedules.

    Examples:
        Warm up for 10 steps, and then decay for 100.

        >>> import gradtx
        >>> warmup = gradtx.linear_schedule(0.0, 1.0, 10)
        >>> decay = gradtx.linear_schedule(1.0, 0.0, 100)
        >>> schedule = gradtx.join_schedules([warmup, decay], boundaries=[10])
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 60, 110)]
        [0.0, 0.5, 1.0, 0.5, 0.0]
    """

    schedules: Sequence[Schedule] = checked(_as_schedules)
    boundaries: Sequence[Steps] = checked(_as_boundaries)

    def __post_init__(self) -> None:
        super().__post_init__()
        # As in optax, a boundary after the last schedule is allowed, and ignored.
        if not self.schedules or len(self.schedules) - len(self.boundaries) not in (0, 1):
            raise ValueError(
                f"join_schedules got {len(self.schedules)} schedules and {len(self.boundaries)} "
                "boundaries. Give one boundary between each two schedules."
            )

    def __call__(self, count: Counts) -> Array:
        # The count keeps its dtype, since a user's schedule may use it as an index.
        count = jnp.asarray(count)
        value = jnp.asarray(self.schedules[0](count), float)
        for start, schedule in zip(self.boundaries, self.schedules[1:], strict=False):
            now = count if isinstance(start, int) else count.astype(float)
            later = jnp.asarray(schedule(jnp.maximum(now - start, 0)), float)
            value = jnp.where(now < start, value, later)
        return value

    def levels(self) -> Iterator[Scalar]:
        return (x for each in self.schedules if isinstance(each, Curve) for x in each.levels())


class piecewise_constant_schedule(Composite):
    """A schedule that multiplies its value by a factor at each of the given steps.

    Use it for step decay, as in many recipes for convolutional networks. The factors accumulate:

        value = init_value * (the product of the factors whose boundary is <= step)

    Args:
        init_value: The value before the first boundary.
        boundaries_and_scales: A dict ``{step: factor}``. Factors must not be negative. With
            ``None``, the value is constant.

    Examples:
        Divide the value by 10 at step 30, and again at step 60.

        >>> import gradtx
        >>> schedule = gradtx.piecewise_constant_schedule(1.0, {30: 0.1, 60: 0.1})
        >>> [round(float(schedule(step)), 3) for step in (0, 29, 30, 59, 60)]
        [1.0, 1.0, 0.1, 0.1, 0.01]
    """

    init_value: Scalar = level()
    boundaries_and_scales: ScalesByStep | None = checked(
        _as_scales, default=None, numeric_keys=True
    )

    def parts(self) -> Curve:
        starts, values = zip(
            *_breakpoints(self.init_value, self.boundaries_and_scales), strict=True
        )
        return join_schedules([constant_schedule(value) for value in values], starts[1:])


class piecewise_interpolate_schedule(Curve):
    """A schedule that moves smoothly through given points, and then stays at the last.

    Use it to draw a schedule of any shape. The value at each boundary is the value at the previous
    boundary times a factor. Between two boundaries, as ``progress`` goes from 0 to 1:

        weight = 1 - progress if linear, or (1 + cos(pi * progress)) / 2 if cosine
        value = weight * previous_value + (1 - weight) * next_value

    Args:
        interpolate_type: The shape between boundaries: ``"linear"`` or ``"cosine"``.
        init_value: The value at step 0.
        boundaries_and_scales: A dict ``{step: factor}``. Factors must not be negative. With
            ``None``, the value is constant.

    Examples:
        Rise to 4 times the initial value by step 10, and fall to half of that by step 30.

        >>> import gradtx
        >>> schedule = gradtx.piecewise_interpolate_schedule("linear", 1.0, {10: 4.0, 30: 0.5})
        >>> [round(float(schedule(step)), 3) for step in (0, 5, 10, 20, 30, 99)]
        [1.0, 2.5, 4.0, 3.0, 2.0, 2.0]
    """

    interpolate_type: Literal["linear", "cosine"] = one_of("linear", "cosine")
    init_value: Scalar = level()
    boundaries_and_scales: ScalesByStep | None = checked(
        _as_scales, default=None, numeric_keys=True
    )

    def at(self, count: Array) -> Scalar:
        value = self.init_value
        breakpoints = _breakpoints(self.init_value, self.boundaries_and_scales)
        for (start, old), (end, new) in itertools.pairwise(breakpoints):
            progress = jnp.where(count < end, (count - start) / max(end - start, 1), 1)
            remaining = 1 - progress if self.interpolate_type == "linear" else half_cosine(progress)
            value = jnp.where(count < start, value, old * remaining + new * (1 - remaining))
        return value


class cosine_onecycle_schedule(Composite):
    """The one-cycle policy with cosine curves: a rise to a peak, and a fall to far below the start.

    Use it for short runs with a high peak learning rate. Half cosine waves join these points, and
    the last value then holds:

        step 0:                             peak_value / div_factor
        step pct_start * transition_steps:  peak_value
        step transition_steps:              peak_value / (div_factor * final_div_factor)

    Those steps are rounded down.

    Paper: Smith and Topin, 2019, https://arxiv.org/abs/1708.07120

    Args:
        transition_steps: The length of the whole cycle. It must be positive.
        peak_value: The highest value.
        pct_start: The fraction of the cycle that is spent rising, in [0, 1).
        div_factor: The ratio of the peak to the initial value.
        final_div_factor: The ratio of the initial value to the final value.

    Examples:
        By default the peak comes after 30% of the steps.

        >>> import gradtx
        >>> schedule = gradtx.cosine_onecycle_schedule(transition_steps=100, peak_value=1.0)
        >>> [round(float(schedule(step)), 3) for step in (0, 15, 30, 65, 100)]
        [0.04, 0.52, 1.0, 0.5, 0.0]
    """

    transition_steps: Steps = steps(above=0)
    peak_value: Scalar = level()
    pct_start: Scalar = hyperparameter(0.3, at_least=0, below=1)
    div_factor: Scalar = hyperparameter(25.0, above=0)
    final_div_factor: Scalar = hyperparameter(1e4, above=0)

    def parts(self) -> Curve:
        scales = {
            int(self.pct_start * self.transition_steps): self.div_factor,
            int(self.transition_steps): 1 / (self.div_factor * self.final_div_factor),
        }
        return piecewise_interpolate_schedule("cosine", self.peak_value / self.div_factor, scales)


class linear_onecycle_schedule(Composite):
    """The one-cycle policy with straight lines: a rise, a fall, and a final decay to near zero.

    Use it for short runs with a high peak learning rate. Straight lines join these points, and the
    last value then holds:

        step 0:                             peak_value / div_factor
        step pct_start * transition_steps:  peak_value
        step pct_final * transition_steps:  peak_value / div_factor
        step transition_steps:              peak_value / (div_factor * final_div_factor)

    The two middle steps are rounded down. As in optax, ``pct_final=1`` gives a single fall from the
    peak to ``peak_value / final_div_factor``.

    Paper: Smith and Topin, 2019, https://arxiv.org/abs/1708.07120

    Args:
        transition_steps: The length of the whole cycle. It must be positive.
        peak_value: The highest value.
        pct_start: The fraction of the cycle that is spent rising, in [0, 1).
        pct_final: The fraction of the cycle after which the value is back at its start. It must be
            above ``pct_start``, and at most 1.
        div_factor: The ratio of the peak to the initial value.
        final_div_factor: The ratio of the initial value to the final value.

    Examples:
        By default the value peaks after 30% of the steps, and is back at its start after 85%.

        >>> import gradtx
        >>> schedule = gradtx.linear_onecycle_schedule(transition_steps=100, peak_value=1.0)
        >>> [round(float(schedule(step)), 3) for step in (0, 15, 30, 85, 100)]
        [0.04, 0.52, 1.0, 0.04, 0.0]
    """

    transition_steps: Steps = steps(above=0)
    peak_value: Scalar = level()
    pct_start: Scalar = hyperparameter(0.3, at_least=0, below=1)
    pct_final: Scalar = hyperparameter(0.85, above=0, at_most=1)
    div_factor: Scalar = hyperparameter(25.0, above=0)
    final_div_factor: Scalar = hyperparameter(1e4, above=0)

    def parts(self) -> Curve:
        if self.pct_final <= self.pct_start:
            raise ValueError(
                f"linear_onecycle_schedule: pct_final must be above pct_start={self.pct_start}, "
                f"got {self.pct_final}."
            )
        scales = {
            int(self.pct_start * self.transition_steps): self.div_factor,
            int(self.pct_final * self.transition_steps): 1 / self.div_factor,
            self.transition_steps: 1 / self.final_div_factor,
        }
        return piecewise_interpolate_schedule("linear", self.peak_value / self.div_factor, scales)


def _breakpoints(first: Scalar, scales: ScalesByStep | None) -> list[tuple[float, Scalar]]:
    """Returns ``(step, value)`` at step 0 and at each boundary, with the factors accumulated."""
    values = itertools.accumulate((scales or {}).values(), operator.mul, initial=first)
    return list(zip([0, *(scales or {})], values, strict=True))
