"""Reading and writing one stage's slots and per-leaf step counts in the state."""

import functools
import math
from collections.abc import Callable, Iterable, Mapping, Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.paths import Leaves, Path, quote
from gradtx.engine import matching
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.rule_step import slot_noise
from gradtx.rule.slots import LEAF_COUNTS, Arrays, ShapedSlot, StageState, incremented
from gradtx.sparse.rows import SparseRows
from gradtx.storage.codec import Codec, Format
from gradtx.storage.rounding import element_index


def counted_paths(trees: Iterable[Mapping[Path, object]]) -> list[Path]:
    """Returns the paths of the leaves that have slots, in the order of ``leaf_counts``.

    They are sorted, so that the order survives a checkpoint that turns containers into plain dicts.
    """
    return sorted({path for tree in trees for path, array in tree.items() if array is not None})


def init_slots(codecs: Sequence[Codec], flow: Flow) -> dict[str, Any]:
    """Returns the state entries for these slots and their per-leaf step counts."""
    if not codecs:
        return {}
    trees, paths = {}, set()
    for codec in codecs:
        made = {leaf.path: codec.create(leaf.param) for leaf in flow}
        paths |= {path for path, arrays in made.items() if arrays}
        for key in codec.keys:
            has_param_shape = (
                key == codec.name and codec.slot.axes is None and not codec.slot.per_row
            )
            arrays = {path: own.get(key) for path, own in made.items()}
            trees[key] = flow.reference.rebuild(arrays, unboxed=() if has_param_shape else arrays)
    # At least one entry, since orbax refuses empty arrays.
    return {LEAF_COUNTS: jnp.zeros(max(len(paths), 1), jnp.int32), **trees}


def positions_of(
    stores: Mapping[str, "SlotStore"], leaves: Sequence[Leaf]
) -> dict[str, np.ndarray]:
    """Returns the positions of these leaves in each store's ``leaf_counts``."""
    return {
        key: np.array([store.positions[leaf.path] for leaf in leaves], np.uint32)
        for key, store in stores.items()
    }


