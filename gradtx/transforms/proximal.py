"""FTRL, which recomputes each weight from its accumulators."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import Scalar, ScalarOrSchedule
from gradtx.core.rule import Rule
from gradtx.rule.arithmetic import divide, saturated, square
from gradtx.rule.fields import hyperparameter, non_negative, rate, starting_value
from gradtx.rule.slots import Arrays, Slots, WideSlot
from gradtx.rule.step import Step


class ftrl(Rule):
    """FTRL-Proximal, for large linear models in which an L1 penalty should give exact zeros.

    This is a whole optimizer, with the formula of TensorFlow and Keras. It recomputes each weight
    from two accumulators, ``linear`` and the sum of squared gradients ``n``. With
    ``s(n) = n**-learning_rate_power / learning_rate``:

        linear += grad + 2 * l2_shrinkage * param - (s(n + grad**2) - s(n)) * param
        n += grad**2
        param = -sign(linear) * max(abs(linear) - l1, 0) / (s(n) + beta / learning_rate + 2 * l2)

    A weight's first update therefore all but replaces its initial value. While the learning rate is
    0, the weights stay as they are. ``update`` needs ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: McMahan et al., 2013, https://research.google.com/pubs/archive/41159.pdf

    Args:
        learning_rate: The step size, as a number or a schedule.
        state_dtype: Has no effect. The accumulators stay in float32 or wider, since the weights
            would jump with each rounding.
        global_step: Has no effect on this stage.
        learning_rate_power: The exponent with which each weight's step size falls as ``n`` grows.
            At most 0, which gives a constant step size.
        initial_accumulator_value: The initial value of ``n``.
        l1: The strength of the L1 penalty. A weight is exactly 0 while ``abs(linear) <= l1``.
        l2: The strength of the L2 penalty in the denominator, which stabilizes the solution.
        l2_shrinkage: The strength of the L2 penalty that is added to the gradient.
        beta: Added to the denominator, to damp the first steps.
        weight_decay: As in Keras, ``param`` in the formula is first shrunk by the fraction
            ``learning_rate * weight_decay``.

    Examples:
        Minimize a quadratic. The L1 penalty holds the weight with the small target at exactly 0.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([2.0, 0.001])) ** 2)
        >>> tx, w = gradtx.ftrl(1.0, l1=0.5), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(100):
        ...     w, state, value = step(w, state)
        >>> print(f"{w[0]:.2f}", w[1] == 0)
        2.00 True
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

    _applies_a_rate = True

    def slots(self) -> Slots:
        # The weights are computed from these slots, and would jump with each rounding.
        total = WideSlot(self.initial_accumulator_value, real=True)
        return {"sum_of_squares": total, "linear": WideSlot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        lr: Any = self.learning_rate
        total = saturated(slots["sum_of_squares"] + square(grad))
        old, new = (self._power(n) for n in (slots["sum_of_squares"], total))
        param_weight = 2 * self.l2_shrinkage - divide(new - old, lr)
        linear = slots["linear"] + grad + param_weight * (1 - lr * self.weight_decay) * step.param
        excess = jnp.sign(linear) * jnp.maximum(jnp.abs(linear) - self.l1, 0)
        param = -divide(lr * excess, new + self.beta + 2 * lr * self.l2)
        return jnp.where(lr > 0, param - step.param, 0), {"sum_of_squares": total, "linear": linear}

    def _power(self, n: Array) -> Array:
        at_zero = jnp.where(self.learning_rate_power == 0, 1, 0)
        return jnp.where(n == 0, at_zero, jnp.where(n == 0, 1, n) ** -self.learning_rate_power)
