"""A transformation under test, and the small problem that it is run on."""

import dataclasses
import functools
from collections.abc import Callable, Sequence
from typing import Any

import chex
import jax
import jax.numpy as jnp
import numpy as np

from gradtx.base.aliases import DType, OptState, PyTree, TransformationLike
from gradtx.combinators.lazy import lazy
from gradtx.core.apply_updates import apply_updates
from gradtx.core.foreign import as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine.flow import CannotSkipRows
from gradtx.engine.stage import Stage
from gradtx.sparse.rows import SparseRows
from gradtx.storage import narrow

ROWS = 6
SHAPES = {"table": (ROWS, 4), "bias": (4,)}
STEPS = 4
MORE_ROWS, SOME_ROWS = 32, np.array([4, 0, 2])


def tree(seed: int, dtype: DType = jnp.float32) -> dict[str, Any]:
    rng = np.random.default_rng(seed)
    return {name: jnp.asarray(rng.normal(size=shape), dtype) for name, shape in SHAPES.items()}


def gradients() -> list[dict[str, Any]]:
    return [tree(seed) for seed in range(1, STEPS + 1)]


def as_rows(grads: dict[str, Any]) -> dict[str, Any]:
    """The same gradients, with the table's as shuffled, repeated and padded rows."""
    ids = np.array([3, 0, 5, 1, -1, 4, 2, 0])
    shares = np.array([1, 0.5, 1, 1, 7, 1, 1, 0.5], np.float32)[:, None]
    return {**grads, "table": SparseRows(ids, np.asarray(grads["table"])[ids] * shares, ROWS)}


def with_more_rows(params: dict[str, Any]) -> dict[str, Any]:
    """Enlarges the table to more rows than a gradient has ids, so that a step gathers rows."""
    return {**params, "table": jnp.resize(params["table"], (MORE_ROWS, *SHAPES["table"][1:]))}


def some_rows(grads: dict[str, Any], shift: int = 0) -> dict[str, Any]:
    """The gradients of ``SOME_ROWS`` in the enlarged table, shuffled, repeated and padded."""
    ids = np.array([4, -1, 0, 2, 0])
    shares = np.array([1, 7, 0.5, 1, 0.5], np.float32)[:, None]
    values = np.asarray(grads["table"])[ids] * shares
    return {**grads, "table": SparseRows(np.where(ids < 0, ids, ids + shift), values, MORE_ROWS)}


def assert_same_to_rounding(got: PyTree, want: PyTree) -> None:
    """Compares whole states, including 16-bit and 8-bit slots.

    A difference in the last bit of a float32 can make such a slot round to its next value. Where
    that has happened, the tolerance is that of the narrow dtype.
    """
    chex.assert_trees_all_equal_shapes_and_dtypes(got, want)
    got, want = (
        [x.view(jnp.bfloat16) if x.dtype == narrow.BITS else x for x in map(np.asarray, leaves)]
        for leaves in map(jax.tree.leaves, (got, want))
    )
    pairs = [
        (x.astype(complex), y.astype(complex), x.dtype) for x, y in zip(got, want, strict=True)
    ]
    rounded_apart = any(
        t.itemsize < 4 and not np.array_equal(x, y, equal_nan=True) for x, y, t in pairs
    )
    for ours, theirs, dtype in pairs:
        rtol, atol = 2**-6 if rounded_apart else 2e-5, 1 if dtype == narrow.BLOCKS else 2e-5
        np.testing.assert_allclose(ours, theirs, rtol, atol)


def assert_close(got: PyTree, want: PyTree) -> None:
    chex.assert_trees_all_close(got, want, rtol=2e-5, atol=2e-5)


def assert_same_types(before: PyTree, after: PyTree) -> None:
    """Also compares weak types, which chex ignores and which would make ``jit`` compile again."""
    chex.assert_trees_all_equal_structs(before, after)
    for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True):
        old_type, new_type = ((x.shape, x.dtype, x.weak_type) for x in map(jax.typeof, (old, new)))
        assert old_type == new_type, f"a step turns {old_type} into {new_type}"


def all_stages(tx: TransformationLike) -> list[Stage]:
    """Returns every stage of ``tx``, including those inside wrappers."""
    return list(pipeline_of(as_transform(tx, "tx")).walk())


@dataclasses.dataclass
class Subject:
    tx: TransformationLike
    extra_args: dict[str, Any]
    is_optimizer: bool | None = None

    def extra_args_at(self, loss: jax.Array | float) -> dict[str, Any]:
        """The keyword arguments of ``update``, with this loss if a stage reads the loss."""
        reads_loss = any(stage.reads_loss for stage in all_stages(self.tx))
        return self.extra_args | ({"value": loss} if reads_loss else {})

    def step(self, params: PyTree, state: OptState, grads: PyTree) -> tuple[PyTree, OptState]:
        updates, state = self.tx.update(grads, state, params, **self.extra_args)
        return apply_updates(params, updates), state

    @functools.cached_property
    def jitted(self) -> Callable[..., tuple[PyTree, OptState]]:
        return jax.jit(self.step, donate_argnums=(0, 1))

    def run(
        self, all_grads: Sequence[PyTree], params: PyTree = None, *, jit: bool = False
    ) -> tuple[PyTree, OptState]:
        params = tree(0) if params is None else params
        state = self.tx.init(params)
        for grads in all_grads:
            params, state = (self.jitted if jit else self.step)(params, state, grads)
        return params, state

    @functools.cached_property
    def expected(self) -> PyTree:
        """The parameters after the dense gradients."""
        return self.run(gradients())[0]

    @functools.cached_property
    def on_rows(self) -> "Subject | None":
        """The subject in a form whose step stays sparse, or ``None`` if it needs whole arrays."""
        if any(stage.requires_catch_up for stage in all_stages(self.tx)):
            return self
        subject = dataclasses.replace(self, tx=lazy(self.tx))
        try:
            subject.run([as_rows(gradients()[0])])
        except CannotSkipRows:
            return None
        return subject
