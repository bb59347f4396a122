"""Refusing the orders of stages that would give a wrong result."""

import itertools
from collections.abc import Callable, Iterable, Mapping

from gradtx.engine.stage import Stage
from gradtx.rule.idle import Idle

PRIVACY_ADVICE = (
    "Write chain(contrib.differentially_private_aggregate(...), optimizer), with any partition or "
    "other stage inside that optimizer."
)


def check_order(stages: Mapping[str, Stage]) -> None:
    """Raises an error for an order in which a stage would see the wrong gradients or weights."""
    for (name, stage), later in zip(stages.items(), list(stages)[1:], strict=False):
        if any(each.when_idle is Idle._WATCHES for each in stage.with_inner_stages()):
            raise ValueError(
                f"params_ema averages the weights after the whole update, but {later} comes after "
                f"{name} and would change that update. Put params_ema last in the chain."
            )
    check_comes_last(stages, lambda stage: stage.comes_last)
    _, *later_stages = (x for stage in stages.values() for x in stage.with_inner_stages())
    for stage in (x for x in later_stages if x.comes_first):
        raise ValueError(
            f"{stage.stage_name} must see the gradients before any other stage, but "
            f"{next(iter(stages))} comes first. Wrap the whole optimizer in it."
        )


def check_comes_last(stages: Mapping[str, Stage], must: Callable[[Stage], bool]) -> None:
    """Raises an error if a later stage would change the update of one that ``must`` come last."""
    changing = {name: x for name, x in stages.items() if not only_freezes(x)}
    for (name, stage), (later, after) in itertools.pairwise(changing.items()):
        are_apart = stage.passes_other_leaves and after.passes_other_leaves
        if after.when_idle is Idle._WATCHES or are_apart:
            continue
        for last in filter(must, stage.with_inner_stages()):
            raise ValueError(
                f"{last.user_facing_name} keeps track of the weights after its update, but "
                f"{later} comes after {name} and would change that update. "
                f"Move {later} inside {last.user_facing_name}."
            )


def only_freezes(stage: Stage) -> bool:
    """Returns whether the stage freezes some leaves, and does nothing to the others."""
    parts = (x for x in stage.with_inner_stages() if not x.passes_other_leaves)
    return all(x.freezes and x.stage_name in ("freeze", "set_to_zero", "custom") for x in parts)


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
