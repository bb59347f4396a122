"""A rule as a stage of a chain: its entry in the state, and its part in one call."""

import dataclasses
import functools
from collections.abc import Hashable, Mapping, Sequence
from typing import Any, Literal, TypeGuard

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType, OptState
from gradtx.base.meshes import MeshAxes, split_axes
from gradtx.base.paths import Path, quote
from gradtx.engine import matching
from gradtx.engine.flow import Flow, Leaf, Record
from gradtx.engine.layout import Entry, Layout, Role, keys_of, slot_entries
from gradtx.engine.rule_step import RuleStep
from gradtx.engine.stage import Stage
from gradtx.engine.store import SlotStore, init_slots
from gradtx.rule.hyperparameters import as_cache_key, current_values, with_current_values
from gradtx.rule.idle import Idle, idle_role
from gradtx.rule.slots import (
    COUNT,
    LEAF_COUNTS,
    OVERRIDES,
    Arrays,
    Shape,
    Slot,
    StageState,
    incremented,
)
from gradtx.rule.value import field_of, hyperparameters_of
from gradtx.storage import narrow
from gradtx.storage.codec import SCALES, Codec, Format, codec_for


@dataclasses.dataclass(frozen=True, eq=False)
class RuleStage(Stage):
    """A stage that holds one rule, counts the steps, and reads the rule's schedules.

    Attributes:
        rule: A ``Rule``, a ``LeafRule`` or a ``TreeRule``.
        needs: What the rule must see at once, in the same order. A pipeline joins adjacent rules of
            the first two kinds into a ``Run``.
        recipe: The name of the optimizer that the rule is part of, such as ``"adam"``, if any.
        sources: Maps a field of the rule to the optimizer's argument that supplies it.
        catch_up: Whether the rule catches up, where ``TrainState`` has decided that in place of the
            rule's own option.
        obstacle: Why ``TrainState`` has turned catch-up off, if it has.
        complex_error: For an imported optimizer whose framework treats complex leaves differently,
            the error, with ``{}`` for the leaf's path.
    """

    rule: Any
    needs: Literal["rows", "leaf", "tree"]
    recipe: str | None = None
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    catch_up: bool | None = None
    obstacle: str | None = None
    complex_error: str = ""

    def __post_init__(self) -> None:
        for name, slot in self.rule.slots().items():
            what = f"{type(self.rule).__name__}: {name!r}"
            if not isinstance(slot, Slot):
                raise TypeError(f"{what} must be a Slot, got {slot!r}.")
            if name in (COUNT, LEAF_COUNTS, OVERRIDES) or name.endswith(SCALES):
                raise ValueError(f"{what} is taken by gradtx's own state. Rename that slot.")
        for name in (x for x in self.array_rates if self.needs == "tree" or self.rule.shared()):
            raise ValueError(
                f"{self.user_facing_name}: {name} must be a number or a schedule, got an array. "
                "For a rate for each element, put scale(array) after the optimizer."
            )

    @functools.cached_property
    def array_rates(self) -> dict[str, Any]:
        """The hyperparameters that have a value for each element."""
        return {k: x for k, x in self.hyperparameters().items() if dtypes.shape_of(x)}

    @property
    def value(self) -> Any:
        return self.rule

    @property
    def stage_name(self) -> str:
        return self.rule.stage_name

    @property
    def user_facing_name(self) -> str:
        return self.recipe or type(self.rule).__name__

    @functools.cached_property
    def when_idle(self) -> Idle:
        return Idle.UNKNOWN if self.array_rates else idle_role(self.rule)

    @property
    def catches_up(self) -> bool:
        return field_of(self.rule, "catch_up", False) if self.catch_up is None else self.catch_up

    @property
    def has_catch_up_off(self) -> bool:
        is_on = field_of(self.rule, "catch_up", True) if self.catch_up is None else self.catch_up
        return not is_on

    @property
    def why_dense(self) -> str:
        return self.obstacle or super().why_dense

    @property
    def needs_whole_leaf(self) -> bool:
        return self.needs == "leaf" or bool(self.array_rates)

    @property
    def rests(self) -> bool:
        return super().rests and not self.needs_whole_leaf

    @property
    def runs_alone(self) -> bool:
        return self.needs == "tree" or self.rule._runs_alone()

    @property
    def reads_gradients(self) -> bool:  # type: ignore[override]
        return not self.rule.reads_only_the_norm

    @property
    def reads_loss(self) -> bool:
        return self.needs == "tree" and self.rule.reads_loss

    @property
    def reads_objective(self) -> bool:
        return self.needs == "tree" and self.rule.reads_objective

    @property
    def takes_examples(self) -> bool:
        return self.needs == "tree" and self.rule.takes_examples

    @property
    def needs_examples(self) -> bool:
        return self.needs == "tree" and self.rule.needs_examples

    @property
    def needs_state(self) -> bool:
        # A user's rule may read its count.
        is_ours = type(self.rule).__module__.startswith("gradtx.")
        has_schedule = any(map(callable, self.hyperparameters().values()))
        keeps_values = self.codecs or self.rule.shared() or self.catches_up
        return bool(keeps_values or has_schedule or not is_ours)

    @property
    def freezes(self) -> bool:
        return getattr(self.rule, "_freezes", False)

    @property
    def applies_a_rate(self) -> bool:
        return self.recipe is not None or getattr(self.rule, "_applies_a_rate", False)

    @property
    def may_apply_a_rate(self) -> bool:
        is_users = not type(self.rule).__module__.startswith("gradtx.")
        return is_users or self.stage_name.startswith("stateless")

    def frozen_by(self, flow: Flow) -> set[Path]:
        return self.rule._frozen(self.acts_on(flow)) if self.freezes else set()

    @functools.cached_property
    def _state_dtype(self) -> np.dtype | None:
        return field_of(self.rule, "state_dtype")

    @functools.cached_property
    def codecs(self) -> list[Codec]:
        return [
            codec_for(name, slot, self._state_dtype) for name, slot in self.rule.slots().items()
        ]

    @functools.cached_property
    def _hyperparameters(self) -> dict[str, Any]:
        return hyperparameters_of(self.rule)

    def hyperparameters(self) -> dict[str, Any]:
        return self._hyperparameters

    @property
    def _markers(self) -> list[str]:
        """The key that records a narrow ``state_dtype`` in the state, if there is one."""
        state_dtype = self._state_dtype if self.codecs else None
        return [] if state_dtype is None else narrow.markers(state_dtype)

    def layout(self) -> Layout:
        return {
            COUNT: Entry(Role.COUNT),
            **dict.fromkeys(self.rule.shared(), Entry(Role.SHARED)),
            **dict.fromkeys(getattr(self.rule, "_lasting", ()), Entry(Role.LASTING)),
            **({OVERRIDES: Entry(Role.SETTING)} if self.hyperparameters() else {}),
            **slot_entries(self.codecs),
        }

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        def stored(value: Array) -> Array:
            return jnp.array(value, flow.real_dtype if dtypes.is_trainable(value) else value.dtype)

        state: dict[str, Any] = {COUNT: jnp.zeros((), jnp.int32)}
        for name, value in self.rule.shared().items():
            state[name] = jax.tree.map(stored, value)
        if names := self.hyperparameters():
            state[OVERRIDES] = {name: jnp.zeros(3, jnp.float32) for name in names}
        state |= {key: jnp.zeros((), jnp.int32) for key in self._markers}
        return {**state, **init_slots(self.codecs, self.acts_on(flow))}

    def check_stage_state(self, state: OptState) -> None:
        name = self.stage_name
        keys = map(str, state) if isinstance(state, Mapping) else ()
        for other in (x for x in keys if x.startswith(narrow.MARKER) and x not in self._markers):
            raise ValueError(
                f"{name}'s state was made with another state_dtype, "
                f"{other.removeprefix(narrow.MARKER)}. Convert it with "
                "gradtx.migrate(state, tx, params)."
            )
        matching.check_keys(state, {*keys_of(self.layout()), *self._markers}, repr(name))
        overrides = state.get(OVERRIDES, {})
        matching.check_keys(overrides, self.hyperparameters(), f"'{name}/{OVERRIDES}'")

    def store(self, flow: Flow, state: StageState) -> SlotStore:
        return SlotStore(self.codecs, state, flow, self.stage_name)

    def in_force(self, state: StageState, dtype: DType, count: Array | None = None) -> Any:
        """Returns the rule with its hyperparameters as arrays, at step ``count`` or else now."""
        values = current_values(self.hyperparameters(), self.stage_name, state, dtype, count)
        return with_current_values(self.rule, values)

    def acts_on(self, flow: Flow) -> Flow:
        return flow if self.needs == "tree" else self.selected(flow)

    def selected(self, flow: Flow) -> Flow:
        """Returns the leaves that the rule's selectors pick."""
        for field in dataclasses.fields(self.rule):
            selector = getattr(self.rule, field.name)
            if field.metadata.get("selects") and selector is not None:
                flow = flow.part(flow.select(selector, f"{self.stage_name}: {field.name}"))
        return flow

    def update_stage(self, flow: Flow, state: StageState) -> dict[str, Any]:
        """Runs a ``TreeRule``. Any other rule is part of a ``Run``."""
        changed = self.rule.transform(flow, state, self)
        return {**state, **changed, COUNT: incremented(state[COUNT])}

    def row_depth(self, shape: Shape) -> int | None:
        """Returns how many leading axes index a row, or ``None`` if rows mean nothing to it."""
        return None if self.needs_whole_leaf else self.rule._row_depth(shape)

    def at_rest(self, key: str, flow: Flow, state: StageState) -> "BoundRule":
        """Binds the rule for a call in which its slots only catch up."""
        return BoundRule(self, key, self.acts_on(self.seen_by(flow)), state, {}, {})

    def stepping(self, key: str, flow: Flow, state: StageState) -> "BoundRule":
        """Checks the leaves, and binds the rule for a step."""
        flow = self.acts_on(self.seen_by(flow))
        for name, rates in self.array_rates.items():
            what = f"{self.user_facing_name}: {self.sources.get(name, name)}"
            flow.densify(f"{what} is an array, and needs the whole leaf")
            for leaf in flow:
                matching.check_broadcasts(rates.shape, leaf.update.shape, leaf.path, what)
        if self.needs == "leaf":
            flow.densify(f"{self.user_facing_name} needs the whole array")
        if self.complex_error and (found := [x for x in flow if x.dtype.kind == "c"]):
            raise ValueError(self.complex_error.format(quote(found[0].path)))
        fields = self.rule._before_run(flow, self.user_facing_name)
        return BoundRule(self, key, flow, state, fields, self.rule.next_shared(state))


