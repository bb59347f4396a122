"""Running means and step counts, for stages that are written as a pair of functions."""

import math
import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import PyTree
from gradtx.core.leaf.arithmetic import square
from gradtx.tree_utils.leaves import dense, is_rows, map_leaves, on_values


def update_moment(updates: PyTree, moments: PyTree, decay: Any, order: Any) -> PyTree:
    """``decay * moment + (1 - decay) * update**order``. Every row decays, touched or not.

    >>> print(update_moment(jnp.array(4.0), jnp.array(8.0), 0.5, 2))
    12.0
    """
    return _blended(lambda x: x**order, updates, moments, decay)


def update_moment_per_elem_norm(updates: PyTree, moments: PyTree, decay: Any, order: Any) -> PyTree:
    """``update_moment``, with the modulus of a complex update."""

    def power(x: Array) -> Array:
        if not jnp.iscomplexobj(x):
            return x**order
        return square(x) ** (order // 2) if order % 2 == 0 else jnp.abs(x) ** order

    return _blended(power, updates, moments, decay)


def update_infinity_moment(updates: PyTree, moments: PyTree, decay: Any, eps: Any) -> PyTree:
    """``max(decay * moment, |update| + eps)``, as in AdaMax."""

    def one(update: Any, moment: Any) -> Any:
        return None if update is None else jnp.maximum(decay * moment, abs(dense(update)) + eps)

    return map_leaves(one, updates, moments, with_none=True)


def bias_correction(moment: PyTree, decay: Any, count: Any) -> PyTree:
    """``moment / (1 - decay**count)``, with that difference accurate for a decay near 1.

    >>> print(f"{bias_correction(jnp.array(1e-7), 0.9999999, 1):.4f}")
    1.0000
    """
    with jax.numpy_dtype_promotion("standard"):
        if isinstance(decay, float) and decay > 0:
            share = -jnp.expm1(jnp.asarray(count) * math.log(decay))
        else:
            share = 1 - jnp.asarray(decay) ** count

        def one(x: Any) -> Any:
            dtype = jnp.result_type(x, 1.0)
            return (x / share.astype(dtypes.real(dtypes.wide(dtype)))).astype(dtype)

        return map_leaves(lambda leaf: on_values(one, leaf), moment)


def safe_increment(count: Any) -> Array:
    """``count + 1``, which stops at the largest number of its dtype.

    >>> print(safe_increment(jnp.array([5, 127], jnp.int8)))
    [  6 127]
    """
    count = jnp.asarray(count)
    if dtypes.is_kind(count, jnp.floating):
        return jnp.minimum(count + 1, jnp.finfo(count.dtype).max)
    if not dtypes.is_kind(count, jnp.integer):
        raise ValueError(f"safe_increment takes integers or real floats, got {count.dtype}.")
    return count + (count < jnp.array(jnp.iinfo(count.dtype).max, count.dtype)).astype(count.dtype)


def _blended(power: Callable[[Any], Any], updates: PyTree, moments: PyTree, decay: Any) -> PyTree:
    def one(update: Any, moment: Any) -> Any:
        if update is None:
            return None
        term = on_values(
            lambda x: (1 - decay) * power(x), update.coalesce() if is_rows(update) else update
        )
        new = decay * moment + term
        _warn_if_stuck(dtypes.dtype_of(new), decay)
        return new

    return map_leaves(one, updates, moments, with_none=True)


def _warn_if_stuck(dtype: Any, decay: Any) -> None:
    is_known = isinstance(decay, float) and jnp.issubdtype(dtype, jnp.floating)
    if is_known and dtype != dtypes.wide(dtype) and 0 < 1 - decay < jnp.finfo(dtype).eps / 2:
        warnings.warn(
            f"a running mean in {dtype} loses a decay of {decay} to rounding. Keep it in float32: "
            "start from gradtx.tree.zeros_like(params, jnp.float32).",
            stacklevel=2,
        )
