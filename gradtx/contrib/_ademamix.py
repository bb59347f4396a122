"""AdEMAMix: Adam with a second, much slower momentum."""

from typing import Any

from jax import Array

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.rule import Rule
from gradtx.optimizers.recipe import Optimizer
from gradtx.rule.arithmetic import square
from gradtx.rule.fields import decay_rate, hyperparameter, non_negative, rate, selector, slot_dtype
from gradtx.rule.slots import Arrays, Slot, Slots
from gradtx.rule.step import Step
from gradtx.transforms.adam import divide_by_rms
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class scale_by_ademamix(Rule):
    """Rescales gradients as AdEMAMix does: Adam's direction, plus a second, much slower momentum.

    This is the stage of ``ademamix`` without the learning rate and the weight decay, for building a
    chain of your own. The slow moment ``m2`` has no bias correction. At step ``t``, counted from 1:

        m1 = b1 * m1 + (1 - b1) * grad
        m2 = b3 * m2 + (1 - b3) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        update = (m1 / (1 - b1**t) + alpha * m2) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Pagliardini et al., 2024, https://arxiv.org/abs/2409.03137

    Args:
        b1: The decay rate of the fast first moment ``m1``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        b3: The decay rate of the slow first moment ``m2``, in [0, 1), as a number or a schedule.
        alpha: The weight of ``m2`` in the update, as a number or a schedule.
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``m1`` and ``m2`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts the steps of the whole tree, as in Keras and
            TensorFlow.js. The count then includes the steps in which a leaf's gradient was
            ``None``.

    Examples:
        Under a constant gradient Adam's direction stays at 1. The slow moment adds more each step.

        >>> import gradtx
        >>> tx = gradtx.contrib.scale_by_ademamix(b3=0.9, alpha=5.0)
        >>> first, state = tx.update(2.0, tx.init(0.0))
        >>> second, state = tx.update(2.0, state)
        >>> print(f"{first:.2f} {second:.2f}")
        1.50 1.95
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    b3: ScalarOrSchedule = hyperparameter(0.9999, at_least=0, below=1, schedule=True)
    alpha: ScalarOrSchedule = hyperparameter(6.0, at_least=0, schedule=True)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)

    def slots(self) -> Slots:
        mean = Slot(dtype=self.mu_dtype)
        return {"m1": mean, "m2": mean, "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        m1, m2 = self.blend("b1", slots["m1"], grad), self.blend("b3", slots["m2"], grad)
        nu = self.blend("b2", slots["nu"], square(grad))
        alpha: Any = self.alpha
        mean = m1 / self.one_minus("b1", step.count) + alpha * m2
        update = divide_by_rms(mean, nu, self.one_minus("b2", step.count), self.eps, self.eps_root)
        return update, {"m1": m1, "m2": m2, "nu": nu}


class ademamix(Optimizer):
    """AdEMAMix: AdamW with a second, much slower momentum, for long training runs.

    The fast moment ``m1`` follows recent gradients, while the slow moment ``m2`` keeps gradients
    from thousands of steps ago in play. The state is three times the size of the parameters. At
    step ``t``, counted from 1:

        m1 = b1 * m1 + (1 - b1) * grad
        m2 = b3 * m2 + (1 - b3) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        direction = (m1 / (1 - b1**t) + alpha * m2) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    The paper warms up ``alpha`` and ``b3``. To do so, pass schedules for them. ``update`` needs
    ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Pagliardini et al., 2024, https://arxiv.org/abs/2409.03137

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the fast first moment ``m1``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        b3: The decay rate of the slow first moment ``m2``, in [0, 1), as a number or a schedule.
        alpha: The weight of ``m2`` in the update, as a number or a schedule.
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``m1`` and ``m2`` alone. It overrides ``state_dtype``.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic, with a slow moment that is short enough for so short a run.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.contrib.ademamix(0.1, b3=0.99, alpha=2.0), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(400):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=1))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    b3: ScalarOrSchedule = hyperparameter(0.9999, at_least=0, below=1, schedule=True)
    alpha: ScalarOrSchedule = hyperparameter(5.0, at_least=0, schedule=True)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)

    stage_types = scale_by_ademamix, add_decayed_weights, scale_by_learning_rate
