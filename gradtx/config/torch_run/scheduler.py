"""Aligning a PyTorch scheduler's step count with the optimizer's.

As in PyTorch, an epoch here is one call of ``scheduler.step()``, which may be one batch or many.
"""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.aliases import Schedule
from gradtx.config.torch_run import curves
from gradtx.config.torch_run.curves import USE_A_SCHEDULE, State
from gradtx.config.validation import check_keys
from gradtx.core.spec.fields import as_count, as_function
from gradtx.schedules.cycles import rescaled_schedule

_STEPS_PER_EPOCH_ADVICE = (
    'Add "steps_per_epoch" to the scheduler\'s dict: the number of optimizer steps for each call '
    "of scheduler.step(), which is 1 if you call it after every batch."
)
_MAX_SEARCHED_STEPS = 2**20


def convert_scheduler(
    scheduler: Any, groups: Sequence[State], steps: int | None
) -> tuple[list[dict[str, Any]], int]:
    """Returns each group's ``lr`` and ``momentum`` schedules, and the step to resume from.

    ``steps`` is the optimizer's step count, or ``None`` if the optimizer saves none.
    """
    if callable(scheduler):
        epoch = _infer_epoch(scheduler, groups[0]) if steps is None else steps
        scheduler = {"config": {"last_epoch": epoch}, "schedule": scheduler, "steps_per_epoch": 1}
        scheduler["class_name"] = "LambdaLR"
    state, multiplier = _state_and_multiplier(scheduler)
    if len(state.get("base_lrs", groups)) != len(groups):
        raise ValueError(
            f"the scheduler has rates for {len(state['base_lrs'])} groups, and the optimizer has "
            f"{len(groups)}. Pass states that were saved by the same run."
        )
    epoch = int(state["last_epoch"])
    steps_per_epoch = _steps_per_epoch(scheduler.get("steps_per_epoch"), epoch, steps)
    new = []
    rate: Schedule
    momentum: Schedule | None
    for position, group in enumerate(groups):
        if multiplier:
            rate, momentum = rescaled_schedule(multiplier, _initial_rate(group)), None
            _warn_of_momentum_cycle(group, position)
        else:
            rate, momentum = curves.group_schedules(state, group, position)
        _check_rate(rate, epoch, group, position)
        if steps_per_epoch > 1:
            rate = rescaled_schedule(rate, 1.0, steps_per_epoch)
            momentum = momentum and rescaled_schedule(momentum, 1.0, steps_per_epoch)
        new.append({"lr": rate, "momentum": momentum})
    # Only the optimizer's count gives the position within an epoch.
    return (
        new,
        steps
        if steps is not None and steps // steps_per_epoch == epoch
        else epoch * steps_per_epoch,
    )


def _state_and_multiplier(scheduler: object) -> tuple[State, Schedule | None]:
    if not (isinstance(scheduler, Mapping) and isinstance(scheduler.get("config"), Mapping)):
        raise TypeError(
            'it must be {"class_name": ..., "config": scheduler.state_dict()}, or a schedule of '
            f"multipliers, got {scheduler!r:.80}."
        )
    check_keys(
        scheduler, ["class_name", "config", "schedule", "steps_per_epoch"], "", ["class_name"]
    )
    state, multiplier = scheduler["config"], scheduler.get("schedule")
    kind = None if multiplier is not None else curves.resolve_class(scheduler["class_name"])
    if "last_epoch" not in state and state.get("_schedulers"):
        # A ChainedScheduler has no count, but all of its parts step together.
        state = {**state, "last_epoch": state["_schedulers"][0]["last_epoch"]}
    if "last_epoch" not in state:
        raise ValueError(f"'config' must be scheduler.state_dict(), got the keys {list(state)}.")
    if multiplier is not None:
        return state, as_function(multiplier, "schedule")
    if kind != (found := curves.class_of(state)):
        raise ValueError(f"this is the state of {found or 'another class'}, and not of {kind}.")
    if isinstance(state.get("T_cur"), float):
        raise ValueError(
            "it was stepped with fractions of an epoch, which its state does not keep. Write the "
            "multipliers as a function of the optimizer's step, and pass that as scheduler."
        )
    return state, None


def _steps_per_epoch(given: object, epoch: int, steps: int | None) -> int:
    if given is not None:
        return as_count(given, "steps_per_epoch")
    if steps is not None and steps > epoch + 1:
        raise ValueError(
            f"the scheduler has taken {epoch} steps, but the optimizer {steps}. "
            + _STEPS_PER_EPOCH_ADVICE
        )
    if not steps:
        warnings.warn(
            "from_torch: the optimizer has no step count to compare with the scheduler's, so the "
            f"scheduler is assumed to step after every batch. {_STEPS_PER_EPOCH_ADVICE}",
            stacklevel=4,
        )
    return 1


def _warn_of_momentum_cycle(group: State, position: int) -> None:
    if "max_momentum" in group:
        warnings.warn(
            f"from_torch: the scheduler cycles the momentum of group {position}, and a schedule of "
            "multipliers does not. The momentum stays at the saved value, unless you change it "
            "with gradtx.set_hyperparams.",
            stacklevel=4,
        )


def _initial_rate(group: State) -> float:
    return float(group.get("initial_lr", group["lr"]))


def _infer_epoch(multiplier: Schedule, group: State) -> int:
    """Finds the only step at which the schedule gives the group's saved learning rate."""
    rates = _initial_rate(group) * np.asarray(jax.vmap(multiplier)(jnp.arange(_MAX_SEARCHED_STEPS)))
    found = np.flatnonzero(np.isclose(rates, float(group["lr"]), rtol=1e-6, atol=0))
    if len(found) != 1:
        raise ValueError(
            f"the optimizer keeps no step count, and the schedule gives its saved rate at "
            f"{len(found)} steps instead of exactly one. {USE_A_SCHEDULE}"
        )
    return int(found[0])


def _check_rate(rate: Schedule, epoch: int, group: State, position: int) -> None:
    ours, saved = float(rate(jnp.int32(epoch))), float(group["lr"])
    if not math.isclose(ours, saved, rel_tol=1e-3, abs_tol=1e-6 * _initial_rate(group)):
        raise ValueError(
            f"at its step {epoch}, the scheduler gives group {position} the rate {ours:.6g}, but "
            f"the optimizer was saved with {saved:.6g}. Were the two saved together, and did "
            f"nothing else change the rate? {USE_A_SCHEDULE}"
        )
