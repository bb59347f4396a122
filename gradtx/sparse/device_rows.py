"""Reshaping and joining ids and their rows, while each stays on the device that has it.

XLA would first bring the whole batch to every device. So on a mesh these functions put the first
device's part of each input first, then the second's, and so on. Without a mesh they are NumPy's.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array
from jax.sharding import AbstractMesh, NamedSharding, PartitionSpec

from gradtx.base import meshes
from gradtx.base.aliases import PyTree


def part_count(mesh: AbstractMesh | None) -> int:
    """Returns the number of devices over which XLA may split an array."""
    axes = (*mesh.auto_axes, *mesh.explicit_axes) if mesh else ()
    return math.prod(mesh.shape[x] for x in axes) if mesh else 1


def joined_size(sizes: Sequence[int], mesh: AbstractMesh | None) -> int:
    """Returns the length of the result of ``concatenated``."""
    count = part_count(mesh)
    return sum(sizes) if count == 1 or len(sizes) == 1 else sum(x + -x % count for x in sizes)


def concatenated(parts: Sequence[Array], mesh: AbstractMesh | None, fill: int = 0) -> Array:
    """Joins arrays along the first axis. ``fill`` pads any that the devices do not divide."""
    if (count := part_count(mesh)) == 1 or len(parts) == 1:
        return jnp.concatenate(parts)

    def join(*parts: Array) -> Array:
        whole = (padded(x, count, fill) for x in parts)
        stack = jnp.concatenate([x.reshape(count, len(x) // count, *x.shape[1:]) for x in whole], 1)
        return stack.reshape(count * stack.shape[1], *stack.shape[2:])

    return _computed(join, parts, _sharding_after(parts))


def flattened(stack: Array, mesh: AbstractMesh | None) -> Array:
    """Merges the first two axes, such as a loop's iterations and the ids of each."""
    (trips, size, *row), count = stack.shape, part_count(mesh)
    if count == 1 or size % count:
        return stack.reshape(trips * size, *row)

    def merge(stack: Array) -> Array:
        by_device = stack.reshape(trips, count, size // count, *row).swapaxes(0, 1)
        return by_device.reshape(trips * size, *row)

    return _computed(merge, [stack], _sharding_after([stack]))


def padded(x: Array, count: int, fill: int = 0) -> Array:
    """Lengthens the first axis to a multiple of ``count``."""
    return jnp.pad(x, [(0, -len(x) % count), *[(0, 0)] * (x.ndim - 1)], constant_values=fill)


def for_table(table: Any, size: int, fn: Callable[..., Array], *arrays: PyTree) -> Array:
    """Calls ``fn(*arrays)``, whose result is ``size`` ids or rows of the abstract array ``table``.

    On a mesh with Explicit axes, the arrays may have any shardings. The result is split over the
    devices if the table's rows may be, and is otherwise replicated.
    """
    is_typed = table.sharding.mesh.explicit_axes
    return _computed(fn, arrays, _sharding_for(table, size) if is_typed else None)


def moved(rows: Array, table: Any) -> Array:
    """Gives ids or rows the sharding that ``for_table`` would, from a mesh with any axis types."""
    return jax.reshard(rows, _sharding_for(table, len(rows)))


def _sharding_for(table: Any, size: int) -> NamedSharding:
    mesh, spec = table.sharding.mesh, table.sharding.spec
    return _sharding(mesh, any(spec[: max(table.ndim - 1, 1)]) and not size % part_count(mesh))


def _sharding_after(arrays: Sequence[Array]) -> NamedSharding | None:
    typed = list(filter(None, map(meshes.typed_sharding, arrays)))
    return _sharding(typed[0].mesh, any(any(x.spec) for x in typed)) if typed else None


def _sharding(mesh: Any, is_split: bool) -> NamedSharding:
    return NamedSharding(mesh, PartitionSpec(mesh.explicit_axes if is_split else None))


def _computed(fn: Callable[..., Array], arrays: PyTree, sharding: NamedSharding | None) -> Array:
    return meshes.with_auto_axes(fn, tuple(arrays), sharding) if sharding else fn(*arrays)
