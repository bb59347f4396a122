"""``Rule``: an optimizer stage written as arithmetic on one array."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import DType
from gradtx.core.leaf import hyperparameters
from gradtx.core.spec.fields import as_state_dtype, checked
from gradtx.core.spec.idle import Idle, idle_role
from gradtx.core.spec.slots import Arrays, Slots
from gradtx.core.spec.step import Step
from gradtx.core.spec.value import field_of
from gradtx.core.transformation import Transform
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import LeafRunner
from gradtx.core.tree.stage import Stage, snake_case
from gradtx.paths import Path

_ALWAYS_CALLED = "init", "update", "apply", "slots", "shared", "next_shared"
_CALLED_BY_CATCH_UP = "idle_start", "idle_step", "idle_end"


def _methods_in_use(cls: type) -> set[str]:
    """Those that the engine calls, or that the rules between ``Rule`` and this class do."""
    parents = cls.__mro__[1 : cls.__mro__.index(Rule)]
    methods = {k: x for each in parents for k, x in vars(each).items() if inspect.isfunction(x)}
    called = {name for method in methods.values() for name in method.__code__.co_names}
    called.update(methods.keys() & _CALLED_BY_CATCH_UP)
    inherited = super(cls, cls)
    return {
        *_ALWAYS_CALLED,
        *(x for x in called if inspect.isfunction(getattr(inherited, x, None))),
    }


class Rule(Transform):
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
    state_dtype: DType | None = checked(as_state_dtype, default=None)
    global_step: bool = False

    when_idle: ClassVar[Idle] = Idle.UNKNOWN

    # What a rule defines.

    def slots(self) -> Slots:
        """The arrays to keep for each parameter, by name."""
        return {}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        """The update and the new slots, for a whole leaf or for some of its rows.

        Everything arrives in float32 or wider. Rows must not depend on each other.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(grad, slots, step).")

    def shared(self) -> dict[str, Any]:
        """The first values of what it keeps for the whole tree. Floats get the tree's precision."""
        return {}

    def next_shared(self, state: Any) -> Arrays:
        """The entries of ``shared`` for this step, which ``apply`` finds in ``step.shared``."""
        return {}

    @property
    def stage_name(self) -> str:
        """Its key in the state."""
        return snake_case(type(self).__name__)

    # The catch-up of a rule whose `when_idle` is FADES or COASTS.

    def idle_start(self) -> Mapping[str, float]:
        """The factors of a row that has missed no step. By default a 1 for each slot."""
        return dict.fromkeys(self.slots(), 1.0)

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        """The terms of one step with a zero gradient, and the factors after it.

        Both are numbers that hold for every row. By default this is ``apply`` with the factors as
        its slots, and the one term is called ``"update"``.
        """
        zeros = jnp.zeros_like(next(iter(factors.values()), step.count))
        update, factors = self.apply(zeros, factors, step)
        return {"update": update}, factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Any, Arrays]:
        """The total update of the steps that some rows have missed, and their slots after those.

        ``sums`` has each term summed over the steps, weighted by what the later stages did to it.
        By default the total is 0, and each slot is multiplied by the factor of its name.
        """
        return 0.0, {name: factors[name] * slot for name, slot in slots.items()}

    # What a rule calls.

    def one_minus(self, name: str, power: Any = None) -> Array:
        """``1 - value``, or ``1 - value**power``, for a hyperparameter in [0, 1].

        Written out in float32, ``1 - b2`` is 19% off at ``b2=0.9999999``. This is not.
        """
        return hyperparameters.one_minus(self, name, power)

    def blend(self, name: str, mean: Array, value: Array) -> Array:
        """The next value of a running mean whose decay is the hyperparameter ``name``."""
        return hyperparameters.blend(self, name, mean, value)

    def power_of(self, name: str, power: Any) -> Array:
        """``value**power``, for a hyperparameter in [0, 1]."""
        return jnp.exp(power * hyperparameters.log_of(self, name))

    def log_of(self, name: str) -> Array:
        """The logarithm of a hyperparameter in [0, 1], finite at 0 and accurate near 1."""
        return hyperparameters.log_of(self, name)

    def in_force(self, state: Any, dtype: Any, count: Array | None = None) -> Self:
        """For ``next_shared``: the rule as ``apply`` sees it, now or at the step ``count``."""
        values = hyperparameters.resolve(self, self.stage_name, state, dtype, count)
        return hyperparameters.bound(self, values)

    # The rest hands the rule to the engine.

    def __init_subclass__(cls) -> None:
        super().__init_subclass__()
        for name in _methods_in_use(cls).intersection(inspect.get_annotations(cls)):
            raise TypeError(
                f"{cls.__name__}: the field {name!r} would hide the method of that name, which "
                "gradtx calls. Rename the field."
            )

    def __post_init__(self) -> None:
        if not isinstance(self.stage_name, str):
            raise TypeError(
                f"{type(self).__name__}: 'stage_name' is its key in the state, and must be a "
                "string. Rename the field."
            )
        super().__post_init__()
        if idle_role(self) is Idle.COASTS and type(self).idle_end is Rule.idle_end:
            raise TypeError(
                f"{type(self).__name__}: a rule that coasts must define "
                "idle_end(slots, factors, sums), to say how far it moves a row."
            )
        if self.global_step and field_of(self, "catch_up"):
            raise ValueError(
                f"{self.stage_name} catches up by each leaf's own steps, so it cannot have "
                "global_step too. Turn one of the two off."
            )

    def _stages(self) -> Sequence[Stage]:
        return [LeafRunner(self)]

    def _runs_alone(self) -> bool:
        """Whether it must not share a pass over a leaf with other rules."""
        return False

    def _before_run(self, flow: Flow, user_facing_name: str) -> Mapping[Path, Mapping[str, Any]]:
        """Sees its leaves before a step. Returns any fields that differ from leaf to leaf."""
        return {}


class LeafRule(Rule):
    """A ``Rule`` whose ``apply`` needs the whole leaf, for a norm or a matrix product.

    It refuses ``SparseRows``, and says what to do instead.
    """

    def _stages(self) -> Sequence[Stage]:
        return [LeafRunner(self, needs_whole_leaf=True)]
