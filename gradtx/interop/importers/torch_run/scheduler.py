"""Aligning a PyTorch scheduler's step count with the optimizer's.

As in PyTorch, an epoch here is one call of ``scheduler.step()``, which may be one batch or many.
"""

import math
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import Schedule
from gradtx.config.validation import check_keys
from gradtx.interop.importers.dialects.base import Surroundings
from gradtx.interop.importers.torch_run import curves
from gradtx.interop.importers.torch_run.curves import USE_A_SCHEDULE, State
from gradtx.interop.rules.schedules import rescaled_schedule
from gradtx.rule.fields import as_count, as_function

_KEYS = "class_name", "config", "schedule", "momentum", "steps_per_epoch", "step_in_epoch"
_MAX_SEARCHED_STEPS = 2**20


def convert_scheduler(
    scheduler: Any, groups: Sequence[State], steps: int | None
) -> tuple[list[Surroundings], int]:
    """Returns each group's rate and momentum schedules, and the step to resume from.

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
        else:
            rate, momentum = curves.group_schedules(state, group, position)
        _check_rate(rate, epoch, group, position)
        if scheduler.get("momentum") is not None:
            momentum = as_function(scheduler["momentum"], "momentum")
            _check_momentum(momentum, epoch, group, position)
        elif multiplier and ("max_momentum" in group or state.get("cycle_momentum")):
            raise ValueError(
                f"the scheduler cycles the momentum of group {position}, and a function for the "
                'rate does not say how. Pass scheduler={"class_name": ..., "config": state_dict, '
                '"schedule": function, "momentum": function}, where the second function gives the '
                "momentum, or Adam's first beta, at each of the scheduler's steps."
            )
        new.append(Surroundings(rate=rate, momentum=momentum).in_epochs(steps_per_epoch))
    step_in_epoch = _step_in_epoch(scheduler.get("step_in_epoch"), epoch, steps, steps_per_epoch)
    return new, epoch * steps_per_epoch + step_in_epoch


def _state_and_multiplier(scheduler: object) -> tuple[State, Schedule | None]:
    if not (isinstance(scheduler, Mapping) and isinstance(scheduler.get("config"), Mapping)):
        raise TypeError(
            'it must be {"class_name": ..., "config": scheduler.state_dict()}, or a schedule of '
            f"multipliers, got {scheduler!r:.80}."
        )
    check_keys(scheduler, _KEYS, "", ["class_name"])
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
    # A run may be saved between optimizer.step() and scheduler.step(). Before the scheduler's
    # second step, a longer epoch would give those counts too.
    if steps and (steps == epoch or (steps == epoch + 1 and epoch > 1)):
        return 1
    raise ValueError(
        f'{_counts(epoch, steps)}. Add "steps_per_epoch" to the scheduler\'s dict: the number of '
        "optimizer steps for each call of scheduler.step(), which is 1 if you call it after every "
        "batch."
    )


def _step_in_epoch(given: object, epoch: int, steps: int | None, steps_per_epoch: int) -> int:
    if given is not None:
        if (step := as_count(given, "step_in_epoch", at_least=0)) >= steps_per_epoch:
            raise ValueError(
                f"step_in_epoch must be below steps_per_epoch, {steps_per_epoch}, got {step}."
            )
        return step
    if steps_per_epoch == 1:
        return 0
    if steps is not None and steps // steps_per_epoch == epoch:
        return steps % steps_per_epoch
    raise ValueError(
        f"{_counts(epoch, steps)}, which does not place the run in an epoch of {steps_per_epoch} "
        'steps. Add "step_in_epoch" to the scheduler\'s dict: the number of optimizer steps since '
        "the last scheduler.step(), which is 0 to resume at the start of an epoch."
    )


def _counts(epoch: int, steps: int | None) -> str:
    optimizer = "has no step count" if steps is None else f"has taken {steps}"
    return f"the scheduler has taken {epoch} steps, and the optimizer {optimizer}"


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


def _check_momentum(momentum: Schedule, epoch: int, group: State, position: int) -> None:
    saved = group["betas"][0] if "betas" in group else group.get("momentum")
    if saved is None:
        raise ValueError(f'group {position} has no momentum. Leave out "momentum".')
    if not math.isclose(ours := float(momentum(jnp.int32(epoch))), saved, rel_tol=1e-4):
        raise ValueError(
            f'at step {epoch}, "momentum" gives {ours:.6g}, but group {position} was saved with '
            f"{saved:.6g}. It must give the momentum itself, and not a multiplier."
        )


def _check_rate(rate: Schedule, epoch: int, group: State, position: int) -> None:
    ours, saved = float(rate(jnp.int32(epoch))), float(group["lr"])
    if not math.isclose(ours, saved, rel_tol=1e-3, abs_tol=1e-6 * _initial_rate(group)):
        raise ValueError(
            f"at its step {epoch}, the scheduler gives group {position} the rate {ours:.6g}, but "
            f"the optimizer was saved with {saved:.6g}. Were the two saved together, and did "
            f"nothing else change the rate? {USE_A_SCHEDULE}"
        )
