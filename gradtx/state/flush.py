"""The weights to evaluate with."""

from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.core.tree.apply import apply_updates
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import codecs_of
from gradtx.core.tree.placement import placed_update
from gradtx.paths import Leaves, PyTree
from gradtx.transforms.average import params_ema


def flush(tx: Any, params: PyTree, state: Any) -> tuple[PyTree, Any]:
    """Catches every row up, before evaluating or exporting. Training can go on from the result.

    It costs one pass over the tables, and changes nothing that is already up to date. For large
    tables, ``jax.jit(flush, static_argnums=0, donate_argnums=(1, 2))`` saves their copies.

    >>> import gradtx
    >>> tx, params = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
    >>> state = tx.init(params)
    >>> for row in (0, 1):
    ...     updates, state = tx.update(gradtx.SparseRows([row], [1.0], 2), state)
    ...     params = gradtx.apply_updates(params, updates)
    >>> print(params, flush(tx, params, state)[0])
    [-1. -1.] [-1.5 -1. ]
    """
    pipeline = pipeline_of(as_transform(tx, "flush: tx"))
    if pipeline.is_state(params):
        raise TypeError("the parameters and the state are swapped. Call flush(tx, params, state).")

    def catch_up(_: PyTree, state: Any, params: PyTree) -> tuple[PyTree, Any]:
        flow = Flow.of_params(params)
        state = pipeline.flush(flow, state)
        return flow.grads.rebuild({x.path: x.drift for x in flow}), state

    with jax.numpy_dtype_promotion("standard"):
        drifts, state = placed_update(catch_up, params, state, params)
    return apply_updates(params, drifts), state


def averaged_params(tx: Any, state: Any, params: PyTree) -> PyTree:
    """The average that ``params_ema`` keeps, caught up and in the parameters' dtypes.

    Leaves that it does not average are returned as they are. The averages are copies, so they
    outlive a step that donates the state.

    >>> import gradtx
    >>> tx, params = gradtx.chain(gradtx.sgd(1.0), params_ema(0.5, debias=False)), jnp.zeros(1)
    >>> updates, state = tx.update(jnp.ones(1), tx.init(params), params)
    >>> print(averaged_params(tx, state, gradtx.apply_updates(params, updates)))
    [-0.5]
    """
    pipeline = pipeline_of(as_transform(tx, "averaged_params: tx"))
    if not any(isinstance(stage.value, params_ema) for stage in pipeline.walk()):
        raise ValueError(
            "this optimizer keeps no average. Use chain(optimizer, params_ema(decay))."
        )
    if pipeline.is_state(params):
        raise TypeError(
            "the state and the parameters are swapped. Call averaged_params(tx, state, params)."
        )
    params, state = flush(tx, params, state)
    leaves = Leaves(params)
    result = dict(leaves)
    for stage, stage_state in pipeline.walk_with_state(state):
        if isinstance(stage.value, params_ema):
            (codec,) = codecs_of(stage.layout())
            for path, stored in Leaves(stage_state[codec.name]).items():
                if stored is not None:
                    average = codec.read({codec.name: stored})
                    result[path] = jnp.array(average, dtypes.dtype_of(leaves[path]))
    return leaves.rebuild(result)
