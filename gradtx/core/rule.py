"""``Rule``: an optimizer stage written as arithmetic on one array."""

import dataclasses
from typing import Any

from jax import Array

from gradtx.core.catch_up.gap import Gap
from gradtx.core.engine import Engine, Step
from gradtx.core.flow import Flow
from gradtx.core.slots import COUNT, LEAF_COUNTS, Arrays, Slot, Slots, init_slots
from gradtx.core.tunable import OVERRIDES, Tunable


class Rule(Tunable):
    """The base class of rules that treat each element, or each row, on its own.

    A subclass is a frozen dataclass. It declares its fields and ``slots``, and gives ``apply``.
    Trees, ``SparseRows``, ``None`` gradients, dtypes and checks are done for it. Its stage in the
    state is named after the class, in snake case.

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

    def slots(self) -> Slots:
        """The arrays to keep for each parameter, by name."""
        return {}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        """The update and the new slots, for a whole leaf or for some of its rows.

        Everything arrives in float32 or wider. Rows must not depend on each other.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(grad, slots, step).")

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
        for name, slot in self.slots().items():
            if not isinstance(slot, Slot):
                raise TypeError(f"{type(self).__name__}: {name!r} must be a Slot, got {slot!r}.")
            if name in (COUNT, LEAF_COUNTS, OVERRIDES):
                raise ValueError(f"{type(self).__name__}: {name!r} is taken. Rename that slot.")

    def acts_on(self, flow: Flow) -> Flow:
        for field in dataclasses.fields(self):
            selector = getattr(self, field.name)
            if field.metadata.get("selects") and selector is not None:
                flow = flow.only(flow.select(selector, f"{self.stage_name}: {field.name}"))
        return flow

    def state_keys(self) -> set[str]:
        slots = self.slots()
        return super().state_keys() | ({LEAF_COUNTS, *slots} if slots else set())

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        return {**super().init_stage(flow), **init_slots(self.slots(), self.acts_on(flow))}

    def transform(self, flow: Flow, state: Any) -> dict[str, Any]:
        return Engine(self, flow, state).update()

    def flush_stage(self, flow: Flow, state: Any) -> Any:
        return {**state, **Engine(self, flow, state).flush()} if self.catches_up else state
