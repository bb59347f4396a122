"""The base of optimizers."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any, ClassVar

from gradtx.core.slotted import Narrowable
from gradtx.core.transformation import Stage, Transform


class Recipe(Transform):
    """The arguments that the user typed, and the stages that they stand for."""

    kinds: ClassVar[Sequence[type[Stage]]] = ()
    """The stages, where each takes its arguments under the recipe's own names."""

    def stages(self) -> Sequence[Stage]:
        return [self.stage(kind) for kind in self.kinds]

    def stage(self, kind: type[Stage], fixed: Mapping[str, Any] = {}, **renamed: str) -> Stage:
        """Builds a stage from the fields that it shares with this recipe.

        Args:
            fixed: Values for others of its fields.
            renamed: For others again, the name of the recipe's field to take.
        """
        own = {field.name for field in dataclasses.fields(self)} - set(fixed)
        sources = {x.name: x.name for x in dataclasses.fields(kind) if x.name in own} | renamed
        stage = kind(**{name: getattr(self, source) for name, source in sources.items()}, **fixed)
        vars(stage).update(_recipe=type(self).__name__, _sources=sources)
        return stage

    def stage_if(
        self, option: str, kind: type[Stage], fixed: Mapping[str, Any] = {}, **renamed: str
    ) -> list[Stage]:
        """The stage, unless the field ``option`` is ``None``."""
        return [] if getattr(self, option) is None else [self.stage(kind, fixed, **renamed)]


class Optimizer(Narrowable, Recipe):
    """A recipe whose stages share one ``state_dtype``."""
