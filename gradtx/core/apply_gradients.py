"""``apply_gradients``: computing the updates and applying them in one call."""

import dataclasses
from collections.abc import Collection
from typing import Any

import jax
from jax import Array

from gradtx.backends.dispatch import Kernels
from gradtx.backends.native.availability import Unavailable, check_environment
from gradtx.backends.native.build import begin_step
from gradtx.backends.native.choice import required_error
from gradtx.base.aliases import OptState, Params, PyTree, TransformationLike, Updates
from gradtx.base.dtypes import is_narrow
from gradtx.base.paths import Leaves, Path
from gradtx.catch_up.optimizer import catches_up, flush_dense
from gradtx.core import apply_updates as apply
from gradtx.core.foreign import NEEDS_WHOLE_ARRAY, Foreign, as_transform
from gradtx.core.transformation import Transform, check_not_swapped, pipeline_of, run, updated
from gradtx.engine import slow_weights
from gradtx.engine.flow import Flow
from gradtx.engine.freezing import check_no_raw_gradients
from gradtx.engine.seeds import step_seed
from gradtx.rule.fields import as_flag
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
    apply.check_key(key, "apply_gradients")
    fused = checked_fused(fused, "apply_gradients")
    if slow_weights.are_in_params(pipeline_of(transform), params):
        return apply_step(tx, params, grads, state, False, key, extra_args, ())
    current: Collection[Path] = ()
    if params is not None and is_own_update(transform) and catches_up(transform):
        current = dense_leaves(grads)
        may_fuse = bool(kernels_for(transform, fused, (params, grads, state)))
        params, state = flush_dense(transform, params, state, current, may_fuse=may_fuse)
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
) -> tuple[Params, OptState]:
    """Does the work of ``apply_gradients``. No row of the leaves in ``current`` needs catch-up."""
    transform = as_transform(tx, "apply_gradients: tx")
    kernels = kernels_for(transform, fused, (params, grads, state))
    seed = step_seed(params, state, key)
    if kernels and params is not None:
        return fused_step(transform, params, grads, state, kernels, seed, extra_args, current)
    if is_own_update(transform):
        updates, state = updated(transform, grads, state, params, extra_args, current)
    else:
        given = Leaves(grads)
        reasons = {path: NEEDS_WHOLE_ARRAY for path, x in given.items() if is_rows(x)}
        pipeline_of(transform).on_densified(reasons, given)
        updates, state = tx.update(densified(grads), state, params, **extra_args)
        if seed is None:  # With no step count, 16-bit updates get the noise that needs none.
            updates = _in_narrow_dtypes(updates, Leaves(params))
    return apply.add_all(params, updates, seed), state


def _in_narrow_dtypes(updates: Updates, params: Leaves) -> Updates:
    given = Leaves(updates)
    narrow = (k for k, x in given.items() if isinstance(x, Array) and is_narrow(params.get(k)))
    return given.rebuild({**given, **{k: given[k].astype(params[k].dtype) for k in narrow}})


def fused_step(
    tx: Transform,
    params: Params,
    grads: Updates,
    state: OptState,
    kernels: Kernels,
    seed: Array | None,
    extra_args: dict[str, Any],
    current: Collection[Path],
) -> tuple[Params, OptState]:
    """Takes a step in which native kernels may write the new parameters directly."""
    old, pipeline = Leaves(params), pipeline_of(tx)
    new = dict(old)
    with jax.numpy_dtype_promotion("standard"):
        flow = Flow.of_grads(
            grads, params, extra_args, kernels, coalesce=False, per_example=pipeline.takes_examples
        )
        flow = dataclasses.replace(flow, is_final=True, seed=seed, current=current)
        check_no_raw_gradients(pipeline, flow)
        state = run(pipeline, flow, state)
        for path, leaf in flow.leaves.items():
            leaf.settle()
            if leaf.stepped is not None:
                new[path] = leaf.stepped
            elif leaf.update is not None:
                new[path] = apply.add(old[path], leaf.update, path, seed)
    return old.rebuild(new), state


def checked_fused(fused: object, caller: str) -> bool | None:
    try:
        return None if fused is None else as_flag(fused, "fused")
    except TypeError:
        raise TypeError(f"{caller}: fused must be None, True or False, got {fused!r}.") from None


def kernels_for(tx: Transform, fused: bool | None, arrays: PyTree) -> Kernels | None:
    """Returns permission to use native kernels on these arrays, or ``None`` to use only XLA."""
    if fused is False:
        return None
    try:
        check_may_fuse(tx, arrays, required=bool(fused))
    except Unavailable as reason:
        if fused:
            raise required_error(str(reason)) from None
        return None
    return Kernels(required=bool(fused))


def is_own_update(tx: Transform) -> bool:
    """Returns whether ``tx.update`` is the engine's, and not overridden or another library's."""
    return not isinstance(tx, Foreign) and type(tx).update is Transform.update


def check_may_fuse(tx: Transform, arrays: PyTree, *, required: bool) -> None:
    """Raises ``Unavailable``, with the reason, if this step cannot use native kernels."""
    check_environment(arrays, required=required)
    if not is_own_update(tx):
        raise Unavailable("the optimizer's update is not gradtx's own")
    begin_step(required=required)
