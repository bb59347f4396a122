"""``state_shardings``: derives the shardings of the state from those of the parameters."""

from __future__ import annotations

from collections.abc import Sequence

from gradtx.base.aliases import Params, PyTree, TransformationLike
from gradtx.base.paths import Leaves
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine import placement


def state_shardings(
    tx: TransformationLike, params: Params, *, split_over: str | Sequence[str] | None = None
) -> PyTree:
    """Returns the sharding of every array in ``tx.init(params)``, without allocating any.

    Each moment is sharded like its parameter, and step counts are replicated. ``tx.init`` already
    places the state that way. Use this function for the ``out_shardings`` of ``jit``, to restore a
    checkpoint, or to shard the state further, as in ZeRO stage 1.

    Paper: Rajbhandari et al., 2019 (ZeRO), https://arxiv.org/abs/1910.02054

    Args:
        tx: The optimizer.
        params: The parameters, as arrays on a mesh or as ``jax.ShapeDtypeStruct`` with shardings.
        split_over: One or more mesh axes over which to shard the moments too. Each mesh axis goes
            to the first array axis that it divides evenly. If there is none, the array stays
            replicated over that mesh axis.

    Returns:
        A tree like the state, with a ``NamedSharding`` for each array.

    Raises:
        ValueError: If no parameter is on a mesh, or ``split_over`` names an axis that the mesh
            lacks.

    Examples:
        Replicate the weights, but shard Adam's moments over the data axis.

        >>> import jax, gradtx
        >>> mesh = jax.make_mesh((1,), ("data",))
        >>> replicated = jax.NamedSharding(mesh, jax.P())
        >>> params = jax.ShapeDtypeStruct((8, 4), "float32", sharding=replicated)
        >>> shardings = gradtx.state_shardings(gradtx.adam(0.1), params, split_over="data")
        >>> shardings["scale_by_adam"]["mu"].spec[0]
        'data'
    """
    transform, leaves = as_transform(tx, "state_shardings: tx"), Leaves(params)
    mesh = placement.mesh_of(leaves)
    if mesh is None:
        raise ValueError(
            "state_shardings: no parameter is on a mesh. Place them with jax.device_put(params, "
            "NamedSharding(mesh, spec)), or give each ShapeDtypeStruct a sharding, outside jit."
        )
    split = (split_over,) if isinstance(split_over, str) else tuple(split_over or ())
    if unknown := [name for name in split if name not in mesh.axis_names]:
        raise ValueError(
            f"state_shardings: split_over names {unknown[0]!r}, but the axes of the mesh are "
            f"{list(mesh.axis_names)}."
        )
    return placement.shardings_for(pipeline_of(transform), leaves, mesh, split)
