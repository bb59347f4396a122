"""Which back end each leaf gets, found by tracing a step."""

import dataclasses
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes
from gradtx.aliases import PyTree, Selector
from gradtx.combinators.accumulate import MultiSteps
from gradtx.core.apply_gradients import check_may_fuse, dense_leaves, stepped
from gradtx.core.backends.dispatch import Kernels
from gradtx.core.backends.native.availability import Unavailable
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.flow import Flow
from gradtx.paths import Path, join
from gradtx.sparse.indexing import usual_depth
from gradtx.sparse.rows import SparseRows, num_rows_of


@dataclasses.dataclass(frozen=True)
class Backend:
    """What runs a leaf's step in ``train_step`` and ``apply_gradients``, by default.

    Attributes:
        name: ``"native"`` or ``"XLA"``, or ``"unknown"`` if a step with such a gradient fails.
        reason: Why.
        source: The C++ of its native kernels, in the order in which they run.
    """

    name: str
    reason: str
    source: str = dataclasses.field(default="", repr=False)


def backends(tx: Transform, params: PyTree, state: Any, sparse: Selector) -> dict[str, Backend]:
    """For each trained leaf. ``params`` and ``state`` may hold ``jax.ShapeDtypeStruct``."""
    flow, kernels = Flow.of_params(params), Kernels(is_dry_run=True)
    ids = dict.fromkeys(flow.select(sparse, "summary: sparse"), 2)
    for stage in pipeline_of(tx).walk():
        ids |= stage.room(flow) if isinstance(stage, MultiSteps) else {}

    def gradient(path: Path, param: jax.Array) -> Any:
        if path not in ids or not param.ndim:
            return param
        depth = usual_depth(param.shape)
        values = jnp.zeros((ids[path], *param.shape[depth:]), param.dtype)
        return SparseRows(jnp.zeros(ids[path], jnp.int32), values, num_rows_of(param.shape, depth))

    def step(trained: dict[Path, jax.Array], state: Any) -> None:
        grads = flow.grads.rebuild({path: gradient(path, x) for path, x in trained.items()})
        params = flow.grads.rebuild({**flow.grads, **trained})
        stepped(tx, params, grads, state, kernels, None, {"value": 0.0}, dense_leaves(grads))

    types = {x.path: (dtypes.shape_of(x.param), dtypes.dtype_of(x.param)) for x in flow}
    try:
        check_may_fuse(tx, params, required=False)
        jax.eval_shape(step, {k: jax.ShapeDtypeStruct(*x) for k, x in types.items()}, state)
    except Unavailable as reason:
        return dict.fromkeys(map(join, types), Backend("XLA", str(reason)))
    except (TypeError, ValueError) as error:
        fact = str(error).partition("\n")[0]
        return dict.fromkeys(map(join, types), Backend("unknown", f"a step fails: {fact}"))
    return {
        join(path): _backend(kernels.sources.get(path), kernels.reasons.get(path)) for path in types
    }


def _backend(sources: list[str] | None, reason: str | None) -> Backend:
    if not sources:
        return Backend("XLA", reason or "no rule updates it on its own")
    kernels = "one fused kernel" if len(sources) == 1 else f"{len(sources)} fused kernels"
    rest = f", and XLA where {reason}" if reason else ""
    return Backend("native", kernels + rest, "\n".join(sources))
