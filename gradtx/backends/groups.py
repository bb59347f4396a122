"""Running one function over many leaves of one type, in groups of bounded size.

An operation takes about as long to compile whatever the size of its arrays. So on the CPU a group
of small leaves is stacked and computed as one array, and each leaf costs only a copy in and a copy
out. Large leaves are not stacked, since those copies would double the step's time.
"""

import functools
import math
from collections.abc import Callable, Sequence
from typing import Any, TypeVar

import jax
import numpy as np
from jax import Array, lax

from gradtx.base.aliases import PyTree
from gradtx.sparse.duplicates import is_worth_stacking
from gradtx.sparse.fence import fence

T = TypeVar("T")

_LARGEST_GROUP = 16
_FEWEST_TO_STACK = 8
_SMALL = 1024  # Elements.


def in_groups(items: Sequence[T]) -> list[Sequence[T]]:
    """Splits the items into few groups of about equal size, so that groups can share kernels."""
    size = math.ceil(len(items) / math.ceil(len(items) / _LARGEST_GROUP))
    return [items[start : start + size] for start in range(0, len(items), size)]


def over_group(
    fn: Callable[[Array, PyTree], PyTree],
    *,
    may_stack: bool,
    small: int = _SMALL,
    saves_launches: bool = False,
) -> Callable[..., list[PyTree]]:
    """Maps ``fn(position, arrays)`` over a group of leaves.

    The returned function takes a list of positions, and a list with each leaf's arrays. With
    ``may_stack``, it stacks the leaves on the CPU if no array has more than ``small`` elements.
    ``saves_launches`` stacks them on an accelerator too.
    """

    def one_by_one(positions: list[Array], group: list[PyTree]) -> list[PyTree]:
        return list(map(fn, opaque(positions), group))

    @jax.jit(inline=True)
    def mapped(positions: list[Array], group: list[PyTree]) -> PyTree:
        return jax.vmap(fn)(_stack(*positions), jax.tree.map(_stack, *group))

    def stacked(unstack: Callable[..., Any], *arguments: Any) -> list[PyTree]:
        stacks, structure = jax.tree.flatten(mapped(*arguments))
        return [jax.tree.unflatten(structure, x) for x in zip(*unstack(stacks), strict=True)]

    @jax.jit
    def run(positions: list[Array], group: list[PyTree]) -> list[PyTree]:
        arrays = jax.tree.leaves(group[0])
        ways: dict[str, Any] = {}
        if len(group) >= _FEWEST_TO_STACK and all(_is_small_and_local(x, small) for x in arrays):
            ways["cpu"] = functools.partial(stacked, _unstack)
        if saves_launches and len(group) > 1 and all(map(is_worth_stacking, arrays)):
            ways["default"] = functools.partial(stacked, lambda stacks: map(list, stacks))
        if may_stack and ways and _traces_purely(mapped, positions, group):
            ways = {"cpu": one_by_one, "default": one_by_one, **ways}
            return lax.platform_dependent(positions, group, **ways)
        return one_by_one(positions, group)

    return run


def _is_small_and_local(x: Array, small: int) -> bool:
    """Tells whether ``x`` may be stacked. On a mesh, stacking could move data between devices."""
    return 0 < x.size <= small and jax.typeof(x).sharding.mesh.empty


def _traces_purely(fn: Callable[..., PyTree], *args: PyTree) -> bool:
    """Tells whether ``fn`` traces with no side effect.

    A user's rule may print, call back to Python, or do something else that ``vmap`` cannot.
    """
    try:
        return not jax.make_jaxpr(fn)(*args).effects
    except (NotImplementedError, ValueError):
        return False


def _stack(*arrays: Array) -> Array:
    # Concatenating along the leaves' own first axis saves a reshape for each leaf.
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
    """Hides constants from XLA, which would fold each into a kernel that only one leaf can use."""
    return fence(numbers)
