"""``apply_gradients``: computing the updates and applying them in one call."""

from collections.abc import Collection, Mapping
from typing import Any

from jax import Array

from gradtx.base.aliases import OptState, Params, TransformationLike, Updates
from gradtx.base.dtypes import is_narrow
from gradtx.base.paths import Leaves, Path
from gradtx.catch_up.optimizer import flush_dense
from gradtx.core.apply_updates import add_all, check_key
from gradtx.core.choosing_backends import backend_for, checked_fused
from gradtx.core.foreign import NEEDS_WHOLE_ARRAY, as_transform, is_own_update
from gradtx.core.seeds import step_seed
from gradtx.core.step import take_step, update_function
from gradtx.core.transformation import catches_up, check_not_swapped, pipeline_of
from gradtx.engine import slow_weights
from gradtx.engine.leaf_step import Goal
from gradtx.engine.placement import sharded_step
from gradtx.sparse.exchange import Owners
from gradtx.sparse.rows import densified, is_rows


def apply_gradients(
    tx: TransformationLike,
    params: Params,
    grads: Updates,
    state: OptState,
    *,
    fused: bool | None = None,
    key: Array | None = None,
    **extra_args: object,
) -> tuple[Params, OptState]:
    """Takes one optimizer step, and returns the new parameters and state.

    It gives the result of these two calls, to rounding:

        updates, state = tx.update(grads, state, params, **extra_args)
        params = apply_updates(params, updates, key=key)

    On the CPU, joining them lets the whole chain run as one native kernel for each leaf, which
    reads and writes the parameter and its optimizer state once. The step is in place when the
    outermost ``jit`` donates ``params`` and ``state``. ``summary`` says which leaves get a kernel.

    Args:
        tx: The optimizer: gradtx's, optax's or your own. Only gradtx's gets native kernels.
        params: The parameters.
        grads: The gradients, in the structure of ``params``. Each leaf is an array, ``SparseRows``,
            or ``None`` to skip that parameter.
        state: The optimizer's state, from ``tx.init`` or from the previous step.
        fused: Whether to use native kernels. ``None`` uses them wherever they are safe, and XLA
            elsewhere. ``True`` raises an error that says what prevents a kernel, though a leaf
            still runs on XLA if a stage needs the whole array. ``False`` uses only XLA.
        key: A new PRNG key for each step, for the stochastic rounding of 16-bit weights. By default
            the noise comes from the step count.
        extra_args: Keyword arguments for ``tx.update``, such as the loss as ``value``.

    Returns:
        ``(params, state)`` after the step.

    Examples:
        Update rows 1 and 3 of a table. The two gradients of row 1 are summed.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.sgd(0.5, momentum=0.9), jnp.ones(4)
        >>> grads = gradtx.SparseRows([1, 3, 1], [1.0, 1.0, 1.0], num_rows=4)
        >>> table, state = gradtx.apply_gradients(tx, table, grads, tx.init(table))
        >>> print(table)
        [1.  0.  1.  0.5]
    """
    transform = as_transform(tx, "apply_gradients: tx")
    call = "apply_gradients(tx, params, grads, state)"
    check_not_swapped(transform, state, grads, params, call)
    check_key(key, "apply_gradients")
    fused = checked_fused(fused, "apply_gradients")
    if slow_weights.are_in_params(pipeline_of(transform), params):
        return apply_step(tx, params, grads, state, False, key, extra_args, ())
    current: Collection[Path] = ()
    if params is not None and is_own_update(transform) and catches_up(transform):
        current = dense_leaves(grads)
        backend = type(backend_for(transform, fused, (params, grads, state)))
        params, state = flush_dense(pipeline_of(transform), params, state, current, backend)
    return apply_step(tx, params, grads, state, fused, key, extra_args, current)


def dense_leaves(grads: Updates) -> set[Path]:
    given = Leaves(grads).items()
    return {path for path, x in given if x is not None and not is_rows(x)}


def apply_step(
    tx: TransformationLike,
    params: Params,
    grads: Updates,
    state: OptState,
    fused: bool | None,
    key: Array | None,
    extra_args: dict[str, Any],
    current: Collection[Path],
    owners: Mapping[Path, Owners] | None = None,
) -> tuple[Params, OptState]:
    """Does the work of ``apply_gradients``. No row of the leaves in ``current`` needs catch-up."""
    transform = as_transform(tx, "apply_gradients: tx")
    pipeline, trees = pipeline_of(transform), (grads, state, params)
    backend, seed = backend_for(transform, fused, trees), step_seed(params, state, key)
    needs_updates = params is None or slow_weights.are_in_params(pipeline, params)
    if is_own_update(transform) and not needs_updates:
        options: Any = {
            "backend": backend,
            "goal": Goal.PARAM,
            "current": current,
            "owners": owners,
        }

        def step(*arguments: Any) -> tuple[Params, OptState]:
            return take_step(pipeline, *arguments[:-1], seed=arguments[-1], **options)

        return sharded_step(step, grads, state, params, extra_args, seed)
    if is_own_update(transform):
        updates, state = update_function(pipeline, trees, current=current)(*trees, extra_args)
    else:
        given = Leaves(grads)
        reasons = {path: NEEDS_WHOLE_ARRAY for path, x in given.items() if is_rows(x)}
        pipeline.on_densified(reasons, given)
        updates, state = tx.update(densified(grads), state, params, **extra_args)
        if seed is None:  # With no step count, 16-bit updates get the noise that needs none.
            updates = _in_narrow_dtypes(updates, Leaves(params))
    return add_all(params, updates, seed), state


def _in_narrow_dtypes(updates: Updates, params: Leaves) -> Updates:
    given = Leaves(updates)
    narrow = (k for k, x in given.items() if isinstance(x, Array) and is_narrow(params.get(k)))
    return given.rebuild({**given, **{k: given[k].astype(params[k].dtype) for k in narrow}})
