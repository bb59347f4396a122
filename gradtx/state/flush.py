"""``flush``, ``up_to_date`` and ``averaged_params``, the weights to evaluate or export."""

from __future__ import annotations

import functools
from collections.abc import Callable
from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax.sharding import NamedSharding

from gradtx.base import dtypes, jax_internals, meshes
from gradtx.base.aliases import OptState, Params, TransformationLike
from gradtx.base.paths import Leaves
from gradtx.catch_up.edits import check_rows_reachable
from gradtx.catch_up.optimizer import flushed, views
from gradtx.core.choosing_backends import backend_for, checked_fused
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import (
    GradientTransformation,
    Transform,
    cached_with,
    catches_up,
    pipeline_of,
)
from gradtx.engine.flow import Flow
from gradtx.engine.layout import codecs_of
from gradtx.interop.frameworks import with_static_leaves, without_static_leaves
from gradtx.interop.mutation import without_changes
from gradtx.sparse.indexing import check_fits_32_bits
from gradtx.sparse.split_table import Specs, owners_of
from gradtx.sparse.substitution import call_with
from gradtx.state import formats
from gradtx.state.migrate import carry_over
from gradtx.transforms.average import params_ema

T = TypeVar("T")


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
    if (pipeline := pipeline_of(transform)).is_state(params):
        raise TypeError("the parameters and the state are swapped. Call flush(tx, params, state).")
    if catches_up(transform) and formats.lacks_histories(state):
        state = carry_over(state, transform, params)[0]
        return formats.flushed_without_histories(pipeline, params, state)
    check_rows_reachable(pipeline, state, "flush")
    if not catches_up(transform) or jax_internals.is_staging() or not _is_hashable(transform):
        return flushed(pipeline, params, state)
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
        return jax.tree.leaves(with_static_leaves(flushed(pipeline_of(tx), params, state)))

    return jax.jit(run, out_shardings=list(shardings))


def _is_hashable(tx: Transform) -> bool:
    """Returns whether ``tx`` can be a cache key. A user's schedule may be unhashable."""
    try:
        hash(tx)
    except TypeError:
        return False
    return True


def up_to_date(
    fn: Callable[..., T], tx: TransformationLike, state: OptState, *, fused: bool | None = None
) -> Callable[..., T]:
    """Wraps ``fn(params, ...)`` so that it reads every embedding table as if it had been flushed.

    With ``catch_up=True``, the stored rows that sparse gradients skipped lag behind those of dense
    training. The wrapped function catches up only the rows that ``fn`` looks up, and stores
    nothing. Use it to evaluate during training, and around the loss in a training step of your own.
    ``train_step`` does this automatically, and ``TrainState`` needs neither this nor ``flush``.

    Args:
        fn: Any function whose first argument is the parameters. If it reads a table other than by
            row lookups, the whole table is caught up.
        tx: The optimizer. If it does not catch up, ``fn`` gets the parameters unchanged.
        state: The optimizer's state that belongs to the parameters that you will pass.
        fused: Whether the lookups may run as native CPU kernels. ``None`` uses them where that is
            safe, ``True`` raises an error if they are unavailable, and ``False`` never uses them.

    Returns:
        A function with the same arguments and result as ``fn``. Under ``gradtx.grad``, its tables
        get ``SparseRows`` gradients.

    Examples:
        Row 0 misses the second step, in which its momentum would have moved it by -0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(2)
        >>> state = tx.init(table)
        >>> for row in (0, 1):
        ...     updates, state = tx.update(gradtx.SparseRows([row], [1.0], 2), state)
        ...     table = gradtx.apply_updates(table, updates)
        >>> def predict(table, row):
        ...     return table[row]
        >>> print(predict(table, 0), gradtx.up_to_date(predict, tx, state)(table, 0))
        -1.0 -1.5
    """
    if not callable(fn):
        raise TypeError(
            f"up_to_date: fn must be a function, got {fn!r}. Call up_to_date(fn, tx, state)."
        )
    if isinstance(state, GradientTransformation):
        raise TypeError("the optimizer and the state are swapped. Call up_to_date(fn, tx, state).")
    transform, fused = as_transform(tx, "up_to_date: tx"), checked_fused(fused, "up_to_date")
    return reading_caught_up_rows(fn, transform, state, fused)


def reading_caught_up_rows(
    fn: Callable[..., T],
    transform: Transform,
    state: OptState,
    fused: bool | None,
    specs: Specs = (),
) -> Callable[..., T]:
    """Does the work of ``up_to_date``, for parameters that may be split as ``specs`` says."""
    check_rows_reachable(pipeline_of(transform), state, "up_to_date")

    @functools.wraps(fn)
    def caught_up(params: Params, /, *args: Any, **kwargs: Any) -> T:
        check_fits_32_bits((args, kwargs), "up_to_date")
        if not catches_up(transform):
            return fn(params, *args, **kwargs)
        backend = type(backend_for(transform, fused, (params, state, args, kwargs)))
        tables = views(pipeline_of(transform), params, state, backend, owners_of(params, specs))

        def on_a_copy(params: Params) -> T:
            name = "up_to_date"
            return without_changes(lambda x: fn(x, *args, **kwargs), params, name, name)

        return call_with(on_a_copy, params, tables)

    return caught_up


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
