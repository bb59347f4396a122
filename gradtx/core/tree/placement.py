"""Where each array of a state belongs on a mesh."""

import math
import warnings
from collections.abc import Callable, Mapping
from typing import Any

import jax
from jax.sharding import NamedSharding, PartitionSpec

from gradtx import dtypes, meshes
from gradtx.aliases import PyTree
from gradtx.core.spec.slots import Shape
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.pipeline import Pipeline
from gradtx.paths import Leaves, Path
from gradtx.sparse.rows import SparseRows


def mesh_of(params: Leaves) -> Any:
    """The mesh that the parameters are on, or ``None``."""
    return next((found.mesh for x in params.values() if (found := meshes.known_sharding(x))), None)


def placed_init(pipeline: Pipeline, params: PyTree) -> Any:
    def init(params: PyTree) -> Any:
        return pipeline.init(Flow.of_params(params))

    leaves = Leaves(params)
    mesh = mesh_of(leaves)
    arrays = {path: x for path, x in leaves.items() if isinstance(x, jax.Array)}
    if mesh is None or not arrays or mesh.manual_axes:
        return init(params)
    shardings = shardings_for(pipeline, leaves, mesh)
    if mesh.explicit_axes:
        return meshes.left_to_the_compiler(init, (params,), shardings)
    # Under jit, so that no device ever holds more than its share.
    placed = jax.jit(lambda x: init(leaves.rebuild({**leaves, **x})), out_shardings=shardings)
    return placed(arrays)


def placed_update(
    step: Callable[..., Any], grads: PyTree, state: Any, params: PyTree, *rest: Any
) -> Any:
    """``step(grads, state, params, *rest) -> (updates, state)``, typed as it came.

    On a mesh with Explicit axes, each update gets its parameter's sharding and the state keeps its
    own, whatever the two are.
    """
    whole = meshes.explicit_mesh((grads, state, params))
    if whole is None:
        return step(grads, state, params, *rest)
    given, like = Leaves(grads), Leaves(grads if params is None else params)

    def by_kind(*arguments: Any) -> Any:
        updates, state = step(*arguments)
        leaves = Leaves(updates)
        rows = {path: x for path, x in leaves.items() if isinstance(x, SparseRows)}
        return {path: None if path in rows else leaves.get(path) for path in given}, rows, state

    def kept(x: Any) -> NamedSharding:
        return (
            NamedSharding(whole.mesh, found.spec) if (found := meshes.typed_sharding(x)) else whole
        )

    shardings = {path: kept(like.get(path)) for path in given}, whole, jax.tree.map(kept, state)
    dense, rows, state = meshes.left_to_the_compiler(
        by_kind, (grads, state, params, *rest), shardings
    )
    return given.rebuild({**dense, **rows}), state


def shardings_for(
    pipeline: Pipeline, params: Leaves, mesh: Any, split: tuple[str, ...] = ()
) -> PyTree:
    """A slot is split as its parameter is along the axes that it keeps, and then over ``split``."""
    plain = {
        path: jax.ShapeDtypeStruct(dtypes.shape_of(x), dtypes.dtype_of(x))
        for path, x in params.items()
        if dtypes.is_trainable(x)
    }

    def init(arrays: Any) -> Any:
        with warnings.catch_warnings(action="ignore"):  # init itself gives them.
            return pipeline.init(Flow.of_params(params.rebuild({**params, **arrays})))

    state = Leaves(jax.eval_shape(init, plain))
    origins, shardings = _origins(pipeline, state, plain), {}
    for path, array in state.items():
        if array is None:
            continue
        spec: list[Any] = [None] * array.ndim
        if path in origins:
            leaf, axes = origins[path]
            own = meshes.known_sharding(params[leaf])
            whole = [*(own.spec if own else ()), *[None] * plain[leaf].ndim]
            pairs = zip(axes, array.shape, strict=True)
            spec = [
                whole[x] if x is not None and size % _ways(whole[x], mesh) == 0 else None
                for x, size in pairs
            ]
            spec = _split(spec, array.shape, mesh, split)
        while spec and spec[-1] is None:
            spec.pop()
        shardings[path] = NamedSharding(mesh, PartitionSpec(*spec))
    return state.rebuild(shardings)


def _origins(
    pipeline: Pipeline, state: Leaves, params: Mapping[Path, Any]
) -> dict[Path, tuple[Path, tuple[int | None, ...]]]:
    """For each array of the state, its parameter and that one's axis behind each of its own."""
    origins: dict[Path, tuple[Path, Any]] = {}
    for part in pipeline.parts():
        for entry in part.entries.values():
            for leaf, param in params.items():
                for keys, axes in entry.arrays_of(leaf, param.shape).items():
                    origins[*part.keys, *keys] = leaf, axes
        if part.stage.is_foreign:
            # Another library's slots are known by their paths and shapes.
            for path in (x for x in state if x[: len(part.keys)] == part.keys):
                ends = (path[start:] for start in range(len(part.keys), len(path) + 1))
                for leaf in (end for end in ends if end in params):
                    if dtypes.shape_of(state[path]) == params[leaf].shape:
                        origins.setdefault(path, (leaf, range(params[leaf].ndim)))
    return origins


def _names(entry: Any) -> tuple[str, ...]:
    return () if entry is None else entry if isinstance(entry, tuple) else (entry,)


def _ways(entry: Any, mesh: Any) -> int:
    return math.prod(mesh.shape[name] for name in _names(entry))


def _split(spec: list[Any], shape: Shape, mesh: Any, over: tuple[str, ...]) -> list[Any]:
    """Each mesh axis goes to the first of the array's that it divides. Else it stays whole."""
    for name in over:
        if any(name in _names(entry) for entry in spec):
            continue
        for axis, size in enumerate(shape):
            names = (*_names(spec[axis]), name)
            if size % _ways(names, mesh) == 0:
                spec[axis] = names if len(names) > 1 else name
                break
    return spec
