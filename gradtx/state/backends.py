"""Finds which back end updates each leaf, by tracing a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.backend import Native
from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, Selector
from gradtx.base.paths import Path, join
from gradtx.combinators.accumulate import MultiSteps
from gradtx.core.apply_gradients import dense_leaves
from gradtx.core.choosing_backends import check_may_fuse
from gradtx.core.step import take_step
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine.flow import Flow
from gradtx.engine.leaf_step import Goal
from gradtx.sparse.indexing import guess_depth
from gradtx.sparse.rows import SparseRows, num_rows_of


@dataclasses.dataclass(frozen=True)
class Backend:
    """The back end that updates a leaf in ``train_step`` and ``apply_gradients`` by default.

    Attributes:
        name: ``"native"`` or ``"XLA"``, or ``"unknown"`` if tracing the step raised an error.
        reason: Why the leaf gets that back end.
        source: The C++ source of the leaf's native kernels, in the order in which they run.
    """

    name: str
    reason: str
    source: str = dataclasses.field(default="", repr=False)


def backends(
    tx: Transform, params: Params, state: OptState, sparse: Selector
) -> dict[str, Backend]:
    """Returns each trained leaf's back end. The trees may hold ``jax.ShapeDtypeStruct``."""
    flow, kernels = Flow.of_params(params), Native()
    id_counts = dict.fromkeys(flow.select(sparse, "summary: sparse"), 2)
    for stage in pipeline_of(tx).walk():
        id_counts |= stage.max_rows_by_leaf(flow) if isinstance(stage, MultiSteps) else {}

    def gradient(path: Path, param: jax.Array) -> jax.Array | SparseRows:
        if path not in id_counts or not param.ndim:
            return param
        depth = guess_depth(param.shape)
        values = jnp.zeros((id_counts[path], *param.shape[depth:]), param.dtype)
        return SparseRows(
            jnp.zeros(id_counts[path], jnp.int32), values, num_rows_of(param.shape, depth)
        )

    def step(trained: dict[Path, jax.Array], state: OptState) -> None:
        grads = flow.grads.rebuild({path: gradient(path, x) for path, x in trained.items()})
        params = flow.grads.rebuild({**flow.grads, **trained})
        options: Any = {"backend": kernels, "goal": Goal.PARAM, "current": dense_leaves(grads)}
        take_step(pipeline_of(tx), grads, state, params, {"value": 0.0}, is_dry_run=True, **options)

    types = {x.path: (dtypes.shape_of(x.param), dtypes.dtype_of(x.param)) for x in flow}
    try:
        check_may_fuse(tx, params, required=False)
        jax.eval_shape(step, {k: jax.ShapeDtypeStruct(*x) for k, x in types.items()}, state)
    except Unavailable as reason:
        return dict.fromkeys(map(join, types), Backend("XLA", str(reason)))
    except (TypeError, ValueError) as error:
        return dict.fromkeys(map(join, types), Backend("unknown", f"a step fails: {error}"))
    return {
        join(path): _backend(kernels.sources.get(path), kernels.reasons.get(path)) for path in types
    }


def _backend(sources: list[str] | None, reason: str | None) -> Backend:
    if not sources:
        return Backend("XLA", reason or "no rule updates it on its own")
    kernels = "one fused kernel" if len(sources) == 1 else f"{len(sources)} fused kernels"
    rest = f", and XLA where {reason}" if reason else ""
    return Backend("native", kernels + rest, "\n".join(sources))
