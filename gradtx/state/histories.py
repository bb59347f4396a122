"""Carries the catch-up histories over to an edited chain or model."""

from collections.abc import Iterator

import numpy as np
from jax import Array

from gradtx.base.paths import Path, quote
from gradtx.catch_up.clock import IN_FORMAT_1
from gradtx.catch_up.rows import CLOCK, HISTORY, LAST_STEP
from gradtx.engine.store import counted_paths
from gradtx.rule.slots import LEAF_COUNTS
from gradtx.state.old_state import Node, OldState

_FLUSH_FIRST = (
    "Call params, state = gradtx.flush(old_tx, params, state) first, before you edit the model. "
    "For NNX, that is gradtx.nnx.flush(model, optimizer)."
)


def is_format_1(old: OldState) -> bool:
    """Returns whether the state has a catch-up clock of format 1, which kept no history."""
    return any(IN_FORMAT_1 in old.children[node.keys] for node in old.named(CLOCK))


def lagging_leaves(node: Node) -> Iterator[Path]:
    """Yields the paths of the leaves that have lagging rows, given a clock's state."""
    stamps = {path[1:]: x for path, x in node.arrays.items() if path[0] == LAST_STEP}
    for position, leaf in enumerate(counted_paths([stamps])):
        if np.any(np.asarray(stamps[leaf]) != np.asarray(node.get(LEAF_COUNTS))[position]):
            yield leaf


def resized_history(node: Node, leaf: Path, fresh: Array) -> np.ndarray | None:
    """Returns a leaf's old history in the shape of ``fresh``, or ``None`` if it does not fit."""
    old = node.get(HISTORY, *leaf)
    if old is None or len(old) != len(fresh) or old.shape[1] > fresh.shape[1]:
        return None
    # Step n is in column n % span. Spans are powers of two, so tiling keeps every step findable.
    return np.tile(old, (1, fresh.shape[1] // old.shape[1]))


def unflushed_error(leaf: Path) -> ValueError:
    return ValueError(
        f"migrate: rows of {quote(leaf)} have yet to catch up, and the new optimizer cannot "
        f"apply the steps that they missed.\n  {_FLUSH_FIRST}"
    )


def renamed_error(leaf: Path) -> ValueError:
    return ValueError(
        f"migrate: {quote(leaf)} was renamed or shrunk while its rows had yet to catch up. The "
        f"rows still in the model would lose the updates that they missed.\n  {_FLUSH_FIRST}"
    )