class SlotStore:
    """Reads and writes one stage's slots, leaf by leaf, after checking that they fit the flow."""

    def __init__(self, codecs: Sequence[Codec], state: StageState, flow: Flow, owner: str) -> None:
        self.codecs, self.owner = codecs, owner
        self.trees = {key: Leaves(state[key]) for codec in codecs for key in codec.keys}
        self.arrays = {key: dict(tree) for key, tree in self.trees.items()}
        paths = counted_paths(self.arrays.values())
        self.positions = {path: position for position, path in enumerate(paths)}
        self.counts = jnp.asarray(state[LEAF_COUNTS])
        self.increments: list[int | Array] = [0] * max(len(paths), 1)
        self._check(flow)

    def holds(self, leaf: Leaf) -> bool:
        return leaf.path in self.positions

    def formats(self, leaf: Leaf) -> tuple[Format, ...]:
        """Returns the storage format of each slot that this leaf has."""
        formats = self._whole_formats(leaf)
        if not leaf.is_stack:
            return formats
        row_size = math.prod(leaf.update.shape[2:])
        return tuple(filter(None, (each.for_stacked_rows(row_size) for each in formats)))

    def keeps_stacked_rows_apart(self, leaf: Leaf) -> bool:
        """Returns whether every row of a stack of tables has slots that no other row shares."""
        return len(self.formats(leaf)) == len(self._whole_formats(leaf))

    def get(self, leaf: Leaf) -> Arrays:
        """Returns the leaf's whole slot arrays, as they are stored."""
        arrays = ((key, tree.get(leaf.path)) for key, tree in self.arrays.items())
        return {key: array for key, array in arrays if array is not None}

    def put(self, leaf: Leaf, arrays: Arrays) -> None:
        for key, array in arrays.items():
            self.arrays[key][leaf.path] = array

    def _whole_formats(self, leaf: Leaf) -> tuple[Format, ...]:
        shape, stored = dtypes.shape_of(leaf.update), self.get(leaf)
        return tuple(filter(None, (codec.format(shape, stored) for codec in self.codecs)))

    def steps_of(self, leaf: Leaf) -> Array:
        """Returns the number of steps that the leaf took before this one."""
        return self.counts[self.positions[leaf.path]]

    def count_step(self, leaf: Leaf) -> None:
        """Counts this step for the leaf, unless the leaf is disabled at run time."""
        self.increments[self.positions[leaf.path]] = leaf.if_enabled(1, 0)

    def dtype(self, leaf: Leaf) -> np.dtype:
        """Returns the dtype to compute in."""
        return dtypes.wide(leaf.dtype, *(each.dtype for each in self.formats(leaf)))

    def read(self, leaf: Leaf) -> Arrays:
        """Returns a dense leaf's decoded slots, for a stage that works on the whole tree."""
        stored = {key: jnp.asarray(array) for key, array in self.get(leaf).items()}
        rank, dtype = leaf.update.ndim, self.dtype(leaf)
        return {each.name: each.decode(stored, rank, dtype) for each in self.formats(leaf)}

    def write(self, leaf: Leaf, slots: Arrays) -> None:
        """Encodes and stores a dense leaf's new slots, and counts the step."""
        formats, shape = self.formats(leaf), leaf.update.shape
        coded = (each.axes for each in formats if each.needs_noise)
        indices = {axes: element_index([shape[axis] for axis in axes], None) for axes in coded}
        noise = functools.partial(
            slot_noise, self.owner, self.counts, self.positions[leaf.path], indices
        )
        for each in formats:
            for key, array in each.encode(slots[each.name], noise).items():
                self.put(leaf, {key: leaf.if_enabled(array, self.arrays[key][leaf.path])})
        self.count_step(leaf)

    def state(self, add: Callable[[Array, Any], Array] = incremented) -> dict[str, Any]:
        """Returns the new state entries: the slots, and ``leaf_counts`` as ``add`` advances it."""
        static = all(isinstance(x, int) for x in self.increments)
        counts = add(self.counts, (np if static else jnp).array(self.increments, np.int32))
        trees = {key: tree.rebuild(self.arrays[key]) for key, tree in self.trees.items()}
        return {LEAF_COUNTS: counts, **trees}

    def _check(self, flow: Flow) -> None:
        updates = {path: leaf.update for path, leaf in flow.leaves.items()}
        # Without the parameters, a leaf with None for its slots is taken to be an integer.
        known = next(iter(self.trees.values())) if flow.params is None else self.positions
        words = f"the gradients do not match the parameters that {self.owner}'s state was made for"
        matching.check_paths(updates, self.positions, known, words)
        if self.counts.shape != (len(self.increments),):
            raise matching.foreign_state_error(
                f"{self.owner} has slots for {len(self.positions)} leaves, but {LEAF_COUNTS} has "
                f"shape {self.counts.shape}"
            )
        checked = set()
        for leaf in filter(self.holds, flow):
            for codec in self.codecs:
                arrays = leaf.update, self.arrays[codec.name].get(leaf.path)
                types = codec.name, *((dtypes.shape_of(x), dtypes.dtype_of(x)) for x in arrays)
                if types not in checked:
                    self._check_slot(leaf, codec, flow.grads.get(leaf.path))
                    checked.add(types)

    def _check_slot(self, leaf: Leaf, codec: Codec, grad: object) -> None:
        name, slot, stored = codec.name, codec.slot, self.arrays[codec.name].get(leaf.path)
        if isinstance(slot, ShapedSlot):
            own = None if stored is None else dtypes.shape_of(stored)
            if own != slot.shape(leaf.update.shape):
                raise matching.foreign_state_error(
                    f"{self.owner} needs a slot {name!r} of shape {slot.shape(leaf.update.shape)} "
                    f"for {quote(leaf.path)}, got {own}"
                )
            return
        if (axes := slot.kept_axes(leaf.update.shape)) is None:
            return
        what, against = f"the gradient of {quote(leaf.path)}", f"its slot {name!r} in {self.owner}"
        if stored is None:
            raise ValueError(
                f"{what} has shape {leaf.update.shape}, but {against} was made for another shape."
            )
        shape = dtypes.shape_of(stored)
        if len(shape) == len(axes):
            sizes = dict(zip(axes, shape, strict=True))
            shape = tuple(sizes.get(axis, size) for axis, size in enumerate(leaf.update.shape))
        elif slot.per_row:
            raise matching.foreign_state_error(
                f"{against} has shape {shape}, for {quote(leaf.path)}"
            )
        if leaf.param is not None and dtypes.shape_of(leaf.param) != shape:
            against = f"{against}, which gradtx.migrate can fit to a changed model,"
        # The error describes the rows that the user gave, though a stage has made them dense.
        matching.check_shape(
            grad if isinstance(grad, SparseRows) else leaf.update, shape, what, against
        )
        if not slot.real:
            matching.check_not_complex(leaf.update, stored, leaf.path, "gradient")
        got = dtypes.dtype_of(stored)
        want = codec.dtype_for(leaf.update if codec.is_coded(got) else stored)
        summary = len(axes) < len(shape) and not slot.per_row
        if (
            not (got == want or codec.may_be_stored_as(got))
            and (codec.is_coded(got) or codec.is_coded(want))
            and not summary
        ):
            raise ValueError(
                f"{self.owner}: the slot {name!r} of {quote(leaf.path)} was made with another "
                "state_dtype. Convert the state with gradtx.migrate(state, tx, params)."
            )
