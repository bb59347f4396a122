"""The weights to evaluate with."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes, jaxprs, meshes
from gradtx.aliases import PyTree
from gradtx.core.catching_up import catches_up, flushed
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.slots import LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.clock import LAST_FLUSH
from gradtx.core.tree.layout import codecs_of
from gradtx.frameworks import with_static_leaves, without_static_leaves
from gradtx.paths import Leaves
from gradtx.sparse.indexing import is_known
from gradtx.state import histories, replay
from gradtx.state.migrate import carried_over
from gradtx.state.old_state import OldState
from gradtx.transforms.average import params_ema


def flush(tx: Any, params: PyTree, state: Any) -> tuple[PyTree, Any]:
    """Catches every row up, before exporting the weights. Training can go on from the result.

    Keep both results: with the old state, the new parameters would catch up a second time.

    It costs one pass over the tables, and changes nothing that is already up to date. For large
    tables, ``jax.jit(flush, static_argnums=0, donate_argnums=(1, 2))`` saves their copies. It also
    converts a state whose catch-up was stored in format 1.

    >>> import gradtx
    >>> tx, params = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
    >>> state = tx.init(params)
    >>> for row in (0, 1):
    ...     updates, state = tx.update(gradtx.SparseRows([row], [1.0], 2), state)
    ...     params = gradtx.apply_updates(params, updates)
    >>> print(params, flush(tx, params, state)[0])
    [-1. -1.] [-1.5 -1. ]
    """
    transform = as_transform(tx, "flush: tx")
    if pipeline_of(transform).is_state(params):
        raise TypeError("the parameters and the state are swapped. Call flush(tx, params, state).")
    if catches_up(transform) and histories.is_format_1(OldState(state)):
        state, _ = carried_over(state, transform, params)
        return flushed(transform, params, state, action=replay.flush)
    reachable(transform, state, "flush")
    if not catches_up(transform) or jaxprs.is_staging() or not _is_hashable(transform):
        return flushed(transform, params, state)
    leaves, structure = jax.tree.flatten(with_static_leaves((params, state)))
    new = _compiled(transform, structure, tuple(map(meshes.known_sharding, leaves)))(leaves)
    kept = (x if dtypes.shape_of(x) else old for x, old in zip(new, leaves, strict=True))
    return without_static_leaves(jax.tree.unflatten(structure, kept))


@functools.lru_cache(maxsize=32)
def _compiled(tx: Transform, structure: Any, shardings: tuple[Any, ...]) -> Callable[..., Any]:
    """A flush of the leaves of ``(params, state)``, which keep their shardings."""

    def run(leaves: list[Any]) -> list[Any]:
        params, state = without_static_leaves(jax.tree.unflatten(structure, leaves))
        return jax.tree.leaves(with_static_leaves(flushed(tx, params, state)))

    return jax.jit(run, out_shardings=list(shardings))


def _is_hashable(tx: Transform) -> bool:
    """It is not if a schedule of the user's own is not."""
    try:
        hash(tx)
    except TypeError:
        return False
    return True


def reachable(tx: Any, state: Any, caller: str) -> Transform:
    """``tx`` as a transform, unless rows lag inside a pair that is not gradtx's own."""
    transform = as_transform(tx, f"{caller}: tx")
    for stage, own in pipeline_of(transform).walk_with_state(state):
        arrays = Leaves(own) if stage.is_foreign else {}
        for path in (path for path in arrays if path[-2:] == (CLOCK, LAST_FLUSH)):
            lags = jnp.any(arrays[path] != arrays[*path[:-1], LEAF_COUNTS])
            if not is_known(lags) or lags:
                raise TypeError(
                    f"{caller}: an optimizer that catches up is inside a transformation that is "
                    "not gradtx's own, such as optax.chain, where its rows cannot be reached.\n"
                    "  Join the stages with gradtx.chain. Only if nothing outside that optimizer "
                    f"changes its updates, you may instead give {caller} it and its own state."
                )
    return transform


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
    leaves = Leaves(params, static_floats=True)
    result = dict(leaves)
    for stage, stage_state in pipeline.walk_with_state(state):
        if isinstance(stage.value, params_ema):
            (codec,) = codecs_of(stage.layout())
            for path, stored in Leaves(stage_state[codec.name]).items():
                if stored is not None and dtypes.is_trainable(leaves[path]):
                    average = codec.read({codec.name: stored})
                    result[path] = jnp.array(average, dtypes.dtype_of(leaves[path]))
    return leaves.rebuild(result)
