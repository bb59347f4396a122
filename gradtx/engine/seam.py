"""All that the engine knows of catch-up, which ``gradtx.catch_up`` implements.

A chain that catches up has a *clock*. The engine asks it to add to a leaf's step whatever brings
the step's rows up to date, and at the end of the chain to record the step.
"""

import abc
from collections.abc import Callable, Mapping, Sequence
from typing import Any, Protocol, TypeAlias

from jax import Array

from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.leaf_step import RowCatchUp
from gradtx.engine.rule_stage import BoundRule, RuleStage
from gradtx.engine.stage import Stage
from gradtx.engine.store import SlotStore
from gradtx.rule.slots import StageState


class Lagging(Protocol):
    """A clock and the slots that lag behind it, during one call."""

    def stores(self, leaf: Leaf) -> dict[str, SlotStore]:
        """Returns the stores that the leaf's catch-up changes, or none if its rows cannot lag."""

    def begin_step(self, leaf: Leaf) -> Array:
        """Counts the leaf's step, which may gain rows, and returns ``LeafArrays.history``."""

    def for_step(self, leaf: Leaf) -> RowCatchUp:
        """Returns the catch-up of that step, for all the leaves of this leaf's type."""

    def next_states(self) -> dict[str, Any]:
        """Returns the new states of the clock, and of its rules that took no step."""


Action: TypeAlias = Callable[[Any], None]
"""Acts on one chain's ``Lagging`` outside a step, for example by flushing it."""


class ClockStage(Stage, abc.ABC):
    """The owner of a chain's ``catch_up`` entry in the state.

    Attributes:
        rules: The chain's rules that take part, by their key in the state. Rows catch up in the run
            that holds the first.
    """

    is_clock = True
    rules: Mapping[str, RuleStage]

    @abc.abstractmethod
    def lagging(
        self, flow: Flow, states: Mapping[str, StageState], stepping: Sequence[BoundRule] = ()
    ) -> Lagging:
        """Binds the clock to the chain's states. ``stepping`` are the rules of the same run."""

    @abc.abstractmethod
    def recorded(self, flow: Flow, before: StageState, state: StageState) -> StageState:
        """Returns the clock's state with this step recorded, once every stage has run."""
