"""``Backend``: all that the engine asks of the code that executes a step."""

from collections.abc import Sequence

from jax import Array

from gradtx.base.paths import Path
from gradtx.engine.leaf_step import LeafArrays, LeafStep
from gradtx.sparse.bags import Lookup
from gradtx.sparse.rows import SparseRows, coalesced_together


class Backend:
    """Executes the steps of one call. A back end must define ``run``, and may override the rest."""

    def run(self, step: LeafStep, leaves: list[LeafArrays[Array]]) -> list[LeafArrays[Array]]:
        """Returns each leaf's new slots, with its update and drift or else its new parameter."""
        raise NotImplementedError

    def postpones(self, step: LeafStep) -> bool:
        """Returns whether a step that has no slots should wait, and join the leaves' next step."""
        return False

    def coalesce(self, each: list[SparseRows], paths: Sequence[Path]) -> list[SparseRows]:
        """Sums the values of repeated ids, for tables that could share a step."""
        return coalesced_together(each)

    def lookup(self) -> Lookup | None:
        """Returns a faster way for the loss to look rows up, if there is one."""
        return None

    def with_the_same_norm(self, rows: SparseRows) -> Array | None:
        """Returns any array with the rows' norm, if that is cheaper than coalescing them."""
        return None

    def bypassed(self, paths: Sequence[Path], reason: str) -> None:
        """Learns that code which no back end can run is about to update these leaves."""
