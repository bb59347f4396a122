"""Running one function over leaves of one type, a bounded group at a time.

Compiling costs about the same for each operation, whatever its size. So on the CPU a group of small
leaves is stacked and computed as one array, which leaves only a copy in and a copy out for each.
Those copies would double the step's time for large leaves.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from gradtx.sparse.fence import fence

T = TypeVar("T")

_LARGEST_GROUP = 16
_FEWEST_TO_STACK = 8
_SMALL = 1024  # Elements.


def in_groups(items: Sequence[T]) -> list[Sequence[T]]:
    """In few groups of about one size, which can share their kernels."""
    size = math.ceil(len(items) / math.ceil(len(items) / _LARGEST_GROUP))
    return [items[start : start + size] for start in range(0, len(items), size)]


def over_group(
    fn: Callable[[Array, Any], Any], *, may_stack: bool, small: int = _SMALL
) -> Callable[..., list[Any]]:
    """From ``fn(leaf_index, arrays)``, a function of a list of leaf_indices and a list of such arrays."""

    def one_by_one(leaf_indices: list[Array], group: list[Any]) -> list[Any]:
        return list(map(fn, opaque(leaf_indices), group))

    @jax.jit(inline=True)
    def stacked(leaf_indices: list[Array], group: list[Any]) -> list[Any]:
        results = jax.vmap(fn)(_stack(*leaf_indices), jax.tree.map(_stack, *group))
        stacks, structure = jax.tree.flatten(results)
        return [jax.tree.unflatten(structure, x) for x in zip(*_unstack(stacks), strict=True)]

    @jax.jit
    def run(leaf_indices: list[Array], group: list[Any]) -> list[Any]:
        fit = all(_is_small_and_local(x, small) for x in jax.tree.leaves(group[0]))
        worthwhile = may_stack and fit and len(group) >= _FEWEST_TO_STACK
        if worthwhile and _traces_purely(stacked, leaf_indices, group):
            return lax.platform_dependent(leaf_indices, group, cpu=stacked, default=one_by_one)
        return one_by_one(leaf_indices, group)

    return run


def _is_small_and_local(x: Array, small: int) -> bool:
    """On a mesh, joining leaves could move them between devices."""
    return 0 < x.size <= small and jax.typeof(x).sharding.mesh.empty


def _traces_purely(fn: Callable[..., Any], *args: Any) -> bool:
    """A user's rule may print, call back to Python, or do something else that ``vmap`` cannot."""
    try:
        return not jax.make_jaxpr(fn)(*args).effects
    except (NotImplementedError, ValueError):
        return False


def _stack(*arrays: Array) -> Array:
    # Along the leaves' own first axis, which spares each of them a reshape.
    joined = lax.concatenate([x.reshape(x.shape or 1) for x in arrays], 0)
    return joined.reshape(len(arrays), *arrays[0].shape)


def _unstack(stacks: list[Array]) -> list[list[Array]]:
    count, sizes = len(stacks[0]), [math.prod(x.shape[1:]) for x in stacks]
    starts = {size: opaque([*np.arange(count, dtype=np.uint32) * size]) for size in set(sizes)}
    # Without the fence, XLA would repeat the arithmetic in each slice.
    return [
        [lax.dynamic_slice(flat, [start], [size]).reshape(x.shape[1:]) for start in starts[size]]
        for x, flat, size in zip(stacks, fence([x.ravel() for x in stacks]), sizes, strict=True)
    ]


@jax.jit(inline=True)
def opaque(numbers: list[Any]) -> list[Array]:
    """Each as an operand. XLA would fold a constant into a kernel that no other leaf could use."""
    return fence(numbers)
