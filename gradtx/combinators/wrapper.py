"""The base class of wrappers, and running a wrapped transformation conditionally."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, ClassVar, TypeAlias

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.base.aliases import OptState
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Leaves, Path
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import matching, nested
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Role, with_role
from gradtx.engine.nested import Keys
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.seam import Action
from gradtx.engine.stage import Stage
from gradtx.rule.value import with_values
from gradtx.sparse import indexing
from gradtx.sparse.rows import SparseRows, coalesced_rows

_Branch: TypeAlias = tuple[
    dict[Path, Any], dict[Path, Array], dict[Path, Any], OptState, Array | bool
]
"""The updates, the parameters that kernels updated, each leaf's ``enabled``, the state, and whether
the pipeline ran.
"""


class Wrapper(Stage, Transform):
    """A stage that runs another transformation.

    A subclass declares its arguments as fields, with the functions of ``rule/fields.py``. One field
    holds the transformation. ``set_hyperparams`` reaches the numbers of rules, and not a wrapper's.
    A subclass may override these:

    - ``inner_flow``, to give the transformation only some leaves.
    - ``update_stage``, to change the leaves of the ``Flow`` in place, before or after it calls
      ``self.pipeline.update``. ``Leaf`` in ``engine/flow.py`` says how to read and write one. To
      skip some steps, call ``update_if``.
    - ``init_stage``, ``layout`` and ``inner_state_keys``, to keep a state of its own. A dict also
      needs ``check_stage_state``, and a NamedTuple needs ``state_type``. ``reset`` leaves alone the
      entries that ``layout`` omits. A step count is ``Entry(Role.COUNT)``.
    - The flags of ``Stage``, in ``engine/stage.py``, which tell the engine what the wrapper needs.
      Its gradients are dense unless it sets ``hands_idle_rows_on``.
    """

    inner_field: ClassVar[str] = "inner"
    """The name of the field that holds the wrapped transformation."""
    inner_state_keys: ClassVar[Keys] = ()
    """The keys that lead to the wrapped transformation's state within the wrapper's state."""
    state_type: ClassVar[Any] = None
    """The class of the state, if the state is a public NamedTuple and not a dict."""

    @property
    def wrapped(self) -> Transform:
        return getattr(self, self.inner_field)

    @property
    def pipeline(self) -> Pipeline:
        """The pipeline of the wrapped transformation."""
        return pipeline_of(self.wrapped)

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def inner_fields(self) -> Mapping[str, Keys]:
        """Maps each field that holds a wrapped transformation to the keys of its state."""
        return {self.inner_field: self.inner_state_keys}

    def inners(self) -> Mapping[Keys, Pipeline]:
        others = ((k, at) for k, at in self.inner_fields().items() if k != self.inner_field)
        return {
            self.inner_state_keys: self.pipeline,
            **{at: pipeline_of(getattr(self, k)) for k, at in others},
        }

    def with_inners(self, change: Callable[[Transform], Transform]) -> Stage:
        return with_values(self, **{x: change(getattr(self, x)) for x in self.inner_fields()})

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        return dict.fromkeys(self.inners(), self.inner_flow(flow))

    def inner_flow(self, flow: Flow) -> Flow:
        """Selects the leaves that the wrapped transformation updates."""
        return flow

    def init_stage(self, flow: Flow) -> OptState:
        return self.pipeline.init(self.inner_flow(flow))

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        return self.pipeline.update(self.inner_flow(flow), state)

    def visit_inner_lagging_rows(self, flow: Flow, state: OptState, action: Action) -> OptState:
        inner = nested.get(state, self.inner_state_keys)
        inner = self.pipeline.visit_lagging_rows(self.inner_flow(flow), inner, action)
        return nested.put(state, self.inner_state_keys, inner)

    def is_stage_state(self, candidate: object) -> bool:
        return self.state_type is not None and isinstance(candidate, self.state_type)

    def check_stage_state(self, state: OptState) -> None:
        if self.state_type is not None and not self.is_stage_state(state):
            kept, got = self.state_type.__name__, f"{type(state).__module__}.{type(state).__name__}"
            raise matching.foreign_state_error(
                f"{self.user_facing_name} keeps gradtx.{kept}, got {got}"
            )


def update_if(
    due: Array,
    pipeline: Pipeline,
    flow: Flow,
    state: OptState,
    make_flow: Callable[[], Flow] | None = None,
) -> tuple[OptState, Array | bool]:
    """Runs the pipeline if ``due``. Otherwise zeroes the flow's updates and keeps the state.

    ``make_flow`` builds the flow that the pipeline sees, by default a copy of ``flow``.

    Returns:
        The next state, and a flag equal to ``due``. The flag is an output of the branch, so XLA
        schedules whatever uses the flag after the pipeline has read all its inputs.
    """

    def run(state: OptState) -> _Branch:
        inner = (make_flow or flow.copy)()
        state = pipeline.update(inner, state)
        for leaf in inner:
            leaf.settle()
        stepped = {path: x.stepped for path, x in inner.leaves.items() if x.stepped is not None}
        enabled = {x.path: x.enabled for x in inner if x.enabled is not None}
        return {leaf.path: leaf.update for leaf in inner}, stepped, enabled, state, True

    updates, stepped, enabled, state, ran = _run_or_skip(due, run, flow, state)
    for path, leaf in flow.leaves.items():
        leaf.update, leaf.stepped = updates.get(path), stepped.get(path)
        leaf.enabled = enabled.get(path, leaf.enabled)
    return state, ran


def restarted_if(due: Array, pipeline: Pipeline, flow: Flow, state: OptState) -> OptState:
    """Resets the state if ``due``, but keeps hyperparameter overrides and lasting PRNG keys."""
    fresh, old = Leaves(pipeline.init(flow.for_init())), Leaves(state)
    settings = [
        (*part.keys, key)
        for part in pipeline.parts()
        for key in with_role(part.entries, Role.SETTING, Role.LASTING)
    ]

    def chosen(path: Path, now: Array | None) -> Array | None:
        stays = any(path[: len(keys)] == keys for keys in settings)
        return now if now is None or stays else jnp.where(due, fresh[path], now)

    return old.rebuild({path: chosen(path, now) for path, now in old.items()})


def _run_or_skip(
    due: Array, run: Callable[[OptState], _Branch], flow: Flow, state: OptState
) -> _Branch:
    if not isinstance(due, Tracer) and due:
        return run(state)
    traced = jax.jit(run, inline=True)  # One trace serves both eval_shape and the cond.
    updates, stepped, enabled, *_ = traced.eval_shape(state)

    def skip(state: OptState) -> _Branch:
        zeros = {path: _zero_update_like(update) for path, update in updates.items()}
        old = {path: jnp.asarray(flow.leaves[path].param, x.dtype) for path, x in stepped.items()}
        return zeros, old, jax.tree.map(jnp.zeros_like, enabled), state, False

    # lax.cond and not jnp.where, which would read and write every embedding table in full.
    return lax.cond(due, traced, skip, state) if isinstance(due, Tracer) else skip(state)


def _zero_update_like(update: Array | SparseRows) -> Array | SparseRows:
    if not isinstance(update, SparseRows):
        return jnp.zeros_like(update)
    ids = jnp.full_like(update.indices, indexing.PADDING)
    return coalesced_rows(ids, jnp.zeros_like(update.values), update.num_rows)
