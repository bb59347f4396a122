"""FTRL, which rebuilds each weight from its accumulators."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar, ScalarOrSchedule
from gradtx.core.leaf.arithmetic import divide, square
from gradtx.core.leaf.squares import saturated
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import hyperparameter, non_negative, rate, starting_value
from gradtx.core.spec.slots import Arrays, Slots, WideSlot
from gradtx.core.spec.step import Step


class ftrl(Rule):
    """FTRL-Proximal (McMahan et al., 2013), as in TensorFlow and Keras. ``l1`` gives exact zeros.

    With ``s(n) = n**-learning_rate_power / learning_rate`` and ``n`` the sum of squared gradients::

        linear += grad + 2 * l2_shrinkage * param - (s(n + grad**2) - s(n)) * param
        n += grad**2
        param = -sign(linear) * max(|linear| - l1, 0) / (s(n) + beta / learning_rate + 2 * l2)

    It is a whole optimizer, and needs ``params``. A weight's first update all but replaces its
    initial value. While the learning rate is 0, weights stay as they are.

    Args:
        learning_rate: A number or a schedule.
        learning_rate_power: How fast each weight's rate falls; at most 0.
        initial_accumulator_value: What ``n`` starts from.
        l1: The L1 penalty.
        l2: The L2 penalty that stabilises the solution.
        l2_shrinkage: The L2 penalty that is added to the gradient.
        beta: Damps the first steps.
        weight_decay: As in Keras, the weight first shrinks by ``learning_rate * weight_decay``.

    >>> tx = ftrl(0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.650
    """

    learning_rate: ScalarOrSchedule = rate()
    _: KW_ONLY
    learning_rate_power: Scalar = hyperparameter(-0.5, at_most=0)
    initial_accumulator_value: Scalar = starting_value(default=0.1)
    l1: Scalar = non_negative(default=0.0)
    l2: Scalar = non_negative(default=0.0)
    l2_shrinkage: Scalar = non_negative(default=0.0)
    beta: Scalar = non_negative(default=0.0)
    weight_decay: Scalar = non_negative(default=0.0)

    def slots(self) -> Slots:
        # The weights are computed from these, and would jump with each rounding.
        total = WideSlot(self.initial_accumulator_value, real=True)
        return {"sum_of_squares": total, "linear": WideSlot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        lr: Any = self.learning_rate
        total = saturated(slots["sum_of_squares"] + square(grad))
        old, new = (self._power(n) for n in (slots["sum_of_squares"], total))
        pull = 2 * self.l2_shrinkage - divide(new - old, lr)
        linear = slots["linear"] + grad + pull * (1 - lr * self.weight_decay) * step.param
        excess = jnp.sign(linear) * jnp.maximum(jnp.abs(linear) - self.l1, 0)
        param = -divide(lr * excess, new + self.beta + 2 * lr * self.l2)
        return jnp.where(lr > 0, param - step.param, 0), {"sum_of_squares": total, "linear": linear}

    def _power(self, n: Array) -> Array:
        at_zero = jnp.where(self.learning_rate_power == 0, 1, 0)
        return jnp.where(n == 0, at_zero, jnp.where(n == 0, 1, n) ** -self.learning_rate_power)
