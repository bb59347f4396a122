"""Finding the leaves that a chain freezes, and warning of two common mistakes in freezing."""

import warnings
from collections.abc import Iterator

from gradtx.core.spec.idle import INERT, Idle
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.stage import Stage, Stages
from gradtx.paths import Path, quote_all


def frozen_leaves(stages: Stages, flow: Flow) -> set[Path]:
    """Returns the leaves whose update is certain to be zero."""
    frozen: set[Path] = set()
    for stage, own in _in_order(stages, flow):
        if stage.freezes:
            frozen |= stage.frozen_by(own)
        elif not (stage.inners() or stage.when_idle in (*INERT, Idle._WATCHES)):
            frozen -= stage.acts_on(own).leaves.keys()
    return frozen


def warn_of_freezing_mistakes(stages: Stages, flow: Flow) -> None:
    every = list(stages.walk())
    if any(x.clips_jointly for x in every) and any(x.freezes for x in every):
        _warn_of_clipping(stages, flow)
    masks = (inner for x in every if x.passes_other_leaves for inner in x.inners().values())
    if any(x.applies_a_rate for inner in masks for x in inner.walk()):
        _warn_of_raw_gradients(stages, flow)


def _warn_of_clipping(stages: Stages, flow: Flow) -> None:
    """Warns if frozen leaves count in a global norm that clips the trained leaves."""
    zeroed: set[Path] = set()
    norms: list[set[Path]] = []
    for stage, own in _in_order(stages, flow):
        if stage.clips_jointly:
            norms.append({leaf.path for leaf in own} - zeroed)
        elif stage.freezes:
            zeroed |= stage.frozen_by(own)
    for paths in norms:
        if paths & zeroed and paths - zeroed:
            warnings.warn(
                f"the gradients of {quote_all(sorted(paths & zeroed), 3)} count in "
                "clip_by_global_norm, though a later stage freezes those leaves. That shrinks the "
                "steps of the others.\n"
                "  Freeze first: selective_transform(chain(clip_by_global_norm(...), optimizer), "
                "freeze_mask=...).",
                stacklevel=5,
            )


def _warn_of_raw_gradients(stages: Stages, flow: Flow) -> None:
    """Warns if ``masked`` lets gradients through that no optimizer turns into a step."""
    raw = {leaf.path for leaf in flow}
    for stage, own in _in_order(stages, flow):
        if stage.freezes:
            raw -= stage.frozen_by(own)
        elif not stage.inners() and (stage.applies_a_rate or stage.may_apply_a_rate):
            raw -= stage.acts_on(own).leaves.keys()
    if raw:
        warnings.warn(
            f"masked leaves out {quote_all(sorted(raw), 3)}, and no other optimizer takes them. "
            "Their gradients pass through as updates, and would be added to the weights.\n"
            "  To freeze them, use selective_transform(optimizer, freeze_mask=...). To train them, "
            "use partition.",
            stacklevel=5,
        )


def _in_order(stages: Stages, flow: Flow) -> Iterator[tuple[Stage, Flow]]:
    """Yields every stage with the leaves that reach it. A wrapper comes before what it wraps."""
    for stage in stages.stages.values():
        yield stage, flow
        for keys, own in stage.inner_flows(flow).items():
            yield from _in_order(stage.inners()[keys], own)
