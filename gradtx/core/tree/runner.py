"""The stages that run rules, and keep their step counts, overrides and slots."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.core.leaf import narrow
from gradtx.core.leaf.codec import SCALES, Codec, codec_for
from gradtx.core.leaf.hyperparameters import bound, resolve
from gradtx.core.spec.idle import Idle, idle_role
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS, OVERRIDES, Slot, incremented
from gradtx.core.spec.value import field_of, hyperparameters_of
from gradtx.core.tree import matching, nested
from gradtx.core.tree.caveats import Caveats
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
        for name in self.array_rates if not self.takes_array_rates else ():
            raise ValueError(
                f"{self.user_facing_name}: {name} must be a number or a schedule, got an array. For a "
                "rate for each element, put scale(array) after the optimizer."
            )

    @property
    def takes_array_rates(self) -> bool:
        return False

    @property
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

    @property
    def when_idle(self) -> Idle:
        return Idle.UNKNOWN if self.array_rates else idle_role(self.rule)

    @property
    def catches_up(self) -> bool:
        return field_of(self.rule, "catch_up", False)

    @property
    def stays_frozen(self) -> bool:
        return not field_of(self.rule, "catch_up", True)

    @property
    def needs_state(self) -> bool:
        # A user's rule may read its count.
        is_ours = type(self.rule).__module__.startswith("gradtx.")
        has_schedule = any(map(callable, self.hyperparameters().values()))
        return bool(self.codecs or self.rule.shared() or has_schedule or not is_ours)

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
        return [codec_for(name, slot, state_dtype) for name, slot in self.rule.slots().items()]

    @property
    def _marker(self) -> str | None:
        return narrow.marker(field_of(self.rule, "state_dtype")) if self.codecs else None

    def hyperparameters(self) -> dict[str, Any]:
        return hyperparameters_of(self.rule)

    def layout(self) -> Layout:
        return {
            COUNT: Entry(Role.COUNT),
            **dict.fromkeys(self.rule.shared(), Entry(Role.SHARED)),
            **dict.fromkeys(getattr(self.rule, "_lasting", ()), Entry(Role.LASTING)),
            **({OVERRIDES: Entry(Role.SETTING)} if self.hyperparameters() else {}),
            **slot_entries(self.codecs),
        }

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        def stored(value: Any) -> Array:
            return jnp.array(value, flow.real_dtype if dtypes.is_trainable(value) else value.dtype)

        state: dict[str, Any] = {COUNT: jnp.zeros((), jnp.int32)}
        for name, value in self.rule.shared().items():
            state[name] = jax.tree.map(stored, value)
        if names := self.hyperparameters():
            state[OVERRIDES] = {name: jnp.zeros(3, jnp.float32) for name in names}
        if self._marker:
            state[self._marker] = jnp.zeros((), jnp.int32)
        return {**state, **init_slots(self.codecs, self.acts_on(flow))}

    def check_stage_state(self, state: Any) -> None:
        name = self.stage_name
        # Narrow state of formats 1 and 2 has no marker. Its dtypes are checked slot by slot.
        markers = [x for x in nested.entries(state) if str(x).startswith(narrow.MARKER)]
        for other in (x for x in markers if x != self._marker):
            raise ValueError(
                f"{name}'s state was made with another state_dtype, "
                f"{other.removeprefix(narrow.MARKER)}. Convert it with "
                "gradtx.migrate(state, tx, params)."
            )
        matching.check_keys(state, {*keys_of(self.layout()), *markers}, repr(name))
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

    @property
    def reads_objective(self) -> bool:
        return self.rule.reads_objective

    @property
    def takes_examples(self) -> bool:
        return self.rule.takes_examples

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        return counted({**state, **self.rule.transform(flow, state, self)})


@dataclasses.dataclass(frozen=True, eq=False)
class LeafRunner(Runner):
    """Stands for a ``Rule``. A pipeline joins it with its neighbours in a ``Run``."""

    needs_whole_leaf: bool = False
    caveats: Caveats = dataclasses.field(default_factory=Caveats)

    @property
    def takes_array_rates(self) -> bool:
        return not self.rule.shared()

    @property
    def stays_whole(self) -> bool:
        """Whether XLA must run it, on the whole leaf."""
        return self.needs_whole_leaf or bool(self.array_rates)

    def acts_on(self, flow: Flow) -> Flow:
        return self.selected(flow)

    @property
    def runs_alone(self) -> bool:
        return self.rule._runs_alone()

    def before_run(self, flow: Flow) -> Mapping[Any, Any]:
        """Lets the rule see its leaves. Returns the fields that it sets apart for each."""
        for name, rates in self.array_rates.items():
            what = f"{self.user_facing_name}: {self.sources.get(name, name)}"
            flow.refuse_rows(f"{what} is an array, and needs the whole leaf")
            for leaf in flow:
                matching.check_broadcasts(rates.shape, leaf.update.shape, leaf.path, what)
        if self.needs_whole_leaf:
            flow.refuse_rows(f"{self.user_facing_name} needs the whole array")
        self.caveats.warn(flow)
        return self.rule._before_run(flow, self.user_facing_name)
