"""Weight decay."""

from dataclasses import KW_ONLY
from typing import Any

from jax import Array

from gradtx.base.aliases import ScalarOrSchedule, Selector
from gradtx.core.rule import Rule
from gradtx.rule.fields import hyperparameter, rate, selector
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays
from gradtx.rule.step import Step


class add_decayed_weights(Rule):
    """Adds a multiple of the weights to the update, for weight decay.

    First in a chain, this is an L2 penalty. Between ``scale_by_adam`` and the learning rate, it is
    AdamW's decoupled weight decay. ``update`` needs ``params``.

        update = grad + weight_decay * param

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. Catch-up allows only momentum, weight decay, scaling and ``params_ema`` after it.

    Args:
        weight_decay: The strength of the decay, as a number, a schedule, or an array that
            broadcasts to each parameter. After the learning rate stage, it must be negative to
            shrink the weights. With an array, the step is dense, and ``lazy`` and ``catch_up``
            refuse it.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Decay the kernel and not the bias.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.add_decayed_weights(0.1, mask="kernel")
        >>> params = {"kernel": 5.0, "bias": 5.0}
        >>> updates, _ = tx.update({"kernel": 1.0, "bias": 1.0}, tx.init(params), params)
        >>> print(updates["kernel"], updates["bias"])
        1.5 1.0
    """

    weight_decay: ScalarOrSchedule = hyperparameter(0.0, schedule=True, array=True)
    mask: Selector = selector(default=None)
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.LINEAR

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad + self.factor() * step.param, {}

    def factor(self) -> Any:
        """Returns the coefficient of ``param``. Inside a step, a schedule has become its value."""
        return self.weight_decay


class decoupled_decay(add_decayed_weights):
    """Applies weight decay to an update that the learning rate has already scaled.

    ``update -= learning_rate * weight_decay * param``
    """

    _: KW_ONLY
    learning_rate: ScalarOrSchedule = rate()

    def factor(self) -> Any:
        learning_rate: Any = self.learning_rate
        return -learning_rate * self.weight_decay
