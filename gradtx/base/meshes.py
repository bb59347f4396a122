"""Reads and changes the shardings of arrays on a device mesh. Without a mesh it does nothing.

A mesh axis is Auto (the compiler picks the shardings), Explicit (shardings are part of an array's
type) or Manual (inside ``shard_map``).
"""

import math
from collections.abc import Callable, Hashable, Iterable, Sequence
from typing import Any, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.base.aliases import PyTree
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import with_leaves

MeshAxes: TypeAlias = tuple[Hashable, ...]


def typed_sharding(x: object) -> NamedSharding | None:
    """Returns the sharding in an array's type, if its mesh has Explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    return sharding if sharding is not None and sharding.mesh.explicit_axes else None


def known_sharding(x: object) -> NamedSharding | None:
    """Returns the sharding of an array on a mesh. Inside ``jit``, only Explicit axes are known."""
    sharding = typed_sharding(x) if isinstance(x, Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def explicit_sharding(x: object) -> NamedSharding | None:
    """Returns ``known_sharding(x)`` if the mesh has Explicit axes, and else ``None``."""
    return typed_sharding(x) and known_sharding(x)


def replicated_sharding(sharding: NamedSharding) -> NamedSharding:
    """Returns the fully replicated sharding on the same mesh."""
    return NamedSharding(sharding.mesh, PartitionSpec())


def replicated(x: Any, axes: int = 1) -> Any:
    """Replicates the first ``axes`` axes of ``x``, or all of its axes on an Explicit mesh.

    Row ids and their values need this. XLA would otherwise scatter each device's shard into a
    full-size table, and then sum the tables across devices.
    """
    if not isinstance(x, jax.Array):
        return x
    if sharding := explicit_sharding(x):
        x = jax.reshard(x, replicated_sharding(sharding))
    mesh = jax.typeof(x).sharding.mesh
    if mesh.auto_axes and isinstance(x, Tracer) and not mesh.explicit_axes:
        free = [None] * min(axes, x.ndim) + [PartitionSpec.UNCONSTRAINED] * (x.ndim - axes)
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*free)))
    return x


def as_axes(axis_name: Hashable | Sequence[Hashable]) -> MeshAxes:
    if axis_name is None:
        return ()
    return tuple(axis_name) if isinstance(axis_name, tuple | list) else (axis_name,)


def manual_axes(axis_name: Hashable | Sequence[Hashable]) -> list[Hashable]:
    """Returns the names in ``axis_name`` that are axes of an enclosing ``shard_map``."""
    return [x for x in as_axes(axis_name) if x in jax.sharding.get_abstract_mesh().manual_axes]


def tracks_variance(axis: Hashable) -> bool:
    """Returns whether types show what varies along an axis, as ``check_vma=True`` makes them."""
    return bool(manual_axes(axis)) and axis in varying_axes(lax.axis_index(axis))


def split_axes(*arrays: object) -> MeshAxes:
    """Returns the ``shard_map`` axes of several devices along which all the arrays vary."""
    mesh = jax.sharding.get_abstract_mesh()
    several = (axis for axis in mesh.manual_axes if mesh.shape[axis] > 1)
    return tuple(axis for axis in several if all(axis in varying_axes(x) for x in arrays))


def device_count(over: MeshAxes) -> int:
    return math.prod(map(lax.axis_size, over))


def device_sum(x: Array, over: MeshAxes) -> Array:
    return lax.psum(varying(x, manual_axes(over)), over) if over else x


def device_max(x: Array, over: MeshAxes) -> Array:
    return lax.pmax(varying(x, manual_axes(over)), over) if over else x


def on_any_device(flag: Array, over: MeshAxes) -> Array:
    return device_max(flag.astype(jnp.int32), over) > 0 if over else flag


def device_key(key: Array, over: MeshAxes) -> Array:
    """Gives each device along these axes a PRNG key of its own."""
    return jax.random.fold_in(key, lax.axis_index(over)) if over else key


def varying_axes(x: object) -> frozenset[Hashable]:
    """Returns the ``shard_map`` axes along which devices may hold different values of ``x``."""
    return jax.typeof(x).manual_axis_type.varying


def varying(x: Any, axes: Iterable[Hashable]) -> Array:
    """Marks ``x`` as varying along these ``shard_map`` axes."""
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_alike(*arrays: Any) -> list[Array]:
    """Marks each array as varying along every axis that any of the arrays varies along."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [varying(x, axes) for x in arrays]


def typed_as(x: Any, aval: Any) -> Array:
    """Gives ``x`` the Explicit sharding and the varying axes of the abstract type ``aval``."""
    if aval.sharding.mesh.explicit_axes and jax.typeof(x).sharding != aval.sharding:
        x = jax.reshard(x, aval.sharding)
    return varying(x, aval.manual_axis_type.varying)


def explicit_mesh(tree: PyTree) -> NamedSharding | None:
    """Returns the replicated sharding on the tree's Explicit mesh, or ``None`` if it has none."""
    found = map(explicit_sharding, jax.tree.leaves(tree))
    return next((replicated_sharding(sharding) for sharding in found if sharding), None)


def with_auto_axes(fn: Callable[..., Any], arguments: PyTree, out_sharding: PyTree) -> Any:
    """Calls ``fn(*arguments)`` with the Explicit axes turned Auto, so it can ignore shardings."""
    arrays = {n: x for n, x in enumerate(jax.tree.leaves(arguments)) if isinstance(x, jax.Array)}

    def inner(arrays: dict[int, Array]) -> Any:
        return fn(*with_leaves(arguments, arrays))

    mesh = jax.tree.leaves(out_sharding)[0].mesh
    auto = jax.sharding.auto_axes(inner, axes=mesh.explicit_axes, out_sharding=out_sharding)
    traced = any(isinstance(x, Tracer) for x in arrays.values())
    return (auto if traced else jax.jit(auto, keep_unused=True))(arrays)


def is_partitioned(tree: PyTree) -> bool:
    """Returns whether XLA may split the work on these arrays, as it cannot inside ``shard_map``."""

    def mesh_of(x: object) -> Any:
        sharding = jax.typeof(x).sharding if isinstance(x, Tracer) else known_sharding(x)
        return sharding and sharding.mesh.abstract_mesh

    found = {jax.sharding.get_abstract_mesh(), *filter(None, map(mesh_of, jax.tree.leaves(tree)))}
    return any(x.explicit_axes or math.prod(map(x.shape.get, x.auto_axes)) > 1 for x in found)
