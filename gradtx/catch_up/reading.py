"""Reading a table's weights as if it had been flushed, without changing the state."""

import dataclasses
import functools
import math
from collections.abc import Callable

import jax
import jax.numpy as jnp
from jax import Array, lax
from jax.sharding import NamedSharding

from gradtx.backends import xla
from gradtx.backends.xla import jit_if_reusable
from gradtx.base import dtypes, meshes
from gradtx.base.aliases import DType, PyTree
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.engine.backend import Backend
from gradtx.engine.flow import Leaf
from gradtx.engine.leaf_step import Goal, LeafArrays, LeafStep
from gradtx.sparse import indexing
from gradtx.sparse.bags import Bags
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
        backend: Makes the back end that reads rows.
    """

    lagging: LaggingRows
    leaf: Leaf
    stored: Array
    backend: Callable[[], Backend]

    def saves_work(self, ids: Array, depth: int) -> bool:
        """Returns whether the leaf has more rows than there are ids."""
        return indexing.is_known_greater(
            math.prod(dtypes.shape_of(self.stored)[:depth]), ids.shape[0]
        )

    def rows(self, ids: Array, depth: int, bags: Bags | None = None) -> Array | None:
        """Returns the caught-up rows at ``ids``, or ``None`` if the whole leaf must be read.

        ``ids`` is a vector of valid ids or padding, and may have repeats. ``depth`` is the number
        of leading axes that an id indexes. With ``bags``, it returns the sum of each, or ``None``
        if each row must first be rounded.
        """
        shape, dtype = dtypes.shape_of(self.stored), dtypes.dtype_of(self.stored)
        if depth > 2 or not self.saves_work(ids, depth) or (bags and bags.rows.dtype != dtype):
            return None
        # Keeps the computation of the ids out of the kernel, so that all tables can share one.
        ids = computed_apart(ids)
        if not (leaf := self.lagging.in_rows(self.leaf, zero_rows(ids, shape, depth, dtype))):
            return None
        step, arrays = self.lagging.step_without_rules([leaf], Goal.READ), self.lagging.arrays(leaf)
        arrays = arrays._replace(bags=bags)
        read = jit_if_reusable(_row_reader(self.backend), step.all_rules)
        return _run_without_gradient(
            lambda step, arrays, *noise: _as_stored(read(step, arrays), dtype, *noise),
            (step, arrays, self.lagging.seed(leaf), ids),
            meshes.typed_sharding(ids) or meshes.explicit_mesh((step, arrays)),
        )

    def whole(self) -> Array:
        """Returns the whole caught-up leaf."""
        leaf = dataclasses.replace(self.leaf, update=jnp.asarray(self.leaf.param))
        step, arrays = self.lagging.step_without_rules([leaf], Goal.READ), self.lagging.arrays(leaf)
        lags, seed = self.lagging.any_lag([leaf]), self.lagging.seed(leaf)
        return _run_without_gradient(
            jit_if_reusable(_read_whole, step.all_rules),
            (step, arrays, lags, jnp.asarray(self.stored), seed),
            meshes.explicit_sharding(self.stored) or meshes.explicit_mesh((step, arrays)),
        )


def _run_without_gradient(
    read: Callable[..., Array], operands: PyTree, sharding: NamedSharding | None
) -> Array:
    operands = jax.tree.map(
        lambda x: lax.stop_gradient(x) if dtypes.is_trainable(x) else x, operands
    )
    with jax.numpy_dtype_promotion("standard"):
        return meshes.with_auto_axes(read, operands, sharding) if sharding else read(*operands)


def _as_stored(weights: Array, dtype: DType, seed: Array | None, ids: Array | None) -> Array:
    """Rounds caught-up weights exactly as a flush would."""
    if seed is None:
        return weights.astype(dtype)
    return computed_apart(rounded(weights, dtype, seed, ids))


@functools.cache
def _row_reader(backend: Callable[[], Backend]) -> Callable[[LeafStep, LeafArrays[Array]], Array]:
    def read(step: LeafStep, arrays: LeafArrays[Array]) -> Array:
        rows = backend().run(step, [arrays])[0].update
        return rows if arrays.bags else rows.values

    return read


def _read_whole(
    step: LeafStep, arrays: LeafArrays[Array], lagging: Array, stored: Array, seed: Array | None
) -> Array:
    def caught_up() -> Array:
        weights = _as_stored(xla.run_directly(step, arrays).update, stored.dtype, seed, None)
        return meshes.varying_alike(weights, stored)[0]

    return lax.cond(lagging, caught_up, lambda: stored)
