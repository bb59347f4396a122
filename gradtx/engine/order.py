"""Checking the order of a chain's stages.

Catch-up applies the steps that a row missed in closed form, which exists only for some orders.
"""

import itertools
from collections.abc import Callable, Iterable, Mapping
from typing import Any

from gradtx.engine.rule_stage import LeafRunner
from gradtx.engine.stage import Stage
from gradtx.rule.idle import INERT, MOVES_IDLE_ROWS, NEEDS_CATCH_UP, Idle

NOT_CLOSE = "at this b1 and b2, catch-up could be more than 0.3% away from the dense run"
PRIVACY_ADVICE = (
    "Write chain(contrib.differentially_private_aggregate(...), optimizer), with any partition or "
    "other stage inside that optimizer."
)
_DENSIFY_ADVICE = "For the dense result at dense cost, do without catch_up"


class CannotCatchUp(ValueError):
    """The steps that a row misses have no closed form. ``reason`` is a clause that says why."""

    def __init__(self, reason: str, way_out: str) -> None:
        super().__init__(reason, way_out)
        self.reason, self.way_out = reason, way_out

    def __str__(self) -> str:
        return f"this chain cannot catch up: {self.reason}.\n  {self.way_out}."


def check_order(stages: Mapping[str, Stage]) -> None:
    """Raises an error for an order that makes catch-up or an average of the weights wrong."""
    for (name, stage), later in zip(stages.items(), list(stages)[1:], strict=False):
        if any(each.when_idle is Idle._WATCHES for each in _with_inner(stage)):
            raise ValueError(
                f"params_ema averages the weights after the whole update, but {later} comes after "
                f"{name} and would change that update. Put params_ema last in the chain."
            )
    check_comes_last(stages, lambda stage: stage.comes_last)
    if any(each.requires_catch_up for stage in stages.values() for each in _with_inner(stage)):
        _check_catch_up(stages)


def check_comes_last(stages: Mapping[str, Stage], must: Callable[[Stage], bool]) -> None:
    """Raises an error if a later stage would change the update of one that ``must`` come last."""
    changing = {name: x for name, x in stages.items() if not only_freezes(x)}
    for (name, stage), (later, after) in itertools.pairwise(changing.items()):
        are_apart = stage.passes_other_leaves and after.passes_other_leaves
        if after.when_idle is Idle._WATCHES or are_apart:
            continue
        for last in filter(must, _with_inner(stage)):
            raise ValueError(
                f"{last.user_facing_name} keeps track of the weights after its update, but "
                f"{later} comes after {name} and would change that update. "
                f"Move {later} inside {last.user_facing_name}."
            )


def only_freezes(stage: Stage) -> bool:
    """Returns whether the stage freezes some leaves, and does nothing to the others."""
    parts = (x for x in _with_inner(stage) if not x.passes_other_leaves)
    return all(x.freezes and x.stage_name in ("freeze", "set_to_zero", "custom") for x in parts)


def why_inexact(stages: Mapping[str, Stage]) -> str | None:
    """Returns why a chain with ``catch_up=True`` must take dense steps to give the dense result."""
    wrapper = None
    for name, stage in stages.items():
        # Where TrainState has turned catch-up on, it makes these checks itself.
        is_asked = isinstance(stage, LeafRunner) and stage.catch_up is None and stage.catches_up
        if is_asked and (reason := why_not_close(stage.value)):
            return reason
        if wrapper and stage.when_idle is Idle._WATCHES:
            return (
                f"params_ema comes after {wrapper}, and cannot follow the rows that lag inside it"
            )
        if any(map(_moves_idle_rows, _with_inner(stage)[1:])):
            wrapper = name
    return None


def why_not_close(rule: Any) -> str | None:
    """Returns why a rule's catch-up could end more than 0.3% away from the dense run."""
    return rule._catch_up_obstacle() or (NOT_CLOSE if rule._catches_up_closely() is False else None)


def check_privacy_comes_first(stages: Iterable[Stage]) -> None:
    """Raises an error if a stage sees the examples' gradients before their influence is bounded."""
    reader = None
    for stage in stages:
        if stage.needs_examples and reader:
            raise ValueError(
                f"{stage.user_facing_name} bounds an example's influence only if it is the first "
                f"stage to read the gradients, and the only private one, but {reader} reads them "
                f"too.\n  {PRIVACY_ADVICE}"
            )
        if stage.skips_steps or not (stage.freezes or stage.inners()):
            reader = reader or stage.user_facing_name


def _check_catch_up(stages: Mapping[str, Stage]) -> None:
    """Raises an error unless the chain's effect on an idle row has a closed form."""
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
        if any(each.requires_catch_up for each in _with_inner(stage)[1:]) and not requires_catch_up:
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


def _moves_idle_rows(stage: Stage) -> bool:
    return stage.requires_catch_up and stage.when_idle in MOVES_IDLE_ROWS


def _role(stage: Stage) -> Idle:
    """Returns ``when_idle``. A delegating wrapper of only inert stages gets the role of those."""
    if stage.when_idle is not Idle._DELEGATES:
        return stage.when_idle
    roles = {each.when_idle for each in _with_inner(stage)} - {Idle._DELEGATES}
    if roles <= INERT:
        return Idle.RESTS if Idle.RESTS in roles else Idle.SCALES
    return Idle._DELEGATES


def _with_inner(stage: Stage) -> list[Stage]:
    """Returns the stage, followed by every stage inside it."""
    return [stage, *(each for inner in stage.inners().values() for each in inner.walk())]
