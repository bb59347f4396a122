"""Optimizers that follow the gradient's sign."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.rule.fields import (
    decay_rate,
    hyperparameter,
    limit,
    momentum_rate,
    non_negative,
    rate,
    selector,
    slot_dtype,
    starting_value,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.momentum import ema
from gradtx.transforms.scale import scale, scale_by_learning_rate
from gradtx.transforms.sign import scale_by_lion, scale_by_rprop, scale_by_sign


class sign_sgd(Optimizer):
    """Gradient descent on the sign of the gradient, which ignores its scale and needs no moments.

    Every weight with a nonzero gradient moves by the learning rate, so training settles only if the
    learning rate decays:

        param -= learning_rate * sign(grad)

    Sparse gradients: the step is sparse.

    Paper: Bernstein et al., 2018, https://arxiv.org/abs/1802.04434

    Args:
        learning_rate: The step size, as a number or a schedule.
        state_dtype: Has no effect, since this optimizer keeps no arrays for the parameters.

    Examples:
        Large and small gradients give steps of the same size.

        >>> import gradtx
        >>> tx, w = gradtx.sign_sgd(0.1), 1.0
        >>> state = tx.init(w)
        >>> for grad in 500.0, -0.002:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -0.10
        0.10
    """

    learning_rate: ScalarOrSchedule = rate()

    stage_types = scale_by_sign, scale_by_learning_rate


class signum(Optimizer):
    """Gradient descent on the sign of the momentum.

    Averaging the gradient first makes the sign less noisy than in ``sign_sgd``. Every weight with
    nonzero momentum moves by the learning rate:

        ema = beta * ema + (1 - beta) * grad
        param -= learning_rate * sign(ema)

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Bernstein et al., 2018, https://arxiv.org/abs/1802.04434

    Args:
        learning_rate: The step size, as a number or a schedule.
        beta: The decay rate of the running mean ``ema``, in [0, 1).
        accumulator_dtype: The dtype in which to store ``ema``. It overrides ``state_dtype``.
        state_dtype: How to store ``ema``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.

    Examples:
        One small gradient of the opposite sign does not reverse the step, but a large one does.

        >>> import gradtx
        >>> tx, w = gradtx.signum(0.1), 1.0
        >>> state = tx.init(w)
        >>> for grad in 5.0, -1.0, -9.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        -0.10
        -0.10
        0.10
    """

    learning_rate: ScalarOrSchedule = rate()
    beta: Scalar = decay_rate(default=0.9)
    accumulator_dtype: DType | None = slot_dtype(default=None)

    def _stages(self) -> Sequence[Stage]:
        mean = stage(self, ema, {"debias": False}, decay="beta")
        return [mean, stage(self, scale_by_sign), stage(self, scale_by_learning_rate)]


class lion(Optimizer):
    """A sign-based alternative to ``adamw`` with half the state.

    Lion moves each weight by the sign of a blend of its momentum and its gradient. Those steps are
    larger than Adam's, so start with a learning rate 3 to 10 times lower than for ``adamw``, and a
    weight decay that much higher:

        direction = sign(b1 * mu + (1 - b1) * grad)
        param -= learning_rate * (direction + weight_decay * param)
        mu = b2 * mu + (1 - b2) * grad

    ``update`` needs ``params``.

    Sparse gradients: the step is dense, under ``TrainState`` and with ``catch_up`` too, unless it
    is inside ``lazy``.

    Paper: Chen et al., 2023, https://arxiv.org/abs/2302.06675

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The weight of ``mu`` in the blend whose sign is taken, in [0, 1].
        b2: The decay rate of the momentum ``mu``, in [0, 1).
        mu_dtype: The dtype in which to store ``mu``. It overrides ``state_dtype``.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store ``mu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        catch_up: Whether the state can hold rows that lag. The steps are dense all the same, since
            the signs would magnify the small errors of catch-up.

    Examples:
        Minimize a quadratic. Steps of a fixed size never settle, so the learning rate decays.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.lion(gradtx.linear_schedule(0.03, 0.0, 500)), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(500):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=1))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.99)
    mu_dtype: DType | None = slot_dtype(default=None)
    weight_decay: ScalarOrSchedule = rate(default=1e-3)
    mask: Selector = selector(default=None)
    _: KW_ONLY
    catch_up: bool = False

    stage_types = scale_by_lion, add_decayed_weights, scale_by_learning_rate


class rprop(Optimizer):
    """Resilient backpropagation, which adapts a step size for each weight from the gradient's sign.

    Use Rprop with full-batch gradients: the noise of minibatches flips the signs. A weight's step
    size grows while its gradient keeps its sign. When the sign flips, the step size shrinks and the
    weight skips a step:

        kept, flipped = grad * previous > 0, grad * previous < 0
        if kept or flipped:
            size = clip(size * (eta_plus if kept else eta_minus), min_step_size, max_step_size)
        param -= 0 if flipped else previous
        previous = 0 if flipped else size * sign(grad)

    As in optax, and unlike the paper, each step is applied one call late, so the first update is
    zero. The lag can drive the parameters away from a minimum that they have reached. The paper's
    algorithm, which stays there, is
    ``chain(scale_by_rprop(learning_rate, lags=False), scale(-1))``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Riedmiller and Braun, 1993, https://ieeexplore.ieee.org/document/298623

    Args:
        learning_rate: The initial step size of every weight. A number, not a schedule.
        eta_minus: Multiplies the step size when the gradient's sign flips. In [0, 1].
        eta_plus: Multiplies the step size when the gradient keeps its sign. At least 1.
        min_step_size: The lower bound of the step size.
        max_step_size: The upper bound of the step size.
        state_dtype: How to store the step sizes and the previous step: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        While the gradient keeps its sign, each step is 1.2 times the last.

        >>> import gradtx
        >>> tx = gradtx.rprop(0.1)
        >>> _, state = tx.update(5.0, tx.init(0.0))  # The first update is zero.
        >>> for grad in 4.0, 3.0, 2.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.3f}")
        -0.100
        -0.120
        -0.144
    """

    learning_rate: Scalar = starting_value()
    eta_minus: Scalar = momentum_rate(default=0.5)
    eta_plus: Scalar = hyperparameter(1.2, at_least=1)
    min_step_size: Scalar = non_negative(default=1e-6)
    max_step_size: Scalar = limit(default=50.0)

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, scale_by_rprop), stage(self, scale, {"step_size": -1.0})]
