"""The way from rows to whole arrays."""

from typing import Any

from gradtx.core.spec.idle import Idle
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


class densify(TreeRule):
    """Turns ``SparseRows`` into arrays, so that later stages update every row, at dense cost.

    >>> tx = densify()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    when_idle = Idle._WAKES

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        for leaf in flow:
            if leaf.is_sparse:
                leaf.update = leaf.update.to_dense()
        return {}
