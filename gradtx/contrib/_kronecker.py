"""What SOAP and Shampoo share: statistics of a matrix's rows and of its columns.

A leaf's last two axes are the matrix, and any before them are a stack. Each side has a statistic
of its own unless it is too long, and here ``None`` stands for the identity.
"""

from collections.abc import Callable
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.spec.slots import Shape, ShapedSlot

SIDES = {"left": -2, "right": -1}


def side_slot(side: str, largest: int, *, identity: bool = False) -> ShapedSlot:
    """A square matrix for that side of each matrix in the stack."""

    def shape(leaf: Shape) -> Shape | None:
        size = leaf[SIDES[side]] if len(leaf) >= 2 else 0
        return (*leaf[:-2], size, size) if 0 < size <= largest else None

    def eye(shape: Shape) -> Array:
        return jnp.broadcast_to(jnp.eye(shape[-1]), shape)

    return ShapedSlot(
        eye if identity else 0.0,
        shape=shape,
        along=lambda leaf: (*range(len(leaf) - 2), None, None),
    )


def product(*matrices: Any) -> Array:
    """In full precision, since a basis must stay orthogonal on an accelerator too."""
    result, *rest = (x for x in matrices if x is not None)
    for matrix in rest:
        result = jnp.matmul(result, matrix, precision=lax.Precision.HIGHEST)
    return result


def adjoint(matrix: Any) -> Any:
    return None if matrix is None else matrix.mT.conj()


def gram(grad: Array, side: str) -> Array:
    """``G G^T`` or ``G^T G``, over the length of the other side so that it cannot overflow."""
    vectors = lax.stop_gradient(grad if side == "left" else adjoint(grad))
    return product(vectors / max(vectors.shape[-1], 1), adjoint(vectors))


def with_unit_scale(statistic: Array) -> Array:
    """Divided by its largest entry. That changes no eigenvector, and keeps the solvers in range."""
    largest = jnp.max(jnp.abs(statistic), (-2, -1), keepdims=True)
    return statistic / jnp.where(largest > 0, largest, 1)


def refreshed(due: Array, compute: Callable[[], Any], old: Any) -> Any:
    """A branch and not a select, so that the other steps skip the decomposition."""
    return lax.cond(due, compute, lambda: old)
