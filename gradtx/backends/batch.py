"""The input and output of a back end: leaves of one type, with their whole arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.engine.leaf_step import Inputs, LeafStep, Scalars
from gradtx.rule.slots import Arrays
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of, leading_sizes
from gradtx.storage.codec import SCALES, Format
from gradtx.storage.rounding import element_index


class Member(NamedTuple):
    """One leaf of a batch.

    Attributes:
        grad: An array, or ``SparseRows`` with a vector of ids. The ids may repeat, and each is
            either inside the table or padding.
        drift: How far catch-up has moved the parameter so far, in the shape of the gradient or of
            its coalesced values.
        slots: The stored arrays of each stage.
        seed: The seed for rounding the new parameter, if it is narrow.
        rounded: If ``param`` is a master copy, the model's parameter, which may have been edited.
    """

    grad: Any
    param: Array | None
    drift: Array | None
    slots: Mapping[str, Arrays]
    seed: Array | None = None
    rounded: Array | None = None


class Batch(NamedTuple):
    """The arguments of one ``LeafStep``, for all the leaves of one type.

    Attributes:
        leaf_indices: For each stage, a ``uint32`` vector with each member's position in that
            stage's ``leaf_counts``.
    """

    scalars: Scalars
    leaf_indices: Mapping[str, Array | np.ndarray]
    members: list[Member]

    def only(self, start: int, stop: int) -> "Batch":
        leaf_indices = {key: vector[start:stop] for key, vector in self.leaf_indices.items()}
        return Batch(self.scalars, leaf_indices, self.members[start:stop])

    def coalesced(self) -> "Batch":
        """Sums the values of repeated ids in each sparse gradient."""
        if not isinstance(self.members[0].grad, SparseRows):
            return self
        return self._replace(members=[x._replace(grad=x.grad.coalesce()) for x in self.members])


class Result(NamedTuple):
    """A member's new slots, with either its update and drift or its new parameter."""

    slots: Mapping[str, Arrays]
    update: Any = None
    drift: Array | None = None
    param: Array | None = None


def has_rows(formats: tuple[Format, ...], key: str) -> bool:
    """Tells whether the stored array under ``key`` keeps the parameter's first axis."""
    return any(key in each.keys and each.axes[:1] == (0,) for each in formats)


def split_by_row(key: str, array: Array, rows: SparseRows) -> Array:
    """Gives a stored array the leading axes of ``rows``, so that it can be indexed by their ids.

    Only the block scales of stacked tables need this: they are ``[fields, vocabulary * blocks]``.
    """
    is_merged = depth_of(rows) == 2 and key.endswith(SCALES)
    return array.reshape(*leading_sizes(rows.num_rows), -1) if is_merged else array


def inputs_of(step: LeafStep, member: Member) -> Inputs[Array]:
    """Returns the member's whole arrays, or for a coalesced sparse gradient its rows of each."""
    ids = member.grad.indices if isinstance(member.grad, SparseRows) else None
    grad, formats = member.grad if ids is None else member.grad.values, step.formats

    def read(array: Array, key: str = "", by_row: bool = True) -> Array:
        if by_row and ids is not None:
            return indexing.read_rows(
                split_by_row(key, array, member.grad), ids, depth_of(member.grad)
            )
        return jnp.asarray(array)

    slots = {
        stage: {
            key: read(array, key, has_rows(formats[stage], key)) for key, array in arrays.items()
        }
        for stage, arrays in member.slots.items()
    }
    coded = {each.axes for of_stage in formats.values() for each in of_stage if each.needs_noise}
    indices = {axes: element_index([grad.shape[x] for x in axes], ids) for axes in coded}
    param, rounded = (None if x is None else read(x) for x in (member.param, member.rounded))
    real_rows = None if ids is None else ids != indexing.PADDING
    return Inputs(grad, param, member.drift, slots, indices, real_rows, rounded)
