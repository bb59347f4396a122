"""What a back end is given and returns: leaves of one type, with their whole arrays."""

from collections.abc import Mapping
from typing import Any, NamedTuple

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.core.leaf.codec import SCALES, Format
from gradtx.core.leaf.step import Inputs, LeafStep, Scalars
from gradtx.core.spec.slots import Arrays, Shape
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, depth_of, leading_sizes


class Member(NamedTuple):
    """One leaf.

    Attributes:
        grad: An array, or ``SparseRows`` with a vector of clean ids, which may repeat.
        drift: In the shape of the gradient, or of its coalesced values.
        key: The PRNG key to round the new parameter with, if it is rounded stochastically.
    """

    grad: Any
    param: Array | None
    drift: Array | None
    slots: Mapping[str, Arrays]
    key: Array | None = None


class Batch(NamedTuple):
    """The operands of one ``LeafStep``. ``leaf_indices`` has a ``uint32`` for each stage and member."""

    scalars: Scalars
    leaf_indices: Mapping[str, Any]
    members: list[Member]

    def only(self, start: int, stop: int) -> "Batch":
        leaf_indices = {key: vector[start:stop] for key, vector in self.leaf_indices.items()}
        return Batch(self.scalars, leaf_indices, self.members[start:stop])

    def coalesced(self) -> "Batch":
        if not isinstance(self.members[0].grad, SparseRows):
            return self
        return self._replace(members=[x._replace(grad=x.grad.coalesce()) for x in self.members])


class Result(NamedTuple):
    """A member's new slots, with its update and drift, or else with its new parameter."""

    slots: Mapping[str, Arrays]
    update: Any = None
    drift: Array | None = None
    param: Array | None = None


def has_rows(formats: tuple[Format, ...], key: str) -> bool:
    """Whether the array under this key has the parameter's first axis as its own."""
    return any(key in each.keys and each.axes[:1] == (0,) for each in formats)


def in_rows(key: str, array: Any, rows: SparseRows) -> Any:
    """A slot with the rows' leading axes. Stacked tables keep their rows' scales side by side."""
    is_merged = depth_of(rows) == 2 and key.endswith(SCALES)
    return array.reshape(*leading_sizes(rows.num_rows), -1) if is_merged else array


def inputs_of(step: LeafStep, member: Member) -> Inputs:
    """The member's whole arrays, or for coalesced rows the same rows of each."""
    ids = member.grad.indices if isinstance(member.grad, SparseRows) else None
    grad, formats = member.grad if ids is None else member.grad.values, step.formats

    def read(array: Any, key: str = "", by_row: bool = True) -> Array:
        if by_row and ids is not None:
            return indexing.read_rows(in_rows(key, array, member.grad), ids, depth_of(member.grad))
        return jnp.asarray(array)

    slots = {
        stage: {
            key: read(array, key, has_rows(formats[stage], key)) for key, array in arrays.items()
        }
        for stage, arrays in member.slots.items()
    }
    coded = {each.axes for own in formats.values() for each in own if each.coded}
    indices = {axes: element_index([grad.shape[x] for x in axes], ids) for axes in coded}
    param = None if member.param is None else read(member.param)
    real_rows = None if ids is None else ids != indexing.PADDING
    return Inputs(grad, param, member.drift, slots, indices, real_rows)


def element_index(shape: Shape | list[int], ids: Array | None) -> Array:
    """Each element's index in the flattened table, whose rows ``ids`` the first axis stands for."""
    index = jnp.zeros((1,) * len(shape), jnp.uint32)
    for axis, size in enumerate(shape):
        along = jnp.arange(size, dtype=jnp.uint32) if axis or ids is None else ids
        others = [other for other in range(len(shape)) if other != axis]
        index = index * np.uint32(size % 2**32) + jnp.expand_dims(along.astype(jnp.uint32), others)
    return index
