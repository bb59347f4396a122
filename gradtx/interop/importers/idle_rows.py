"""Turning on catch-up in an imported optimizer, so that its step on ``SparseRows`` is sparse.

A row of an embedding table is idle in a step whose batch does not touch it. Momentum and weight
decay still move such a row in a dense run. With catch-up, the row makes up those steps when it is
next read.
"""

import warnings
from collections.abc import Sequence

from gradtx.combinators.chain import chain
from gradtx.core.transformation import Transform, stages_of
from gradtx.engine.rule_stage import RuleStage, joins_runs
from gradtx.rule.idle import CannotCatchUp
from gradtx.rule.value import field_of, with_values
from gradtx.transforms.densify import densify


def acts_on_idle_rows(transforms: Sequence[Transform]) -> bool:
    """Returns whether a zero gradient moves a row or changes its optimizer state."""
    stages = (stage for tx in transforms for stage in stages_of(tx))
    return not all(stage.rests for stage in stages)


def with_catch_up_or_densify(transforms: Sequence[Transform], name: str) -> list[Transform]:
    """Turns on ``catch_up`` in a chain's members, or else warns and prepends ``densify()``."""
    transforms = [tx for tx in transforms if not isinstance(tx, densify)]
    try:
        return _with_catch_up(transforms)
    except CannotCatchUp as error:
        warnings.warn(
            f"{name} cannot catch up: {error.reason}. It gets densify() instead, which gives "
            "the same numbers but updates the whole table at every step.",
            stacklevel=2,
        )
        return [densify(), *transforms]


def _with_catch_up(transforms: list[Transform]) -> list[Transform]:
    way_out = "Leave out catch_up"
    for stage in (stage for tx in transforms for stage in stages_of(tx)):
        if not isinstance(stage, RuleStage) or (joins_runs(stage) and stage.needs_whole_leaf):
            raise CannotCatchUp(f"{stage.user_facing_name} works on whole leaves", way_out)
    if not acts_on_idle_rows(transforms):
        return transforms
    new = [_enable_catch_up(tx) for tx in transforms]
    # Once a stage catches up, the chain itself checks the others.
    checked_by_chain = any(stage.requires_catch_up for stage in stages_of(chain(*new)))
    if not checked_by_chain and acts_on_idle_rows([x for x in new if not field_of(x, "catch_up")]):
        raise CannotCatchUp("its steps on a zero gradient have no closed form", way_out)
    return new


def _enable_catch_up(tx: Transform) -> Transform:
    return tx if field_of(tx, "catch_up") is None else with_values(tx, catch_up=True)
