"""Bringing a matrix's singular values near 1, by a few matrix products."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf.arithmetic import divide, norm, normalized, polar, root


def orthogonalized(
    x: Array, coefficients: Sequence[Sequence[float]], preconditioning: str, eps: Any
) -> Array:
    """For a stack of matrices. Each ``(a, b, c)`` maps singular values to ``as + bs³ + cs⁵``."""
    if x.shape[-2] > x.shape[-1]:
        return orthogonalized(x.mT, coefficients, preconditioning, eps).mT
    x = _within_one(x, preconditioning, eps)
    for a, b, c in coefficients:
        gram = _gram(x)
        x = a * x + (b * gram + c * gram @ gram) @ x
    return x


def _within_one(x: Array, preconditioning: str, eps: Any) -> Array:
    """Scaled so that no singular value is above 1."""
    if preconditioning == "frobenius":
        return normalized(x, (-2, -1), eps=eps)
    size, unit = polar(x, (-2, -1))
    size = jnp.minimum(size, float(jnp.finfo(size.dtype).max))
    x = size * unit
    if preconditioning == "spectral":
        return divide(x, size * jnp.linalg.matrix_norm(unit, ord=2, keepdims=True) + eps)
    gram = _gram(unit)
    bound = (
        jnp.abs(gram).sum(-1, keepdims=True) if preconditioning == "aol" else norm(gram, (-2, -1))
    )
    return x / jnp.maximum(size * root(bound), 1e-4)


def _gram(x: Array) -> Array:
    """``x @ x.mT.conj()``, as one contraction, with no transposed copy of ``x``."""
    return jnp.einsum("...ik,...jk->...ij", x, x.conj())
