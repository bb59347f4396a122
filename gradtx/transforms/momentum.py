"""Running sums and means of the update."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import DType, Scalar
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import decay_rate, momentum_rate, slot_dtype
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slots, momentum_slot
from gradtx.core.spec.step import Step


class trace(Rule):
    """Momentum: ``trace = decay * trace + grad``.

    Args:
        decay: The momentum, in [0, 1], or a schedule of it.
        nesterov: Whether the update is ``decay * trace + grad`` and not the trace (Sutskever et
            al., 2013).
        accumulator_dtype: How the trace is stored. By default float32 or wider.
        dampening: As in PyTorch, after the first step only ``1 - dampening`` of the gradient joins
            the trace.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = trace(0.9, nesterov=True)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    3.800
    """

    decay: Any = momentum_rate(schedule=True)
    nesterov: bool = False
    accumulator_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    dampening: Scalar | None = momentum_rate(default=None)
    catch_up: bool = False

    when_idle = Idle.LINEAR

    def slots(self) -> Slots:
        return {"trace": momentum_slot(self.decay, self.accumulator_dtype)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        share = 1 if self.dampening is None else jnp.where(step.count > 1, 1 - self.dampening, 1)
        trace = self.decay * slots["trace"] + share * grad
        update = self.decay * trace + grad if self.nesterov else trace
        return update, {"trace": trace}


class ema(Rule):
    """The running mean of the updates: ``ema = decay * ema + (1 - decay) * grad``.

    To average the weights, use ``params_ema``.

    Args:
        decay: In [0, 1).
        debias: Whether to divide the result by ``1 - decay**count``.
        accumulator_dtype: How the mean is stored. By default float32 or wider.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = ema(0.9)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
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
