"""Functions that move one pytree toward another, and keep no state."""

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, DType, PyTree, Scalar
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Leaves, quote
from gradtx.engine import matching
from gradtx.rule import fields
from gradtx.sparse.rows import SparseRows

StepCount = TypeAliasType("StepCount", int | np.integer | np.ndarray | Array)
"""A number of steps, which may be traced."""


def moving_average(
    average: PyTree,
    value: PyTree,
    decay: Scalar,
    step: ArrayLike | None = None,
    zero_debias: bool = True,
) -> PyTree:
    """Takes one step of an exponential moving average, as TensorFlow.js's ``movingAverage`` does.

    Use it for an average that you keep outside the optimizer's state, such as that of a metric:

        rate = (1 - decay) / (1 - decay**step) if zero_debias else 1 - decay
        average + rate * (value - average)

    Args:
        average: The average so far, as a pytree of float arrays.
        value: The new value, with the same paths, shapes and dtypes. A ``None`` leaf leaves its
            average unchanged.
        decay: The decay rate, in [0, 1]. With ``zero_debias`` it must be below 1.
        step: The number of this step, counted from 1. It is required with ``zero_debias``.
        zero_debias: Whether to apply bias correction, so that the initial average has no share in
            the result.

    Returns:
        The new average. It is float32 or wider, since a 16-bit average would stop moving.

    Raises:
        TypeError: If a value is ``SparseRows``, or its dtype differs from its average's. A 16-bit
            value may have a float32 average.

    Examples:
        With bias correction, the first average is the first value.

        >>> import jax.numpy as jnp, gradtx
        >>> average, value = jnp.zeros(1), jnp.array([8.0])
        >>> print(gradtx.moving_average(average, value, 0.75, step=1))
        [8.]
        >>> print(gradtx.moving_average(average, value, 0.75, zero_debias=False))
        [2.]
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
        rate = _averaging_rate(decay, step if zero_debias else None, dtypes.real(dtype))
        start, target = jnp.asarray(old, dtype), jnp.asarray(new, dtype)
        result[path] = start + rate.astype(dtype) * (target - start)
    return olds.rebuild(result)


def incremental_update(new_tensors: PyTree, old_tensors: PyTree, step_size: ArrayLike) -> PyTree:
    """Moves one pytree part of the way toward another, as in a target network's soft update.

    This is also called Polyak averaging:

        step_size * new + (1 - step_size) * old

    Args:
        new_tensors: The pytree to move toward, such as the online network's parameters.
        old_tensors: The pytree to move, with the same paths and shapes.
        step_size: The fraction of the way to move, in [0, 1].

    Returns:
        The blend, in float32 or wider, since a 16-bit average would stop moving. Leaves that are
        not floats are taken from ``new_tensors``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> online, target = {"w": jnp.array([8.0])}, {"w": jnp.array([0.0])}
        >>> for _ in range(2):
        ...     target = gradtx.incremental_update(online, target, 0.25)
        ...     print(target["w"])
        [2.]
        [3.5]
    """
    rate = fields.check_of(fields.momentum_rate())(step_size, "incremental_update: step_size")
    news, olds = _matching_leaves(new_tensors, old_tensors, "incremental_update")
    result = dict(news)
    for path, new in news.items():
        if dtypes.is_trainable(new):
            dtype = dtypes.wide(dtypes.dtype_of(new), dtypes.dtype_of(olds[path]))
            new, old, weight = (jnp.asarray(x, dtype) for x in (new, olds[path], rate))
            result[path] = weight * new + (1 - weight) * old
    return news.rebuild(result)


def periodic_update(
    new_tensors: PyTree, old_tensors: PyTree, steps: StepCount, update_period: StepCount
) -> PyTree:
    """Replaces one pytree with another at regular steps, as in a target network's hard update.

    Paper: Mnih et al., 2013, https://arxiv.org/abs/1312.5602

    Args:
        new_tensors: The pytree to copy, such as the online network's parameters.
        old_tensors: The pytree to keep in between, with the same structure, shapes and dtypes.
        steps: The current step count, as an integer, which may be traced.
        update_period: The number of steps between copies. At least 1.

    Returns:
        ``new_tensors`` if ``steps`` is a multiple of ``update_period``, and else ``old_tensors``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> target = jnp.array(0.0)
        >>> for step in 1, 2, 3:
        ...     online = jnp.array(10.0 * step)
        ...     target = gradtx.periodic_update(online, target, step, update_period=2)
        ...     print(target)
        0.0
        20.0
        20.0
    """
    if not isinstance(update_period, Tracer):
        update_period = fields.as_count(update_period, "periodic_update: update_period")
    _matching_leaves(new_tensors, old_tensors, "periodic_update")
    return lax.cond(steps % update_period == 0, lambda: new_tensors, lambda: old_tensors)


def _matching_leaves(new_tensors: PyTree, old_tensors: PyTree, name: str) -> tuple[Leaves, Leaves]:
    """Flattens both pytrees, and checks that their paths and shapes agree."""
    news, olds = Leaves(new_tensors), Leaves(old_tensors)
    present = {path for path, old in olds.items() if old is not None}
    matching.check_paths(news, present, present, f"{name}: new_tensors do not match old_tensors")
    for path, new in news.items():
        if new is not None:
            what = f"{name}: the new {quote(path)}"
            matching.check_shape(new, dtypes.shape_of(olds[path]), what, "the old one")
    return news, olds


def _averaging_rate(decay: Scalar, step: ArrayLike | None, dtype: DType) -> Array:
    """Returns ``1 - decay``, divided by ``1 - decay**step`` if there is a step."""
    rate = jnp.asarray(1 - decay, dtype)
    if step is None:
        return rate
    log_decay = jnp.log1p(-jnp.minimum(rate, 1 - jnp.finfo(dtype).epsneg))
    # The numerator and the denominator are computed alike, so that step 1 gives exactly 1.
    return jnp.expm1(log_decay) / jnp.expm1(jnp.asarray(step, dtype) * log_decay)


def _checked_step(step: ArrayLike | None) -> Scalar:
    advice = "Count steps from 1, or pass zero_debias=False."
    if step is None:
        raise ValueError(f"moving_average: zero_debias needs the step. {advice}")
    number = fields.as_number(step, "moving_average: step")
    if isinstance(number, float) and not number >= 1:
        raise ValueError(f"moving_average: step must be at least 1, got {step}. {advice}")
    return number


def _check_pair(old: ArrayLike, new: object, what: str) -> None:
    if isinstance(new, SparseRows):
        raise TypeError(f"{what} is SparseRows. Call to_dense(), or use ema() or params_ema().")
    matching.check_shape(new, dtypes.shape_of(old), what, "the average")
    want, got = (getattr(x, "dtype", dtypes.dtype_of(x)) for x in (old, new))
    is_widened = want == np.float32 and dtypes.is_trainable(new) and got.itemsize == 2
    if not dtypes.is_trainable(old) or not (got == want or is_widened):
        raise TypeError(
            f"{what} is {got}, and the average is {want}. Cast both to one float dtype."
        )
