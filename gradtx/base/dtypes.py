"""Which leaves are trained, and in what precision."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import DType


def dtype_of(leaf: object) -> Any:
    """Returns the dtype that JAX would give a leaf, or ``None`` if it is not a number or array."""
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    if isinstance(leaf, int | float | complex):
        return jax.dtypes.canonicalize_dtype(type(leaf))
    return None


def shape_of(leaf: object) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def is_kind(leaf: object, kind: DType) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, kind)


def is_trainable(leaf: object) -> bool:
    """Returns whether a leaf is float or complex. Integers, booleans and PRNG keys are not."""
    return is_kind(leaf, jnp.inexact)


def is_narrow(leaf: object) -> bool:
    """Returns whether a leaf is a float of fewer than 32 bits."""
    return is_kind(leaf, jnp.floating) and dtype_of(leaf).itemsize < 4


def wide(*dtypes: Any) -> np.dtype:
    """Returns the dtype to compute in: the widest of ``dtypes``, and at least float32."""
    large = (d for d in map(np.dtype, dtypes) if d.kind in "fc" and d.itemsize >= 4)
    return functools.reduce(np.promote_types, large, np.dtype(np.float32))


def real(dtype: DType) -> np.dtype:
    """Returns the dtype of the real part, such as float32 for complex64."""
    return np.dtype(jnp.finfo(dtype).dtype)
