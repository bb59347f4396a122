"""Bags: groups of ids whose rows are summed, and whose gradients are therefore one row apiece."""

from collections.abc import Callable, Sequence
from typing import NamedTuple, TypeAlias

import jax.numpy as jnp
from jax import Array

from gradtx.base import meshes
from gradtx.sparse import indexing
from gradtx.sparse.indexing import PADDING, per_row


class Bags(NamedTuple):
    """How a vector of ids is grouped.

    Attributes:
        rows: One row for each bag, in float32 or wider. In a gradient it is the bag's gradient. For
            a lookup only its shape and dtype count, which are those of the result.
        bag_of: The bag of each id, as ``int32``, or ``PADDING`` for an id that is in none.
        weights: The weight of each id, in the dtype of ``rows``, or ``None`` if all are 1.
    """

    rows: Array
    bag_of: Array
    weights: Array | None = None

    def spread(self) -> Array:
        """Returns the gradient of each id: its bag's row, times its weight."""
        values = self._weighted(indexing.gather(self.rows, self.bag_of))
        return indexing.zero_padding(self.bag_of, values)

    def pooled(self, ids: Array, values: Array) -> Array:
        """Returns the weighted sum of each bag, from a row for each id. Padding adds nothing."""
        index = jnp.where(ids == PADDING, PADDING, self.bag_of)
        values = self._weighted(values.astype(self.rows.dtype))
        zeros, index, values = meshes.varying_alike(jnp.zeros_like(self.rows), index, values)
        return indexing.scatter_add(zeros, index, values)

    def padded(self, count: int) -> "Bags":
        """Returns the bags of ``count`` more ids, whose gradient is zero."""
        weights = None if self.weights is None else jnp.pad(self.weights, (0, count))
        return Bags(self.rows, jnp.pad(self.bag_of, (0, count), constant_values=PADDING), weights)

    def _weighted(self, values: Array) -> Array:
        return values if self.weights is None else values * per_row(self.weights, values.ndim)


Lookup: TypeAlias = Callable[[Array, Array, Bags | None], Array | None]
"""A faster ``table[ids]``, summed over the bags if there are any. It may decline with ``None``."""


def concatenated(parts: Sequence[Bags]) -> Bags:
    """Returns the bags of several vectors of ids, once those are concatenated."""
    if len(parts) == 1:
        return parts[0]
    indices, first = [], 0
    for part in parts:
        indices.append(jnp.where(part.bag_of == PADDING, PADDING, part.bag_of + first))
        first += len(part.rows)
    weights = [
        jnp.ones(len(x.bag_of), x.rows.dtype) if x.weights is None else x.weights for x in parts
    ]
    is_weighted = any(part.weights is not None for part in parts)
    return Bags(
        jnp.concatenate([part.rows for part in parts]),
        jnp.concatenate(indices),
        jnp.concatenate(weights) if is_weighted else None,
    )
