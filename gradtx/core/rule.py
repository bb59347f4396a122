"""``Rule``: an optimizer stage written as arithmetic on one array."""

from dataclasses import KW_ONLY
from typing import Any, ClassVar

from jax import Array

from gradtx.core.catch_up.gap import Gap
from gradtx.core.engine import Engine, Step
from gradtx.core.flow import Flow
from gradtx.core.slots import Arrays
from gradtx.core.slotted import Narrowable, Slotted


class Rule(Narrowable, Slotted):
    """The base class of rules that treat each element, or each row, on its own.

    A subclass is a frozen dataclass. It declares its fields and ``slots``, and gives ``apply``.
    Trees, ``SparseRows``, ``None`` gradients, dtypes and checks are done for it. Its stage in the
    state is named after the class, in snake case.

    Args:
        state_dtype: How the slots are stored: a float dtype, or ``"int8"`` for quantized blocks.
        global_step: Whether ``step.count`` is the whole tree's, as in Keras and TensorFlow.js. It
            then includes the steps in which the leaf's gradient was ``None``.

    >>> import jax.numpy as jnp
    >>> from gradtx import Rule, Slot, hyperparameter
    >>> class SignMomentum(Rule):
    ...     decay: float = hyperparameter(0.9, at_least=0, below=1)
    ...
    ...     def slots(self):
    ...         return {"mean": Slot()}
    ...
    ...     def apply(self, grad, slots, step):
    ...         mean = self.decay * slots["mean"] + self.one_minus("decay") * grad
    ...         return jnp.sign(mean), {"mean": mean}
    >>> tx = SignMomentum()
    >>> updates, state = tx.update(jnp.array([3.0, -2.0]), tx.init(jnp.zeros(2)))
    >>> print(updates, state["sign_momentum"]["mean"])
    [ 1. -1.] [ 0.3 -0.2]
    """

    _: KW_ONLY
    global_step: bool = False

    needs_whole_leaf: ClassVar[bool] = False

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        """The update and the new slots, for a whole leaf or for some of its rows.

        Everything arrives in float32 or wider. Rows must not depend on each other.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(grad, slots, step).")

    def next_shared(self, state: Any) -> Arrays:
        """The entries of ``shared`` for this step, which ``apply`` finds in ``step.shared``."""
        return {}

    # A rule's part in catch-up. `when_idle` says which of these it defines.

    def idle(self, slots: Arrays, gap: Gap) -> Arrays:
        """The slots after ``gap.steps`` zero gradients."""
        raise NotImplementedError

    def drift(self, slots: Arrays, gap: Gap) -> Array:
        """The sum of the updates of those steps."""
        raise NotImplementedError

    def factor(self) -> Any:
        """The number that multiplies the update, or the weights that are added to it."""
        raise NotImplementedError

    # The rest hands the rule to the engine.

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.global_step and self.catches_up:
            raise ValueError(
                f"{self.stage_name} catches up by each leaf's own steps, so it cannot have "
                "global_step too. Turn one of the two off."
            )

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        return Engine(self, flow, state).update()

    def flush_stage(self, flow: Flow, state: Any) -> Any:
        return {**state, **Engine(self, flow, state).flush()} if self.catches_up else state


class LeafRule(Rule):
    """A ``Rule`` whose ``apply`` needs the whole leaf, for a norm or a matrix product.

    It refuses ``SparseRows``, and says what to do instead.
    """

    needs_whole_leaf = True

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        self.acts_on(flow).refuse_rows(f"{self.typed_name} needs the whole array")
        return super().transform(flow, state)
