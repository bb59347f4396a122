"""The checks and the jitted call behind ``TrainState.write_rows``."""

import functools
from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes, jax_internals
from gradtx.base.paths import Leaves, Path, quote, quote_all
from gradtx.base.selectors import freeze_selector, select
from gradtx.core.transformation import cached_with, pipeline_of
from gradtx.engine import slow_weights
from gradtx.sparse import indexing
from gradtx.sparse.indexing import ArrayOrList
from gradtx.sparse.rows import SparseRows, depth_of, num_rows_of
from gradtx.state.new_rows import with_new_rows
from gradtx.train_state import lag
from gradtx.train_state.plan import Plan, Stored, initial_state
from gradtx.training.jitting import ShardingKeepingJit


def prepared(
    plan: Plan, stored: Stored, selector: str, ids: Any, values: ArrayOrList, donates: bool
) -> Callable[[], Stored]:
    """Checks the arguments, and returns the write, ready to run."""
    params = plan.unpack(stored)[0]
    if slow_weights.are_in_params(pipeline_of(plan.sparse_tx), params):
        raise TypeError(
            "write_rows cannot edit LookaheadParams. Create the state from the plain parameters, "
            "and lookahead keeps the slow weights itself."
        )
    path = _table_path(selector, leaves := Leaves(params))
    rows = _checked_rows(leaves[path], path, ids, jnp.asarray(values))
    if not rows.indices.size:
        return lambda: stored
    donates = donates and not jax_internals.checks_numbers()
    write = cached_with(plan.transform, _jitted)(plan, path, donates)
    return lambda: write(stored, rows)[0]


def _table_path(selector: str, leaves: Leaves) -> Path:
    paths = select(freeze_selector(selector, "write_rows: path"), leaves, "write_rows: path")
    if len(paths) != 1:
        raise ValueError(
            f"write_rows: path must name one table, but {selector!r} names "
            f"{quote_all(sorted(paths), 3) or 'none'}. Call it once for each."
        )
    (path,) = paths
    if not (dtypes.is_trainable(leaves[path]) and dtypes.shape_of(leaves[path])):
        raise TypeError(
            f"write_rows: {quote(path)} is not a float array with rows. Use replace(params=...)."
        )
    return path


def _checked_rows(table: Any, path: Path, ids: Any, values: Array) -> SparseRows:
    is_stack = indexing.guess_depth(table.shape) == 2
    is_pair = is_stack and isinstance(ids, tuple) and len(ids) == 2
    parts = [indexing.as_ids(x) for x in (ids if is_pair else [ids])]
    sizes, ids_shape = table.shape[: len(parts)], jnp.broadcast_shapes(*(x.shape for x in parts))
    if values.shape != (shape := (*ids_shape, *table.shape[len(parts) :])):
        advice = " For rows of stacked tables, ids is a pair (tables, rows)." * is_stack
        raise ValueError(
            f"write_rows: values have shape {values.shape}, but ids of shape {ids_shape} into "
            f"{quote(path)} need shape {shape}. Give one row for each id.{advice}"
        )
    if jnp.iscomplexobj(values) and not jnp.iscomplexobj(table):
        raise TypeError(f"write_rows: {quote(path)} is real, but the values are complex.")
    for part, size in zip(parts, sizes, strict=True):
        if not jnp.issubdtype(part.dtype, jnp.integer):
            raise TypeError(
                f"write_rows: ids must be integers, got {part.dtype}. Convert them first."
            )
        if indexing.is_concrete(part) and indexing.is_out_of_range(np.asarray(part), size).any():
            raise ValueError(
                f"write_rows: an id is outside the {size:,} rows of {quote(path)}.\n  "
                "Map ids into the table, or add rows with migrate. Only -1 is padding."
            )
    flat = indexing.ravel_ids(jnp.broadcast_arrays(*parts), sizes) if is_pair else parts[0]
    return SparseRows(flat, values, num_rows_of(table.shape, len(parts)))


def _jitted(plan: Plan, path: Path, donates: bool) -> ShardingKeepingJit:
    def write_rows(stored: Stored, rows: SparseRows) -> tuple[Stored, None]:
        if depth_of(rows) > indexing.tracked_depth(rows.shape):  # The rows share timestamps.
            stored = lag.all_flushed(plan, stored)
        init, pipeline = (
            functools.partial(initial_state, plan.sparse_tx),
            pipeline_of(plan.sparse_tx),
        )
        return plan.pack(
            stored, *with_new_rows(pipeline, init, *plan.unpack(stored), path, rows)
        ), None

    return ShardingKeepingJit(write_rows, kept=1, donates=donates)
