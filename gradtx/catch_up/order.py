"""Which chains can catch up. A row's missed steps have a closed form only for some orders."""

from collections.abc import Mapping
from typing import Any

from gradtx.catch_up.clock import clocks_of
from gradtx.engine.rule_stage import joins_runs
from gradtx.engine.stage import Stage
from gradtx.rule.idle import INERT, MOVES_IDLE_ROWS, NEEDS_CATCH_UP, CannotCatchUp, Idle

NOT_CLOSE = "at this b1 and b2, catch-up could be more than 0.3% away from the dense run"
_DENSIFY_ADVICE = "For the dense result at dense cost, do without catch_up"


def why_inexact(stages: Mapping[str, Stage]) -> str | None:
    """Returns why a chain with ``catch_up=True`` must take dense steps to give the dense result."""
    wrapper = None
    for name, stage in stages.items():
        # Where TrainState has turned catch-up on, it makes these checks itself.
        is_asked = joins_runs(stage) and stage.catch_up is None and stage.catches_up
        if is_asked and (reason := _why_not_close(stage.value)):
            return reason
        if wrapper and stage.when_idle is Idle._WATCHES:
            return (
                f"params_ema comes after {wrapper}, and cannot follow the rows that lag inside it"
            )
        if any(map(_moves_idle_rows, stage.with_inner_stages()[1:])):
            wrapper = name
    return None


def _why_not_close(rule: Any) -> str | None:
    """Returns why a rule's catch-up could end more than 0.3% away from the dense run."""
    return rule._catch_up_obstacle() or (NOT_CLOSE if rule._catches_up_closely() is False else None)


def check_closed_form(stages: Mapping[str, Stage]) -> None:
    """Raises an error unless the chain's effect on an idle row has a closed form."""
    for stage in (x for x in stages.values() if x.scheduled):
        _check_schedules(stage)
    if not any(x.requires_catch_up for stage in stages.values() for x in stage.with_inner_stages()):
        return
    # So far: the first stage that needs catch-up, the first that moves idle rows, and a wrapper
    # whose inner chain catches up.
    first = mover = wrapper = None
    frozen: list[str] = []
    requires_catch_up = any(stage.requires_catch_up for stage in stages.values())
    for name, stage in stages.items():
        role = _role(stage)
        if role in NEEDS_CATCH_UP and (
            stage.has_catch_up_off or stage.is_lazy or not (requires_catch_up or stage.catches_up)
        ):
            frozen.append(name)
        if role is Idle._WATCHES:
            continue
        if role is Idle._WAKES and first:
            raise CannotCatchUp(
                f"{first} comes before {name}, and sees only some rows", f"Put {name} first"
            )
        if wrapper:
            raise CannotCatchUp(
                f"{name} comes after {wrapper}, which has already caught its rows up",
                f"Move it inside {wrapper}, to the end of each inner chain. In a named_chain, "
                "join the two with chain(), under one name",
            )
        if (
            any(each.requires_catch_up for each in stage.with_inner_stages()[1:])
            and not requires_catch_up
        ):
            wrapper = name
        elif role is Idle.UNKNOWN:
            raise CannotCatchUp(
                f"there is no closed form for what {name} does to a row with no gradient",
                "A rule of your own, or one that overrides apply, can declare when_idle. "
                + _DENSIFY_ADVICE,
            )
        elif role is Idle._DELEGATES:
            raise CannotCatchUp(
                f"{name} is in a chain with a rule that catches up, and does more than scale the "
                "update",
                "Give each group of leaves a whole chain of its own, with partition(). To decay "
                "only some leaves, use add_decayed_weights(weight_decay, mask, catch_up=True)",
            )
        elif mover and role not in (Idle.SCALES, Idle.LINEAR):
            raise CannotCatchUp(
                f"{name} cannot come after {mover}, which moves rows that have no gradient",
                "Only scaling, weight decay and momentum may follow it, so remove or move one of "
                f"the two. {_DENSIFY_ADVICE}",
            )
        first = first or (name if role in NEEDS_CATCH_UP else None)
        mover = mover or (name if role in MOVES_IDLE_ROWS else None)
    # This comes last, since its advice would not mend a wrong order.
    if frozen:
        raise CannotCatchUp(
            f"{frozen[0]} does not catch up while the rest of the chain does",
            "Give it catch_up=True too, where it has that option, or else remove it",
        )


def _check_schedules(wrapper: Stage) -> None:
    """Refuses a schedule for a hyperparameter whose past values no history records."""
    for clock in (x for inner in wrapper.inners().values() for x in clocks_of(inner).values()):
        names = {name for key in clock.rules for name in clock.unrecorded(key)}
        for name in sorted(names.intersection(wrapper.scheduled)):
            raise CannotCatchUp(
                f"{wrapper.stage_name}: rows cannot catch up under a schedule for {name}",
                "Give it a number, or turn off catch_up",
            )


def _moves_idle_rows(stage: Stage) -> bool:
    return stage.requires_catch_up and stage.when_idle in MOVES_IDLE_ROWS


def _role(stage: Stage) -> Idle:
    """Returns ``when_idle``. A delegating wrapper of only inert stages gets the role of those."""
    if stage.when_idle is not Idle._DELEGATES:
        return stage.when_idle
    roles = {each.when_idle for each in stage.with_inner_stages()} - {Idle._DELEGATES}
    if roles <= INERT:
        return Idle.RESTS if Idle.RESTS in roles else Idle.SCALES
    return Idle._DELEGATES
