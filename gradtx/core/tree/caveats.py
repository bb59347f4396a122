"""Warnings for leaves on which an imported optimizer differs from its original framework."""

import warnings
from typing import NamedTuple

from gradtx.core.tree.flow import Flow
from gradtx.paths import quote


class Caveats(NamedTuple):
    """The texts of those warnings, in which ``{}`` stands for the leaf's path. Empty means none.

    Attributes:
        rows: The warning for a leaf with a ``SparseRows`` gradient.
        complex: The warning for a complex leaf.
    """

    rows: str = ""
    complex: str = ""

    def warn(self, flow: Flow) -> None:
        if self.rows and (leaf := next((x for x in flow if x.is_sparse), None)):
            warnings.warn(self.rows.format(quote(leaf.path)), stacklevel=2)
        if self.complex and (leaf := next((x for x in flow if x.dtype.kind == "c"), None)):
            warnings.warn(self.complex.format(quote(leaf.path)), stacklevel=2)
