"""What an array's type says about devices. On one device, all of this does nothing."""

from collections.abc import Callable
from typing import Any

import jax
from jax import Array, lax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx.aliases import PyTree


def typed_sharding(x: Any) -> NamedSharding | None:
    """The sharding in the type of an array on a mesh with Explicit axes."""
    sharding = jax.typeof(x).sharding if isinstance(x, jax.Array) else None
    return sharding if sharding is not None and sharding.mesh.explicit_axes else None


def known_sharding(x: Any) -> NamedSharding | None:
    """The sharding of an array on a mesh. Inside ``jit``, only Explicit axes are known."""
    sharding = typed_sharding(x) if isinstance(x, jax.core.Tracer) else getattr(x, "sharding", None)
    return sharding if isinstance(sharding, NamedSharding) else None


def explicit_sharding(x: Any) -> NamedSharding | None:
    """``known_sharding``, only where the mesh has Explicit axes."""
    return typed_sharding(x) and known_sharding(x)


def everywhere(sharding: NamedSharding) -> NamedSharding:
    return NamedSharding(sharding.mesh, PartitionSpec())


def replicated(x: Any, axes: int = 1) -> Any:
    """With the first ``axes`` whole on every device.

    XLA would otherwise scatter each device's share of the ids into a table of its own, and then
    sum the tables.
    """
    if not isinstance(x, jax.Array):
        return x
    if sharding := explicit_sharding(x):
        x = jax.reshard(x, everywhere(sharding))
    mesh = jax.typeof(x).sharding.mesh
    if mesh.auto_axes and isinstance(x, jax.core.Tracer) and not mesh.explicit_axes:
        free = [None] * min(axes, x.ndim) + [PartitionSpec.UNCONSTRAINED] * (x.ndim - axes)
        x = lax.with_sharding_constraint(x, NamedSharding(mesh, PartitionSpec(*free)))
    return x


def manual_axes(axis_name: Any) -> list[Any]:
    """Those of the names that belong to an enclosing ``shard_map``."""
    names = axis_name if isinstance(axis_name, tuple | list) else (axis_name,)
    return [name for name in names if name in jax.sharding.get_abstract_mesh().manual_axes]


def varying_axes(x: Any) -> frozenset[Any]:
    """Inside ``shard_map``, the axes along which devices may hold different values."""
    return jax.typeof(x).manual_axis_type.varying


def varying(x: Any, axes: Any) -> Array:
    missing = tuple(axis for axis in axes if axis not in varying_axes(x))
    return lax.pcast(x, missing, to="varying") if missing else x


def varying_alike(*arrays: Any) -> list[Array]:
    """Each varying along all the axes that any of them does."""
    axes = frozenset().union(*map(varying_axes, arrays))
    return [varying(x, axes) for x in arrays]


def typed_as(x: Any, aval: Any) -> Array:
    """With the Explicit sharding of this type, and varying along the same axes."""
    if aval.sharding.mesh.explicit_axes and jax.typeof(x).sharding != aval.sharding:
        x = jax.reshard(x, aval.sharding)
    return varying(x, aval.manual_axis_type.varying)


def explicit_mesh(tree: PyTree) -> NamedSharding | None:
    """The replicated sharding on the Explicit mesh that any of these arrays is on."""
    found = map(explicit_sharding, jax.tree.leaves(tree))
    return next((everywhere(sharding) for sharding in found if sharding), None)


def left_to_the_compiler(fn: Callable[..., Any], arguments: Any, out_sharding: PyTree) -> Any:
    """``fn(*arguments)`` with the Explicit axes turned Auto, so that no rule need mention them."""
    leaves, structure = jax.tree.flatten(arguments)
    arrays = {i: leaf for i, leaf in enumerate(leaves) if isinstance(leaf, jax.Array)}

    def inner(arrays: dict[int, Array]) -> Any:
        return fn(*jax.tree.unflatten(structure, [arrays.get(i, x) for i, x in enumerate(leaves)]))

    mesh = jax.tree.leaves(out_sharding)[0].mesh
    auto = jax.sharding.auto_axes(inner, axes=mesh.explicit_axes, out_sharding=out_sharding)
    traced = any(isinstance(x, jax.core.Tracer) for x in arrays.values())
    return (auto if traced else jax.jit(auto, keep_unused=True))(arrays)


def is_on_a_mesh(tree: PyTree) -> bool:
    """Whether any of these arrays is on one, or a mesh is in force, as inside ``pmap``."""

    def is_on_one(x: Any) -> bool:
        typed = isinstance(x, jax.core.Tracer)
        return not jax.typeof(x).sharding.mesh.empty if typed else bool(known_sharding(x))

    return not jax.sharding.get_abstract_mesh().empty or any(map(is_on_one, jax.tree.leaves(tree)))