def joins_runs(stage: Stage) -> TypeGuard[RuleStage]:
    """Returns whether the stage is a rule that works on one leaf at a time."""
    return isinstance(stage, RuleStage) and stage.needs != "tree"


@dataclasses.dataclass(eq=False)
class BoundRule:
    """A ``RuleStage`` with its state, during one call. It makes a ``RuleStep`` for each leaf type.

    Attributes:
        key: The stage's key in the state.
        flow: The leaves that the rule acts on.
        state: The stage's state before the call.
        fields: The values that the rule gives to its fields for single leaves.
        shared: The result of the rule's ``next_shared``.
    """

    stage: RuleStage
    key: str
    flow: Flow
    state: StageState
    fields: Mapping[Path, Mapping[str, Any]]
    shared: Arrays

    def __post_init__(self) -> None:
        stage = self.stage
        self.store = stage.store(self.flow, self.state) if stage.codecs else None
        self.in_force = functools.cache(
            functools.partial(current_values, stage.hyperparameters(), stage.stage_name, self.state)
        )

    def step_for(self, leaf: Leaf, dtype: DType) -> RuleStep:
        """Returns the rule's step on the leaves of this type, whose updates arrive in ``dtype``."""
        stage, fields = self.stage, self.fields.get(leaf.path, {})
        formats = self.store.formats(leaf) if self.store else ()
        dtype = dtypes.wide(dtype, *(each.dtype for each in formats))
        real = dtypes.real(dtype)
        # Floats that vary by leaf become arrays, so that one kernel serves all the leaves.
        floats = {name: x for name, x in fields.items() if isinstance(x, float)}
        own = {k: (jnp.asarray(x, real), jnp.asarray(1 - x, real)) for k, x in floats.items()}
        # Array rates get the leaf's rank, in case JAX's implicit rank promotion is turned off.
        to_rank = functools.partial(jax.lax.broadcast_to_rank, rank=leaf.update.ndim)
        own |= {k: jax.tree.map(to_rank, self.in_force(real)[k]) for k in stage.array_rates}
        rule = as_cache_key(stage.rule, stage.hyperparameters())
        slots = (codec.slot for codec in stage.codecs)
        return RuleStep(
            in_force={**self.in_force(real), **own},
            shared=self.shared,
            tree_count=jnp.asarray(self.state[COUNT]),
            leaf_counts=self.store.counts if self.store else None,
            rule=with_current_values(rule, {}, **{**fields, **dict.fromkeys(floats, 0.0)}),
            key=self.key,
            name=stage.stage_name,
            label=stage.user_facing_name,
            dtype=dtype,
            formats=formats,
            role=stage.when_idle,
            guards=any(x.real and x.dtype is None and x.axes != () for x in slots),
            merges_stack=self._merges_stack(leaf, formats),
            needs_whole_leaf=stage.needs_whole_leaf,
            runs_alone=stage.runs_alone,
            split_over=self._split_over(leaf),
        )

    def kind_for(self, leaf: Leaf) -> Hashable:
        """Returns a key that is equal for the leaves that get the same field values."""
        return self, *self.fields.get(leaf.path, {}).values()

    def record(self, leaf: Leaf, step: RuleStep) -> Record:
        position = self.store.positions[leaf.path] if self.store else 0
        return Record((self.kind_for(leaf), step.dtype), step, position)

    def next_state(self) -> dict[str, Any]:
        """Returns the stage's state with its new slots."""
        return {**self.state, **(self.store.state() if self.store else {})}

    def state_after_step(self, enabled: Array | None) -> dict[str, Any]:
        """Returns ``next_state`` with the step counted, unless no leaf has taken it."""
        new = {**self.shared, COUNT: incremented(self.state[COUNT])}
        if enabled is not None:
            old = {key: self.state[key] for key in new}
            new = jax.tree.map(functools.partial(jnp.where, enabled), new, old)
        return {**self.next_state(), **new}

    def _split_over(self, leaf: Leaf) -> MeshAxes:
        """Returns the axes that split the leaf. One that splits a row-wise slot keeps rows."""
        over = self.flow.split_of(leaf)
        if not (over and self.store) or self.stage.needs_whole_leaf:
            return over
        stored = self.store.get(leaf)
        per_row = [stored[x.name] for x in self.stage.codecs if x.slot.per_row]
        return tuple(x for x in over if not per_row or x not in split_axes(*per_row))

    def _merges_stack(self, leaf: Leaf, formats: Sequence[Format]) -> bool:
        """Returns whether the rule's rows are those of stacked tables, and the update's are not."""
        if leaf.is_stack or self.stage.row_depth(dtypes.shape_of(leaf.update)) != 2:
            return False
        return all(each._replace(block=0).for_stacked_rows(0) for each in formats)
