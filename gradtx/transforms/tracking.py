"""Functions that move one tree toward another, and keep no state."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes
from gradtx.aliases import PyTree, Scalar
from gradtx.core.spec import fields
from gradtx.core.tree import matching
from gradtx.paths import Leaves, quote
from gradtx.sparse.rows import SparseRows


def moving_average(
    average: PyTree, value: PyTree, decay: Scalar, step: Any = None, zero_debias: bool = True
) -> PyTree:
    """One step of a running mean, as TensorFlow.js's ``movingAverage``.

    ``average + (1 - decay) * (value - average)``, computed in float32 or wider and returned in the
    average's dtype.

    Args:
        average: A tree of float arrays.
        value: A tree with the same paths, shapes and dtypes.
        decay: In [0, 1], and below 1 with ``zero_debias``.
        step: The number of this step, from 1. Needed with ``zero_debias``.
        zero_debias: Whether to divide the increment by ``1 - decay**step``.

    >>> print(moving_average(jnp.zeros(1), jnp.ones(1), 0.75, zero_debias=False))
    [0.25]
    >>> print(moving_average(jnp.zeros(1), jnp.ones(1), 0.75, step=1))
    [1.]
    """
    zero_debias = fields.as_flag(zero_debias, "moving_average: zero_debias")
    declared = fields.decay_rate() if zero_debias else fields.momentum_rate()
    decay = fields.check_of(declared)(decay, "moving_average: decay")
    if zero_debias:
        step = _checked_step(step)
    olds, news = Leaves(average), Leaves(value)
    present = {path for path, old in olds.items() if old is not None}
    matching.check_paths(news, present, present, "moving_average: value does not match average")
    result = dict(olds)
    for path in present:
        old, new = olds[path], news.get(path)
        if new is None:
            continue
        _check_pair(old, new, f"moving_average: the value of {quote(path)}")
        dtype = dtypes.wide(dtypes.dtype_of(old))
        share = _share(decay, step if zero_debias else None, dtypes.real(dtype)).astype(dtype)
        start, target = jnp.asarray(old, dtype), jnp.asarray(new, dtype)
        result[path] = (start + share * (target - start)).astype(dtypes.dtype_of(old))
    return olds.rebuild(result)


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: Any) -> PyTree:
    """``step_size * new + (1 - step_size) * old``: a soft update of a target network.

    The result is float32 or wider, since a narrower average would stop moving. Leaves that are not
    floats are taken from ``new_tensors``.

    >>> print(incremental_update(jnp.ones(1), jnp.zeros(1), 0.25))
    [0.25]
    """
    share = fields.check_of(fields.momentum_rate())(step_size, "incremental_update: step_size")
    news, olds = _matched(new_tensors, old_tensors, "incremental_update")
    result = dict(news)
    for path, new in news.items():
        if dtypes.is_trainable(new):
            dtype = dtypes.wide(dtypes.dtype_of(new), dtypes.dtype_of(olds[path]))
            new, old, part = (jnp.asarray(x, dtype) for x in (new, olds[path], share))
            result[path] = part * new + (1 - part) * old
    return news.rebuild(result)


def periodic_update(
    new_tensors: PyTree, old_tensors: PyTree, steps: Any, update_period: Any
) -> PyTree:
    """``new_tensors`` where ``steps`` is a multiple of ``update_period``, else ``old_tensors``."""
    if not isinstance(update_period, jax.core.Tracer):
        update_period = fields.as_count(update_period, "periodic_update: update_period")
    _matched(new_tensors, old_tensors, "periodic_update")
    return lax.cond(steps % update_period == 0, lambda: new_tensors, lambda: old_tensors)


def _matched(new_tensors: PyTree, old_tensors: PyTree, name: str) -> tuple[Leaves, Leaves]:
    news, olds = Leaves(new_tensors), Leaves(old_tensors)
    present = {path for path, old in olds.items() if old is not None}
    matching.check_paths(news, present, present, f"{name}: new_tensors do not match old_tensors")
    for path, new in news.items():
        if new is not None:
            what = f"{name}: the new {quote(path)}"
            matching.check_shape(new, dtypes.shape_of(olds[path]), what, "the old one")
    return news, olds


def _share(decay: Scalar, step: Any, dtype: Any) -> Array:
    share = jnp.asarray(1 - decay, dtype)
    if step is None:
        return share
    log_decay = jnp.log1p(-jnp.minimum(share, 1 - jnp.finfo(dtype).epsneg))
    # Both sides take the same route, so that step 1 gives exactly 1.
    return jnp.expm1(log_decay) / jnp.expm1(jnp.asarray(step, dtype) * log_decay)


def _checked_step(step: Any) -> Any:
    advice = "Count steps from 1, or pass zero_debias=False."
    if step is None:
        raise ValueError(f"moving_average: zero_debias needs the step. {advice}")
    number = fields.as_number(step, "moving_average: step")
    if isinstance(number, float) and not number >= 1:
        raise ValueError(f"moving_average: step must be at least 1, got {step}. {advice}")
    return number


def _check_pair(old: Any, new: Any, what: str) -> None:
    if isinstance(new, SparseRows):
        raise TypeError(f"{what} is SparseRows. Call to_dense(), or use ema() or params_ema().")
    matching.check_shape(new, dtypes.shape_of(old), what, "the average")
    want, got = (getattr(x, "dtype", dtypes.dtype_of(x)) for x in (old, new))
    if not dtypes.is_trainable(old) or got != want:
        raise TypeError(
            f"{what} is {got}, and the average is {want}. Cast both to one float dtype."
        )
