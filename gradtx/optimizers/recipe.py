"""The base of optimizers."""

import dataclasses
from typing import Any

from gradtx.core.transformation import Stage, Transform


class Recipe(Transform):
    """An optimizer: the arguments that the user typed, and the stages that they stand for."""

    def stage(self, kind: type[Stage], **others: Any) -> Stage:
        """Builds a stage from the fields that it shares with this recipe, and from ``others``."""
        own = {field.name for field in dataclasses.fields(self)}
        shared = {f.name: getattr(self, f.name) for f in dataclasses.fields(kind) if f.name in own}
        return kind(**{**shared, **others})
