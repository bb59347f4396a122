"""The base class of optimizers, and the functions that build their stages.

A stage is one link of a chain, such as ``scale_by_adam``. An optimizer holds the user's arguments,
and passes each one to the stages that take it.
"""

import dataclasses
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import ClassVar, TypeAlias

from gradtx.base.aliases import DType
from gradtx.core.transformation import Transform, stages_of
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage
from gradtx.rule.fields import as_state_dtype, checked

StageTypes: TypeAlias = Sequence[type[Transform]]


class Optimizer(Transform):
    """A chain of stages behind one signature.

    A subclass declares its arguments as fields. It lists its stages in ``stage_types``, or
    overrides ``_stages`` if a stage is optional or has other names for the arguments.
    """

    _: KW_ONLY
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    stage_types: ClassVar[StageTypes] = ()
    """The stage classes, in order. Each gets the optimizer's arguments of the same names."""

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, stage_type) for stage_type in self.stage_types]


def stage(
    optimizer: Transform,
    stage_type: type[Transform],
    fixed: Mapping[str, object] = {},
    **renamed: str,
) -> Stage:
    """Builds one stage of an optimizer, from the arguments that the two share by name.

    Args:
        optimizer: The optimizer that supplies the arguments. The stage's errors use its name.
        stage_type: The class of the stage.
        fixed: Constant values for arguments of the stage. They override the optimizer's.
        renamed: Maps a stage's argument to the optimizer's argument that supplies it.
    """
    available = {field.name for field in dataclasses.fields(optimizer)} - set(fixed)
    sources = {
        x.name: x.name for x in dataclasses.fields(stage_type) if x.name in available
    } | renamed
    arguments = {name: getattr(optimizer, source) for name, source in sources.items()}
    stage = stages_of(stage_type(**arguments, **fixed))[0]
    assert isinstance(stage, RuleStage)
    return dataclasses.replace(stage, recipe=type(optimizer).__name__, sources=sources)


def stage_if(
    optimizer: Transform,
    option: str,
    stage_type: type[Transform],
    fixed: Mapping[str, object] = {},
    **renamed: str,
) -> list[Stage]:
    """Returns a list of one ``stage``, or of none if the argument named ``option`` is ``None``."""
    if getattr(optimizer, option) is None:
        return []
    return [stage(optimizer, stage_type, fixed, **renamed)]
