"""The Newton-Schulz iteration, which moves a matrix's singular values toward 1."""

import functools
from collections.abc import Sequence

import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import Scalar
from gradtx.rule.arithmetic import divide, norm, norm_and_direction, normalized, root

# By default a GPU multiplies float32 as TF32, and a TPU as bfloat16.
_product = functools.partial(jnp.matmul, precision=lax.Precision.HIGHEST)


def orthogonalized(
    x: Array, coefficients: Sequence[Sequence[float]], preconditioning: str, eps: Scalar
) -> Array:
    """Approximately orthogonalizes each matrix of a stack.

    Each ``(a, b, c)`` is one iteration, and maps a singular value ``s`` to
    ``a * s + b * s**3 + c * s**5``.
    """
    if x.shape[-2] > x.shape[-1]:
        return orthogonalized(x.mT, coefficients, preconditioning, eps).mT
    x = _prescaled(x, preconditioning, eps)
    for a, b, c in coefficients:
        gram = _gram(x)
        x = a * x + _product(b * gram + _product(c * gram, gram), x)
    return x


def _prescaled(x: Array, preconditioning: str, eps: Scalar) -> Array:
    """Scales each matrix so that no singular value is above 1, as the iteration requires."""
    if preconditioning == "frobenius":
        return normalized(x, (-2, -1), eps=eps)
    size, unit = norm_and_direction(x, (-2, -1))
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
    """Computes ``x @ x.mT.conj()`` as one contraction, with no transposed copy of ``x``."""
    return jnp.einsum("...ik,...jk->...ij", x, x.conj(), precision=lax.Precision.HIGHEST)
