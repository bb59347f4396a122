"""Flushing and reading the tables of a whole optimizer, outside its step."""

import functools
from collections.abc import Collection
from typing import Any

import jax

from gradtx.aliases import PyTree
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.arrears import Action, Arrears
from gradtx.core.tree.flow import Flow, Leaf
from gradtx.core.tree.flushing import flush_dense_leaves, flush_tables
from gradtx.core.tree.placement import placed_update
from gradtx.core.tree.reading import View
from gradtx.paths import Leaves, Path


def catches_up(tx: Transform) -> bool:
    return any(part.stage.is_clock for part in pipeline_of(tx).parts())


def flushed(
    tx: Transform,
    params: PyTree,
    state: Any,
    only: Collection[Path] | None = None,
    action: Action = flush_tables,
) -> tuple[PyTree, Any]:
    """The parameters and the state with all leaves, or ``only`` some, up to date."""

    def run(_: PyTree, state: Any, params: PyTree) -> tuple[PyTree, Any]:
        flow = _flow_of(params)
        for leaf in flow:
            leaf.update = leaf.update if only is None or leaf.path in only else None
        state = pipeline_of(tx).with_arrears(flow, state, action)
        return flow.grads.rebuild({path: leaf.param for path, leaf in flow.leaves.items()}), state

    with jax.numpy_dtype_promotion("standard"):
        trained, state = placed_update(run, params, state, params)
    old, new = Leaves(params), Leaves(trained)
    return old.rebuild(
        {path: x if new.get(path) is None else new[path] for path, x in old.items()}
    ), state


def with_current(
    tx: Transform, params: PyTree, state: Any, dense: Collection[Path], *, may_fuse: bool
) -> tuple[PyTree, Any]:
    """Flushes a step's dense leaves. That is free unless they lag, and spares them catch-up."""
    action = functools.partial(flush_dense_leaves, may_fuse=may_fuse)
    return flushed(tx, params, state, dense, action) if dense else (params, state)


def views(tx: Transform, params: PyTree, state: Any, *, may_fuse: bool) -> dict[Path, View]:
    """For each leaf whose weights can lag."""
    flow, found = _flow_of(params), {}

    def collect(arrears: Arrears) -> None:
        for leaf in filter(arrears.tracks, arrears.flow) if arrears.clock.moves else ():
            arrears.plan(leaf, ticks=False)  # Caches its numbers here, and not inside some branch.
            found[leaf.path] = View(arrears, leaf, flow.grads[leaf.path], may_fuse)

    with jax.numpy_dtype_promotion("standard"):
        pipeline_of(tx).with_arrears(flow, state, collect)
    return found


def _flow_of(params: PyTree) -> Flow:
    """Skips ``None``, and Python's floats, which never lag and may have no slots."""
    flow = Flow.of_params(params)
    skipped = (path for path, x in flow.grads.items() if x is None or type(x) in (float, complex))
    flow.leaves |= {path: Leaf(path) for path in skipped}
    return flow
