"""The rate and the momentum that a PyTorch scheduler gives one group, by its own count."""

import itertools
from collections.abc import Callable, Mapping
from typing import Any

from gradtx import schedules
from gradtx.config.dialects.base import named_class
from gradtx.schedules.cycles import cosine_cycles_schedule

State = Mapping[str, Any]

_UNSUPPORTED = "ChainedScheduler", "CyclicLR", "MultiplicativeLR", "ReduceLROnPlateau", "SWALR"
AS_A_SCHEDULE = (
    "Write the multipliers of the initial rates as a function of the scheduler's count, with jnp, "
    'and pass scheduler={"class_name": "LambdaLR", "config": state_dict, "schedule": function}.'
)


def _multi_step(rate: float, c: State) -> Any:
    repeats = {int(step): int(n) for step, n in c["milestones"].items()}
    return schedules.piecewise_constant_schedule(
        rate, {k: c["gamma"] ** n for k, n in repeats.items()}
    )


def _exponential(rate: float, c: State) -> Any:
    steps = c.get("step_size", 1)
    if c["gamma"] == 0:
        return schedules.piecewise_constant_schedule(rate, {steps: 0})
    return schedules.exponential_decay(rate, steps, c["gamma"], staircase=True)


def _constant(rate: float, c: State) -> Any:
    levels = [schedules.constant_schedule(x) for x in (rate * c["factor"], rate)]
    return schedules.join_schedules(levels, [c["total_iters"]])


def _linear(rate: float, c: State) -> Any:
    return schedules.linear_schedule(
        rate * c["start_factor"], rate * c["end_factor"], c["total_iters"]
    )


# For each class, a key that no later one has, and its curve from the initial rate and the state.
_CLASSES: dict[str, tuple[str, Callable[[float, State], Any] | None]] = {
    "SequentialLR": ("_milestones", None),
    "OneCycleLR": ("_schedule_phases", None),
    "LambdaLR": ("lr_lambdas", None),
    "StepLR": ("step_size", _exponential),
    "MultiStepLR": ("milestones", _multi_step),
    "ConstantLR": ("factor", _constant),
    "LinearLR": ("start_factor", _linear),
    "PolynomialLR": (
        "power",
        lambda rate, c: schedules.polynomial_schedule(rate, 0, c["power"], c["total_iters"]),
    ),
    "CosineAnnealingLR": (
        "T_max",
        lambda rate, c: cosine_cycles_schedule(rate, c["eta_min"], c["T_max"], restarts=False),
    ),
    "CosineAnnealingWarmRestarts": (
        "T_0",
        lambda rate, c: cosine_cycles_schedule(rate, c["eta_min"], c["T_0"], c["T_mult"]),
    ),
    "ExponentialLR": ("gamma", _exponential),
}


def class_named(name: Any) -> str:
    name = name.rpartition(".")[2] if isinstance(name, str) else name
    return named_class(name, _CLASSES, _UNSUPPORTED, "PyTorch scheduler", AS_A_SCHEDULE)


def class_of(state: State) -> str | None:
    """From its keys, since the state of a ``SequentialLR`` does not name its parts."""
    if "max_lrs" in state or "patience" in state:  # CyclicLR has a gamma, and a plateau a factor.
        return None
    return next((name for name, (key, _) in _CLASSES.items() if key in state), None)


def curves(state: State, group: State, position: int) -> tuple[Any, Any]:
    """The group's rate, and its momentum or ``None``."""
    kind = class_of(state)
    if kind == "SequentialLR":
        if class_of(state["_schedulers"][0]) == kind:  # PyTorch starts it a step ahead.
            raise ValueError(
                f"a SequentialLR that starts with one is not supported. {AS_A_SCHEDULE}"
            )
        parts = [curves(each, group, position) for each in state["_schedulers"]]
        if any(momentum for _, momentum in parts):
            raise ValueError(
                f"a momentum cycle inside SequentialLR is not supported. {AS_A_SCHEDULE}"
            )
        return schedules.join_schedules([rate for rate, _ in parts], state["_milestones"]), None
    if kind == "OneCycleLR":
        momentum = _one_cycle(state, group, "momentum") if state["cycle_momentum"] else None
        return _one_cycle(state, group, "lr"), momentum
    if not (kind and (curve := _CLASSES[kind][1])):
        raise ValueError(f"the scheduler's state does not say what its rates are. {AS_A_SCHEDULE}")
    return curve(float(state["base_lrs"][position]), state), None


def _one_cycle(state: State, group: State, what: str) -> Any:
    # Before PyTorch 2.3 the state held the method itself.
    shape = state.get("_anneal_func_type") or state["anneal_func"].__name__
    phases = state["_schedule_phases"]
    ends = [max(phase["end_step"], 0) for phase in phases]
    parts: list[Any] = []
    for phase, (start, end) in zip(phases, itertools.pairwise([0, *ends]), strict=True):
        first, last = (float(group[phase[f"{x}_{what}"]]) for x in ("start", "end"))
        if shape.endswith("cos") and end > start:
            cosine = schedules.warmup_stable_decay_schedule
            parts.append(cosine(first, first, 0, 0, end - start, last, decay_type="cosine"))
        else:
            parts.append(schedules.linear_schedule(first, last, end - start))
    return schedules.join_schedules(parts, ends[:-1])
