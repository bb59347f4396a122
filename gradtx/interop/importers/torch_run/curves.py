"""PyTorch's learning rate schedulers as gradtx schedules, indexed by the scheduler's step count."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from gradtx import schedules
from gradtx.base.aliases import Schedule
from gradtx.interop.importers.dialects.base import look_up_class
from gradtx.interop.rules.schedules import cosine_cycles_schedule

State = Mapping[str, Any]

_UNSUPPORTED = "ChainedScheduler", "CyclicLR", "MultiplicativeLR", "ReduceLROnPlateau", "SWALR"
USE_A_SCHEDULE = (
    "Write the multipliers of the initial rates as a function of the scheduler's count, with jnp, "
    'and pass scheduler={"class_name": "LambdaLR", "config": state_dict, "schedule": function}.'
)


def _multi_step(rate: float, state: State) -> Schedule:
    repeats = {int(step): int(n) for step, n in state["milestones"].items()}
    return schedules.piecewise_constant_schedule(
        rate, {k: state["gamma"] ** n for k, n in repeats.items()}
    )


def _exponential(rate: float, state: State) -> Schedule:
    steps = state.get("step_size", 1)
    if state["gamma"] == 0:
        return schedules.piecewise_constant_schedule(rate, {steps: 0})
    return schedules.exponential_decay(rate, steps, state["gamma"], staircase=True)


def _constant(rate: float, state: State) -> Schedule:
    levels = [schedules.constant_schedule(x) for x in (rate * state["factor"], rate)]
    return schedules.join_schedules(levels, [state["total_iters"]])


def _linear(rate: float, state: State) -> Schedule:
    return schedules.linear_schedule(
        rate * state["start_factor"], rate * state["end_factor"], state["total_iters"]
    )


# For each class: a key of its state that no later class in this table has, and a function that
# builds its schedule from the initial learning rate and the state.
_CLASSES: dict[str, tuple[str, Callable[[float, State], Schedule] | None]] = {
    "SequentialLR": ("_milestones", None),
    "OneCycleLR": ("_schedule_phases", None),
    "LambdaLR": ("lr_lambdas", None),
    "StepLR": ("step_size", _exponential),
    "MultiStepLR": ("milestones", _multi_step),
    "ConstantLR": ("factor", _constant),
    "LinearLR": ("start_factor", _linear),
    "PolynomialLR": (
        "power",
        lambda rate, state: schedules.polynomial_schedule(
            rate, 0, state["power"], state["total_iters"]
        ),
    ),
    "CosineAnnealingLR": (
        "T_max",
        lambda rate, state: cosine_cycles_schedule(
            rate, state["eta_min"], state["T_max"], restarts=False
        ),
    ),
    "CosineAnnealingWarmRestarts": (
        "T_0",
        lambda rate, state: cosine_cycles_schedule(
            rate, state["eta_min"], state["T_0"], state["T_mult"]
        ),
    ),
    "ExponentialLR": ("gamma", _exponential),
}


def resolve_class(name: object) -> str:
    name = name.rpartition(".")[2] if isinstance(name, str) else name
    return look_up_class(name, _CLASSES, _UNSUPPORTED, "PyTorch scheduler", USE_A_SCHEDULE)


def class_of(state: State) -> str | None:
    """Infers a scheduler's class from the keys of its state.

    The state of a ``SequentialLR`` does not name the classes of its parts.
    """
    # CyclicLR has a "gamma" and ReduceLROnPlateau has a "factor", which would match other classes.
    if "max_lrs" in state or "patience" in state:
        return None
    return next((name for name, (key, _) in _CLASSES.items() if key in state), None)


def group_schedules(state: State, group: State, position: int) -> tuple[Schedule, Schedule | None]:
    """Returns a group's learning rate schedule, and its momentum schedule or ``None``."""
    kind = class_of(state)
    if kind == "SequentialLR":
        if class_of(state["_schedulers"][0]) == kind:  # PyTorch starts it one step ahead.
            raise ValueError(
                "a SequentialLR that starts with another SequentialLR is not supported. "
                + USE_A_SCHEDULE
            )
        parts = [group_schedules(each, group, position) for each in state["_schedulers"]]
        if any(momentum for _, momentum in parts):
            raise ValueError(
                f"a momentum cycle inside SequentialLR is not supported. {USE_A_SCHEDULE}"
            )
        return schedules.join_schedules([rate for rate, _ in parts], state["_milestones"]), None
    if kind == "OneCycleLR":
        momentum = _one_cycle(state, group, "momentum") if state["cycle_momentum"] else None
        return _one_cycle(state, group, "lr"), momentum
    if not (kind and (curve := _CLASSES[kind][1])):
        raise ValueError(f"the scheduler's state does not say what its rates are. {USE_A_SCHEDULE}")
    return curve(float(state["base_lrs"][position]), state), None


def _one_cycle(state: State, group: State, quantity: str) -> Schedule:
    # Before PyTorch 2.3 the state held the method itself.
    anneal = state.get("_anneal_func_type") or state["anneal_func"].__name__
    phases = state["_schedule_phases"]
    ends = [max(phase["end_step"], 0) for phase in phases]
    parts: list[Schedule] = []
    for phase, (start, end) in zip(phases, itertools.pairwise([0, *ends]), strict=True):
        first, last = (float(group[phase[f"{x}_{quantity}"]]) for x in ("start", "end"))
        if anneal.endswith("cos") and end > start:
            cosine = schedules.warmup_stable_decay_schedule
            parts.append(cosine(first, first, 0, 0, end - start, last, decay_type="cosine"))
        else:
            parts.append(schedules.linear_schedule(first, last, end - start))
    return schedules.join_schedules(parts, ends[:-1])
