"""Converting between a slot as a rule sees it and the arrays that store it in the state.

A ``Codec`` describes one slot of a stage, for any leaf. A ``Format`` describes it for one leaf.
"""

import dataclasses
import math
from collections.abc import Callable
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType
from gradtx.rule.slots import Arrays, HalfSlot, Shape, ShapedSlot, Slot, WideSlot
from gradtx.sparse.indexing import is_concrete
from gradtx.storage import narrow
from gradtx.storage.rounding import round_stochastically

SCALES = "_scales"
"""The suffix of the state key that holds a quantized slot's block scales."""

_SLICE = 2**20  # Elements.


class Format(NamedTuple):
    """How one slot of one leaf is stored.

    Attributes:
        axes: The parameter's axes that the slot keeps.
        dtype: The dtype of the stored array.
        real: Whether the slot holds magnitudes, such as a sum of squares.
        coded: Whether the array is in one of the formats of ``narrow.py``, and needs decoding.
        block: How many elements share a scale, or 0 if the slot is not quantized.
        is_shaped: Whether it is a ``ShapedSlot``, which is stored in the shape that the rule sees.
    """

    name: str
    axes: Shape
    dtype: np.dtype
    real: bool
    coded: bool
    block: int
    is_shaped: bool = False

    @property
    def keys(self) -> tuple[str, ...]:
        blocks = self.coded and self.dtype == narrow.BLOCKS
        return (self.name, self.name + SCALES) if blocks else (self.name,)

    @property
    def needs_noise(self) -> bool:
        """Whether it is rounded stochastically, as a slot with a 16-bit ``dtype`` is too."""
        is_float = jnp.issubdtype(self.dtype, jnp.floating) and not self.is_shaped
        return self.coded or (is_float and self.dtype.itemsize < 4)

    def for_stacked_rows(self, row_size: int) -> "Format | None":
        """Merges the first two axes of stacked tables, ``[fields, vocabulary]``, into one.

        Returns ``None`` if several rows share an element of the slot, or a block's scale.
        """
        apart = self.axes[:2] == (0, 1) or {0, 1}.isdisjoint(self.axes)
        if not apart or (self.block and row_size % self.block):
            return None
        return self._replace(axes=tuple(axis - 1 for axis in self.axes if axis))

    def decode(self, stored: Arrays, rank: int, dtype: DType) -> Array:
        """Returns the slot with the parameter's rank, widened to ``dtype`` if it holds floats."""
        array = stored[self.name]
        if self.coded:
            array = narrow.decode(array, stored.get(self.name + SCALES), self.real)
        if dtypes.is_trainable(array):
            array = array.astype(dtypes.real(dtype) if self.real else dtype)
        return jnp.expand_dims(array, [axis for axis in range(rank) if axis not in self.axes])

    def encode(self, value: Array, noise: Callable[["Format"], Array] | None = None) -> Arrays:
        """Returns the arrays to store, by key. A narrow format needs ``noise`` for rounding."""
        if not self.is_shaped:
            value = value.reshape([value.shape[axis] for axis in self.axes])
        if not self.needs_noise or noise is None:
            return {self.name: value.astype(self.dtype)}
        if not self.coded:
            return {self.name: round_stochastically(value, noise(self), self.dtype)}
        arrays = narrow.encode(value, self.dtype, self.real, noise(self), self.block)
        return {key: x for key, x in zip(self.keys, arrays, strict=False) if x is not None}


