"""Reading a table as if it had been flushed, and changing nothing."""

import dataclasses
import math
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx import dtypes, meshes
from gradtx.core.backends import dispatch, xla
from gradtx.core.backends.batch import Batch
from gradtx.core.backends.dispatch import Kernels
from gradtx.core.leaf.step import LeafStep
from gradtx.core.tree.arrears import Arrears
from gradtx.core.tree.flow import Leaf
from gradtx.core.tree.reuse import is_plain_data, once_for_each_type
from gradtx.sparse import indexing
from gradtx.sparse.fence import computed_apart
from gradtx.sparse.rows import blank_rows


@dataclasses.dataclass(frozen=True)
class View:
    """One leaf, caught up. No derivative passes through what it returns.

    Attributes:
        stored: The parameter itself, where ``leaf`` may have a master copy.
    """

    arrears: Arrears
    leaf: Leaf
    stored: Any
    may_fuse: bool

    def rows(self, ids: Array, depth: int) -> Array | None:
        """At a vector of clean ids, which may repeat. ``None`` if the whole leaf must be read."""
        shape, dtype = dtypes.shape_of(self.stored), dtypes.dtype_of(self.stored)
        if depth > 2 or not indexing.is_more(math.prod(shape[:depth]), ids.shape[0]):
            return None
        ids = computed_apart(ids)  # Without how they were made, all tables' kernels are alike.
        if not (leaf := self.arrears.in_rows(self.leaf, blank_rows(ids, shape, depth, dtype))):
            return None
        step, batch = self.arrears.alone([leaf], only_reads=True)
        read, plan = once_for_each_type(_rows, step.rules), (step, self.may_fuse)
        return _run(lambda x: read(plan, x), batch, meshes.explicit_mesh(batch)).astype(dtype)

    def whole(self) -> Array:
        leaf = dataclasses.replace(self.leaf, update=jnp.asarray(self.leaf.param))
        step, batch = self.arrears.alone([leaf], only_reads=True)
        read, lagging = once_for_each_type(_whole, step.rules), self.arrears.any_lag([leaf])
        operands = batch, lagging, jnp.asarray(self.stored)
        sharding = meshes.explicit_sharding(self.stored) or meshes.explicit_mesh(batch)
        return _run(lambda x: read(step, *x), operands, sharding)


def _run(read: Callable[[Any], Array], operands: Any, sharding: Any) -> Array:
    operands = jax.tree.map(
        lambda x: lax.stop_gradient(x) if dtypes.is_trainable(x) else x, operands
    )
    with jax.numpy_dtype_promotion("standard"):
        return (
            meshes.left_to_the_compiler(read, (operands,), sharding) if sharding else read(operands)
        )


def _rows(plan: tuple[LeafStep, bool], batch: Batch) -> Array:
    step, may_fuse = plan
    kernels, reusable = Kernels() if may_fuse else None, is_plain_data(step.rules)
    (result,) = dispatch.run(step, batch, [step.path], kernels, reusable=reusable)
    return result.update.values


def _whole(step: LeafStep, batch: Batch, lagging: Array, stored: Array) -> Array:
    def caught_up() -> Array:
        return meshes.varying_alike(
            xla.run_directly(step, batch).update.astype(stored.dtype), stored
        )[0]

    return lax.cond(lagging, caught_up, lambda: stored)
