"""``Stage``: one link of a chain, with all that it can declare to the engine."""

import dataclasses
import re
from collections.abc import Callable, Collection, Mapping
from typing import Any, ClassVar

from gradtx.base.aliases import OptState
from gradtx.base.paths import Path
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Layout
from gradtx.engine.nested import Keys
from gradtx.rule.idle import INERT, Idle


class Stage:
    """One link of a chain, with its own entry in the state. The engine runs stages.

    A *wrapper* is a stage that runs inner chains. The flags and properties below tell the engine
    what a stage needs, and which orders of stages are mistakes.
    """

    is_foreign: ClassVar[bool] = False
    """Whether the stage is an ``(init, update)`` pair that is not gradtx's own."""
    is_clock: ClassVar[bool] = False
    comes_first: ClassVar[bool] = False
    """Whether the stage must see the gradients before any other stage does."""
    comes_last: ClassVar[bool] = False
    """Whether its state would be wrong if a later stage changed the update."""
    skips_steps: ClassVar[bool] = False
    """Whether a wrapper decides from the gradients if its inner chain runs."""
    keeps_master_copy: ClassVar[bool] = False
    """Whether it must come last too, if any parameter is narrow."""
    keeps_slow_weights: ClassVar[bool] = False
    hands_examples_on: ClassVar[bool] = True
    """Whether a wrapper's inner chains may get per-example gradients."""
    allows_catch_up: ClassVar[bool] = True
    """False for a wrapper that hands idle rows on only if its inner chains leave them alone."""

    reads_gradients: ClassVar[bool] = True
    """False for a wrapper that passes the leaves inward unread, so they need not be resolved."""
    reads_updates: ClassVar[bool] = True
    """False for a wrapper that returns the inner updates unread, so a back end may apply them."""
    passes_other_leaves: ClassVar[bool] = False
    """Whether leaves that a wrapper does not select pass through unchanged, as in ``masked``."""
    is_lazy: bool = False
    """Whether the stage is a copy that ``lazy`` has marked, and leaves idle rows alone."""

    @property
    def value(self) -> Any:
        """The frozen dataclass whose fields configure the stage."""
        return self

    @property
    def stage_name(self) -> str:
        return snake_case(type(self).__name__)

    @property
    def user_facing_name(self) -> str:
        """The name for errors: the optimizer that the stage is part of, or else its own class."""
        return type(self.value).__name__

    @property
    def when_idle(self) -> Idle:
        return Idle.UNKNOWN

    @property
    def catches_up(self) -> bool:
        """Whether the stage has ``catch_up=True``."""
        return False

    @property
    def has_catch_up_off(self) -> bool:
        """Whether the stage has a ``catch_up`` option that is turned off."""
        return False

    @property
    def requires_catch_up(self) -> bool:
        """Whether the stage's catch-up obliges the rest of the chain to catch up too.

        That holds for every stage with ``catch_up=True`` except an average of the weights.
        """
        return self.catches_up and self.when_idle is not Idle._WATCHES

    @property
    def rests(self) -> bool:
        """Whether skipping a row is the same as giving it a zero gradient."""
        return self.when_idle in INERT

    @property
    def why_dense(self) -> str:
        """The reason to give when the stage turns a sparse update into a dense one."""
        name = "a custom stage" if self.is_foreign else self.user_facing_name
        return f"{name} also works on the rows that have no gradient"

    @property
    def hands_idle_rows_on(self) -> bool:
        """Whether a wrapper is right without ever seeing the update of a row that has no gradient.

        That holds if it only picks the leaves or the steps for its inner chains. Any other wrapper
        gets dense gradients.
        """
        return False

    @property
    def reads_loss(self) -> bool:
        """Whether ``train_step`` should pass the loss to the stage, as ``value``."""
        return False

    @property
    def reads_objective(self) -> bool:
        """Whether ``train_step`` should also pass ``grad``, ``value_fn`` and ``grad_fn``."""
        return False

    @property
    def needs_state(self) -> bool:
        """Whether a step depends on earlier steps, not counting the stages inside this one."""
        return True

    @property
    def takes_examples(self) -> bool:
        """Whether the stage accepts per-example gradients, which have leading batch axes."""
        return False

    @property
    def needs_examples(self) -> bool:
        """Whether the stage bounds each example's influence, and so needs raw gradients."""
        return False

    @property
    def freezes(self) -> bool:
        """Whether the stage itself freezes some leaves. ``frozen_by`` says which."""
        return False

    @property
    def applies_a_rate(self) -> bool:
        """Whether the stage applies a learning rate, or is part of an optimizer that does."""
        return False

    @property
    def may_apply_a_rate(self) -> bool:
        """Whether the stage might apply a learning rate undeclared, as a user's rule might."""
        return False

    @property
    def scheduled(self) -> Collection[str]:
        """The hyperparameters that a wrapper sets anew for its inner chain in each step."""
        return ()

    def with_inner_stages(self) -> list["Stage"]:
        """Returns the stage, followed by every stage inside it."""
        return [self, *(each for inner in self.inners().values() for each in inner.walk())]

    def seen_by(self, flow: Flow) -> Flow:
        """Returns the flow to give this stage."""
        return dataclasses.replace(flow, is_lazy=True) if self.is_lazy else flow

    def frozen_by(self, flow: Flow) -> set[Path]:
        """Returns the leaves that the stage, or one inside it, freezes in every step."""
        inside = (self.inners()[k].frozen_leaves(x) for k, x in self.inner_flows(flow).items())
        return set().union(*inside)

    def layout(self) -> Layout:
        """Returns the role of each entry of the stage's state."""
        return {}

    def acts_on(self, flow: Flow) -> Flow:
        """Returns the leaves that the stage changes."""
        return flow

    def init_stage(self, flow: Flow) -> OptState:
        raise NotImplementedError

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        """Changes the flow's updates in place, and returns the next state."""
        raise NotImplementedError

    def visit_inner_lagging_rows(
        self, flow: Flow, state: OptState, action: Callable[[Any], None]
    ) -> OptState:
        """Calls ``visit_lagging_rows`` on a wrapper's inner chains, and returns its state."""
        return state

    def check_stage_state(self, state: OptState) -> None:
        """Raises an error for a state that ``init_stage`` did not make."""

    def is_stage_state(self, candidate: object) -> bool:
        """Returns whether ``candidate`` is this stage's state. Only a bare state is asked about."""
        return False

    def inners(self) -> Mapping[Keys, Any]:
        """Returns each inner chain's ``Pipeline``, by the keys of its state in the wrapper's."""
        return {}

    def with_inners(self, change: Callable[[Any], Any]) -> "Stage":
        """Returns the wrapper with ``change(tx)`` in place of each transformation that it wraps."""
        return self

    def inner_flows(self, flow: Flow) -> Mapping[Keys, Flow]:
        """Returns the leaves that each inner chain updates."""
        return {}


def snake_case(class_name: str) -> str:
    return re.sub(r"(?<=[a-z0-9])(?=[A-Z])", "_", class_name).lower()