@dataclasses.dataclass(frozen=True)
class Codec:
    """How a stage stores one of its slots, for any leaf."""

    name: str
    slot: Slot
    state_dtype: np.dtype | None = None

    @property
    def keys(self) -> tuple[str, ...]:
        """The slot's keys in the stage's state. Each holds a tree like the parameters."""
        blocks = self.state_dtype is not None and narrow.is_quantized(self.state_dtype)
        return self.any_keys if blocks and self._quantizable else (self.name,)

    @property
    def any_keys(self) -> tuple[str, ...]:
        """All the keys that the slot can have, under any ``state_dtype``."""
        return self.name, self.name + SCALES

    def axes_of(self, key: str, shape: Shape) -> Shape | None:
        """Returns, for each axis of the array under ``key``, the matching axis of the parameter."""
        return self.slot.kept_axes(shape) if key == self.name else (0, 1)

    def format(self, shape: Shape, stored: Arrays) -> Format | None:
        array, scales = map(stored.get, self.any_keys)
        if (axes := self.slot.kept_axes(shape)) is None:
            return None
        dtype, block = dtypes.dtype_of(array), 0
        if array is not None and scales is not None:
            block = narrow.block_size_of(array, scales)
        return Format(self.name, tuple(axes), dtype, self.slot.real, self.is_coded(dtype), block)

    def dtype_for(self, param: object) -> np.dtype:
        """Returns the dtype in which a new state stores this slot of ``param``."""
        slot, shape = self.slot, dtypes.shape_of(param)
        dtype = dtypes.wide(dtypes.dtype_of(param))
        if slot.real:
            dtype = dtypes.real(dtype)
        asked = slot.dtype
        is_reduced = slot.axes is not None and len(slot.kept_axes(shape) or ()) < max(len(shape), 1)
        stays_wide = is_reduced or isinstance(slot, WideSlot)
        if asked is None and self.state_dtype is not None and not stays_wide:
            quantizable = self._quantizable and not isinstance(slot, HalfSlot)
            asked = narrow.stored_dtype(self.state_dtype, shape, quantizable)
        # A narrow real dtype would drop the imaginary part.
        if asked is None or (dtype.kind == "c" and np.dtype(asked).kind != "c"):
            return dtype
        return jax.dtypes.canonicalize_dtype(asked)

    def may_be_stored_as(self, stored: np.dtype) -> bool:
        """Tells whether ``"int8"`` could give this dtype. It does not for a slow momentum."""
        return len(self.keys) > 1 and stored in (narrow.BLOCKS, narrow.BITS)

    def is_coded(self, stored: np.dtype) -> bool:
        """Tells whether an array of this dtype holds the slot in one of the narrow formats."""
        return self.slot.dtype is None and stored in narrow.NARROW

    def create(self, param: Array) -> Arrays:
        """Returns the slot's initial arrays by key, or none if this leaf needs no slot."""
        initial, shape, stored = self.slot.initial, dtypes.shape_of(param), self.dtype_for(param)
        axes = self.slot.kept_axes(shape)
        if axes is None:
            return {}
        if callable(initial):
            array = jnp.asarray(initial(jnp.asarray(param)))
            if self.is_coded(stored) and is_concrete(array) and _SLICE < array.size < 2**31:
                return {self.name: _to_nearest_in_slices(array, stored, self.slot.real)}
            if self.is_coded(stored):
                return self._encoded(array, stored, narrow.block_size(array.shape))
            # Without the copy the slot could share the parameter's buffer, and donation would fail.
            return {self.name: jnp.copy(array.astype(stored))}
        shape = tuple(shape[axis] for axis in axes)
        fill, scale = initial, None
        if self.is_coded(stored):  # Encode one number: a whole slot would need float32 temporaries.
            one = jnp.full((1, 1), initial, np.float32)
            fill, scale = _to_nearest(one, stored, self.slot.real, 1)
            fill = fill.reshape(())
        if shape == dtypes.shape_of(param):
            array = jnp.full_like(param, fill, stored)
        else:
            array = jnp.full(shape, fill, stored)
        if scale is None:
            return {self.name: array}
        blocks = shape[0], math.prod(shape[1:]) // narrow.block_size(shape)
        scales = jnp.full_like(array, scale.reshape(()), scale.dtype, blocks)
        return {self.name: array, self.name + SCALES: scales}

    def read(self, stored: Arrays) -> Array:
        """Decodes the stored arrays, whichever ``state_dtype`` they were made with."""
        array = jnp.asarray(stored[self.name])
        if not self.is_coded(array.dtype):
            return array
        return narrow.decode(array, stored.get(self.name + SCALES), self.slot.real)

    def convert(self, stored: Arrays, like: Array | jax.ShapeDtypeStruct) -> Arrays:
        """Converts the slot to the format of the array ``like``, rounding to the nearest value."""
        array, scales = stored[self.name], stored.get(self.name + SCALES)
        block = narrow.block_size(like.shape)
        if array.dtype != like.dtype or (
            scales is not None and narrow.block_size_of(array, scales) != block
        ):
            stored = self._encoded(self.read(stored), like.dtype, block)
        return stored

    def _encoded(self, array: Array, dtype: np.dtype, block: int) -> Arrays:
        if not self.is_coded(dtype):
            return {self.name: array.astype(dtype)}
        array, scales = _to_nearest(array, dtype, self.slot.real, block)
        return {self.name: array} | ({} if scales is None else {self.name + SCALES: scales})

    @property
    def _quantizable(self) -> bool:
        """False for per-row slots, scalars and copies of the weights: 8 bits are too few."""
        slot = self.slot
        return slot.dtype is None and not (
            slot.per_row or slot.axes == () or callable(slot.initial)
        )


@dataclasses.dataclass(frozen=True)
class ShapedCodec(Codec):
    """The codec of a ``ShapedSlot``, which has a shape of its own and is never narrowed."""

    slot: ShapedSlot

    def axes_of(self, key: str, shape: Shape) -> Any:
        own_shape = self.slot.shape(shape) or ()
        return self.slot.along(shape) if self.slot.along else (None,) * len(own_shape)

    def format(self, shape: Shape, stored: Arrays) -> Format | None:
        if self.slot.shape(shape) is None:
            return None
        dtype, axes = dtypes.dtype_of(stored[self.name]), tuple(range(len(shape)))
        return Format(self.name, axes, dtype, self.slot.real, False, 0, is_shaped=True)

    def create(self, param: Array) -> Arrays:
        shape, initial = self.slot.shape(dtypes.shape_of(param)), self.slot.initial
        if shape is None:
            return {}
        value = initial(shape) if callable(initial) else initial
        return {self.name: jnp.full(shape, value, self.dtype_for(param))}


def codec_for(name: str, slot: Slot, state_dtype: np.dtype | None) -> Codec:
    return (
        ShapedCodec(name, slot) if isinstance(slot, ShapedSlot) else Codec(name, slot, state_dtype)
    )


@jax.jit(static_argnums=(1, 2, 3))
def _to_nearest(
    array: Array, stored: np.dtype, squares: bool, block: int
) -> tuple[Array, Array | None]:
    return narrow.encode(array, stored, squares, jnp.full_like(array, 2**15, jnp.uint32), block)


@jax.jit(static_argnums=(1, 2))
def _to_nearest_in_slices(array: Array, stored: np.dtype, squares: bool) -> Array:
    """Encodes to 16 bits. Rounding all of it to float16 would need two float32 temporaries."""
    flat = array.reshape(-1)

    def encode(n: Array, result: Array) -> Array:
        start = n * _SLICE  # JAX moves the last slice back until it fits.
        codes, _ = _to_nearest(jax.lax.dynamic_slice(flat, [start], [_SLICE]), stored, squares, 0)
        return jax.lax.dynamic_update_slice(result, codes, [start])

    slices = math.ceil(flat.size / _SLICE)
    return jax.lax.fori_loop(0, slices, encode, jnp.zeros(flat.size, stored)).reshape(array.shape)
