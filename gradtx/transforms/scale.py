"""Stages that multiply the update by a number."""

from dataclasses import KW_ONLY
from typing import Any

from jax import Array

from gradtx.core.rule import Rule
from gradtx.core.spec.fields import (
    Scalar,
    ScalarOrSchedule,
    Schedule,
    hyperparameter,
    non_negative,
    rate,
)
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step


class _Scaling(Rule):
    when_idle = Idle.SCALES

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return self.factor() * grad, {}


class identity(_Scaling):
    """Passes the update on, with duplicate rows summed and in float32 or wider.

    >>> tx = identity()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    def factor(self) -> Any:
        return 1.0


class scale(_Scaling):
    """``update = step_size * grad``, with ``step_size`` of either sign.

    >>> tx = scale(-0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -1.000
    """

    step_size: Scalar = hyperparameter()

    def factor(self) -> Any:
        return self.step_size


class scale_by_schedule(_Scaling):
    """``update = step_size_fn(count) * grad``, where ``count`` is 0 in the first step.

    >>> tx = scale_by_schedule(lambda step: 0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    step_size_fn: Schedule = hyperparameter(schedule=True)

    def factor(self) -> Any:
        return self.step_size_fn


class scale_by_learning_rate(_Scaling):
    """``update = -learning_rate * grad``: the stage that turns a direction into a descent step.

    Args:
        learning_rate: A number, a schedule, or ``None`` to leave the update as it is.
        flip_sign: Whether to negate.
        catch_up: Asks the rest of the chain to catch up. This stage has no history, and takes part
            in a chain that catches up whether or not it is set.

    >>> tx = scale_by_learning_rate(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.200
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    _: KW_ONLY
    flip_sign: bool = True
    catch_up: bool = False

    def factor(self) -> Any:
        learning_rate: Any = self.learning_rate
        if learning_rate is None:
            return 1.0
        return -learning_rate if self.flip_sign else learning_rate


class scale_by_inverse_time(Rule):
    """``update = grad / (1 + decay_rate * steps)``, by each leaf's own steps before this one.

    That is PyTorch's ``lr_decay``. A schedule would also count the steps in which the leaf's
    gradient was ``None``.

    >>> tx = scale_by_inverse_time(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    decay_rate: Scalar = non_negative()

    def slots(self) -> Slots:
        return {"factor": Slot(1.0, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        factor = 1 / (1 + self.decay_rate * (step.count - 1))
        return factor * grad, {"factor": factor.reshape(slots["factor"].shape)}
