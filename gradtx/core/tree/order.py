"""Which orders of stages can be caught up."""

from collections.abc import Mapping

from gradtx.core.spec.idle import HAS_A_PART, Idle
from gradtx.core.tree.stage import Stage

_INERT = frozenset({Idle.RESTS, Idle.SCALES})


def check_order(stages: Mapping[str, Stage]) -> None:
    """Refuses a sequence whose average of the weights, or whose catch-up, would be wrong."""
    for (name, stage), later in zip(stages.items(), list(stages)[1:], strict=False):
        if any(each.when_idle is Idle.WATCHES for each in _with_inner(stage)):
            raise ValueError(
                f"params_ema averages the weights after the whole update, but {later} comes after "
                f"{name} and would change it. Put params_ema last in the chain."
            )
    if any(_moves_late(each) for stage in stages.values() for each in _with_inner(stage)):
        _check_catch_up(stages)


def _check_catch_up(stages: Mapping[str, Stage]) -> None:
    first = mover = wrapper = None
    moves_late = any(map(_moves_late, stages.values()))
    for name, stage in stages.items():
        inner = _with_inner(stage)[1:]
        role = Idle.RESTS if _is_inert_wrapper(stage) else stage.when_idle
        if role in HAS_A_PART and not stage.catches_up:
            raise _refusal(
                f"{name} would leave untouched rows frozen while the rest catches up",
                "Give it catch_up=True too, where it has that option, or else remove it",
            )
        if role is Idle.WATCHES:
            continue
        if role is Idle.WAKES and first:
            raise _refusal(
                f"{first} comes before {name}, and sees only some rows", f"Put {name} first"
            )
        if role in HAS_A_PART:
            first = first or name
        if wrapper:
            raise _refusal(
                f"{name} comes after {wrapper}, which has already caught its rows up",
                f"Move it inside {wrapper}",
            )
        if any(map(_moves_late, inner)) and not moves_late:
            wrapper = name
        elif role in (Idle.UNKNOWN, Idle.DELEGATES):
            raise _refusal(
                f"there is no closed form for what {name} does to a row with no gradient",
                "Remove it, or do without catch_up",
            )
        elif mover and role not in (Idle.SCALES, Idle.DECAYS):
            raise _refusal(
                f"{mover} moves rows that have no gradient, and there is no closed form for what "
                f"{name} then does to that movement",
                f"Put {name} before {mover}, or do without catch_up. Only scaling and weight decay "
                "may follow momentum or weight decay",
            )
        elif role in (Idle.COASTS, Idle.DECAYS):
            mover = mover or name


def _moves_late(stage: Stage) -> bool:
    # A caught-up average of the weights is right after any optimizer, a frozen one too.
    return stage.catches_up and stage.when_idle is not Idle.WATCHES


def _is_inert_wrapper(stage: Stage) -> bool:
    inner = _with_inner(stage)[1:]
    return stage.when_idle is Idle.DELEGATES and all(each.when_idle in _INERT for each in inner)


def _with_inner(stage: Stage) -> list[Stage]:
    return [stage, *(each for inner in stage.inners().values() for each in inner.walk())]


def _refusal(reason: str, way_out: str) -> ValueError:
    return ValueError(f"this chain cannot catch up: {reason}.\n  {way_out}.")
