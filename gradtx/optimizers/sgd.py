"""Gradient descent."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from gradtx.aliases import DType, Scalar, ScalarOrSchedule
from gradtx.core.spec.fields import checked, momentum_rate, non_negative, rate, slot_dtype
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.transforms.decay import decoupled_decay
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import add_noise, as_key
from gradtx.transforms.scale import scale_by_learning_rate


class sgd(Optimizer):
    """Gradient descent with momentum: ``a = momentum * a + grad``, then ``param -= lr * a``.

    Args:
        learning_rate: A number or a schedule.
        momentum: In [0, 1], a schedule of that, or ``None`` to keep no trace.
        nesterov: Whether the step is ``lr * (grad + momentum * a)`` (Sutskever et al., 2013).
        accumulator_dtype: How the trace is stored. By default float32 or wider.
        lr_in_trace: Keras's form: ``v = momentum * v - lr * grad``, then ``param += v``. The two
            differ once the rate changes, and their traces are not interchangeable.
        dampening: PyTorch's. See ``trace``.
        decoupled_weight_decay: As in Keras and ``adamw``, each step also takes
            ``lr * decoupled_weight_decay * param``, outside the momentum. It needs ``params``.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = sgd(0.5, momentum=0.9)
    >>> print(tx.update(2.0, tx.init(1.0))[0])
    -1.0
    """

    learning_rate: ScalarOrSchedule = rate()
    momentum: ScalarOrSchedule | None = momentum_rate(default=None, schedule=True)
    nesterov: bool = False
    accumulator_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    lr_in_trace: bool = False
    dampening: Scalar | None = momentum_rate(default=None)
    decoupled_weight_decay: ScalarOrSchedule | None = rate(default=None)
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        steps = [
            *stage_if(self, "momentum", trace, decay="momentum"),
            stage(self, scale_by_learning_rate),
        ]
        return [*(reversed(steps) if self.lr_in_trace else steps), *decay_of(self)]


class noisy_sgd(Optimizer):
    """Gradient descent with the noise of ``add_noise``, of variance ``eta / count**gamma``.

    >>> tx = noisy_sgd(0.5, eta=0.0, key=0)
    >>> print(tx.update(2.0, tx.init(1.0))[0])
    -1.0
    """

    learning_rate: ScalarOrSchedule = rate()
    eta: Scalar = non_negative(default=0.01)
    gamma: Scalar = non_negative(default=0.55)
    key: Any = checked(as_key, default=None)
    _: KW_ONLY
    seed: Any = checked(as_key, default=None)

    stage_types = add_noise, scale_by_learning_rate


def decay_of(recipe: Optimizer) -> list[Stage]:
    option = "decoupled_weight_decay"
    return stage_if(recipe, option, decoupled_decay, weight_decay=option)
