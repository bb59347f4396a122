"""Reading a table's weights as if it had been flushed, without changing the state."""

import dataclasses
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from gradtx.backends import dispatch, xla
from gradtx.backends.batch import Batch
from gradtx.backends.dispatch import Kernels
from gradtx.base import dtypes, meshes
from gradtx.base.aliases import DType, PyTree
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.engine.flow import Leaf
from gradtx.engine.leaf_step import LeafStep
from gradtx.engine.reuse import is_safe_to_cache, jit_if_safe
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart
from gradtx.sparse.rows import zero_rows
from gradtx.storage.weights import rounded


@dataclasses.dataclass(frozen=True)
class View:
    """Computes the caught-up weights of one leaf on demand. No derivative passes through them.

    Attributes:
        lagging: The catch-up state of the chain that trains the leaf.
        leaf: The leaf, whose ``param`` may be a master copy.
        stored: The model's own parameter.
        may_fuse: Whether native kernels may be used.
    """

    lagging: LaggingRows
    leaf: Leaf
    stored: Array
    may_fuse: bool

    def rows(self, ids: Array, depth: int) -> Array | None:
        """Returns the caught-up rows at ``ids``, or ``None`` if the whole leaf must be read.

        ``ids`` is a vector of valid ids or padding, and may have repeats. ``depth`` is the number
        of leading axes that an id indexes.
        """
        shape, dtype = dtypes.shape_of(self.stored), dtypes.dtype_of(self.stored)
        if depth > 2 or not indexing.is_known_greater(math.prod(shape[:depth]), ids.shape[0]):
            return None
        # Keeps the computation of the ids out of the kernel, so that all tables can share one.
        ids = computed_apart(ids)
        if not (leaf := self.lagging.in_rows(self.leaf, zero_rows(ids, shape, depth, dtype))):
            return None
        step, batch = self.lagging.catch_up_step([leaf], only_reads=True)
        read, plan = jit_if_safe(_read_rows, step.rules), (step, self.may_fuse)
        return _run_without_gradient(
            lambda x: _as_stored(read(plan, x[0]), dtype, *x[1:]),
            (batch, self.lagging.seed(leaf), ids),
            meshes.explicit_mesh(batch),
        )

    def whole(self) -> Array:
        """Returns the whole caught-up leaf."""
        leaf = dataclasses.replace(self.leaf, update=jnp.asarray(self.leaf.param))
        step, batch = self.lagging.catch_up_step([leaf], only_reads=True)
        read, any_lag = jit_if_safe(_read_whole, step.rules), self.lagging.any_lag([leaf])
        operands = batch, any_lag, jnp.asarray(self.stored), self.lagging.seed(leaf)
        sharding = meshes.explicit_sharding(self.stored) or meshes.explicit_mesh(batch)
        return _run_without_gradient(lambda x: read(step, *x), operands, sharding)


def _run_without_gradient(
    read: Callable[[PyTree], Array], operands: PyTree, sharding: NamedSharding | None
) -> Array:
    operands = jax.tree.map(
        lambda x: lax.stop_gradient(x) if dtypes.is_trainable(x) else x, operands
    )
    with jax.numpy_dtype_promotion("standard"):
        return meshes.with_auto_axes(read, (operands,), sharding) if sharding else read(operands)


def _as_stored(weights: Array, dtype: DType, seed: Array | None, ids: Array | None) -> Array:
    """Rounds caught-up weights exactly as a flush would."""
    if seed is None:
        return weights.astype(dtype)
    return computed_apart(rounded(weights, dtype, seed, ids))


def _read_rows(plan: tuple[LeafStep, bool], batch: Batch) -> Array:
    step, may_fuse = plan
    kernels, reusable = Kernels() if may_fuse else None, is_safe_to_cache(step.rules)
    (result,) = dispatch.run(step, batch, [step.path], kernels, reusable=reusable)
    return result.update.values


def _read_whole(
    step: LeafStep, batch: Batch, lagging: Array, stored: Array, seed: Array | None
) -> Array:
    def caught_up() -> Array:
        weights = _as_stored(xla.run_directly(step, batch).update, stored.dtype, seed, None)
        return meshes.varying_alike(weights, stored)[0]

    return lax.cond(lagging, caught_up, lambda: stored)
