"""The way from rows to whole arrays."""

from typing import Any

from gradtx.core.catch_up.plan import Idle
from gradtx.core.flow import Flow
from gradtx.core.tunable import Tunable


class densify(Tunable):
    """Turns ``SparseRows`` into arrays, so that later stages update every row, at dense cost.

    >>> tx = densify()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    when_idle = Idle.WAKES

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        for leaf in flow:
            if leaf.is_sparse:
                leaf.update = leaf.update.to_dense()
        return {}
