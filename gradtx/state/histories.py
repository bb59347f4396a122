"""Carrying catch-up's histories over to an edited chain or model."""

from collections.abc import Iterator
from typing import Any

import numpy as np

from gradtx.core.leaf.catch_up import CLOCK, HISTORY, LAST_STEP
from gradtx.core.spec.slots import LEAF_COUNTS
from gradtx.core.tree.clock import IN_FORMAT_1
from gradtx.core.tree.store import counted_paths
from gradtx.paths import Path, quote
from gradtx.state.old_state import Node, OldState

_FLUSH_FIRST = (
    "Call params, state = gradtx.flush(old_tx, params, state) first, before you edit the model. "
    "For NNX, that is gradtx.nnx.flush(model, optimizer)."
)


def is_format_1(old: OldState) -> bool:
    """Whether it has a catch-up that keeps no history."""
    return any(IN_FORMAT_1 in old.children[node.keys] for node in old.named(CLOCK))


def lagging_leaves(node: Node) -> Iterator[Path]:
    """Those of an old clock that have rows which are not up to date."""
    stamps = {path[1:]: x for path, x in node.arrays.items() if path[0] == LAST_STEP}
    for position, leaf in enumerate(counted_paths([stamps])):
        if np.any(np.asarray(stamps[leaf]) < np.asarray(node.get(LEAF_COUNTS))[position]):
            yield leaf


def carried(node: Node, leaf: Path, fresh: Any) -> Any:
    """The old history in the shape of the fresh one, or ``None`` if it does not fit."""
    old = node.get(HISTORY, *leaf)
    if old is None or len(old) != len(fresh) or old.shape[1] > fresh.shape[1]:
        return None
    # A step's column is its count modulo the span, and each span divides the longer ones.
    return np.tile(old, (1, fresh.shape[1] // old.shape[1]))


def unflushed_error(leaf: Path) -> ValueError:
    return ValueError(
        f"migrate: rows of {quote(leaf)} have yet to catch up, and the new optimizer cannot do it "
        f"for them.\n  {_FLUSH_FIRST}"
    )


def renamed_warning(leaf: Path) -> str:
    return (
        f"migrate: {quote(leaf)} has gone or shrunk, and its rows had yet to catch up. Any that "
        f"are still in the model have lost that movement.\n  {_FLUSH_FIRST}"
    )
