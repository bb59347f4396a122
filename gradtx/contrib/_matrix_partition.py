"""The partition inside Muon, SOAP and Shampoo: one rule for matrices, and Adam for the rest."""

from collections.abc import Sequence

from gradtx.combinators.partition import Labels, partition
from gradtx.core.transformation import Transform
from gradtx.core.tree.stage import Stage


class _Group(Transform):
    """The stages for one group of parameters: the matrices, or the others."""

    stages: tuple[Stage, ...]

    def _stages(self) -> Sequence[Stage]:
        return self.stages


class _MatricesAndOthers(partition):
    warns_of_unused_labels = False

    @property
    def stage_name(self) -> str:
        return next(label for label in self.transforms if label != "adam")


def matrices_and_others(
    name: str, matrices: tuple[Stage, ...], others: tuple[Stage, ...], labels: Labels
) -> Stage:
    """Builds the partition. ``labels`` labels each matrix ``name``, and the others ``"adam"``."""
    return _MatricesAndOthers({name: _Group(matrices), "adam": _Group(others)}, labels)
