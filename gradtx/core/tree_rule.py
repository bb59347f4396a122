"""``TreeRule``: a stage that works on the whole tree at once."""

from collections.abc import Sequence
from typing import Any, ClassVar

from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Slots
from gradtx.core.transformation import Transform
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner, TreeRunner
from gradtx.core.tree.stage import Stage, snake_case


class TreeRule(Transform):
    """A stage that needs all the leaves together, for a global norm, say. It runs on XLA.

    It declares hyperparameters, ``slots`` and ``shared`` as a ``Rule`` does.
    """

    when_idle: ClassVar[Idle] = Idle.UNKNOWN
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

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        """Changes the flow's updates, and returns the entries of the state that change."""
        raise NotImplementedError

    def _stages(self) -> Sequence[Stage]:
        return [TreeRunner(self)]
