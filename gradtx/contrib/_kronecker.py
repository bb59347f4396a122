"""The Kronecker-factored statistics that SOAP and Shampoo share.

A leaf's last two axes are the matrix, and any axes before them are a stack of matrices. The left
side of a gradient ``G`` has the statistic ``G G^T``, and the right side has ``G^T G``. A side that
is too long has no statistic, and ``None`` then stands for the identity matrix.
"""

from collections.abc import Callable
from typing import TypeVar

import jax.numpy as jnp
from jax import Array, lax

from gradtx.rule.slots import Shape, ShapedSlot

SIDES = {"left": -2, "right": -1}
"""The axis whose length is the size of each side's statistic."""

T = TypeVar("T")


def side_slot(side: str, max_size: int, *, identity: bool = False) -> ShapedSlot:
    """Declares a state array with one square matrix for that side of each matrix in the stack."""

    def shape(leaf: Shape) -> Shape | None:
        size = leaf[SIDES[side]] if len(leaf) >= 2 else 0
        return (*leaf[:-2], size, size) if 0 < size <= max_size else None

    def eye(shape: Shape) -> Array:
        return jnp.broadcast_to(jnp.eye(shape[-1]), shape)

    return ShapedSlot(
        eye if identity else 0.0,
        shape=shape,
        along=lambda leaf: (*range(len(leaf) - 2), None, None),
    )


def product(*matrices: Array | None) -> Array:
    """Multiplies matrices in full precision, which keeps a basis orthogonal on accelerators too."""
    result, *rest = (x for x in matrices if x is not None)
    for matrix in rest:
        result = jnp.matmul(result, matrix, precision=lax.Precision.HIGHEST)
    return result


def adjoint(matrix: Array | None) -> Array | None:
    return None if matrix is None else matrix.mT.conj()


def gram(grad: Array, side: str) -> Array:
    """Computes ``G G^T`` or ``G^T G``, as a mean and not a sum, so that it cannot overflow."""
    vectors = lax.stop_gradient(grad if side == "left" else grad.mT.conj())
    return product(vectors / max(vectors.shape[-1], 1), adjoint(vectors))


def with_unit_scale(statistic: Array) -> Array:
    """Divides by the largest entry, which keeps the solvers in range and changes no eigenvector."""
    largest = jnp.max(jnp.abs(statistic), (-2, -1), keepdims=True)
    return statistic / jnp.where(largest > 0, largest, 1)


def refreshed(due: Array, compute: Callable[[], T], old: T) -> T:
    """Returns ``compute()`` if ``due``, or else ``old`` without paying for the decomposition."""
    return lax.cond(due, compute, lambda: old)
