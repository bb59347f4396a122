"""The stage of an optimizer that gives matrices a rule of their own, and the other leaves Adam."""

from collections.abc import Sequence
from typing import Any

from gradtx.combinators.partition import partition
from gradtx.core.transformation import Transform
from gradtx.core.tree.stage import Stage


class _Group(Transform):
    """The stages for one kind of leaf."""

    stages: tuple[Stage, ...]

    def _stages(self) -> Sequence[Stage]:
        return self.stages


class _MatricesAndOthers(partition):
    warns_of_unused_labels = False

    @property
    def stage_name(self) -> str:
        return next(label for label in self.transforms if label != "adam")


def matrices_and_others(
    name: str, matrices: tuple[Stage, ...], others: tuple[Stage, ...], labels: Any
) -> Stage:
    """``labels`` gives each leaf ``name`` or ``"adam"``."""
    return _MatricesAndOthers({name: _Group(matrices), "adam": _Group(others)}, labels)
