"""Slots: the arrays that a rule keeps for each parameter, and each parameter's step count."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.flow import Flow, Leaf
from gradtx.paths import Leaves, quote
from gradtx.sparse import indexing

Arrays: TypeAlias = dict[str, Array]

COUNT = "count"
LEAF_COUNTS = "leaf_counts"
_LAST_COUNT = np.iinfo(np.int32).max


@dataclasses.dataclass(frozen=True)
class Slot:
    """Declares an array that a ``Rule`` keeps for each parameter.

    Attributes:
        initial: A number to fill it with, or a function from the parameter to its first value.
        dtype: How it is stored. By default like the parameter, and at least float32.
        real: Whether it stays real for a complex parameter, as a sum of squares does.
        per_row: Whether it holds one number for each row. ``apply`` sees it with the parameter's
            rank, so that it broadcasts.
    """

    initial: Any = 0.0
    _: dataclasses.KW_ONLY
    dtype: Any = None
    real: bool = False
    per_row: bool = False

    def dtype_for(self, param: Any) -> Any:
        dtype = dtypes.wide(dtypes.dtype_of(param))
        if self.real:
            dtype = dtypes.real(dtype)
        # A narrow real dtype would drop the imaginary part.
        if self.dtype is None or (dtype.kind == "c" and np.dtype(self.dtype).kind != "c"):
            return dtype
        return jax.dtypes.canonicalize_dtype(self.dtype)

    def create(self, param: Any) -> Array:
        dtype = self.dtype_for(param)
        if callable(self.initial):
            # Without the copy the slot could share the parameter's buffer, and donation would fail.
            return jnp.copy(jnp.asarray(self.initial(jnp.asarray(param))).astype(dtype))
        if self.per_row:
            return jnp.full(dtypes.shape_of(param)[:1], self.initial, dtype)
        return jnp.full_like(param, self.initial, dtype)


Slots: TypeAlias = Mapping[str, Slot]


def incremented(count: Array, by: Any = 1) -> Array:
    """Counts stop at the limit of int32."""
    return count + jnp.where(count < _LAST_COUNT, by, 0).astype(jnp.int32)


def init_slots(slots: Slots, flow: Flow) -> dict[str, Any]:
    if not slots:
        return {}
    # At least one entry, since orbax refuses empty arrays.
    state: dict[str, Any] = {LEAF_COUNTS: jnp.zeros(max(len(flow.leaves), 1), jnp.int32)}
    for name, slot in slots.items():
        arrays = {leaf.path: slot.create(leaf.param) for leaf in flow}
        state[name] = flow.reference.rebuild(arrays, unboxed=arrays if slot.per_row else ())
    return state


class SlotStore:
    """Reads and writes one stage's slots, leaf by leaf, after checking that they fit the flow."""

    def __init__(self, slots: Slots, state: Mapping[str, Any], flow: Flow, owner: str) -> None:
        self.slots = slots
        self.trees = {name: Leaves(state[name]) for name in slots}
        self.arrays = {name: dict(tree) for name, tree in self.trees.items()}
        first = next(iter(self.trees.values()))
        # Counts are in the order of the paths, which survives a trip through plain dicts.
        paths = sorted(path for path, array in first.items() if array is not None)
        self.positions = {path: position for position, path in enumerate(paths)}
        self.counts = jnp.asarray(state[LEAF_COUNTS])
        self.ticks: list[Any] = [0] * max(len(paths), 1)
        self._check(flow, first, owner)

    def holds(self, leaf: Leaf) -> bool:
        return leaf.path in self.positions

    def count(self, leaf: Leaf) -> Array:
        """The steps that this leaf took before this one."""
        return self.counts[self.positions[leaf.path]]

    def tick(self, leaf: Leaf) -> None:
        self.ticks[self.positions[leaf.path]] = leaf.if_enabled(1, 0)

    def dtype(self, leaf: Leaf) -> Any:
        stored = (dtypes.dtype_of(arrays[leaf.path]) for arrays in self.arrays.values())
        return dtypes.wide(leaf.dtype, *stored)

    def read(self, leaf: Leaf, dtype: Any) -> Arrays:
        """The leaf's slots, with those that hold floats widened to ``dtype``."""
        arrays = {}
        for name, slot in self.slots.items():
            array = leaf.read(self.arrays[name][leaf.path])
            if dtypes.is_trainable(array):
                array = array.astype(dtypes.real(dtype) if slot.real else dtype)
            arrays[name] = indexing.per_row(array, len(dtypes.shape_of(leaf.update)))
        return arrays

    def write(self, leaf: Leaf, arrays: Arrays) -> None:
        for name, slot in self.slots.items():
            new = arrays[name].reshape(arrays[name].shape[:1]) if slot.per_row else arrays[name]
            self.arrays[name][leaf.path] = leaf.write(self.arrays[name][leaf.path], new)

    def state(self) -> dict[str, Any]:
        static = all(isinstance(tick, int) for tick in self.ticks)
        convert: Callable[..., Any] = np.array if static else jnp.array
        counts = incremented(self.counts, convert(self.ticks, np.int32))
        trees = {name: tree.rebuild(self.arrays[name]) for name, tree in self.trees.items()}
        return {LEAF_COUNTS: counts, **trees}

    def _check(self, flow: Flow, first: Leaves, owner: str) -> None:
        updates = {path: leaf.update for path, leaf in flow.leaves.items()}
        # Without the parameters, a leaf with None for its slots is taken to be an integer.
        known = first if flow.params is None else self.positions
        words = f"the gradients do not match the parameters that {owner}'s state was made for"
        matching.check_paths(updates, self.positions, known, words)
        if self.counts.shape != (len(self.ticks),):
            raise matching.foreign_state_error(
                f"{owner} has slots for {len(self.positions)} leaves, but {LEAF_COUNTS} has shape "
                f"{self.counts.shape}"
            )
        for leaf in filter(self.holds, flow):
            for name, slot in self.slots.items():
                stored = self.trees[name].get(leaf.path)
                shape = dtypes.shape_of(stored)
                if slot.per_row and len(shape) < 2:
                    shape += dtypes.shape_of(leaf.update)[1:]
                what = f"the gradient of {quote(leaf.path)}"
                matching.check_shape(leaf.update, shape, what, f"its slot {name!r} in {owner}")
                if not slot.real:
                    matching.check_not_complex(leaf.update, stored, leaf.path, "gradient")
