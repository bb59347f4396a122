"""Schedules from the arguments of the schedulers of PyTorch, torchtune and transformers.

Each is indexed by the number of times that the run has stepped the scheduler.
"""

import itertools
import re
from collections import Counter
from collections.abc import Callable, Mapping

from gradtx import schedules
from gradtx.base.aliases import Schedule
from gradtx.interop.importers import layouts
from gradtx.interop.importers.dialects.base import REQUIRED, Options, unsupported, with_defaults
from gradtx.interop.importers.run_file.settings import UnknownSchedule
from gradtx.interop.importers.torch_run import curves
from gradtx.interop.rules.schedules import cosine_cycles_schedule
from gradtx.rule.fields import as_count

_FRESH = {"last_epoch": -1, "last_batch_iteration": -1, "last_step": -1}
TORCH: dict[str, Options] = {
    "StepLR": {"step_size": REQUIRED, "gamma": 0.1},
    "MultiStepLR": {"milestones": REQUIRED, "gamma": 0.1},
    "ExponentialLR": {"gamma": REQUIRED},
    "ConstantLR": {"factor": 1 / 3, "total_iters": 5},
    "LinearLR": {"start_factor": 1 / 3, "end_factor": 1.0, "total_iters": 5},
    "PolynomialLR": {"total_iters": 5, "power": 1.0},
    "CosineAnnealingLR": {"T_max": REQUIRED, "eta_min": 0.0},
    "CosineAnnealingWarmRestarts": {"T_0": REQUIRED, "T_mult": 1, "eta_min": 0.0},
    "OneCycleLR": {
        "max_lr": REQUIRED,
        **dict.fromkeys(("total_steps", "epochs", "steps_per_epoch")),
        **{"pct_start": 0.3, "anneal_strategy": "cos", "three_phase": False},
        **{"cycle_momentum": True, "base_momentum": 0.85, "max_momentum": 0.95},
        **{"div_factor": 25.0, "final_div_factor": 1e4},
    },
}
_STEPS = {"num_warmup_steps": REQUIRED, "num_training_steps": None}
_WITH_WARMUP: dict[str, Options] = {
    "get_constant_schedule_with_warmup": {"num_warmup_steps": REQUIRED},
    "get_linear_schedule_with_warmup": _STEPS,
    "get_cosine_schedule_with_warmup": {**_STEPS, "num_cycles": 0.5},
}
_WARMUP_MODULES = r"(torchtune|transformers)(\.\w+)*"


def class_and_arguments(
    node: object, classes: Mapping[str, Options], modules: str
) -> tuple[str, Options]:
    """Looks a scheduler up in ``classes``, if its module matches ``modules``, and adds defaults."""
    found = layouts.class_node(node)
    kind = next((x for x in classes if found and x.lower() == found.name.lower()), None)
    if not (found and kind and re.fullmatch(modules, found.module)):
        name = found.node[found.key] if found else node
        raise UnknownSchedule(f"{name!r:.80} is none of {list(classes)}")
    given = dict(found.node.get("config") or {}) if found.is_envelope else found.arguments
    arguments = with_defaults(given, {**classes[kind], **_FRESH}, kind, ("optimizer", "verbose"))
    for key in (key for key in _FRESH if arguments.pop(key) != -1):
        raise unsupported(key, given[key], "To resume a run, use from_torch.")
    return kind, arguments


def initial_rate(options: Options) -> float:
    if options["lr"] is None:
        raise ValueError("the optimizer has no lr for it to change.")
    return float(options["lr"])


def of_torch(node: object, options: Options) -> tuple[Schedule, Schedule | None]:
    """Returns the rate and momentum schedules of a class in ``torch.optim.lr_scheduler``."""
    return of_torch_class(
        *class_and_arguments(node, TORCH, r"(torch\.optim\.lr_scheduler)?"), options
    )


def of_torch_class(
    kind: str, arguments: Options, options: Options
) -> tuple[Schedule, Schedule | None]:
    """Builds the state that the class has at the start of a run, and reads that."""
    state = {**arguments, "base_lrs": [initial_rate(options)]}
    group: Options = {}
    if kind == "MultiStepLR":
        state["milestones"] = Counter(milestones(arguments))
    if kind == "OneCycleLR":
        if arguments["cycle_momentum"] and not options.keys() & {"momentum", "betas"}:
            raise ValueError("the optimizer has no momentum to cycle. Set cycle_momentum to false.")
        state, group = _one_cycle_state(arguments)
    return curves.group_schedules(state, group, 0)


def milestones(arguments: Options) -> list[int]:
    if not isinstance(given := arguments["milestones"], list):
        raise TypeError(f"milestones must be a list, got {given!r}.")
    return [as_count(x, "milestones", at_least=0) for x in given]


def _one_cycle_state(given: Options) -> tuple[Options, Options]:
    total = given["total_steps"] or (given["epochs"] or 0) * (given["steps_per_epoch"] or 0)
    if not total:
        raise ValueError("OneCycleLR needs total_steps, or epochs and steps_per_epoch.")
    if given["anneal_strategy"] not in ("cos", "linear"):
        raise ValueError(
            f"anneal_strategy must be 'cos' or 'linear', got {given['anneal_strategy']!r}."
        )
    first, rise = given["max_lr"] / given["div_factor"], given["pct_start"] * total
    group = {**given, "initial_lr": first, "min_lr": first / given["final_div_factor"]}
    # Each corner has its step, and the keys of its rate and its momentum.
    corners = [(0, "initial_lr", "max_momentum"), (rise - 1, "max_lr", "base_momentum")]
    corners += [(2 * rise - 2, "initial_lr", "max_momentum")] * given["three_phase"]
    corners += [(total - 1, "min_lr", "max_momentum")]
    phases = [
        {"end_step": b[0], "start_lr": a[1], "end_lr": b[1]}
        | {"start_momentum": a[2], "end_momentum": b[2]}
        for a, b in itertools.pairwise(corners)
    ]
    return {
        **given,
        "_schedule_phases": phases,
        "_anneal_func_type": given["anneal_strategy"],
    }, group


def has_warmup(node: object) -> bool:
    """Returns whether a node names a function of torchtune or transformers, which count steps."""
    found = layouts.class_node(node)
    return bool(found and re.fullmatch(_WARMUP_MODULES, found.module))


def with_warmup(node: object, options: Options, total_steps: Callable[[], int] | None) -> Schedule:
    """Reads a ``get_*_schedule_with_warmup``. ``total_steps`` replaces ``num_training_steps``."""
    kind, given = class_and_arguments(node, _WITH_WARMUP, _WARMUP_MODULES)
    rate = initial_rate(options)
    warmup = as_count(given["num_warmup_steps"], "num_warmup_steps", at_least=0)
    after: Schedule = schedules.constant_schedule(rate)
    if "num_training_steps" in given:
        total = total_steps() if total_steps else given["num_training_steps"]
        steps = max(1, as_count(total, "num_training_steps") - warmup)
        if given.get("num_cycles", 0.5) != 0.5:
            raise UnknownSchedule(f"num_cycles is {given['num_cycles']}, and only 0.5 is supported")
        is_cosine = "cosine" in kind
        after = (
            cosine_cycles_schedule(rate, 0.0, steps, restarts=False)
            if is_cosine
            else schedules.linear_schedule(rate, 0.0, steps)
        )
    return schedules.join_schedules([schedules.linear_schedule(0.0, rate, warmup), after], [warmup])
