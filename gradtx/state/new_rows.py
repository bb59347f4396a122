"""Giving rows of a table to new items: new weights, and slots as ``init`` would make them."""

import math
from collections.abc import Callable, Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array, lax

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import OptState, Params
from gradtx.base.paths import Leaves, Path, join
from gradtx.engine.layout import Role, codecs_of, with_role
from gradtx.engine.leaf_step import split_by_row
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.placement import param_axes
from gradtx.engine.store import counted_paths
from gradtx.sparse import indexing
from gradtx.sparse.indexing import PADDING, tracked_depth
from gradtx.sparse.rows import SparseRows, depth_of
from gradtx.storage.codec import ShapedCodec


def with_new_rows(
    pipeline: Pipeline,
    init: Callable[[Params], OptState],
    params: Params,
    state: OptState,
    path: Path,
    rows: SparseRows,
) -> tuple[Params, OptState]:
    """Sets rows of the leaf at ``path``. Of several with one id, the last counts.

    Under ``jit``, XLA computes only those rows of ``init``'s result. Rows that share a timestamp
    with others must not lag.
    """
    (ids, values), depth = rows.flat(), depth_of(rows)
    ids = _last_copies(ids)
    weights, arrays = Leaves(params), Leaves(state)
    table = indexing.set_rows(weights[path], ids, values.astype(weights[path].dtype), depth)
    params = weights.rebuild({**weights, path: table})
    trained = {k: x for k, x in weights.items() if dtypes.is_trainable(x) and hasattr(x, "shape")}
    fresh, new = Leaves(init(params)), dict(_special_entries(pipeline, arrays, path, rows, ids))
    for key, (leaf, axes) in param_axes(pipeline, arrays, trained).items():
        has_rows = axes is not None and tuple(axes)[:depth] == tuple(range(depth))
        if leaf == path and has_rows and key not in new and arrays.get(key) is not None:
            name = join(key[: len(key) - len(path)])
            old, initial = (split_by_row(name, x[key], rows) for x in (arrays, fresh))
            written = indexing.set_rows(old, ids, indexing.gather(initial, ids, depth), depth)
            new[key] = written.reshape(arrays[key].shape)
    return params, arrays.rebuild({**arrays, **new})


def _last_copies(ids: Array) -> Array:
    """Turns an id into padding wherever it comes again later."""
    ordered, order = lax.sort((ids, jnp.arange(len(ids), dtype=jnp.int32)), num_keys=1)
    following = jnp.pad(ordered[1:], (0, 1), constant_values=PADDING)
    return indexing.set_rows(ids, order, jnp.where(ordered == following, PADDING, ordered))


def _special_entries(
    pipeline: Pipeline, arrays: Leaves, path: Path, rows: SparseRows, ids: Array
) -> Iterator[tuple[Path, Any]]:
    """Yields the new value of each of the leaf's arrays whose rows do not come from ``init``."""
    for part in pipeline.parts():
        codecs = codecs_of(part.entries)
        if any(isinstance(x, ShapedCodec) for x in codecs):  # The stage mixes the leaf's rows.
            keys = ((*part.keys, key, *path) for codec in codecs for key in codec.keys)
            yield from ((key, arrays[key]) for key in keys if key in arrays)
        for name, entry in with_role(part.entries, Role.STAMP).items():
            prefix = (*part.keys, name)
            stamps = {k[len(prefix) :]: x for k, x in arrays.items() if k[: len(prefix)] == prefix}
            if (old := stamps.get(path)) is not None and old.ndim >= depth_of(rows):
                now = arrays[*part.keys, entry.source][counted_paths([stamps]).index(path)]
                now = jnp.broadcast_to(now, (len(ids), *old.shape[depth_of(rows) :]))
                yield (*prefix, *path), indexing.set_rows(old, ids, now, depth_of(rows))
        for name in (name for name, entry in part.entries.items() if entry.buffers):
            if (waiting := arrays.get((*part.keys, name, *path, "indices"))) is not None:
                key = (*part.keys, name, *path, "values")
                yield key, _without_gradients(waiting, arrays[key], rows, ids)


def _without_gradients(waiting: Array, values: Array, rows: SparseRows, ids: Array) -> Array:
    """Zeroes the old items' gradients among those that ``MultiSteps`` has yet to apply."""
    own, depth = tracked_depth(rows.shape), depth_of(rows)
    waiting = meshes.replicated(waiting) // math.prod(rows.shape[depth:own])
    if own < depth:
        waiting = indexing.subdivide_ids(waiting.ravel(), rows.shape[1], rows.shape[0])
        waiting = waiting.reshape(values.shape[:3])
    return jnp.where(indexing.per_row(jnp.isin(waiting, ids), values.ndim), 0, values)
