"""Moving averages and step counts, for transformations written as an ``(init, update)`` pair."""

import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, PyTree, Updates
from gradtx.rule.arithmetic import square
from gradtx.tree_utils.leaves import dense, is_rows, map_leaves, on_values

Exponent = TypeAliasType("Exponent", float | np.integer | np.floating | np.ndarray | Array)


def update_moment(updates: Updates, moments: PyTree, decay: ArrayLike, order: Exponent) -> PyTree:
    """Updates an exponential moving average of a power of the gradients.

    For each leaf:

        moment = decay * moment + (1 - decay) * update**order

    A ``SparseRows`` update counts as its dense table, so every row of the moment decays. The
    result is float32 or wider, since in 16 bits a decay near 1 is lost to rounding.

    Args:
        updates: The gradients. Where a leaf is ``None``, so is the result.
        moments: The current moments, a pytree of arrays with the same structure.
        decay: The decay rate, such as Adam's ``b1``.
        order: The power: 1 for the first moment, 2 for the second.

    Returns:
        The new moments.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads, moments = {"w": jnp.array([2.0, -4.0])}, {"w": jnp.zeros(2)}
        >>> for _ in range(2):
        ...     moments = gradtx.update_moment(grads, moments, decay=0.5, order=1)
        ...     print(moments["w"])
        [ 1. -2.]
        [ 1.5 -3. ]
    """
    return _moving_average(lambda x: x**order, updates, moments, decay)


def update_moment_per_elem_norm(
    updates: Updates, moments: PyTree, decay: ArrayLike, order: Exponent
) -> PyTree:
    """Updates a moving average of a power of the gradients, or of their modulus if complex.

    Use it for a second moment, which must stay real for complex parameters. For each leaf:

        moment = decay * moment + (1 - decay) * abs(update) ** order  # If complex.
        moment = decay * moment + (1 - decay) * update**order  # If real, as in optax.

    A ``SparseRows`` update counts as its dense table, so every row of the moment decays.

    Args:
        updates: The gradients. Where a leaf is ``None``, so is the result.
        moments: The current moments, a pytree of arrays with the same structure.
        decay: The decay rate, such as Adam's ``b2``.
        order: The power, usually 2.

    Returns:
        The new moments.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads, moments = {"w": jnp.array([3 + 4j])}, {"w": jnp.zeros(1)}
        >>> print(gradtx.update_moment_per_elem_norm(grads, moments, decay=0.5, order=2)["w"])
        [12.5]
    """

    def power(x: Array) -> Array:
        if not jnp.iscomplexobj(x):
            return x**order
        return square(x) ** (order // 2) if order % 2 == 0 else jnp.abs(x) ** order

    return _moving_average(power, updates, moments, decay)


def update_infinity_moment(
    updates: Updates, moments: PyTree, decay: ArrayLike, eps: ArrayLike
) -> PyTree:
    """Updates a decaying maximum of the gradients' absolute values, as AdaMax does.

    For each leaf:

        moment = maximum(decay * moment, abs(update) + eps)

    A ``SparseRows`` update is converted to its dense table.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        updates: The gradients. Where a leaf is ``None``, so is the result.
        moments: The current moments, a pytree of arrays with the same structure.
        decay: The decay rate, such as AdaMax's ``b2``.
        eps: Added to the absolute value, so that dividing by the moment is safe.

    Returns:
        The new moments.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> grads, moments = jnp.array([-3.0, 1.0]), jnp.array([4.0, 4.0])
        >>> print(gradtx.update_infinity_moment(grads, moments, decay=0.5, eps=0.0))
        [3. 2.]
    """

    def one(update: Any, moment: Any) -> Any:
        if update is None:
            return None
        return jnp.maximum(_wide(decay) * _wide(moment), abs(_wide(dense(update))) + _wide(eps))

    return map_leaves(one, updates, moments, with_none=True)


def bias_correction(moment: PyTree, decay: ArrayLike, count: ArrayLike) -> PyTree:
    """Corrects a moving average for having started at zero, as Adam does.

    For each leaf:

        corrected = moment / (1 - decay**count)

    If ``decay`` is a Python float, the denominator stays accurate near ``decay=1``, where optax
    loses digits to float32 rounding. Float leaves keep their dtype, and ``SparseRows`` stay sparse.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        moment: A pytree of moving averages.
        decay: The decay rate of those averages.
        count: The number of updates that they include, at least 1.

    Examples:
        After one step, the corrected average is the gradient itself.

        >>> import jax.numpy as jnp, gradtx
        >>> moment = gradtx.update_moment(jnp.array(5.0), jnp.array(0.0), decay=0.9, order=1)
        >>> print(f"{moment:.2f} {gradtx.bias_correction(moment, decay=0.9, count=1):.2f}")
        0.50 5.00
    """
    with jax.numpy_dtype_promotion("standard"):
        if isinstance(decay, float) and decay > 0:
            correction = -jnp.expm1(jnp.asarray(count) * math.log(decay))
        else:
            correction = 1 - jnp.asarray(decay) ** count

        def one(x: Any) -> Any:
            dtype = jnp.result_type(x, 1.0)
            return (x / correction.astype(dtypes.real(dtypes.wide(dtype)))).astype(dtype)

        return map_leaves(lambda leaf: on_values(one, leaf), moment)


def safe_increment(count: ArrayLike) -> Array:
    """Adds 1 to a step count, but stops at the largest value of its dtype instead of overflowing.

    Args:
        count: A number or an array, of integers or real floats.

    Raises:
        ValueError: If ``count`` is boolean or complex.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> print(gradtx.safe_increment(jnp.array([5, 127], jnp.int8)))
        [  6 127]
    """
    count = jnp.asarray(count)
    if dtypes.is_kind(count, jnp.floating):
        return jnp.minimum(count + 1, jnp.finfo(count.dtype).max)
    if not dtypes.is_kind(count, jnp.integer):
        raise ValueError(f"safe_increment takes integers or real floats, got {count.dtype}.")
    return count + (count < jnp.array(jnp.iinfo(count.dtype).max, count.dtype)).astype(count.dtype)


def _moving_average(
    power: Callable[[Any], Any], updates: Updates, moments: PyTree, decay: ArrayLike
) -> PyTree:
    def one(update: Any, moment: Any) -> Any:
        if update is None:
            return None
        update = update.coalesce() if is_rows(update) else update
        term = on_values(lambda x: (1 - _wide(decay)) * power(_wide(x)), update)
        return _wide(decay) * _wide(moment) + term

    return map_leaves(one, updates, moments, with_none=True)


def _wide(x: Any) -> Any:
    """Converts 16-bit floats to float32, in which a decay near 1 is not lost to rounding."""
    return jnp.asarray(x, jnp.float32) if dtypes.is_narrow(x) else x


safe_int32_increment = safe_increment
