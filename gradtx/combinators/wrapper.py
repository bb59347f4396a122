"""What the wrappers of one optimizer have in common."""

from collections.abc import Callable, Mapping
from typing import Any, ClassVar

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core import matching, nested
from gradtx.core.flow import Flow
from gradtx.core.nested import Keys
from gradtx.core.pipeline import Pipeline
from gradtx.core.transformation import Stage, Transform
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, distinct_rows


class Wrapper(Stage):
    """A stage that runs another transformation."""

    inner_field: ClassVar[str] = "inner"
    inner_at: ClassVar[Keys] = ()
    """Where the inner state is within its own."""
    state_type: ClassVar[Any] = None
    """The NamedTuple of a wrapper whose state people read."""

    @property
    def wrapped(self) -> Transform:
        return getattr(self, self.inner_field)

    def inners(self) -> Mapping[Keys, Transform]:
        return {self.inner_at: self.wrapped}

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        return {self.inner_at: self.inner_flow(flow)}

    def inner_flow(self, flow: Flow) -> Flow:
        return flow

    def init_stage(self, flow: Flow) -> Any:
        return self.wrapped.pipeline().init(self.inner_flow(flow))

    def update_stage(self, flow: Flow, state: Any) -> Any:
        return self.wrapped.pipeline().update(self.inner_flow(flow), state)

    def flush_stage(self, flow: Flow, state: Any) -> Any:
        inner = nested.get(state, self.inner_at)
        inner = self.wrapped.pipeline().flush(self.inner_flow(flow), inner)
        return nested.put(state, self.inner_at, inner)

    def is_stage_state(self, candidate: Any) -> bool:
        return self.state_type is not None and isinstance(candidate, self.state_type)

    def check_stage_state(self, state: Any) -> None:
        if self.state_type is not None and not self.is_stage_state(state):
            kept, got = self.state_type.__name__, f"{type(state).__module__}.{type(state).__name__}"
            raise matching.foreign_state_error(f"{self.typed_name} keeps gradtx.{kept}, got {got}")


def update_if(
    due: Array, pipeline: Pipeline, flow: Flow, state: Any, given: Callable[[], Flow] | None = None
) -> Any:
    """Runs the pipeline if ``due``. If not, the flow's updates change nothing, nor does the state.

    ``given`` makes the flow that the pipeline sees, by default a copy.
    """

    def run(state: Any) -> tuple[Any, Any]:
        inner = (given or flow.copy)()
        state = pipeline.update(inner, state)
        for leaf in inner:
            leaf.settle()
        return {leaf.path: leaf.update for leaf in inner}, state

    updates, state = _only_if(due, run, state)
    for path, leaf in flow.leaves.items():
        leaf.update = updates.get(path)
    return state


def _only_if(due: Array, run: Callable[[Any], tuple[Any, Any]], state: Any) -> tuple[Any, Any]:
    if not isinstance(due, jax.core.Tracer) and due:
        return run(state)
    traced = jax.jit(run, inline=True)  # Traced once, for the shapes and for the branch.
    shapes, _ = traced.eval_shape(state)

    def wait(state: Any) -> tuple[Any, Any]:
        return {path: _nothing_like(shape) for path, shape in shapes.items()}, state

    # A branch and not a select, which would pass over every table.
    return lax.cond(due, traced, wait, state) if isinstance(due, jax.core.Tracer) else wait(state)


def _nothing_like(update: Any) -> Any:
    if not isinstance(update, SparseRows):
        return jnp.zeros_like(update)
    ids = jnp.full_like(update.indices, indexing.PADDING)
    return distinct_rows(ids, jnp.zeros_like(update.values), update.num_rows)
