"""The warning that a large table's sparse gradient cost a dense step."""

import math
import warnings
from collections.abc import Mapping

from gradtx.base.paths import Leaves, Path, quote_all
from gradtx.sparse.indexing import is_known_greater

LARGE_TABLE = 2**18
"""Above this many elements, a pass over a table costs enough to warn about."""


class DenseCostWarning:
    """Warns once for each optimizer."""

    def __init__(self) -> None:
        self.has_warned = False

    def __call__(self, reasons: Mapping[Path, str], grads: Leaves) -> None:
        sizes = {path: math.prod(grads[path].shape) for path in reasons}
        large = [path for path, size in sizes.items() if is_known_greater(size, LARGE_TABLE)]
        if large and not self.has_warned:
            warnings.warn(
                f"each step works on all {sum(sizes[path] for path in large):,} numbers of "
                f"{quote_all(large, 3)}, although the gradient is sparse: {reasons[large[0]]}.\n"
                "  gradtx.TrainState gives the same result at the cost of the rows touched, where "
                "the optimizer allows. gradtx.lazy(tx) skips the other rows, and so trains "
                "differently. To accept the cost, put densify() first in the chain.",
                stacklevel=2,
            )
            self.has_warned = True
