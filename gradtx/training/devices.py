"""Preparing a step inside ``shard_map``, which by itself sums a replicated parameter's gradient."""

from typing import Any

import jax
from jax import Array

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import Params
from gradtx.base.meshes import MeshAxes
from gradtx.base.paths import Leaves, quote
from gradtx.interop import frameworks


def check_replicated(params: Params, over: MeshAxes) -> None:
    """Raises an error if averaging over these axes would mix the shards of a parameter."""
    for path, param in Leaves(params).items() if meshes.manual_axes(over) else ():
        for axis in (x for x in over if x in _varying_axes(param)):
            raise ValueError(
                f"axis_name averages the gradients over {axis!r}, but shard_map has split "
                f"{quote(path)} over that axis, so different shards would be mixed.\n"
                "  Give the parameters in_specs=P(). Or keep them split, leave out axis_name, and "
                f"end the loss in jax.lax.pmean(loss, {axis!r})."
            )


def has_unchecked_axis(over: MeshAxes) -> bool:
    """Returns whether any other axis of devices has no types, as under ``pmap``."""
    mesh = jax.sharding.get_abstract_mesh()
    others = (x for x in mesh.manual_axes if x not in over and mesh.shape[x] > 1)
    return not all(map(meshes.tracks_variance, others))


def with_own_gradients(params: Params, over: MeshAxes) -> Params:
    """Marks the parameters as varying, so that each device gets the gradient of its own loss."""
    manual = meshes.manual_axes(over)

    def varying(leaf: Any) -> Any:
        return meshes.varying(leaf, manual) if frameworks.is_array(leaf) else leaf

    return jax.tree.map(varying, params) if manual else params


def as_own_loss(loss: Array, params: Params, over: MeshAxes) -> Array:
    """Marks the loss as each device's own, also if it is already their mean.

    Raises:
        ValueError: If JAX would sum the gradients of losses that ``axis_name`` does not average.
    """
    for axis in meshes.varying_axes(loss).difference(over):
        trained = ((k, x) for k, x in Leaves(params).items() if dtypes.is_trainable(x))
        for path in (path for path, x in trained if axis not in _varying_axes(x)):
            raise ValueError(
                f"each device along {axis!r} has a loss of its own, and shard_map would add up "
                f"their gradients of {quote(path)}.\n"
                f"  Pass axis_name={axis!r}, or end the loss in jax.lax.pmean(loss, {axis!r})."
            )
    return meshes.varying(loss, meshes.manual_axes(over))


def _varying_axes(leaf: object) -> frozenset[Any]:
    return meshes.varying_axes(leaf) if dtypes.is_trainable(leaf) else frozenset()
