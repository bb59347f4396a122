"""Weight decay."""

from dataclasses import KW_ONLY
from typing import Any

from jax import Array

from gradtx.aliases import ScalarOrSchedule, Selector
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import hyperparameter, rate, selector
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays
from gradtx.core.spec.step import Step


class add_decayed_weights(Rule):
    """``update = grad + weight_decay * param``.

    Args:
        weight_decay: A number or a schedule. After the learning rate, a decay is negative.
        mask: A selector of the leaves to decay. By default all.
        catch_up: Whether rows make up for the steps that did not touch them. Otherwise a row decays
            only when it is touched.

    >>> tx = add_decayed_weights(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.100
    """

    weight_decay: ScalarOrSchedule = hyperparameter(0.0, schedule=True, array=True)
    mask: Selector = selector(default=None)
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.LINEAR

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad + self.factor() * step.param, {}

    def factor(self) -> Any:
        return self.weight_decay


class decoupled_decay(add_decayed_weights):
    """``update -= learning_rate * weight_decay * param``, for optimizers that scale earlier."""

    _: KW_ONLY
    learning_rate: ScalarOrSchedule = rate()

    def factor(self) -> Any:
        learning_rate: Any = self.learning_rate
        return -learning_rate * self.weight_decay
