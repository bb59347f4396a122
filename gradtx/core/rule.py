"""``Rule``: an optimizer stage written as arithmetic on one array."""

import inspect
from collections.abc import Mapping, Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar, Self

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import ArrayLike, DType
from gradtx.base.paths import Path
from gradtx.core.transformation import Transform
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage, snake_case
from gradtx.rule import hyperparameters
from gradtx.rule.fields import as_state_dtype, checked
from gradtx.rule.idle import Idle, idle_role
from gradtx.rule.slots import Arrays, Shape, Slots, StageState
from gradtx.rule.step import Step
from gradtx.rule.value import field_of, with_values
from gradtx.sparse.indexing import guess_depth

_ALWAYS_CALLED = "init", "update", "apply", "slots", "shared", "next_shared"
_CALLED_BY_CATCH_UP = "idle_start", "idle_step", "idle_end"


def _methods_in_use(cls: type) -> set[str]:
    """Returns the methods that the engine calls, or that the parent rules of ``cls`` call."""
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
    """The base class for writing an optimizer stage that treats each element or row on its own.

    A subclass declares its hyperparameters as fields, and defines two methods. ``slots`` names the
    arrays to keep for each parameter, such as a momentum. ``apply`` is the arithmetic for one
    array:

        update, new_slots = rule.apply(grad, slots, step)

    The base class handles pytrees, ``None`` gradients, dtypes, sharding, input checks and native
    kernels. Each subclass is a frozen dataclass, and a transformation with ``init`` and ``update``.
    Its key in the state is the class name in snake case. If ``apply`` needs a whole array, for a
    norm for example, subclass ``LeafRule``.

    Sparse gradients: the step is dense, unless the subclass is inside ``lazy`` or sets
    ``when_idle``. ``Idle`` says when it is then sparse. In a sparse step, ``apply`` sees only the
    rows that the step touches.

    Args:
        state_dtype: How to store the slots: a float dtype such as ``"bfloat16"``, or ``"int8"`` for
            quantized blocks. By default float32, or float64 for float64 parameters.
        global_step: Whether ``step.count`` counts the steps of the whole tree, as in Keras and
            TensorFlow.js. It then includes the steps in which the leaf's gradient was ``None``.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> class SignMomentum(gradtx.Rule):
        ...     decay: float = gradtx.hyperparameter(0.9, at_least=0, below=1)
        ...
        ...     def slots(self):
        ...         return {"mean": gradtx.Slot()}
        ...
        ...     def apply(self, grad, slots, step):
        ...         mean = self.blend("decay", slots["mean"], grad)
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

    # Methods that a subclass defines.

    def slots(self) -> Slots:
        """Declares the arrays to keep for each parameter. By default there are none.

        Returns:
            A ``Slot`` for each name. The names are keys of the state, and of ``slots`` in
            ``apply``.
        """
        return {}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        """Computes the update and the new slots, for a whole leaf or for some of its rows.

        Rows must not depend on each other. Floats arrive in float32 or wider, however they are
        stored, and each hyperparameter field of ``self`` is an array with its current value.

        Stacked tables, ``[fields, vocabulary, width]``, arrive as one flat table, whether the
        gradient is sparse or dense. Any leaf of rank 3 or more counts as such a stack if its second
        axis is longer than its first. A rule with a slot that keeps only one of those two axes gets
        the stack as it is.

        Args:
            grad: The gradient, or the update from the previous stage of the chain.
            slots: The current value of each slot, with the rank of ``grad``.
            step: The step count, the parameter and the leaf's path.

        Returns:
            ``(update, new_slots)``, with the shapes of ``grad`` and ``slots``.
        """
        raise NotImplementedError(f"{type(self).__name__} must define apply(grad, slots, step).")

    def shared(self) -> dict[str, Any]:
        """Declares values to keep once for the whole tree, and not for each parameter.

        Returns:
            The initial value for each name. Floats are stored in the precision of the tree.
        """
        return {}

    def next_shared(self, state: StageState) -> Arrays:
        """Computes this step's shared values, once, before any call of ``apply``.

        Args:
            state: This stage's state before the step. It holds each shared value under its name,
                and the number of steps so far under ``"count"``.

        Returns:
            The new shared values. ``apply`` reads them from ``step.shared``.

        Examples:
            >>> import gradtx
            >>> class Halving(gradtx.Rule):
            ...     def shared(self):
            ...         return {"scale": 1.0}
            ...
            ...     def next_shared(self, state):
            ...         return {"scale": state["scale"] / 2}
            ...
            ...     def apply(self, grad, slots, step):
            ...         return step.shared["scale"] * grad, slots
            >>> tx = Halving()
            >>> first, state = tx.update(8.0, tx.init(0.0))
            >>> print(first, tx.update(8.0, state)[0])
            4.0 2.0
        """
        return {}

    @property
    def stage_name(self) -> str:
        """The rule's key in the state. By default, the class name in snake case."""
        return snake_case(type(self).__name__)

    # Methods that define catch-up, for a rule whose `when_idle` is FADES or COASTS.

    def idle_start(self) -> Mapping[str, float]:
        """Returns the factors of a row that has missed no step. By default, 1 for each slot.

        A factor is a number that catch-up tracks while a row is idle, such as how much of its
        momentum is left. All rows that were last updated in the same step share their factors.
        """
        return dict.fromkeys(self.slots(), 1.0)

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        """Advances the factors by one step with a zero gradient.

        By default it calls ``apply`` with a zero gradient and with the factors as the slots, and
        the resulting update is the only term, named ``"update"``.

        Args:
            factors: The factors before this step, under the names that ``idle_start`` gave them.
            step: The step count and the shared values. ``step.param`` is not available.

        Returns:
            ``(terms, new_factors)``. A term is a number that describes this step's update. Catch-up
            sums each term over the missed steps, for ``idle_end``.
        """
        zeros = jnp.zeros_like(next(iter(factors.values()), step.count))
        update, factors = self.apply(zeros, factors, step)
        return {"update": update}, factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[ArrayLike, Arrays]:
        """Computes the total update of the steps that some rows missed, and their new slots.

        By default the total is 0, and each slot is multiplied by the factor of the same name. A
        rule whose ``when_idle`` is ``COASTS`` must override this.

        Args:
            slots: The rows' slots, as their last update left them.
            factors: The factors after the missed steps.
            sums: Each term of ``idle_step``, summed over the missed steps. Each step is weighted by
                what the later stages did to its update, such as the learning rate.

        Returns:
            ``(total_update, new_slots)``. The total must be proportional to ``sums``.
        """
        return 0.0, {name: factors[name] * slot for name, slot in slots.items()}

    # Methods that a subclass calls.

    def one_minus(self, name: str, power: ArrayLike | None = None) -> Array:
        """Returns ``1 - value`` or ``1 - value**power``, accurately for a value near 1.

        Use it in ``apply`` for running means and bias correction. Computed directly in float32,
        ``1 - b2`` is 19% off at ``b2=0.9999999``.

        Args:
            name: The name of a field declared with ``hyperparameter``, whose value is in [0, 1].
            power: The exponent, such as ``step.count``. By default there is none.
        """
        return hyperparameters.one_minus(self, name, power)

    def blend(self, name: str, mean: Array, value: Array) -> Array:
        """Returns ``decay * mean + (1 - decay) * value``, the next value of a running mean.

        Args:
            name: The name of a field declared with ``hyperparameter``, which holds the decay.
            mean: The running mean so far.
            value: The new sample.
        """
        return hyperparameters.blend(self, name, mean, value)

    def power_of(self, name: str, power: ArrayLike) -> Array:
        """Returns ``value**power``, accurately for a value near 1.

        Args:
            name: The name of a field declared with ``hyperparameter``, whose value is in [0, 1].
            power: The exponent, such as ``step.count``.
        """
        return jnp.exp(power * hyperparameters.log_of(self, name))

    def log_of(self, name: str) -> Array:
        """Returns the logarithm of a hyperparameter. It is finite at 0, and accurate near 1.

        Args:
            name: The name of a field declared with ``hyperparameter``, whose value is in [0, 1].
        """
        return hyperparameters.log_of(self, name)

    def in_force(self, state: StageState, dtype: DType, count: Array | None = None) -> Self:
        """Returns a copy of the rule whose hyperparameters are arrays with their current values.

        ``apply`` is always called on such a copy. Call this in ``next_shared``, where ``self``
        still holds schedules and ignores ``set_hyperparams``.

        Args:
            state: This stage's state, as ``next_shared`` gets it.
            dtype: The dtype of the arrays.
            count: The step count at which to read schedules. By default, the count in ``state``.
        """
        values = hyperparameters.current_values(
            self._hyperparameters(), self.stage_name, state, dtype, count
        )
        return hyperparameters.with_current_values(self, values)

    # The remaining methods connect the rule to the engine.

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
                f"{type(self).__name__}: a rule whose when_idle is COASTS must define "
                "idle_end(slots, factors, sums), to say how far it moves an idle row."
            )

    def _stages(self) -> Sequence[Stage]:
        return [RuleStage(self, "rows")]

    def _runs_alone(self) -> bool:
        """Returns whether the rule needs a pass over each leaf that no other rule shares."""
        return False

    def _catch_up_obstacle(self) -> str | None:
        """Returns why the rule must not catch up at any hyperparameters."""
        if type(self).__module__.startswith("gradtx.") or field_of(self, "catch_up", True):
            return None
        try:
            with_values(self, catch_up=True)
        except ValueError as error:
            return f"{type(self).__name__} refuses catch_up ({error})"
        return None

    def _catches_up_closely(self) -> bool | Array:
        """Returns whether, at these hyperparameters, catch-up is within 0.3% of the dense run."""
        return True

    def _row_depth(self, shape: Shape) -> int | None:
        """Returns how many leading axes index the rows that ``apply`` treats as units.

        It is ``None`` for a rule that is known to treat each element on its own.
        """
        is_ours = type(self).__module__.startswith("gradtx.")
        is_row_wise = not is_ours or any(slot.per_row for slot in self.slots().values())
        return guess_depth(shape) if is_row_wise else None

    def _before_run(self, flow: Flow, user_facing_name: str) -> Mapping[Path, Mapping[str, Any]]:
        """Inspects the leaves before a step, and returns any field values that vary by leaf."""
        return {}


class LeafRule(Rule):
    """The base class for writing a stage that needs a whole array, for a norm or a matrix product.

    Write it exactly as a ``Rule``: hyperparameter fields, ``slots`` and ``apply``. Here ``apply``
    always gets the whole leaf, so it may mix rows. It runs on XLA, with no native kernel.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Args:
        state_dtype: How to store the slots: a float dtype such as ``"bfloat16"``, or ``"int8"`` for
            quantized blocks. By default float32, or float64 for float64 parameters.
        global_step: Whether ``step.count`` counts the steps of the whole tree, as in Keras and
            TensorFlow.js. It then includes the steps in which the leaf's gradient was ``None``.

    Examples:
        Scale each gradient to a norm of 1.

        >>> import jax.numpy as jnp, gradtx
        >>> class UnitNorm(gradtx.LeafRule):
        ...     def apply(self, grad, slots, step):
        ...         return grad / jnp.linalg.norm(grad), slots
        >>> tx, grad = UnitNorm(), jnp.array([3.0, 4.0])
        >>> print(jnp.array_str(tx.update(grad, tx.init(grad))[0], precision=2))
        [0.6 0.8]
    """

    def _stages(self) -> Sequence[Stage]:
        return [RuleStage(self, "leaf")]
