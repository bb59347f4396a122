"""Editing a state while rows lag: what carries over, and what needs a flush first."""

from collections.abc import Collection, Iterator, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base.aliases import OptState, Params
from gradtx.base.paths import Leaves, Path, quote
from gradtx.catch_up.clock import clocks_of
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.optimizer import visit_lagging_rows
from gradtx.catch_up.rows import LAST_FLUSH, LAST_STEP
from gradtx.engine import nested
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.store import counted_paths
from gradtx.rule.slots import CLOCK, LEAF_COUNTS
from gradtx.sparse.indexing import is_concrete

_FLUSH_FIRST = "Call params, state = gradtx.flush(tx, params, state) first."
_FLUSH_BEFORE_EDITING = (
    "Call params, state = gradtx.flush(old_tx, params, state) first, before you edit the model. "
    "For NNX, that is gradtx.nnx.flush(model, optimizer)."
)


def check_can_reset(
    pipeline: Pipeline, params: Params, state: OptState, paths: Collection[Path] | None
) -> None:
    """Raises an error if rows of these leaves, or of any, still need their slots to catch up."""

    def check(lagging: LaggingRows) -> None:
        for leaf in lagging.leaves() if lagging.moves and lagging.parts else ():
            if (paths is None or leaf.path in paths) and _is_true(lagging.any_lag([leaf])):
                raise ValueError(
                    f"reset: rows of {quote(leaf.path)} have yet to catch up, and would lose the "
                    f"momentum updates of the steps that they missed.\n  {_FLUSH_FIRST}"
                )

    if clocks_of(pipeline):
        visit_lagging_rows(pipeline, params, state, check)


def check_can_set(
    pipeline: Pipeline, state: OptState, name: str, uses: Collection[tuple[Keys, str]]
) -> None:
    """Raises an error if a hyperparameter's new value would apply to steps that rows have missed.

    The history records the effect of most hyperparameters at each step. A few, such as Adam's
    ``eps``, are read when a row catches up. ``uses`` has the keys of each stage or wrapper that
    takes the value, and its name there.
    """
    for at, clock in clocks_of(pipeline).items():
        pairs = ((key, use) for key in clock.rules for use in uses)
        inside = ((key, x) for key, (keys, x) in pairs if (*at[:-1], key)[: len(keys)] == keys)
        if any(field in clock.unrecorded(key) for key, field in inside):
            own = nested.get(state, at)
            if _is_true(jnp.any(jnp.asarray(own[LEAF_COUNTS]) != own[LAST_FLUSH])):
                raise ValueError(
                    f"set_hyperparams: rows that have yet to catch up would get the new {name} "
                    f"for the steps that they have already missed.\n  {_FLUSH_FIRST}"
                )


def _is_true(flag: Array) -> bool:
    return is_concrete(flag) and bool(flag)


def check_rows_reachable(pipeline: Pipeline, state: OptState, caller: str) -> None:
    """Raises an error if rows lag inside another library's wrapper."""
    for stage, stage_state in pipeline.walk_with_state(state):
        arrays = Leaves(stage_state) if stage.is_foreign else {}
        for path in (path for path in arrays if path[-2:] == (CLOCK, LAST_FLUSH)):
            lags = jnp.any(arrays[path] != arrays[*path[:-1], LEAF_COUNTS])
            if not is_concrete(lags) or lags:
                raise TypeError(
                    f"{caller}: an optimizer that catches up is inside a transformation that is "
                    "not gradtx's own, such as optax.chain, where its rows cannot be reached.\n"
                    "  Join the stages with gradtx.chain. Or, if no outer stage changes its "
                    f"updates, pass the inner optimizer and its own state to {caller}."
                )


def lagging_leaves(clock_state: Mapping[Path, Any]) -> Iterator[Path]:
    """Yields the paths of the leaves that have lagging rows, given a clock's arrays by path."""
    stamps = {path[1:]: x for path, x in clock_state.items() if path[0] == LAST_STEP}
    # A checkpoint of Flax's boxes has one more key at the end of each path.
    counts = {path[0]: x for path, x in clock_state.items()}
    for position, leaf in enumerate(counted_paths([stamps])):
        if np.any(np.asarray(stamps[leaf]) != np.asarray(counts[LEAF_COUNTS])[position]):
            yield leaf


def resized_history(old: Array | None, fresh: Array) -> np.ndarray | None:
    """Returns a leaf's old history in the shape of ``fresh``, or ``None`` if it does not fit."""
    if old is None or len(old) != len(fresh) or old.shape[1] > fresh.shape[1]:
        return None
    # Step n is in column n % span. Spans are powers of two, so tiling keeps every step findable.
    return np.tile(old, (1, fresh.shape[1] // old.shape[1]))


def unflushed_error(leaf: Path) -> ValueError:
    return ValueError(
        f"migrate: rows of {quote(leaf)} have yet to catch up, and the new optimizer cannot "
        f"apply the steps that they missed.\n  {_FLUSH_BEFORE_EDITING}"
    )


def renamed_error(leaf: Path) -> ValueError:
    return ValueError(
        f"migrate: {quote(leaf)} was renamed or shrunk while its rows had yet to catch up. The "
        "rows still in the model would lose the updates that they missed.\n"
        f"  {_FLUSH_BEFORE_EDITING}"
    )
