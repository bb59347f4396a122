"""One stage's slots and step counts, as they are in the state."""

from collections.abc import Callable, Mapping
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.core import matching, storage
from gradtx.core.flow import Flow, Leaf
from gradtx.core.rounding import hashed_noise, seed_of
from gradtx.core.slots import LEAF_COUNTS, Arrays, Shape, Slot, Slots, incremented, scales_of
from gradtx.paths import Leaves, Path, join, quote
from gradtx.sparse import indexing


def slot_keys(slots: Slots, state_dtype: Any = None) -> list[str]:
    """The entries of the state that are trees like the parameters."""
    blocks = state_dtype is not None and state_dtype == storage.BLOCKS
    return [*slots, *(scales_of(name) for name, x in slots.items() if blocks and x.quantizable)]


def counted_paths(trees: Any) -> list[Path]:
    """The leaves of ``leaf_counts``. The order of the paths survives a trip through plain dicts."""
    return sorted({path for tree in trees for path, array in tree.items() if array is not None})


def init_slots(slots: Slots, flow: Flow, state_dtype: Any = None) -> dict[str, Any]:
    if not slots:
        return {}
    arrays: dict[str, dict[Path, Any]] = {}
    for name, slot in slots.items():
        made = {leaf.path: slot.create(leaf.param, state_dtype) for leaf in flow}
        arrays[name] = {path: array for path, (array, _) in made.items()}
        arrays[scales_of(name)] = {path: scales for path, (_, scales) in made.items()}
    # At least one entry, since orbax refuses empty arrays.
    state = {LEAF_COUNTS: jnp.zeros(max(len(counted_paths(arrays.values())), 1), jnp.int32)}
    for key in slot_keys(slots, state_dtype):
        alike = key in slots and slots[key].axes is None and not slots[key].per_row
        state[key] = flow.reference.rebuild(arrays[key], unboxed=() if alike else arrays[key])
    return state


