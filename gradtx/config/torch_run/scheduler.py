"""Where a PyTorch scheduler is in its course, and how its count relates to the optimizer's."""

import math
import warnings
from collections.abc import Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.config.torch_run import curves
from gradtx.config.torch_run.curves import AS_A_SCHEDULE, State
from gradtx.config.typed import check_keys
from gradtx.core.spec.fields import as_count, as_function
from gradtx.schedules.cycles import rescaled_schedule

_PER_EPOCH = (
    'Add "steps_per_epoch" to the scheduler\'s dict: the number of optimizer steps for each call '
    "of scheduler.step(), which is 1 if you call it after every batch."
)
_SEARCHED = 2**20


def scheduled(
    scheduler: Any, groups: Sequence[State], steps: int | None
) -> tuple[list[dict[str, Any]], int]:
    """The groups with schedules in place of numbers, and the step that those go on from.

    ``steps`` is the optimizer's own count, if it keeps one.
    """
    if callable(scheduler):
        epoch = _epoch_of(scheduler, groups[0]) if steps is None else steps
        scheduler = {"config": {"last_epoch": epoch}, "schedule": scheduler, "steps_per_epoch": 1}
        scheduler["class_name"] = "LambdaLR"
    state, multiplier = _opened(scheduler)
    if len(state.get("base_lrs", groups)) != len(groups):
        raise ValueError(
            f"the scheduler has rates for {len(state['base_lrs'])} groups, and the optimizer has "
            f"{len(groups)}. Pass the two states of one run."
        )
    epoch = int(state["last_epoch"])
    period = _steps_per_epoch(scheduler.get("steps_per_epoch"), epoch, steps)
    new = []
    rate: Any
    momentum: Any
    for position, group in enumerate(groups):
        if multiplier:
            rate, momentum = rescaled_schedule(multiplier, _initial_rate(group)), None
            _warn_of_momentum_cycle(group, position)
        else:
            rate, momentum = curves.curves(state, group, position)
        _check_rate(rate, epoch, group, position)
        if period > 1:
            rate, momentum = (x and rescaled_schedule(x, 1.0, period) for x in (rate, momentum))
        new.append({"lr": rate, "momentum": momentum})
    # Within an epoch, only the optimizer knows how far the run is.
    return new, steps if steps is not None and steps // period == epoch else epoch * period


def _opened(scheduler: Any) -> tuple[State, Any]:
    if not (isinstance(scheduler, Mapping) and isinstance(scheduler.get("config"), Mapping)):
        raise TypeError(
            'it must be {"class_name": ..., "config": scheduler.state_dict()}, or a schedule of '
            f"multipliers, got {scheduler!r:.80}."
        )
    check_keys(
        scheduler, ["class_name", "config", "schedule", "steps_per_epoch"], "", ["class_name"]
    )
    state, multiplier = scheduler["config"], scheduler.get("schedule")
    kind = None if multiplier is not None else curves.class_named(scheduler["class_name"])
    if "last_epoch" not in state and state.get("_schedulers"):  # A chain's parts step together.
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


def _steps_per_epoch(given: Any, epoch: int, steps: int | None) -> int:
    if given is not None:
        return as_count(given, "steps_per_epoch")
    if steps is not None and steps > epoch + 1:
        raise ValueError(f"it has taken {epoch} steps, and the optimizer {steps}. {_PER_EPOCH}")
    if not steps:
        warnings.warn(
            "from_torch: the optimizer has no step count to compare with the scheduler's, so the "
            f"scheduler is taken to step after every batch. {_PER_EPOCH}",
            stacklevel=4,
        )
    return 1


def _warn_of_momentum_cycle(group: State, position: int) -> None:
    if "max_momentum" in group:
        warnings.warn(
            f"from_torch: the scheduler cycles the momentum of group {position}, and a schedule of "
            "multipliers does not. It stays at the saved value, unless you change it with "
            "gradtx.set_hyperparams.",
            stacklevel=4,
        )


def _initial_rate(group: State) -> float:
    return float(group.get("initial_lr", group["lr"]))


def _epoch_of(multiplier: Any, group: State) -> int:
    """The one step at which the schedule gives the group's rate."""
    rates = _initial_rate(group) * np.asarray(jax.vmap(multiplier)(jnp.arange(_SEARCHED)))
    found = np.flatnonzero(np.isclose(rates, float(group["lr"]), rtol=1e-6, atol=0))
    if len(found) != 1:
        raise ValueError(
            f"the optimizer keeps no step count, and its rate fits {len(found)} steps. "
            f"{AS_A_SCHEDULE}"
        )
    return int(found[0])


def _check_rate(rate: Any, epoch: int, group: State, position: int) -> None:
    ours, saved = float(rate(jnp.int32(epoch))), float(group["lr"])
    if not math.isclose(ours, saved, rel_tol=1e-3, abs_tol=1e-6 * _initial_rate(group)):
        raise ValueError(
            f"at its step {epoch} it gives group {position} the rate {ours:.6g}, but the optimizer "
            f"was saved with {saved:.6g}. Were the two saved together, and did nothing else change "
            f"the rate? {AS_A_SCHEDULE}"
        )
