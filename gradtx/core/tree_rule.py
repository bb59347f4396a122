"""``TreeRule``: a stage that works on the whole tree at once."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gradtx.core.transformation import Transform
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage, snake_case
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Slots, StageState


class TreeRule(Transform):
    """The base of stages that need all the leaves together, such as clipping by a global norm.

    A subclass declares hyperparameters, ``slots`` and ``shared`` as a ``Rule`` does, and defines
    ``transform``. It runs on XLA. ``Stage`` documents the class attributes.
    """

    when_idle: ClassVar[Idle] = Idle.UNKNOWN
    reads_only_the_norm: ClassVar[bool] = False
    """Whether ``transform`` only calls ``joint_norm`` and ``Flow.scale``, and reads no leaf."""

    reads_loss: ClassVar[bool] = False
    reads_objective: ClassVar[bool] = False
    takes_examples: ClassVar[bool] = False
    needs_examples: ClassVar[bool] = False

    @property
    def stage_name(self) -> str:
        return snake_case(type(self).__name__)

    def slots(self) -> Slots:
        return {}

    def shared(self) -> dict[str, Any]:
        return {}

    def transform(self, flow: Flow, state: StageState, stage: RuleStage) -> dict[str, Any]:
        """Changes the flow's updates in place, and returns the state entries that changed."""
        raise NotImplementedError

    def _stages(self) -> Sequence[Stage]:
        return [RuleStage(self, "tree")]
