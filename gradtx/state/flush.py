"""``flush`` and ``averaged_params``, which return the weights to evaluate or export."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from gradtx.base import dtypes, jax_internals, meshes
from gradtx.base.aliases import OptState, Params, TransformationLike
from gradtx.base.paths import Leaves
from gradtx.catch_up.clock import LAST_FLUSH
from gradtx.catch_up.optimizer import catches_up, flushed
from gradtx.catch_up.rows import CLOCK
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import Transform, cached_with, pipeline_of
from gradtx.engine.flow import Flow
from gradtx.engine.layout import codecs_of
from gradtx.interop.frameworks import with_static_leaves, without_static_leaves
from gradtx.rule.slots import LEAF_COUNTS
from gradtx.sparse.indexing import is_concrete
from gradtx.state import formats as replay
from gradtx.state import histories
from gradtx.state.migrate import carry_over
from gradtx.state.old_state import OldState
from gradtx.transforms.average import params_ema


def flush(tx: TransformationLike, params: Params, state: OptState) -> tuple[Params, OptState]:
    """Brings every row up to date, for an optimizer with ``catch_up=True``.

    With catch-up, a row that sparse gradients skipped gets its missed momentum and weight decay
    only when it is next touched, so the stored weights lag. Flush before you export the weights,
    edit the model, or read the optimizer's moments. To evaluate during training, ``up_to_date`` is
    cheaper. ``TrainState`` needs neither: its ``params`` are always up to date.

    Training can continue from the results, but keep both: with the old state, the new parameters
    would catch up a second time.

    Flushing costs one pass over the tables, and changes nothing that is already up to date. For
    large tables, ``jax.jit(gradtx.flush, static_argnums=0, donate_argnums=(1, 2))`` works in place.
    ``flush`` also converts a checkpoint whose catch-up state is in format 1.

    Args:
        tx: The optimizer. If it does not catch up, the parameters and the state keep their values.
        params: The parameters.
        state: The optimizer's state that belongs to ``params``.

    Returns:
        The new ``(params, state)``.

    Raises:
        TypeError: If rows lag inside a transformation from another library, such as
            ``optax.chain``.

    Examples:
        Row 0 misses the second step, in which its momentum would have moved it by -0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     updates, state = tx.update(gradtx.SparseRows([row], [1.0], 2), state)
        ...     table = gradtx.apply_updates(table, updates)
        >>> print(table)
        [-1. -1.]
        >>> table, state = gradtx.flush(tx, table, state)
        >>> print(table)
        [-1.5 -1. ]
    """
    transform = as_transform(tx, "flush: tx")
    if pipeline_of(transform).is_state(params):
        raise TypeError("the parameters and the state are swapped. Call flush(tx, params, state).")
    if catches_up(transform) and histories.is_format_1(OldState(state)):
        state = carry_over(state, transform, params)[0]
        return flushed(transform, params, state, action=replay.flush)
    check_rows_reachable(transform, state, "flush")
    if not catches_up(transform) or jax_internals.is_staging() or not _is_hashable(transform):
        return flushed(transform, params, state)
    leaves, structure = jax.tree.flatten(with_static_leaves((params, state)))
    shardings = tuple(map(meshes.known_sharding, leaves))
    new = cached_with(transform, _jitted_flush)(transform, structure, shardings)(leaves)
    kept = (x if dtypes.shape_of(x) else old for x, old in zip(new, leaves, strict=True))
    return without_static_leaves(jax.tree.unflatten(structure, kept))


def _jitted_flush(
    tx: Transform, structure: Any, shardings: tuple[NamedSharding | None, ...]
) -> Callable[[list[Any]], list[Any]]:
    """Jits a flush of the flat leaves of ``(params, state)``, which keep their shardings."""

    def run(leaves: list[Any]) -> list[Any]:
        params, state = without_static_leaves(jax.tree.unflatten(structure, leaves))
        return jax.tree.leaves(with_static_leaves(flushed(tx, params, state)))

    return jax.jit(run, out_shardings=list(shardings))


def _is_hashable(tx: Transform) -> bool:
    """Returns whether ``tx`` can be a cache key. A user's schedule may be unhashable."""
    try:
        hash(tx)
    except TypeError:
        return False
    return True


def check_rows_reachable(tx: TransformationLike, state: OptState, caller: str) -> Transform:
    """Returns ``tx`` as a ``Transform``. Raises if rows lag inside another library's wrapper."""
    transform = as_transform(tx, f"{caller}: tx")
    for stage, stage_state in pipeline_of(transform).walk_with_state(state):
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
    return transform


def averaged_params(tx: TransformationLike, state: OptState, params: Params) -> Params:
    """Returns the moving average of the weights that ``params_ema`` keeps, for evaluation.

    The average is caught up first, and is cast to the parameters' dtypes. The averaged arrays are
    copies, so they stay valid after a step donates the state.

    Args:
        tx: The optimizer, which must contain a ``params_ema`` stage.
        state: The optimizer's state.
        params: The current parameters.

    Returns:
        A tree like ``params``. A leaf that is frozen, or that ``params_ema`` does not average, has
        its current value.

    Raises:
        ValueError: If ``tx`` has no ``params_ema`` stage.

    Examples:
        One step moves the weight from 0 to -1, and the average halfway there.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.chain(gradtx.sgd(1.0), gradtx.params_ema(0.5, debias=False))
        >>> params = jnp.zeros(1)
        >>> updates, state = tx.update(jnp.ones(1), tx.init(params), params)
        >>> params = gradtx.apply_updates(params, updates)
        >>> print(params, gradtx.averaged_params(tx, state, params))
        [-1.] [-0.5]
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
    result, frozen = dict(leaves), pipeline.frozen_leaves(Flow.of_params(params))
    for stage, stage_state in pipeline.walk_with_state(state):
        if isinstance(stage.value, params_ema):
            (codec,) = codecs_of(stage.layout())
            for path, stored in Leaves(stage_state[codec.name]).items():
                if stored is not None and dtypes.is_trainable(leaves[path]) and path not in frozen:
                    average = codec.read({codec.name: stored})
                    result[path] = jnp.array(average, dtypes.dtype_of(leaves[path]))
    return leaves.rebuild(result)
