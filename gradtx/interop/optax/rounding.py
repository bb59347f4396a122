"""Rounding gradtx's float32 results to optax's 16-bit dtypes, so that small changes count."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, Params, PyTree, Updates
from gradtx.base.paths import Leaves, Path, join
from gradtx.storage.rounding import seed_of
from gradtx.storage.weights import rounded
from gradtx.transforms import tracking


def widened(x: Any) -> Any:
    return jnp.asarray(x, jnp.float32) if dtypes.is_narrow(x) else x


def narrowed(x: ArrayLike, dtype: DType, count: Array | None, name: str) -> Array:
    """Casts to ``dtype``, stochastically if that is narrower than float32.

    The noise comes from the step count. Where optax keeps none, it comes from all of ``x``, and
    so changes whenever any element does.
    """
    if dtypes.is_narrow(x) or not dtypes.is_narrow(jax.ShapeDtypeStruct((), dtype)):
        return jnp.asarray(x, dtype)
    x = jnp.asarray(x, jnp.float32)
    if count is None:
        count = jnp.sum(
            lax.bitcast_convert_type(lax.stop_gradient(x), jnp.uint32), dtype=jnp.uint32
        )
    return rounded(x, dtype, seed_of(name, count, 0), None)


def as_optax_returns(
    new: Updates, grads: Updates, params: Params, count: Array | None, are_steps: bool
) -> Updates:
    """Gives each dense update the dtype of its gradient, unless its parameter is wider.

    If the updates ``are_steps`` for 16-bit weights, each becomes the distance to the weight's
    stochastically rounded next value. Plain addition, as in Equinox, then loses nothing.
    """
    given, weights, leaves = Leaves(grads), Leaves(params), Leaves(new)

    def one(path: Path, update: Any) -> Any:
        param: Any = weights.get(path)
        like = [x for x in (given.get(path), param) if dtypes.is_trainable(x)]
        if not (isinstance(update, Array) and any(map(dtypes.is_narrow, like))):
            return update
        if are_steps and dtypes.is_narrow(param) and update.shape == param.shape:
            start = widened(param)
            end = narrowed(start + widened(update), param.dtype, count, join(path))
            update = jnp.where(jnp.isfinite(start), widened(end) - start, widened(update))
        kinds = set(map(dtypes.dtype_of, like))
        return update.astype(kinds.pop()) if len(kinds) == 1 else update

    return leaves.rebuild({path: one(path, x) for path, x in leaves.items()})


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: ArrayLike) -> PyTree:
    """Returns ``step_size * new_tensors + (1 - step_size) * old_tensors``, in their own dtypes.

    16-bit results are rounded stochastically, so a small step counts on average over an array.
    """
    news, olds = Leaves(new_tensors), Leaves(old_tensors)
    results = Leaves(tracking.incremental_update(new_tensors, old_tensors, step_size))

    def one(path: Path, result: Any) -> Any:
        dtype = dtypes.dtype_of(news[path])
        is_narrow = dtypes.is_narrow(news[path]) and dtypes.dtype_of(olds[path]) == dtype
        return narrowed(result, dtype, None, join(path)) if is_narrow else result

    return results.rebuild({path: one(path, x) for path, x in results.items()})
