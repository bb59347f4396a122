"""Keras's learning rate schedules."""

import math
from collections.abc import Mapping
from typing import Any

from gradtx import schedules
from gradtx.config import registry
from gradtx.config.dialects.base import REQUIRED, Options, opened, unsupported, with_defaults

_DECAY = {"initial_learning_rate": REQUIRED, "decay_steps": REQUIRED}
_DEFAULTS: dict[str, Options] = {
    "ExponentialDecay": {**_DECAY, "decay_rate": REQUIRED, "staircase": False},
    "InverseTimeDecay": {**_DECAY, "decay_rate": REQUIRED, "staircase": False},
    "PolynomialDecay": {**_DECAY, "end_learning_rate": 1e-4, "power": 1.0, "cycle": False},
    "CosineDecay": {**_DECAY, "alpha": 0.0, "warmup_target": None, "warmup_steps": 0},
    "PiecewiseConstantDecay": {"boundaries": REQUIRED, "values": REQUIRED},
}


def read(rate: Any) -> Any:
    if not isinstance(rate, Mapping):
        return rate
    name, given = opened(rate)
    kind = registry.look_up(name, _DEFAULTS, "unknown or unsupported schedule")
    c = with_defaults(given, _DEFAULTS[kind], kind, inert=["name"])
    if kind == "PiecewiseConstantDecay":
        lists = isinstance(c["values"], list) and isinstance(c["boundaries"], list)
        if not lists or len(c["values"]) != len(c["boundaries"]) + 1:
            raise ValueError(f"{kind} needs a list of values, and one fewer boundaries.")
        # In Keras a boundary belongs to the earlier value.
        starts = [math.floor(boundary) + 1 for boundary in c["boundaries"]]
        return schedules.join_schedules([*map(schedules.constant_schedule, c["values"])], starts)
    first, steps = c["initial_learning_rate"], c["decay_steps"]
    if not steps > 0:
        raise ValueError(f"{kind}: decay_steps must be above 0, got {steps}.")
    if kind == "ExponentialDecay":
        if c["decay_rate"] == 0:
            raise unsupported("decay_rate", 0, "Use PiecewiseConstantDecay.")
        return schedules.exponential_decay(first, steps, c["decay_rate"], staircase=c["staircase"])
    if kind == "InverseTimeDecay":
        return schedules.inverse_time_schedule(
            first, c["decay_rate"], transition_steps=steps, staircase=c["staircase"]
        )
    if kind == "PolynomialDecay":
        if c["cycle"]:
            raise unsupported("cycle", True, "Build the cycles with join_schedules.")
        return schedules.polynomial_schedule(first, c["end_learning_rate"], c["power"], steps)
    peak, warmup = c["warmup_target"], c["warmup_steps"]
    if peak is None:
        return schedules.cosine_decay_schedule(first, steps, c["alpha"])
    return schedules.warmup_cosine_decay_schedule(
        first, peak, warmup, warmup + steps, c["alpha"] * peak
    )


def write(rate: Any) -> Any:
    """The nearest of Keras's schedules, or the rate itself if there is none."""
    if isinstance(rate, schedules.linear_schedule | schedules.piecewise_constant_schedule):
        rate = rate.parts()
    kind, c = _nearest(rate)
    if kind is None:
        return rate
    config = {key: c.get(key, default) for key, default in _DEFAULTS[kind].items()}
    module = "keras.optimizers.schedules"
    return {"module": module, "class_name": kind, "config": config, "registered_name": None}


def _nearest(rate: Any) -> tuple[str | None, Options]:
    if isinstance(rate, schedules.join_schedules):
        if not all(isinstance(x, schedules.constant_schedule) for x in rate.schedules):
            return None, {}
        boundaries = [start - 1 for start in rate.boundaries]
        return "PiecewiseConstantDecay", {"boundaries": boundaries, "values": [*rate.levels()]}
    kinds = {
        schedules.exponential_decay: "ExponentialDecay",
        schedules.inverse_time_schedule: "InverseTimeDecay",
        schedules.polynomial_schedule: "PolynomialDecay",
        schedules.cosine_decay_schedule: "CosineDecay",
        schedules.warmup_cosine_decay_schedule: "CosineDecay",
    }
    if type(rate) not in kinds:
        return None, {}
    c = dict(vars(rate), initial_learning_rate=rate.init_value)
    c.update(
        end_learning_rate=c.get("end_value"),
        decay_steps=c.get("decay_steps", c.get("transition_steps")),
    )
    if isinstance(rate, schedules.warmup_cosine_decay_schedule):
        c["decay_steps"] -= rate.warmup_steps
        c.update(
            warmup_target=rate.peak_value,
            alpha=rate.peak_value and rate.end_value / rate.peak_value,
        )
    return kinds[type(rate)], c
