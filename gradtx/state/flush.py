"""The weights to evaluate with."""

import functools
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import dtypes, jaxprs, meshes
from gradtx.core.apply_gradients import checked_fused, kernels_for
from gradtx.core.catching_up import catches_up, flushed, views
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.slots import LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree.clock import LAST_FLUSH
from gradtx.core.tree.layout import codecs_of
from gradtx.paths import Leaves, PyTree
from gradtx.sparse.indexing import is_known
from gradtx.sparse.substitution import call_with
from gradtx.state import histories, replay
from gradtx.state.migrate import carried_over
from gradtx.state.old_state import OldState
from gradtx.transforms.average import params_ema


def up_to_date(
    fn: Callable[..., Any], tx: Any, state: Any, *, fused: bool | None = None
) -> Callable[..., Any]:
    """``fn(params, ...)``, in which the tables read as if they had been flushed.

    Under ``catch_up=True`` the stored rows lag behind the dense run. The result catches up just the
    rows that ``fn`` looks up, and stores nothing. Use it to evaluate in the middle of training, and
    around the loss in a step of your own. ``train_step`` does so by itself.

    Args:
        fn: Any function whose first argument is the parameters. A table that it reads other than by
            row lookups is caught up whole.
        tx: The optimizer. If it does not catch up, ``fn`` sees the parameters as they are.
        state: The optimizer's state that goes with those parameters.
        fused: With ``False``, the lookups do not run as native kernels.

    Returns:
        A function with ``fn``'s arguments. ``gradtx.grad`` of it gives the tables ``SparseRows``.

    >>> import gradtx
    >>> tx, table = gradtx.sgd(1.0, momentum=0.5, catch_up=True), jnp.zeros(3)
    >>> state = tx.init(table)
    >>> for row in (0, 1):
    ...     grads = gradtx.SparseRows([row], [1.0], 3)
    ...     table, state = gradtx.apply_gradients(tx, table, grads, state)
    >>> print(table[0], up_to_date(lambda table, row: table[row], tx, state)(table, 0))
    -1.0 -1.5
    """
    if not callable(fn):
        raise TypeError(
            f"up_to_date: fn must be a function, got {fn!r}. Call up_to_date(fn, tx, state)."
        )
    transform, fused = _checked(tx, state, "up_to_date"), checked_fused(fused, "up_to_date")

    @functools.wraps(fn)
    def caught_up(params: PyTree, /, *args: Any, **kwargs: Any) -> Any:
        if not catches_up(transform):
            return fn(params, *args, **kwargs)
        may_fuse = bool(kernels_for(transform, fused, (params, state, args, kwargs)))
        tables = views(transform, params, state, may_fuse=may_fuse)
        return call_with(lambda params: fn(params, *args, **kwargs), params, tables)

    return caught_up


def flush(tx: Any, params: PyTree, state: Any) -> tuple[PyTree, Any]:
    """Catches every row up, before exporting the weights. Training can go on from the result.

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
    if pipeline_of(as_transform(tx, "flush: tx")).is_state(params):
        raise TypeError("the parameters and the state are swapped. Call flush(tx, params, state).")
    if catches_up(as_transform(tx, "flush: tx")) and histories.is_format_1(OldState(state)):
        return flushed(tx, params, carried_over(state, tx, params)[0], action=replay.flush)
    transform = _checked(tx, state, "flush")
    if not catches_up(transform) or jaxprs.is_staging():
        return flushed(transform, params, state)
    leaves, structure = jax.tree.flatten((params, state))
    arrays = {n: x for n, x in enumerate(leaves) if dtypes.dtype_of(x) is not None}
    shardings = tuple(map(meshes.known_sharding, arrays.values()))
    new = _compiled(transform, structure, shardings)(arrays)
    return structure.unflatten(new.get(n, x) for n, x in enumerate(leaves))


@functools.lru_cache(maxsize=32)
def _compiled(tx: Transform, structure: Any, shardings: tuple[Any, ...]) -> Callable[..., Any]:
    """A flush of those leaves of ``(params, state)`` that are arrays. They keep their shardings."""

    def run(arrays: dict[int, Any]) -> list[Any]:
        # Anything else, such as a function in an Equinox module, is left out as a string would be.
        given = structure.unflatten(arrays.get(n, "") for n in range(structure.num_leaves))
        new = jax.tree.leaves(flushed(tx, *given))
        return [new[n] for n in arrays]

    compiled = jax.jit(run, out_shardings=list(shardings))
    return lambda arrays: dict(zip(arrays, compiled(arrays), strict=True))


def _checked(tx: Any, state: Any, caller: str) -> Transform:
    """Refuses rows that lag inside a pair that is not gradtx's own, where it cannot reach them."""
    transform = as_transform(tx, f"{caller}: tx")
    for stage, own in pipeline_of(transform).walk_with_state(state):
        arrays = Leaves(own) if stage.is_foreign else {}
        for path in (path for path in arrays if path[-2:] == (CLOCK, LAST_FLUSH)):
            lags = jnp.any(arrays[path] != arrays[*path[:-1], LEAF_COUNTS])
            if not is_known(lags) or lags:
                raise TypeError(
                    f"{caller}: an optimizer that catches up is inside a transformation that is "
                    "not gradtx's own, such as optax.chain, where its rows cannot be reached.\n"
                    f"  Join the stages with gradtx.chain, or call {caller} with the inner "
                    "optimizer and its own state."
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
