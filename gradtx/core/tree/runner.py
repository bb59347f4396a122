"""The stages that run rules, and keep their step counts, overrides and slots."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf.codec import SCALES, Codec
from gradtx.core.leaf.hyperparameters import bound, resolve
from gradtx.core.spec.idle import Idle, idle_role
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS, OVERRIDES, Slot, incremented
from gradtx.core.spec.value import field_of, hyperparameters_of
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role, keys_of, slot_entries
from gradtx.core.tree.stage import Stage
from gradtx.core.tree.store import SlotStore, init_slots
from gradtx.paths import Path


@dataclasses.dataclass(frozen=True, eq=False)
class Runner(Stage):
    """A stage that counts the whole tree's steps, and reads its rule's schedules at that count.

    Attributes:
        rule: A ``Rule`` or a ``TreeRule``.
        recipe: The name of the optimizer that it is a stage of, if any.
        sources: Maps a field of the rule to that optimizer's argument that supplies it.
    """

    rule: Any
    recipe: str | None = None
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)

    def __post_init__(self) -> None:
        for name, slot in self.rule.slots().items():
            what = f"{type(self.rule).__name__}: {name!r}"
            if not isinstance(slot, Slot):
                raise TypeError(f"{what} must be a Slot, got {slot!r}.")
            if name in (COUNT, LEAF_COUNTS, OVERRIDES) or name.endswith(SCALES):
                raise ValueError(f"{what} is taken. Rename that slot.")

    @property
    def value(self) -> Any:
        return self.rule

    @property
    def stage_name(self) -> str:
        return self.rule.stage_name

    @property
    def typed_name(self) -> str:
        return self.recipe or type(self.rule).__name__

    @property
    def when_idle(self) -> Idle:
        return idle_role(self.rule)

    @property
    def catches_up(self) -> bool:
        return field_of(self.rule, "catch_up", False)

    @property
    def stays_frozen(self) -> bool:
        return not field_of(self.rule, "catch_up", True)

    @property
    def freezes(self) -> bool:
        return getattr(self.rule, "_freezes", False)

    @property
    def clips_jointly(self) -> bool:
        return getattr(self.rule, "_clips_jointly", False)

    @property
    def applies_a_rate(self) -> bool:
        return self.recipe is not None or getattr(self.rule, "_applies_a_rate", False)

    @property
    def may_set_the_step(self) -> bool:
        is_users = not type(self.rule).__module__.startswith("gradtx.")
        return is_users or self.when_idle is Idle.UNKNOWN

    def frozen_by(self, flow: Flow) -> set[Path]:
        return self.rule._frozen(flow) if hasattr(self.rule, "_frozen") else super().frozen_by(flow)

    @functools.cached_property
    def codecs(self) -> list[Codec]:
        state_dtype = field_of(self.rule, "state_dtype")
        return [Codec(name, slot, state_dtype) for name, slot in self.rule.slots().items()]

    def hyperparameters(self) -> dict[str, Any]:
        return hyperparameters_of(self.rule)

    def layout(self) -> Layout:
        return {
            COUNT: Entry(Role.COUNT),
            **dict.fromkeys(self.rule.shared(), Entry(Role.SHARED)),
            **({OVERRIDES: Entry(Role.SETTING)} if self.hyperparameters() else {}),
            **slot_entries(self.codecs),
        }

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        state: dict[str, Any] = {COUNT: jnp.zeros((), jnp.int32)}
        for name, value in self.rule.shared().items():
            dtype = flow.real_dtype if dtypes.is_trainable(value) else value.dtype
            state[name] = jnp.array(value, dtype)
        if names := self.hyperparameters():
            state[OVERRIDES] = {name: jnp.zeros(3, jnp.float32) for name in names}
        return {**state, **init_slots(self.codecs, self.acts_on(flow))}

    def check_stage_state(self, state: Any) -> None:
        name = self.stage_name
        matching.check_keys(state, keys_of(self.layout()), repr(name))
        overrides = state.get(OVERRIDES, {})
        matching.check_keys(overrides, self.hyperparameters(), f"'{name}/{OVERRIDES}'")

    def store(self, flow: Flow, state: Any) -> SlotStore:
        return SlotStore(self.codecs, state, flow, self.stage_name)

    def in_force(self, state: Any, dtype: Any, count: Array | None = None) -> Any:
        """The rule with arrays for hyperparameters, and its schedules read at ``count`` or now."""
        return bound(self.rule, resolve(self.rule, self.stage_name, state, dtype, count))

    def selected(self, flow: Flow) -> Flow:
        """The leaves that the rule's selectors pick."""
        for field in dataclasses.fields(self.rule):
            selector = getattr(self.rule, field.name)
            if field.metadata.get("selects") and selector is not None:
                flow = flow.part(flow.select(selector, f"{self.stage_name}: {field.name}"))
        return flow


def counted(state: Mapping[str, Any]) -> dict[str, Any]:
    """A runner's state with one more step of the whole tree."""
    return {**state, COUNT: incremented(state[COUNT])}


class TreeRunner(Runner):
    """Runs a ``TreeRule``, which stands between runs."""

    @property
    def reads_loss(self) -> bool:
        return self.rule.reads_loss

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        return counted({**state, **self.rule.transform(flow, state, self)})


@dataclasses.dataclass(frozen=True, eq=False)
class LeafRunner(Runner):
    """Stands for a ``Rule``. A pipeline joins it with its neighbours in a ``Run``."""

    needs_whole_leaf: bool = False

    def acts_on(self, flow: Flow) -> Flow:
        return self.selected(flow)

    @property
    def runs_alone(self) -> bool:
        return self.rule._runs_alone()

    def before_run(self, flow: Flow) -> Mapping[Any, Any]:
        """Lets the rule see its leaves. Returns the fields that it sets apart for each."""
        if self.needs_whole_leaf:
            flow.refuse_rows(f"{self.typed_name} needs the whole array")
        return self.rule._before_run(flow, self.typed_name)
