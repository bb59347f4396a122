"""The ``scheduler`` block of a DeepSpeed file. It steps after every step of the optimizer."""

from gradtx import schedules
from gradtx.base.aliases import Schedule
from gradtx.interop.importers.dialects.base import REQUIRED, Options, Surroundings
from gradtx.interop.importers.run_file import schedulers
from gradtx.interop.importers.run_file.settings import UnknownSchedule
from gradtx.interop.rules.schedules import deepspeed_schedule

_WARMUP = {"warmup_num_steps": 1000, "warmup_type": "log"}
_CLASSES: dict[str, Options] = {
    "WarmupLR": {**_WARMUP, "warmup_min_lr": 0.0, "warmup_max_lr": None},
    "WarmupDecayLR": {
        **_WARMUP,
        **{"total_num_steps": REQUIRED, "warmup_min_lr": 0.0, "warmup_max_lr": 0.001},
    },
    "WarmupCosineLR": {
        **_WARMUP,
        **{"total_num_steps": REQUIRED, "warmup_min_ratio": 0.0, "cos_min_ratio": 0.0001},
    },
    "OneCycle": {
        **{"cycle_min_lr": REQUIRED, "cycle_max_lr": REQUIRED, "decay_lr_rate": 0.0},
        **{"cycle_first_step_size": 2000, "cycle_second_step_size": None, "decay_step_size": 0},
        **{"cycle_first_stair_count": 0, "cycle_second_stair_count": None},
        **{"cycle_momentum": True, "cycle_min_mom": 0.8, "cycle_max_mom": 0.9},
        "decay_mom_rate": 0.0,
    },
}


def read(node: object, options: Options) -> Surroundings:
    kind, given = schedulers.class_and_arguments(node, {**_CLASSES, **schedulers.TORCH}, "")
    if kind == "OneCycle":
        return _one_cycle(given, given["cycle_momentum"] and "betas" in options)
    if kind in _CLASSES:
        return Surroundings(rate=_warmup(kind, given, schedulers.initial_rate(options)))
    rate, momentum = schedulers.of_torch_class(kind, given, options)
    return Surroundings(rate=rate, momentum=momentum)


def _warmup(kind: str, given: Options, rate: float) -> Schedule:
    if given["warmup_type"] not in ("log", "linear"):
        raise ValueError(f"warmup_type must be 'log' or 'linear', got {given['warmup_type']!r}.")
    total = given.get("total_num_steps")
    shape = max(2, given["warmup_num_steps"]), given["warmup_type"] == "log", total
    if kind == "WarmupCosineLR":
        low, end = rate * given["warmup_min_ratio"], rate * given["cos_min_ratio"]
        return deepspeed_schedule(low, rate, *shape, cosine_end_value=end)
    if given["warmup_max_lr"] is None and rate != 0.001:
        raise ValueError(
            "warmup_max_lr is missing. Its default was 0.001, and is now the optimizer's lr. "
            "Add it to the scheduler's params."
        )
    peak = rate if given["warmup_max_lr"] is None else given["warmup_max_lr"]
    return deepspeed_schedule(given["warmup_min_lr"], peak, *shape)


def _one_cycle(given: Options, cycles_momentum: bool) -> Surroundings:
    if given["cycle_first_stair_count"] or given["cycle_second_stair_count"]:
        raise ValueError(
            "not every DeepSpeed applies the stair counts. For a smooth cycle, set them to 0."
        )
    up, down = given["cycle_first_step_size"], given["cycle_second_step_size"]
    down, size = up if down is None else down, given["decay_step_size"]
    low, high = given["cycle_min_lr"], given["cycle_max_lr"]
    line = schedules.linear_schedule
    decay = schedules.inverse_time_schedule(low, given["decay_lr_rate"] / size if size else 0.0)
    rate = schedules.join_schedules(
        [line(low, high, up), line(high, low, down), decay], [up, up + down]
    )
    if not cycles_momentum:
        return Surroundings(rate=rate)
    if size and given["decay_mom_rate"]:
        raise UnknownSchedule("decay_mom_rate is not supported")
    # The first step has the lowest momentum, and every step has the second beta 0.99.
    low, high = given["cycle_min_mom"], given["cycle_max_mom"]
    first, falling = schedules.constant_schedule(low), line(high - (high - low) / up, low, up - 1)
    rising = line(low, high, down) if down else schedules.constant_schedule(high)
    momentum = schedules.join_schedules([first, falling, rising], [1, up])
    return Surroundings(rate=rate, momentum=momentum, b2=0.99)
