"""Schedules that change course at given steps."""

import itertools
import operator
from collections.abc import Iterable, Iterator, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.spec import fields
from gradtx.core.spec.fields import checked, hyperparameter, level, one_of, steps
from gradtx.schedules.base import Composite, Curve
from gradtx.schedules.smooth import constant_schedule, half_cosine
from gradtx.selectors import FrozenMap

_as_step = fields.check_of(steps(at_least=0))
_as_scale = fields.check_of(fields.non_negative())


def as_tuple(value: Any, what: str) -> tuple[Any, ...]:
    if isinstance(value, str | Mapping) or not isinstance(value, Iterable):
        raise TypeError(f"{what} must be a list, got {value!r}.")
    return tuple(value)


def _schedules(value: Any, what: str) -> tuple[Any, ...]:
    given = enumerate(as_tuple(value, what))
    return tuple(fields.as_function(each, f"{what}[{n}]") for n, each in given)


def _boundaries(value: Any, what: str) -> tuple[Any, ...]:
    given = tuple(_as_step(each, what) for each in as_tuple(value, what))
    known = [each for each in given if isinstance(each, int | float)]
    if known != sorted(known):
        raise ValueError(f"{what} must rise, since each is counted from step 0, got {known}.")
    return given


def _scales(value: Any, what: str) -> FrozenMap | None:
    if value is None:
        return None
    if not isinstance(value, Mapping):
        raise TypeError(f"{what} must be a dict from steps to factors, got {value!r}.")
    scales = {
        _as_step(k, f"a step of {what}"): _as_scale(x, f"{what}[{k}]") for k, x in value.items()
    }
    return FrozenMap(dict(sorted(scales.items())))


class join_schedules(Curve):
    """Each schedule in turn. The next one starts at each boundary, from its own step 0.

    >>> print(join_schedules([constant_schedule(1.0), constant_schedule(0.5)], [2])(2))
    0.5
    """

    schedules: Sequence[Any] = checked(_schedules)
    boundaries: Sequence[Any] = checked(_boundaries)

    def __post_init__(self) -> None:
        super().__post_init__()
        # As in optax, the last schedule may be given an end, which it runs past.
        if not self.schedules or len(self.schedules) - len(self.boundaries) not in (0, 1):
            raise ValueError(
                f"join_schedules got {len(self.schedules)} schedules and {len(self.boundaries)} "
                "boundaries. Give one boundary between each two schedules."
            )

    def __call__(self, count: Any) -> Array:
        # The count keeps its dtype, since a function of the user's may index with it.
        count = jnp.asarray(count)
        value = jnp.asarray(self.schedules[0](count), float)
        for start, schedule in zip(self.boundaries, self.schedules[1:], strict=False):
            now = count if isinstance(start, int) else count.astype(float)
            later = jnp.asarray(schedule(jnp.maximum(now - start, 0)), float)
            value = jnp.where(now < start, value, later)
        return value

    def levels(self) -> Iterator[Any]:
        return (x for each in self.schedules if isinstance(each, Curve) for x in each.levels())


class piecewise_constant_schedule(Composite):
    """``init_value``, multiplied by each factor of ``{step: factor}`` from that step on.

    >>> schedule = piecewise_constant_schedule(1.0, {5: 0.5, 10: 0.5})
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [1.0, 0.5, 0.25]
    """

    init_value: Scalar = level()
    boundaries_and_scales: Mapping[Any, Any] | None = checked(
        _scales, default=None, numeric_keys=True
    )

    def parts(self) -> Curve:
        starts, values = zip(*_corners(self.init_value, self.boundaries_and_scales), strict=True)
        return join_schedules([constant_schedule(value) for value in values], starts[1:])


class piecewise_interpolate_schedule(Curve):
    """Moves between the values that ``piecewise_constant_schedule`` takes at its boundaries.

    ``interpolate_type`` is ``"linear"`` or ``"cosine"``. It holds the last value.

    >>> schedule = piecewise_interpolate_schedule("linear", 1.0, {10: 0.5})
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [1.0, 0.75, 0.5]
    """

    interpolate_type: str = one_of("linear", "cosine")
    init_value: Scalar = level()
    boundaries_and_scales: Mapping[Any, Any] | None = checked(
        _scales, default=None, numeric_keys=True
    )

    def at(self, count: Array) -> Any:
        value: Any = self.init_value
        corners = _corners(self.init_value, self.boundaries_and_scales)
        for (start, old), (end, new) in itertools.pairwise(corners):
            progress = jnp.where(count < end, (count - start) / max(end - start, 1), 1)
            left = 1 - progress if self.interpolate_type == "linear" else half_cosine(progress)
            value = jnp.where(count < start, value, old * left + new * (1 - left))
        return value


class cosine_onecycle_schedule(Composite):
    """One cycle (Smith and Topin, 2019), along cosines.

    It rises from ``peak_value / div_factor`` to the peak in the share ``pct_start`` of the steps,
    and falls to ``peak_value / (div_factor * final_div_factor)``.

    >>> schedule = cosine_onecycle_schedule(10, 1.0, 0.5)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [0.04, 1.0, 0.0]
    """

    transition_steps: Any = steps(above=0)
    peak_value: Scalar = level()
    pct_start: Any = hyperparameter(0.3, at_least=0, below=1)
    div_factor: Scalar = hyperparameter(25.0, above=0)
    final_div_factor: Scalar = hyperparameter(1e4, above=0)

    def parts(self) -> Curve:
        scales = {
            int(self.pct_start * self.transition_steps): self.div_factor,
            int(self.transition_steps): 1 / (self.div_factor * self.final_div_factor),
        }
        return piecewise_interpolate_schedule("cosine", self.peak_value / self.div_factor, scales)


class linear_onecycle_schedule(Composite):
    """One cycle (Smith and Topin, 2019), along lines.

    It rises from ``peak_value / div_factor`` to the peak at the share ``pct_start`` of the steps,
    is back at ``pct_final``, and ends ``final_div_factor`` times lower.

    >>> schedule = linear_onecycle_schedule(10, 1.0, 0.5)
    >>> [round(float(schedule(step)), 3) for step in (0, 5, 10)]
    [0.04, 1.0, 0.0]
    """

    transition_steps: Any = steps(above=0)
    peak_value: Scalar = level()
    pct_start: Any = hyperparameter(0.3, at_least=0, below=1)
    pct_final: Any = hyperparameter(0.85, above=0, at_most=1)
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


def _corners(first: Any, scales: Mapping[Any, Any] | None) -> list[tuple[Any, Any]]:
    values = itertools.accumulate((scales or {}).values(), operator.mul, initial=first)
    return list(zip([0, *(scales or {})], values, strict=True))