class SlotStore:
    """Reads and writes one stage's slots, leaf by leaf, after checking that they fit the flow."""

    def __init__(
        self,
        slots: Slots,
        state: Mapping[str, Any],
        flow: Flow,
        owner: str,
        state_dtype: Any = None,
    ) -> None:
        self.slots, self.owner, self.state_dtype = slots, owner, state_dtype
        self.trees = {key: Leaves(state[key]) for key in slot_keys(slots, state_dtype)}
        self.arrays = {key: dict(tree) for key, tree in self.trees.items()}
        paths = counted_paths(self.trees.values())
        self.positions = {path: position for position, path in enumerate(paths)}
        self.counts = jnp.asarray(state[LEAF_COUNTS])
        self.ticks: list[Any] = [0] * max(len(paths), 1)
        self._check(flow)

    def holds(self, leaf: Leaf) -> bool:
        return leaf.path in self.positions

    def count(self, leaf: Leaf) -> Array:
        """The steps that this leaf took before this one."""
        return self.counts[self.positions[leaf.path]]

    def tick(self, leaf: Leaf) -> None:
        self.ticks[self.positions[leaf.path]] = leaf.if_enabled(1, 0)

    def dtype(self, leaf: Leaf) -> Any:
        stored = (self.arrays[name][leaf.path] for name in self._axes(leaf))
        return dtypes.wide(leaf.dtype, *map(dtypes.dtype_of, stored))

    def read(self, leaf: Leaf, dtype: Any) -> Arrays:
        return self.decoded(leaf, self.get(leaf), dtype)

    def get(self, leaf: Leaf) -> Arrays:
        """The leaf's entries as they are stored, or the rows of them that its update has."""
        stored = {}
        for name, axes in self._axes(leaf).items():
            for key in name, scales_of(name):
                if (array := self.arrays.get(key, {}).get(leaf.path)) is not None:
                    stored[key] = leaf.read(array) if 0 in axes else jnp.asarray(array)
        return stored

    def decoded(self, leaf: Leaf, stored: Arrays, dtype: Any) -> Arrays:
        """Its slots, with its rank, and with those that hold floats widened to ``dtype``."""
        arrays, rank = {}, len(dtypes.shape_of(leaf.update))
        for name, axes in self._axes(leaf).items():
            slot, array = self.slots[name], stored[name]
            if slot.is_coded(array.dtype):
                array = storage.decode(array, stored.get(scales_of(name)), slot.real)
            if dtypes.is_trainable(array):
                array = array.astype(dtypes.real(dtype) if slot.real else dtype)
            arrays[name] = jnp.expand_dims(array, [x for x in range(rank) if x not in axes])
        return arrays

    def encoded(self, leaf: Leaf, arrays: Arrays, place: Any = None) -> Arrays:
        """The entries that hold these slots. ``place`` is the leaf's position, if it is traced."""
        place, axes, stored = (
            self.positions[leaf.path] if place is None else place,
            self._axes(leaf),
            {},
        )
        for name, array in arrays.items():
            slot, dtype = self.slots[name], dtypes.dtype_of(self.arrays[name][leaf.path])
            array = array.reshape([array.shape[axis] for axis in axes[name]])
            if not slot.is_coded(dtype):
                stored[name] = array.astype(dtype)
                continue
            seed = seed_of(join((self.owner, name)), self.counts[place], place)
            noise = hashed_noise(seed, array.shape, leaf.update.indices if leaf.is_sparse else None)
            stored[name], scales = storage.encode(array, dtype, slot.real, noise)
            stored.update({} if scales is None else {scales_of(name): scales})
        return stored

    def put(self, leaf: Leaf, stored: Arrays, rows: Array | None = None) -> None:
        """With ``rows``, a mask for a dense leaf, the others keep their bits."""
        axes = self._axes(leaf)
        for key, new in stored.items():
            old = self.arrays[key][leaf.path]
            if rows is not None:
                new = jnp.where(indexing.per_row(rows.reshape(rows.shape[:1]), new.ndim), new, old)
            by_row = 0 in axes.get(key, (0,))
            self.arrays[key][leaf.path] = (
                leaf.write(old, new) if by_row else leaf.if_enabled(new, old)
            )

    def state(self) -> dict[str, Any]:
        static = all(isinstance(tick, int) for tick in self.ticks)
        convert: Callable[..., Any] = np.array if static else jnp.array
        counts = incremented(self.counts, convert(self.ticks, np.int32))
        trees = {key: tree.rebuild(self.arrays[key]) for key, tree in self.trees.items()}
        return {LEAF_COUNTS: counts, **trees}

    def _axes(self, leaf: Leaf) -> dict[str, Shape]:
        """The slots that this leaf has, with the axes of it that each keeps."""
        axes = {name: x.kept_axes(dtypes.shape_of(leaf.update)) for name, x in self.slots.items()}
        return {name: kept for name, kept in axes.items() if kept is not None}

    def _check(self, flow: Flow) -> None:
        updates = {path: leaf.update for path, leaf in flow.leaves.items()}
        # Without the parameters, a leaf with None for its slots is taken to be an integer.
        known = next(iter(self.trees.values())) if flow.params is None else self.positions
        words = f"the gradients do not match the parameters that {self.owner}'s state was made for"
        matching.check_paths(updates, self.positions, known, words)
        if self.counts.shape != (len(self.ticks),):
            raise matching.foreign_state_error(
                f"{self.owner} has slots for {len(self.positions)} leaves, but {LEAF_COUNTS} has "
                f"shape {self.counts.shape}"
            )
        for leaf in filter(self.holds, flow):
            for name, axes in self._axes(leaf).items():
                self._check_slot(leaf, name, self.slots[name], axes)

    def _check_slot(self, leaf: Leaf, name: str, slot: Slot, axes: Shape) -> None:
        stored = self.trees[name].get(leaf.path)
        what, against = f"the gradient of {quote(leaf.path)}", f"its slot {name!r} in {self.owner}"
        if stored is None:
            raise ValueError(f"{what} has shape {leaf.update.shape}, which {against} is not for.")
        shape = dtypes.shape_of(stored)
        if len(shape) == len(axes):
            sizes = dict(zip(axes, shape, strict=True))
            shape = tuple(sizes.get(axis, size) for axis, size in enumerate(leaf.update.shape))
        matching.check_shape(leaf.update, shape, what, against)
        if not slot.real:
            matching.check_not_complex(leaf.update, stored, leaf.path, "gradient")
        got = dtypes.dtype_of(stored)
        want = slot.dtype_for(leaf.update if slot.is_coded(got) else stored, self.state_dtype)
        summary = len(axes) < len(shape) and not slot.per_row
        if got != want and (slot.is_coded(got) or slot.is_coded(want)) and not summary:
            raise ValueError(
                f"{self.owner}: the slot {name!r} of {quote(leaf.path)} was made with another "
                "state_dtype. Convert the state with gradtx.migrate(state, tx, params)."
            )
