"""Bringing a whole optimizer's tables up to date outside its step.

A *view* computes caught-up rows on demand, and stores nothing.
"""

import functools
from collections.abc import Collection, Mapping

import jax

from gradtx.backends.xla import Xla
from gradtx.base.aliases import OptState, Params, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.catch_up.flushing import flush_dense_leaves, flush_tables
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.reading import View
from gradtx.engine.backend import Backend
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.placement import sharded_update
from gradtx.engine.seam import Action
from gradtx.sparse.exchange import Owners


def flushed(
    pipeline: Pipeline,
    params: Params,
    state: OptState,
    only: Collection[Path] | None = None,
    action: Action = flush_tables,
) -> tuple[Params, OptState]:
    """Returns the parameters and state with all leaves caught up, or ``only`` those paths."""

    def run(_: Updates, state: OptState, params: Params) -> tuple[Params, OptState]:
        flow = _flow_of(params)
        for leaf in flow:
            leaf.update = leaf.update if only is None or leaf.path in only else None
        state = pipeline.visit_lagging_rows(flow, state, action)
        return flow.grads.rebuild({path: leaf.param for path, leaf in flow.leaves.items()}), state

    with jax.numpy_dtype_promotion("standard"):
        trained, state = sharded_update(run, params, state, params)
    old, new = Leaves(params), Leaves(trained)
    return old.rebuild(
        {path: x if new.get(path) is None else new[path] for path, x in old.items()}
    ), state


def flush_dense(
    pipeline: Pipeline,
    params: Params,
    state: OptState,
    dense: Collection[Path],
    backend: type[Backend],
) -> tuple[Params, OptState]:
    """Flushes the leaves that are about to get a dense gradient.

    Their step then needs no catch-up arithmetic. The flush costs nothing unless one of them lags.
    """
    action = functools.partial(flush_dense_leaves, backend=backend())
    return flushed(pipeline, params, state, dense, action) if dense else (params, state)


def views(
    pipeline: Pipeline,
    params: Params,
    state: OptState,
    backend: type[Backend] = Xla,
    owners: Mapping[Path, Owners] | None = None,
) -> dict[Path, View]:
    """Returns a caught-up view of each leaf whose weights can lag."""
    found = {}

    def collect(lagging: LaggingRows) -> None:
        for leaf in lagging.leaves() if lagging.moves else ():
            # Computes the cached hyperparameters now. Cached inside a lax.cond, they would leak.
            lagging.for_step(leaf)
            leaf.owners = owners.get(leaf.path) if owners else None
            found[leaf.path] = View(lagging, leaf, lagging.flow.grads[leaf.path], backend)

    visit_lagging_rows(pipeline, params, state, collect)
    return found


def visit_lagging_rows(pipeline: Pipeline, params: Params, state: OptState, look: Action) -> None:
    """Calls ``look`` for each chain that catches up, and stores nothing."""
    with jax.numpy_dtype_promotion("standard"):
        pipeline.visit_lagging_rows(_flow_of(params), state, look)


def _flow_of(params: Params) -> Flow:
    """Makes a flow that skips ``None`` and Python floats, which never lag and may lack slots."""
    flow = Flow.of_params(params)
    skipped = (path for path, x in flow.grads.items() if x is None or type(x) in (float, complex))
    flow.leaves |= {path: Leaf(path) for path in skipped}
    return flow
