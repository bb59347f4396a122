"""The stages that run rules, and keep their step counts, overrides and slots."""

import dataclasses
import functools
from collections.abc import Mapping
from typing import Any

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import DType, OptState
from gradtx.base.paths import Path, quote
from gradtx.engine import matching, nested
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Entry, Layout, Role, keys_of, slot_entries
from gradtx.engine.stage import Stage
from gradtx.engine.store import SlotStore, init_slots
from gradtx.rule.hyperparameters import resolve, with_current_values
from gradtx.rule.idle import Idle, idle_role
from gradtx.rule.slots import COUNT, LEAF_COUNTS, OVERRIDES, Shape, Slot, StageState, incremented
from gradtx.rule.value import field_of, hyperparameters_of
from gradtx.storage import narrow
from gradtx.storage.codec import SCALES, Codec, codec_for


@dataclasses.dataclass(frozen=True, eq=False)
class Runner(Stage):
    """A stage that holds one rule, counts the steps, and reads the rule's schedules.

    Attributes:
        rule: A ``Rule`` or a ``TreeRule``.
        recipe: The name of the optimizer that the rule is part of, such as ``"adam"``, if any.
        sources: Maps a field of the rule to the optimizer's argument that supplies it.
        catch_up: Whether the rule catches up, where ``TrainState`` has decided that in place of the
            rule's own option.
        obstacle: Why ``TrainState`` has turned catch-up off, if it has.
    """

    rule: Any
    recipe: str | None = None
    sources: Mapping[str, str] = dataclasses.field(default_factory=dict)
    catch_up: bool | None = None
    obstacle: str | None = None

    def __post_init__(self) -> None:
        for name, slot in self.rule.slots().items():
            what = f"{type(self.rule).__name__}: {name!r}"
            if not isinstance(slot, Slot):
                raise TypeError(f"{what} must be a Slot, got {slot!r}.")
            if name in (COUNT, LEAF_COUNTS, OVERRIDES) or name.endswith(SCALES):
                raise ValueError(f"{what} is taken by gradtx's own state. Rename that slot.")
        for name in self.array_rates if not self.takes_array_rates else ():
            raise ValueError(
                f"{self.user_facing_name}: {name} must be a number or a schedule, got an array. "
                "For a rate for each element, put scale(array) after the optimizer."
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
        return field_of(self.rule, "catch_up", False) if self.catch_up is None else self.catch_up

    @property
    def has_catch_up_off(self) -> bool:
        is_on = field_of(self.rule, "catch_up", True) if self.catch_up is None else self.catch_up
        return not is_on

    @property
    def why_dense(self) -> str:
        return self.obstacle or super().why_dense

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
    def applies_a_rate(self) -> bool:
        return self.recipe is not None or getattr(self.rule, "_applies_a_rate", False)

    @property
    def may_apply_a_rate(self) -> bool:
        is_users = not type(self.rule).__module__.startswith("gradtx.")
        return is_users or self.stage_name.startswith("stateless")

    def frozen_by(self, flow: Flow) -> set[Path]:
        return self.rule._frozen(self.acts_on(flow)) if self.freezes else set()

    @functools.cached_property
    def codecs(self) -> list[Codec]:
        state_dtype = field_of(self.rule, "state_dtype")
        return [codec_for(name, slot, state_dtype) for name, slot in self.rule.slots().items()]

    @property
    def _marker(self) -> str | None:
        """The key that records a narrow ``state_dtype`` in the state, if there is one."""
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
        def stored(value: Array) -> Array:
            return jnp.array(value, flow.real_dtype if dtypes.is_trainable(value) else value.dtype)

        state: dict[str, Any] = {COUNT: jnp.zeros((), jnp.int32)}
        for name, value in self.rule.shared().items():
            state[name] = jax.tree.map(stored, value)
        if names := self.hyperparameters():
            state[OVERRIDES] = {name: jnp.zeros(3, jnp.float32) for name in names}
        if self._marker:
            state[self._marker] = jnp.zeros((), jnp.int32)
        return {**state, **init_slots(self.codecs, self.acts_on(flow))}

    def check_stage_state(self, state: OptState) -> None:
        name = self.stage_name
        # States in formats 1 and 2 have no marker, so their dtypes are checked slot by slot.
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

    def store(self, flow: Flow, state: StageState) -> SlotStore:
        return SlotStore(self.codecs, state, flow, self.stage_name)

    def in_force(self, state: StageState, dtype: DType, count: Array | None = None) -> Any:
        """Returns the rule with its hyperparameters as arrays, at step ``count`` or else now."""
        return with_current_values(
            self.rule, resolve(self.rule, self.stage_name, state, dtype, count)
        )

    def selected(self, flow: Flow) -> Flow:
        """Returns the leaves that the rule's selectors pick."""
        for field in dataclasses.fields(self.rule):
            selector = getattr(self.rule, field.name)
            if field.metadata.get("selects") and selector is not None:
                flow = flow.part(flow.select(selector, f"{self.stage_name}: {field.name}"))
        return flow


class TreeRunner(Runner):
    """Runs a ``TreeRule``, which needs all the leaves at once and so cannot join a ``Run``."""

    @property
    def reads_loss(self) -> bool:
        return self.rule.reads_loss

    @property
    def reads_objective(self) -> bool:
        return self.rule.reads_objective

    @property
    def takes_examples(self) -> bool:
        return self.rule.takes_examples

    @property
    def needs_examples(self) -> bool:
        return self.rule.needs_examples

    def update_stage(self, flow: Flow, state: StageState) -> dict[str, Any]:
        changed = self.rule.transform(flow, state, self)
        return {**state, **changed, COUNT: incremented(state[COUNT])}


@dataclasses.dataclass(frozen=True, eq=False)
class LeafRunner(Runner):
    """Holds a ``Rule``. A pipeline joins it with the adjacent rules into a ``Run``.

    Attributes:
        complex_error: For an imported optimizer whose framework treats complex leaves differently,
            the error, with ``{}`` for the leaf's path.
    """

    needs_whole_leaf: bool = False
    complex_error: str = ""

    @property
    def takes_array_rates(self) -> bool:
        return not self.rule.shared()

    @property
    def needs_xla(self) -> bool:
        """Whether the rule needs the whole leaf, and so must run on XLA."""
        return self.needs_whole_leaf or bool(self.array_rates)

    @property
    def rests(self) -> bool:
        return super().rests and not self.needs_xla

    def row_depth(self, shape: Shape) -> int | None:
        """Returns how many leading axes index a row, or ``None`` if rows mean nothing to it."""
        return None if self.needs_xla else self.rule._row_depth(shape)

    def acts_on(self, flow: Flow) -> Flow:
        return self.selected(flow)

    @property
    def runs_alone(self) -> bool:
        return self.rule._runs_alone()

    def before_run(self, flow: Flow) -> Mapping[Path, Mapping[str, Any]]:
        """Checks the leaves before a step, and returns any field values that vary by leaf."""
        for name, rates in self.array_rates.items():
            what = f"{self.user_facing_name}: {self.sources.get(name, name)}"
            flow.densify(f"{what} is an array, and needs the whole leaf")
            for leaf in flow:
                matching.check_broadcasts(rates.shape, leaf.update.shape, leaf.path, what)
        if self.needs_whole_leaf:
            flow.densify(f"{self.user_facing_name} needs the whole array")
        if self.complex_error and (found := [x for x in flow if x.dtype.kind == "c"]):
            raise ValueError(self.complex_error.format(quote(found[0].path)))
        return self.rule._before_run(flow, self.user_facing_name)
