"""Keeps XLA from copying a table that it could update in place.

XLA writes rows in place only if every read of the table provably comes first. XLA also
duplicates a gather into each fusion that uses its result, and the write may not depend on all of
those fusions. A fence between the reads and the writes fixes their order, and changes no value.
"""

from typing import Any, TypeVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import meshes
from gradtx.base.jax_internals import CPU_KEEPS_BARRIERS, Tracer

T = TypeVar("T")


def fence(tree: T, *, on_cpu: bool = True) -> T:
    """Returns the same tree, but none of its arrays can be used until all are computed."""
    barrier = _fence if on_cpu else _fence_off_cpu
    leaves, structure = jax.tree.flatten(tree)
    # Under shard_map, a barrier marks a replicated array as varying if another operand varies.
    # So arrays share a barrier only if they vary over the same mesh axes.
    groups: dict[Any, dict[int, Any]] = {}
    for position, leaf in enumerate(leaves):
        if isinstance(leaf, Tracer):
            groups.setdefault(meshes.varying_axes(leaf), {})[position] = leaf
    fenced = {i: leaf for group in groups.values() for i, leaf in barrier(group).items()}
    return jax.tree.unflatten(structure, [fenced.get(i, leaf) for i, leaf in enumerate(leaves)])


def computed_apart(x: Array) -> Array:
    """On the CPU, computes ``x`` in its own kernel instead of in each kernel that uses it.

    Gathers are memory-bound: a shorter loop body keeps more cache misses in flight.
    """
    if not (CPU_KEEPS_BARRIERS and isinstance(x, Tracer)):
        return x
    return lax.platform_dependent(x, cpu=lax.optimization_barrier, default=lambda x: x)


def never_repeated(x: Array, true: Array) -> Array:
    """Makes later CPU kernels read ``x`` from memory instead of recomputing it.

    ``true`` is a boolean that is always true, and that XLA cannot constant-fold.
    """
    if CPU_KEEPS_BARRIERS or not jnp.issubdtype(x.dtype, jnp.number):
        return lax.optimization_barrier(x)
    # XLA considers a division too expensive to duplicate. This one divides by 1.
    return lax.div(x, jnp.where(true, jnp.ones((), x.dtype), x))


@jax.jit(inline=True)
def _fence(arrays: T) -> T:
    if CPU_KEEPS_BARRIERS:
        return lax.optimization_barrier(arrays)
    return lax.platform_dependent(arrays, cpu=_branch, default=lax.optimization_barrier)


def _fence_off_cpu(arrays: T) -> T:
    return lax.platform_dependent(arrays, cpu=lambda x: x, default=lax.optimization_barrier)


def _branch(arrays: T) -> T:
    always = lax.optimization_barrier(jnp.array(True))
    return lax.cond(always, lambda x: x, lambda x: jax.tree.map(jnp.zeros_like, x), arrays)
