"""mmengine's ``param_scheduler``: a list of schedulers, each of which acts on the current rate.

From ``begin`` to ``end``, in epochs or in batches, each one multiplies the distance of the rate
from a floor, which is 0 except in the cosine and polynomial classes. Two classes set the rate
instead, and so may follow only a warm-up.
"""

import itertools
import math
from collections import Counter
from collections.abc import Callable, Mapping
from typing import Any, NamedTuple

from gradtx import schedules
from gradtx.base.aliases import Schedule
from gradtx.config.validation import parse_scalar
from gradtx.interop.importers.dialects.base import REQUIRED, Options
from gradtx.interop.importers.run_file.schedulers import (
    class_and_arguments,
    milestones,
    of_torch_class,
)
from gradtx.interop.importers.run_file.settings import UnknownSchedule
from gradtx.interop.importers.torch_run import curves
from gradtx.interop.rules.schedules import (
    cosine_cycles_schedule,
    rescaled_schedule,
    windowed_schedule,
)
from gradtx.rule.fields import as_count

_WINDOW = {"begin": 0, "end": None, "by_epoch": True, "convert_to_iter_based": False}
_FLOOR = {"eta_min": None, "eta_min_ratio": None}
_CLASSES: dict[str, Options] = {
    "StepLR": {**_WINDOW, "step_size": REQUIRED, "gamma": 0.1},
    "MultiStepLR": {**_WINDOW, "milestones": REQUIRED, "gamma": 0.1},
    "ExponentialLR": {**_WINDOW, "gamma": REQUIRED},
    "ConstantLR": {**_WINDOW, "factor": 1 / 3},
    "LinearLR": {**_WINDOW, "start_factor": 1 / 3, "end_factor": 1.0},
    "PolyLR": {**_WINDOW, "eta_min": 0.0, "power": 1.0},
    "CosineAnnealingLR": {**_WINDOW, **_FLOOR, "T_max": None},
    "CosineRestartLR": {**_WINDOW, **_FLOOR, "periods": REQUIRED, "restart_weights": [1]},
    "OneCycleLR": {
        **{**_WINDOW, "eta_max": 0.0, "total_steps": None, "three_phase": False},
        **{"pct_start": 0.3, "anneal_strategy": "cos", "div_factor": 25.0, "final_div_factor": 1e4},
    },
}
_SETS_THE_RATE = "CosineRestartLR", "OneCycleLR"


class _Window(NamedTuple):
    """One scheduler. ``begin`` and ``end`` are in its own counts, of ``unit`` batches each.

    The other times are in batches. ``turn`` is where a cosine passes ``T_max``, and climbs again.
    """

    kind: str
    multiplier: Schedule
    floor: float
    begin: int
    end: int | None
    unit: int
    first_change: float
    last_change: float
    turn: float = math.inf
    ends_at_one: bool = False


def read(
    nodes: object,
    rate: float,
    train_cfg: Mapping[str, Any],
    batches: int,
    steps_per_epoch: Callable[[], int],
) -> Schedule:
    """Returns the rate at each optimizer step, which comes after ``batches`` batches."""
    given = [x for x in nodes if x] if isinstance(nodes, list) else [nodes]
    windows = [_window(x, rate, train_cfg, lambda: steps_per_epoch() * batches) for x in given]
    windows.sort(key=lambda x: x.first_change)
    schedule: Schedule = schedules.constant_schedule(rate)
    for n, each in enumerate(windows):
        for earlier in windows[:n]:
            _check_closed_form(earlier, each)
        schedule = windowed_schedule(
            schedule, each.multiplier, each.floor, each.begin, each.end, each.unit, batches
        )
    return schedule


