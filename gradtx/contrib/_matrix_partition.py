"""The partition inside Muon, SOAP and Shampoo: one rule for matrices, and Adam for the rest."""

from gradtx.combinators.partition import Labels, partition
from gradtx.core.transformation import StageList
from gradtx.engine.stage import Stage


class _MatricesAndOthers(partition):
    allows_empty_groups = True

    @property
    def stage_name(self) -> str:
        return next(label for label in self.transforms if label != "adam")


def matrices_and_others(
    name: str, matrices: tuple[Stage, ...], others: tuple[Stage, ...], labels: Labels
) -> Stage:
    """Builds the partition. ``labels`` labels each matrix ``name``, and the others ``"adam"``."""
    return _MatricesAndOthers({name: StageList(matrices), "adam": StageList(others)}, labels)
