"""Comparing two optimizers stage by stage, to tell whether they compute the same updates."""

import dataclasses
import itertools
import math
from typing import Any

from gradtx.combinators.accumulate import MultiSteps
from gradtx.core.transformation import Transform, pipeline_of, stages_of
from gradtx.rule.value import Value, arguments_of
from gradtx.schedules import (
    constant_schedule,
    inverse_time_schedule,
    linear_schedule,
    piecewise_constant_schedule,
)
from gradtx.transforms.scale import scale_by_learning_rate, scale_by_schedule


class Outline:
    """An optimizer as a flat list of its stages, in a normal form.

    Stages with no effect on dense gradients are left out, and equivalent ways of writing the
    learning rate are unified.

    Attributes:
        is_lazy: Whether any stage is inside ``lazy``.
        skipping: The names of the stages that take another step because they are.
    """

    def __init__(self, tx: Transform) -> None:
        self.stages: list[Any] = []
        for stage in stages_of(tx):
            self._add(stage.value)
        marked = [x for x in pipeline_of(tx).walk() if x.is_lazy]
        self.is_lazy = bool(marked)
        self.skipping = [
            x.value.stage_name for x in marked if not (x.rests or _does_nothing(x.value))
        ]

    def find(self, *kinds: str) -> Any:
        """Returns the first stage whose class has one of these names, or ``None``."""
        return next((x for x in self.stages if type(x).__name__ in kinds), None)

    def get(self, kind: str, field: str, default: Any = None) -> Any:
        return getattr(self.find(kind), field, default)

    def comes_before(self, kind: str, other: object) -> bool:
        first = self.find(kind)
        return None not in (first, other) and self.stages.index(first) < self.stages.index(other)

    @property
    def learning_rate(self) -> Any:
        rate = self.get("scale_by_learning_rate", "learning_rate")
        rate = self.get("ftrl", "learning_rate") if rate is None else rate
        if rate is None:
            raise ValueError("this chain has no learning rate. End it with scale_by_learning_rate.")
        return rate

    def rate_and_decay(self) -> tuple[Any, Any]:
        """Splits the learning rate into the two numbers of ``rate / (1 + step * decay)``.

        Some frameworks have no other schedule.
        """
        rate = self.learning_rate
        if isinstance(rate, inverse_time_schedule):
            return rate.init_value, rate.decay_rate
        return rate, 0.0

    def difference(self, theirs: "Outline") -> str | None:
        """Describes the first difference from ``theirs``, or returns ``None`` if there is none.

        ``global_step`` is ignored, since it matters only after a gradient of ``None``.
        """
        our_names, their_names = ([x.stage_name for x in each.stages] for each in (self, theirs))
        if our_names != their_names:
            first_mismatch = next(
                x for x in itertools.zip_longest(our_names, their_names) if x[0] != x[1]
            )
            return (
                f"the stages are {our_names} here, and {their_names} there, "
                f"so {first_mismatch[0] or first_mismatch[1]} does not fit."
            )
        for ours, other in zip(self.stages, theirs.stages, strict=True):
            for field in arguments_of(ours):
                here, there = getattr(ours, field.name), getattr(other, field.name)
                if field.name not in ("global_step", "opt") and not _same(here, there):
                    return f"{ours.stage_name} has {field.name}={here!r} here, and {there!r} there."
        if self.skipping != theirs.skipping:
            return (
                f"the lazy stages are {self.skipping} here, and {theirs.skipping} there. Add or "
                "remove lazy to match."
            )
        return None

    def _add(self, stage: Any) -> None:
        if _does_nothing(stage):
            return
        if isinstance(getattr(stage, "learning_rate", None), constant_schedule):
            stage = dataclasses.replace(stage, learning_rate=stage.learning_rate.value)
        if isinstance(stage, scale_by_learning_rate) and stage.learning_rate is not None:
            stage = self._merge_preceding_decay(stage)
        self.stages.append(stage)
        if isinstance(stage, MultiSteps):
            for inner in stages_of(stage.wrapped):
                self._add(inner.value)
            self.stages.append(_EndOfMultiSteps())

    def _merge_preceding_decay(self, stage: Any) -> Any:
        """Folds an inverse-time decay in the previous stage into this learning rate stage."""
        last, rate = next(reversed(self.stages), None), stage.learning_rate
        decay: Any = last.step_size_fn if isinstance(last, scale_by_schedule) else None
        if isinstance(rate, float) and isinstance(decay, inverse_time_schedule):
            self.stages.pop()
            rate = dataclasses.replace(decay, init_value=rate * decay.init_value)
        if isinstance(rate, inverse_time_schedule) and rate.decay_rate == 0:
            rate = rate.init_value
        return dataclasses.replace(stage, learning_rate=rate)


class _EndOfMultiSteps(Value):
    stage_name = "the end of multi_steps"


def _does_nothing(stage: Any) -> bool:
    kind = type(stage).__name__
    neutral = {
        "scale": ("step_size", 1),
        "add_decayed_weights": ("weight_decay", 0),
        "decoupled_decay": ("weight_decay", 0),
        "scale_by_inverse_time": ("decay_rate", 0),
    }
    if kind in neutral:
        return getattr(stage, neutral[kind][0]) == neutral[kind][1]
    if kind == "trace":
        return stage.decay == 0 and not stage.dampening
    return kind in ("identity", "densify")


def _same(here: object, there: object) -> bool:
    if isinstance(here, linear_schedule | piecewise_constant_schedule):
        here = here.parts()
    if isinstance(here, Value) and type(here) is type(there):
        return all(_same(getattr(here, x.name), getattr(there, x.name)) for x in arguments_of(here))
    if isinstance(here, tuple) and isinstance(there, tuple):
        return len(here) == len(there) and all(map(_same, here, there))
    if isinstance(here, float) and isinstance(there, float):
        return math.isclose(here, there, rel_tol=1e-15)
    return here == there or (here, there) == (0, None)
