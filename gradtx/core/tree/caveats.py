"""Leaves on which an imported optimizer does not give its framework's numbers."""

import warnings
from typing import NamedTuple

from gradtx.core.tree.flow import Flow
from gradtx.paths import quote


class Caveats(NamedTuple):
    """Warnings for a leaf with ``SparseRows``, and for a complex one. ``{}`` is its path."""

    rows: str = ""
    complex: str = ""

    def warn(self, flow: Flow) -> None:
        if self.rows and (leaf := next((x for x in flow if x.is_sparse), None)):
            warnings.warn(self.rows.format(quote(leaf.path)), stacklevel=2)
        if self.complex and (leaf := next((x for x in flow if x.dtype.kind == "c"), None)):
            warnings.warn(self.complex.format(quote(leaf.path)), stacklevel=2)
