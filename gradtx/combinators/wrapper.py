"""What the wrappers of one optimizer have in common."""

import warnings
from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import matching, nested
from gradtx.core.tree.arrears import Action
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Role, with_role
from gradtx.core.tree.nested import Keys
from gradtx.core.tree.pipeline import Pipeline
from gradtx.core.tree.stage import Stage
from gradtx.paths import Leaves, Path
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, distinct_rows

_Branch: TypeAlias = tuple[Any, Any, Any, Any]
"""The updates, the parameters that kernels have stepped, the state, and whether it ran."""


class Wrapper(Stage, Transform):
    """A stage that runs another transformation."""

    inner_field: ClassVar[str] = "inner"
    inner_at: ClassVar[Keys] = ()
    """Where the inner state is within its own."""
    state_type: ClassVar[Any] = None
    """The NamedTuple of a wrapper whose state people read."""

    @property
    def wrapped(self) -> Transform:
        return getattr(self, self.inner_field)

    @property
    def pipeline(self) -> Pipeline:
        """That of what it wraps."""
        return pipeline_of(self.wrapped)

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def inner_fields(self) -> Mapping[str, Keys]:
        """The fields that hold what it wraps, and where the state of each is within its own."""
        return {self.inner_field: self.inner_at}

    def inners(self) -> Mapping[Keys, Pipeline]:
        others = ((k, at) for k, at in self.inner_fields().items() if k != self.inner_field)
        return {
            self.inner_at: self.pipeline,
            **{at: pipeline_of(getattr(self, k)) for k, at in others},
        }

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        return dict.fromkeys(self.inners(), self.inner_flow(flow))

    def inner_flow(self, flow: Flow) -> Flow:
        return flow

    def init_stage(self, flow: Flow) -> Any:
        return self.pipeline.init(self.inner_flow(flow))

    def update_stage(self, flow: Flow, state: Any) -> Any:
        return self.pipeline.update(self.inner_flow(flow), state)

    def with_inner_arrears(self, flow: Flow, state: Any, action: Action) -> Any:
        inner = nested.get(state, self.inner_at)
        inner = self.pipeline.with_arrears(self.inner_flow(flow), inner, action)
        return nested.put(state, self.inner_at, inner)

    def is_stage_state(self, candidate: Any) -> bool:
        return self.state_type is not None and isinstance(candidate, self.state_type)

    def check_stage_state(self, state: Any) -> None:
        if self.state_type is not None and not self.is_stage_state(state):
            kept, got = self.state_type.__name__, f"{type(state).__module__}.{type(state).__name__}"
            raise matching.foreign_state_error(
                f"{self.user_facing_name} keeps gradtx.{kept}, got {got}"
            )


def update_if(
    due: Array, pipeline: Pipeline, flow: Flow, state: Any, given: Callable[[], Flow] | None = None
) -> tuple[Any, Any]:
    """Runs the pipeline if ``due``. If not, the flow's updates change nothing, nor does the state.

    ``given`` makes the flow that the pipeline sees, by default a copy. Returns the state, and
    ``due`` again, as a value that XLA has only once the pipeline has read all its inputs.
    """

    def run(state: Any) -> _Branch:
        inner = (given or flow.copy)()
        state = pipeline.update(inner, state)
        for leaf in inner:
            leaf.settle()
        stepped = {path: x.stepped for path, x in inner.leaves.items() if x.stepped is not None}
        return {leaf.path: leaf.update for leaf in inner}, stepped, state, True

    updates, stepped, state, ran = _only_if(due, run, flow, state)
    for path, leaf in flow.leaves.items():
        leaf.update, leaf.stepped = updates.get(path), stepped.get(path)
    return state, ran


def restarted_if(due: Array, pipeline: Pipeline, flow: Flow, state: Any) -> Any:
    """If ``due``, the state as ``init`` makes it, but with any hyperparameters that were set."""
    with warnings.catch_warnings(action="ignore"):  # init itself has given them.
        fresh, old = Leaves(pipeline.init(flow.for_init())), Leaves(state)
    settings = [
        (*part.keys, key)
        for part in pipeline.parts()
        for key in with_role(part.entries, Role.SETTING, Role.LASTING)
    ]

    def chosen(path: Path, now: Any) -> Any:
        stays = now is None or any(path[: len(keys)] == keys for keys in settings)
        return now if stays else jnp.where(due, fresh[path], now)

    return old.rebuild({path: chosen(path, now) for path, now in old.items()})


def _only_if(due: Array, run: Callable[[Any], Any], flow: Flow, state: Any) -> _Branch:
    if not isinstance(due, jax.core.Tracer) and due:
        return run(state)
    traced = jax.jit(run, inline=True)  # Traced once, for the shapes and for the branch.
    updates, stepped, *_ = traced.eval_shape(state)

    def wait(state: Any) -> _Branch:
        nothing = {path: _nothing_like(update) for path, update in updates.items()}
        old = {path: jnp.asarray(flow.leaves[path].param, x.dtype) for path, x in stepped.items()}
        return nothing, old, state, False

    # A branch and not a select, which would pass over every table.
    return lax.cond(due, traced, wait, state) if isinstance(due, jax.core.Tracer) else wait(state)


def _nothing_like(update: Any) -> Any:
    if not isinstance(update, SparseRows):
        return jnp.zeros_like(update)
    ids = jnp.full_like(update.indices, indexing.PADDING)
    return distinct_rows(ids, jnp.zeros_like(update.values), update.num_rows)
