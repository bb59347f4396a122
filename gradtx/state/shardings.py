"""``state_shardings``."""

from collections.abc import Sequence
from typing import Any

from gradtx.aliases import PyTree
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.core.tree import placement
from gradtx.paths import Leaves


def state_shardings(
    tx: Any, params: PyTree, *, split_over: str | Sequence[str] | None = None
) -> PyTree:
    """The sharding of every array of ``tx.init(params)``, from the parameters' own.

    ``init`` places the state so by itself. Use this for ``out_shardings``, to restore a checkpoint,
    or to split the state further.

    Args:
        params: Arrays on a mesh, or ``jax.ShapeDtypeStruct`` with shardings. Nothing is allocated.
        split_over: One or more axes of the mesh to split slots over too (ZeRO-1). Each goes to the
            first axis of a slot that it divides. A slot that has none stays whole.

    >>> import gradtx, jax
    >>> mesh = jax.make_mesh((1,), ("data",))
    >>> whole = jax.NamedSharding(mesh, jax.P())
    >>> params = jax.ShapeDtypeStruct((8, 4), "float32", sharding=whole)
    >>> state_shardings(gradtx.trace(0.9), params, split_over="data")["trace"]["trace"].spec[0]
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
