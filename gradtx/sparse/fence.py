"""Keeping XLA from copying a table that it could update in place.

XLA writes rows in place only if every read of the table provably comes first. It also likes to
repeat a gather inside each operation that uses its result, some of which the write does not wait
for. A fence between the reads and the writes prevents both, and changes no value.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import meshes
from gradtx.jax_internals import CPU_KEEPS_BARRIERS

T = TypeVar("T")


def fence(tree: T) -> T:
    """The same tree, of which no array can be used until all have been computed."""
    leaves, structure = jax.tree.flatten(tree)
    # A barrier would make what all devices of a shard_map share vary like its other operands.
    groups: dict[Any, dict[int, Any]] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, jax.core.Tracer):
            groups.setdefault(meshes.varying_axes(leaf), {})[position] = leaf
    fenced = {i: leaf for group in groups.values() for i, leaf in _fence(group).items()}
    return jax.tree.unflatten(structure, [fenced.get(i, leaf) for i, leaf in enumerate(leaves)])


def computed_apart(x: Array) -> Array:
    """On the CPU, ``x`` in a kernel of its own, and not repeated in each kernel that uses it.

    A kernel that gathers rows waits for memory. The fewer operations it has for each row, the more
    rows the processor waits for at once.
    """
    if not (CPU_KEEPS_BARRIERS and isinstance(x, jax.core.Tracer)):
        return x
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def never_repeated(x: Array, true: Array) -> Array:
    """``x``, which the CPU's kernels read and do not compute again. XLA must not know ``true``."""
    if CPU_KEEPS_BARRIERS or not jnp.issubdtype(x.dtype, jnp.number):
        return lax.optimization_barrier(x)
    # XLA never repeats a division, and this one is by 1.
    return lax.div(x, jnp.where(true, jnp.ones((), x.dtype), x))


@jax.jit(inline=True)
def _fence(arrays: Any) -> Any:
    if CPU_KEEPS_BARRIERS:
        return lax.optimization_barrier(arrays)
    return lax.platform_dependent(arrays, cpu=_branch, default=lax.optimization_barrier)


def _branch(arrays: Any) -> Any:
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)
