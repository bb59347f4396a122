"""Giving an imported optimizer its dense numbers on ``SparseRows``."""

import warnings
from collections.abc import Sequence
from typing import Any

from gradtx.combinators.chain import chain
from gradtx.core.spec.idle import INERT
from gradtx.core.spec.value import field_of, with_values
from gradtx.core.transformation import Transform, stages_of
from gradtx.core.tree.runner import LeafRunner, Runner
from gradtx.transforms.densify import densify
from gradtx.transforms.scale import scale_by_inverse_time


def acts_on_idle_rows(links: Sequence[Transform]) -> bool:
    """Whether a gradient of zero moves a row, or changes its slots."""
    stages = (stage for tx in links for stage in stages_of(tx))
    return not all(
        x.when_idle in INERT or isinstance(x.value, scale_by_inverse_time) for x in stages
    )


def caught_up(links: Sequence[Transform], name: str) -> list[Transform]:
    """The links of a chain that catches up. Where none can, it warns and densifies."""
    links = [tx for tx in links if not isinstance(tx, densify)]
    try:
        _check_takes_rows(links)
        if not acts_on_idle_rows(links):
            return links
        new = [_with_catch_up(tx) for tx in links]
        # Once a stage catches up, the chain itself checks the others.
        is_checked = any(stage.moves_late for stage in stages_of(chain(*new)))
        if not is_checked and acts_on_idle_rows([x for x in new if not field_of(x, "catch_up")]):
            raise ValueError("there is no closed form for its steps with no gradient")
        return new
    except ValueError as error:
        reason = str(error).splitlines()[0].removeprefix("this chain cannot catch up: ")
        reason = reason.partition(". ")[0].rstrip(".")
        warnings.warn(
            f"{name} cannot catch up: {reason}. It gets densify() instead, which gives "
            "the same numbers at the cost of the whole table.",
            stacklevel=2,
        )
        return [densify(), *links]


def _check_takes_rows(links: Sequence[Transform]) -> None:
    for stage in (stage for tx in links for stage in stages_of(tx)):
        if not isinstance(stage, Runner) or (isinstance(stage, LeafRunner) and stage.stays_whole):
            raise ValueError(f"{stage.user_facing_name} works on whole leaves")


def _with_catch_up(tx: Any) -> Transform:
    if field_of(tx, "catch_up") is None:
        return tx
    # The two ways of counting steps differ only after a gradient of None.
    own_steps = {"global_step": False} if field_of(tx, "global_step") else {}
    return with_values(tx, catch_up=True, **own_steps)
