"""Momentum: decaying sums and means of the update."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule
from gradtx.core.rule import Rule
from gradtx.rule.fields import decay_rate, momentum_rate, slot_dtype
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays, Slots, momentum_slot
from gradtx.rule.step import Step


class trace(Rule):
    """Applies momentum: the update is a decaying sum of the past gradients.

    This is the momentum of ``sgd``. Under a constant gradient, the update grows to
    ``grad / (1 - decay)``. For a mean that keeps the gradient's scale, use ``ema``.

        trace = decay * trace + grad
        update = decay * trace + grad if nesterov else trace

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. Catch-up allows only momentum, weight decay, scaling and ``params_ema`` after it.

    Paper: Sutskever et al., 2013, http://proceedings.mlr.press/v28/sutskever13.pdf

    Args:
        decay: The momentum, in [0, 1], as a number or a schedule.
        nesterov: Whether to use Nesterov momentum.
        accumulator_dtype: The dtype in which to store the trace. It overrides ``state_dtype``.
        state_dtype: How to store the trace: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Whether the first step, for ``dampening``, is the optimizer's first and not the
            first in which the parameter has a gradient.
        dampening: If set, the gradient is multiplied by ``1 - dampening`` as it joins the trace, in
            every step but the first, as in PyTorch.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        The update builds up, and goes on after the gradient stops.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.trace(0.9)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 1.0, 1.0, 0.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        1.00
        1.90
        1.71
    """

    decay: ScalarOrSchedule = momentum_rate(schedule=True)
    nesterov: bool = False
    accumulator_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    dampening: Scalar | None = momentum_rate(default=None)
    catch_up: bool = False

    when_idle = Idle.LINEAR

    def slots(self) -> Slots:
        return {"trace": momentum_slot(self.decay, self.accumulator_dtype)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        decay: Any = self.decay  # Inside a step, a schedule has become its value.
        weight = 1 if self.dampening is None else jnp.where(step.count > 1, 1 - self.dampening, 1)
        trace = decay * slots["trace"] + weight * grad
        update = decay * trace + grad if self.nesterov else trace
        return update, {"trace": trace}


class ema(Rule):
    """Replaces the update with an exponential moving average of the past updates.

    This is momentum that keeps the gradient's scale. To average the weights instead, use
    ``params_ema``. At step ``t``, counted from 1:

        ema = decay * ema + (1 - decay) * grad
        update = ema / (1 - decay**t) if debias else ema

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. Catch-up allows only momentum, weight decay, scaling and ``params_ema`` after it.

    Args:
        decay: The decay rate of the average, in [0, 1).
        debias: Whether to apply bias correction, so that the first updates are not too small.
        accumulator_dtype: The dtype in which to store the average. It overrides ``state_dtype``.
        state_dtype: How to store the average: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Smooth a gradient that jumps around 2.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.ema(0.9)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 4.0, 0.0, 2.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.1f}")
        4.0
        1.9
        1.9
    """

    decay: Scalar = decay_rate()
    debias: bool = True
    accumulator_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.LINEAR

    def slots(self) -> Slots:
        return {"ema": momentum_slot(self.decay, self.accumulator_dtype)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mean = self.blend("decay", slots["ema"], grad)
        update = mean / self.one_minus("decay", step.count) if self.debias else mean
        return update, {"ema": mean}
