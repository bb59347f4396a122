"""Sharding the optimizer state on a device mesh, to match the parameters."""

import math
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax
from jax.sharding import AbstractMesh, Mesh, NamedSharding, PartitionSpec

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import OptState, Params, PyTree, Updates
from gradtx.base.paths import Leaves, Path
from gradtx.engine.flow import Flow
from gradtx.engine.pipeline import Pipeline
from gradtx.rule.slots import Shape
from gradtx.sparse.rows import SparseRows

_SpecEntry: TypeAlias = str | tuple[str, ...] | None
"""An entry of a ``PartitionSpec``: the mesh axes that one axis of an array is sharded over."""


def mesh_of(params: Leaves) -> Mesh | AbstractMesh | None:
    """Returns the mesh that the parameters are on, or ``None``."""
    return next((found.mesh for x in params.values() if (found := meshes.known_sharding(x))), None)


def sharded_init(pipeline: Pipeline, params: Params) -> OptState:
    """Returns the initial state, sharded to match the parameters."""

    def init(params: Params) -> OptState:
        return pipeline.init(Flow.of_params(params))

    leaves = Leaves(params)
    mesh = mesh_of(leaves)
    arrays = {path: x for path, x in leaves.items() if isinstance(x, jax.Array)}
    if mesh is None or not arrays or mesh.manual_axes:
        return init(params)
    shardings = shardings_for(pipeline, leaves, mesh)
    if mesh.explicit_axes:
        return meshes.with_auto_axes(init, (params,), shardings)
    # Under jit, so that no device ever holds more than its share.
    placed = jax.jit(lambda x: init(leaves.rebuild({**leaves, **x})), out_shardings=shardings)
    return placed(arrays)


def sharded_update(
    step: Callable[..., tuple[Updates, OptState]],
    grads: Updates,
    state: OptState,
    params: Params,
    *rest: PyTree,
) -> tuple[Updates, OptState]:
    """Calls ``step(grads, state, params, *rest) -> (updates, state)``, and keeps the shardings.

    On a mesh with Explicit axes, each update gets its parameter's sharding and the state keeps its
    own, even where the two differ.
    """
    whole = meshes.explicit_mesh((grads, state, params))
    if whole is None:
        return step(grads, state, params, *rest)
    given, like = Leaves(grads), Leaves(grads if params is None else params)

    def dense_and_sparse_apart(
        *arguments: PyTree,
    ) -> tuple[dict[Path, Any], dict[Path, SparseRows], OptState]:
        updates, state = step(*arguments)
        leaves = Leaves(updates)
        rows = {path: x for path, x in leaves.items() if isinstance(x, SparseRows)}
        return {path: None if path in rows else leaves.get(path) for path in given}, rows, state

    def kept(x: object) -> NamedSharding:
        return (
            NamedSharding(whole.mesh, found.spec) if (found := meshes.typed_sharding(x)) else whole
        )

    shardings = {path: kept(like.get(path)) for path in given}, whole, jax.tree.map(kept, state)
    dense, rows, state = meshes.with_auto_axes(
        dense_and_sparse_apart, (grads, state, params, *rest), shardings
    )
    return given.rebuild({**dense, **rows}), state


def sharded_step(
    step: Callable[..., tuple[Params, OptState]],
    grads: Updates,
    state: OptState,
    params: Params,
    *rest: PyTree,
) -> tuple[Params, OptState]:
    """As ``sharded_update``, for a ``step`` that returns the new parameters."""
    if meshes.explicit_mesh((grads, state, params)) is None:
        return step(grads, state, params, *rest)
    old, given = Leaves(params), Leaves(grads)
    changing = [
        path for path, x in old.items() if given.get(path) is not None and dtypes.is_trainable(x)
    ]

    def of_changing(*arguments: PyTree) -> tuple[Params, OptState]:
        new, state = step(*arguments)
        leaves = Leaves(new)
        return given.rebuild({path: leaves[path] for path in changing}), state

    new, state = sharded_update(of_changing, grads, state, params, *rest)
    leaves = Leaves(new)
    return old.rebuild({**old, **{path: leaves[path] for path in changing}}), state


def shardings_for(
    pipeline: Pipeline, params: Leaves, mesh: Mesh | AbstractMesh, split: tuple[str, ...] = ()
) -> PyTree:
    """Returns a sharding for each array of the state.

    A slot is sharded like its parameter, along the axes that they share. It is then sharded further
    over the mesh axes in ``split``.
    """
    plain = {
        path: jax.ShapeDtypeStruct(dtypes.shape_of(x), dtypes.dtype_of(x))
        for path, x in params.items()
        if dtypes.is_trainable(x)
    }

    def init(arrays: dict[Path, jax.Array]) -> OptState:
        return pipeline.init(Flow.of_params(params.rebuild({**params, **arrays})))

    state = Leaves(jax.eval_shape(init, plain))
    origins, shardings = param_axes(pipeline, state, plain), {}
    for path, array in state.items():
        if array is None:
            continue
        spec: list[_SpecEntry] = [None] * array.ndim
        if path in origins:
            leaf, axes = origins[path]
            own = meshes.known_sharding(params[leaf])
            whole = [*(own.spec if own else ()), *[None] * plain[leaf].ndim]
            pairs = zip(axes, array.shape, strict=True)
            spec = [
                whole[x] if x is not None and size % _shard_count(whole[x], mesh) == 0 else None
                for x, size in pairs
            ]
            spec = _shard_further(spec, array.shape, mesh, split)
        while spec and spec[-1] is None:
            spec.pop()
        shardings[path] = NamedSharding(mesh, PartitionSpec(*spec))
    return state.rebuild(shardings)


def param_axes(
    pipeline: Pipeline, state: Leaves, params: Mapping[Path, jax.ShapeDtypeStruct]
) -> dict[Path, tuple[Path, tuple[int | None, ...]]]:
    """Maps each state array to its parameter, and to the parameter axis for each of its axes."""
    origins: dict[Path, tuple[Path, Any]] = {}
    for part in pipeline.parts():
        for entry in part.entries.values():
            for leaf, param in params.items():
                for keys, axes in entry.arrays_of(leaf, param.shape).items():
                    origins[*part.keys, *keys] = leaf, axes
        if part.stage.is_foreign:
            # Another library's slots are recognized by their paths and shapes.
            for path in (x for x in state if x[: len(part.keys)] == part.keys):
                ends = (path[start:] for start in range(len(part.keys), len(path) + 1))
                for leaf in (end for end in ends if end in params):
                    if dtypes.shape_of(state[path]) == params[leaf].shape:
                        origins.setdefault(path, (leaf, range(params[leaf].ndim)))
    return origins


def _mesh_axes(entry: _SpecEntry) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _shard_count(entry: _SpecEntry, mesh: Mesh | AbstractMesh) -> int:
    return math.prod(mesh.shape[name] for name in _mesh_axes(entry))


def _shard_further(
    spec: list[_SpecEntry], shape: Shape, mesh: Mesh | AbstractMesh, over: tuple[str, ...]
) -> list[_SpecEntry]:
    """Shards the array over each mesh axis in ``over``, along the first axis that divides evenly.

    If no axis does, the array stays replicated over that mesh axis.
    """
    for name in over:
        if any(name in _mesh_axes(entry) for entry in spec):
            continue
        for axis, size in enumerate(shape):
            names = (*_mesh_axes(spec[axis]), name)
            if size % _shard_count(names, mesh) == 0:
                spec[axis] = names if len(names) > 1 else name
                break
    return spec