def _window(
    node: object, rate: float, train_cfg: Mapping[str, Any], batches_per_epoch: Callable[[], int]
) -> _Window:
    kind, given = class_and_arguments(node, _CLASSES, r"(mmengine(\.\w+)*)?")
    by_epoch = given["by_epoch"]
    has_no_epochs = train_cfg.get("by_epoch") is False or "IterBased" in str(train_cfg.get("type"))
    if by_epoch and has_no_epochs:
        raise ValueError(
            f"{kind} counts epochs, and train_cfg has none. Did it mean by_epoch=False?"
        )
    unit, stretch = batches_per_epoch() if by_epoch else 1, 1
    if given["convert_to_iter_based"]:
        if not by_epoch:
            raise ValueError("convert_to_iter_based needs by_epoch=True, as it does in mmengine.")
        unit, stretch = 1, unit
    run_length = parse_scalar(train_cfg.get("max_epochs" if by_epoch else "max_iters"), "train_cfg")
    begin, end = int(given["begin"] * stretch), given["end"] or run_length
    end = None if end is None else as_count(max(int(end * stretch), 0), "end", at_least=0)
    period = (given.get("T_max") or given.get("total_steps") or 0) * stretch
    if kind == "CosineRestartLR":
        periods = [as_count(x, "periods") * stretch for x in given["periods"]]
        end = min(end or begin + sum(periods), begin + sum(periods))
    if end is None and not period and kind not in ("StepLR", "MultiStepLR", "ExponentialLR"):
        raise ValueError(f"{kind} needs its end, which neither it nor train_cfg gives. Add it.")
    length = (end or 0) - begin
    first, last = 1, math.inf if end is None else length - 1
    state = dict(given)
    floor = (
        rate * given["eta_min_ratio"] if given.get("eta_min_ratio") else given.get("eta_min") or 0.0
    )
    if kind in _SETS_THE_RATE:
        if kind == "OneCycleLR":
            arguments = {"max_lr": given["eta_max"], "total_steps": period or length}
            arguments = {**given, **arguments, "cycle_momentum": False}
            curve = of_torch_class(kind, arguments, {"lr": rate})[0]
        else:
            curve = _restarts(rate, floor, periods, given["restart_weights"])
        if not rate:
            raise ValueError(f"{kind} needs an optimizer whose lr is above 0.")
        times = begin * unit, (begin + last) * unit
        return _Window(kind, rescaled_schedule(curve, 1 / rate), 0.0, begin, end, unit, *times)
    if kind == "StepLR":
        first = state["step_size"] = given["step_size"] * stretch
    elif kind == "MultiStepLR":
        state["milestones"] = Counter(x * stretch for x in milestones(given))
        first, last = min(state["milestones"], default=0), max(state["milestones"], default=0)
    elif kind == "CosineAnnealingLR":
        state |= {"T_max": period or length, "eta_min": 0.0}
    elif kind != "ExponentialLR":
        state["total_iters"], first = max(length - 1, 1), int(kind == "PolyLR")
    multiplier, _ = curves.group_schedules({**state, "base_lrs": [1.0]}, {}, 0)
    return _Window(
        *(kind, multiplier, floor, begin, end, unit, (begin + first) * unit, (begin + last) * unit),
        turn=(begin + period) * unit if 0 < period < last else math.inf,
        ends_at_one=length > 1 and (kind == "ConstantLR" or given.get("end_factor") == 1),
    )


def _restarts(rate: float, floor: float, periods: list[int], weights: list[float]) -> Schedule:
    if len(periods) != len(weights):
        raise ValueError("periods and restart_weights must have the same length.")
    cycles = [
        cosine_cycles_schedule(rate * x, floor, n) for x, n in zip(weights, periods, strict=True)
    ]
    return schedules.join_schedules(cycles, list(itertools.accumulate(periods[:-1])))


def _check_closed_form(earlier: _Window, later: _Window) -> None:
    """Refuses a pair whose result depends on the order of their many small changes."""
    overlap = earlier.last_change >= later.first_change
    # A cosine climbs back to the optimizer's own rate, whatever the other has made of it.
    climbs = any(
        a.turn < math.inf
        and b.first_change <= a.last_change
        and not (b.ends_at_one and b.last_change <= a.turn)
        for a, b in ((earlier, later), (later, earlier))
    )
    resets = later.kind in _SETS_THE_RATE and (overlap or not earlier.ends_at_one)
    if (
        climbs
        or resets
        or earlier.kind in _SETS_THE_RATE
        or (overlap and (earlier.floor or later.floor))
    ):
        raise UnknownSchedule(f"its {earlier.kind} and {later.kind} together have no closed form")
