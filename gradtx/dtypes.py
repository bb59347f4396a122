"""Which leaves are trained, and in what precision."""

import functools
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np


def dtype_of(leaf: Any) -> Any:
    """The dtype that JAX would give a leaf, or ``None`` for what is not a number or an array."""
    if hasattr(leaf, "dtype") and hasattr(leaf, "shape"):
        return jax.dtypes.canonicalize_dtype(leaf.dtype, allow_extended_dtype=True)
    if isinstance(leaf, int | float | complex):
        return jax.dtypes.canonicalize_dtype(type(leaf))
    return None


def shape_of(leaf: Any) -> tuple[int, ...]:
    return tuple(getattr(leaf, "shape", ()))


def is_kind(leaf: Any, kind: Any) -> bool:
    dtype = dtype_of(leaf)
    return dtype is not None and jnp.issubdtype(dtype, kind)


def is_trainable(leaf: Any) -> bool:
    """True for real and complex leaves; false for integers, booleans, keys and non-arrays."""
    return is_kind(leaf, jnp.inexact)


def wide(*dtypes: Any) -> np.dtype:
    """The dtype to compute in: the widest of ``dtypes``, and at least float32."""
    large = (d for d in map(np.dtype, dtypes) if d.kind in "fc" and d.itemsize >= 4)
    return functools.reduce(np.promote_types, large, np.dtype(np.float32))


def real(dtype: Any) -> np.dtype:
    """The dtype of the real part."""
    return np.dtype(jnp.finfo(dtype).dtype)
