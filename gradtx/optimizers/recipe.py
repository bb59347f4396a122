"""The base of optimizers."""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, TypeAlias

from gradtx.aliases import DType
from gradtx.core.spec.fields import as_state_dtype, checked
from gradtx.core.transformation import Transform, stages_of
from gradtx.core.tree.stage import Stage

StageTypes: TypeAlias = Sequence[type[Transform]]


class Optimizer(Transform):
    """The arguments that the user typed, and the stages that they stand for."""

    _: KW_ONLY
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    stage_types: ClassVar[StageTypes] = ()
    """The stages, where each takes its arguments under the optimizer's own names."""

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, kind) for kind in self.stage_types]


def stage(
    optimizer: Transform, kind: type[Transform], fixed: Mapping[str, Any] = {}, **renamed: str
) -> Stage:
    """Builds a rule from the fields that it shares with the optimizer, and returns its stage.

    Args:
        fixed: Values for other fields of the rule.
        renamed: Maps a field of the rule to the optimizer's argument that supplies it.
    """
    own = {field.name for field in dataclasses.fields(optimizer)} - set(fixed)
    sources = {x.name: x.name for x in dataclasses.fields(kind) if x.name in own} | renamed
    rule = kind(**{name: getattr(optimizer, source) for name, source in sources.items()}, **fixed)
    runner: Any = stages_of(rule)[0]
    return dataclasses.replace(runner, recipe=type(optimizer).__name__, sources=sources)


def stage_if(
    optimizer: Transform,
    option: str,
    kind: type[Transform],
    fixed: Mapping[str, Any] = {},
    **renamed: str,
) -> list[Stage]:
    """The stage, unless the optimizer's argument ``option`` is ``None``."""
    return [] if getattr(optimizer, option) is None else [stage(optimizer, kind, fixed, **renamed)]
