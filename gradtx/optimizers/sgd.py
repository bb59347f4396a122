"""Stochastic gradient descent, with momentum or with noise."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.rule.fields import checked, momentum_rate, non_negative, rate, slot_dtype
from gradtx.transforms.decay import decoupled_decay
from gradtx.transforms.momentum import trace
from gradtx.transforms.noise import SeedOrKey, add_noise, as_key
from gradtx.transforms.scale import scale_by_learning_rate


class sgd(Optimizer):
    """Stochastic gradient descent, with optional momentum.

    SGD keeps at most one array for each parameter, and is a common choice for convolutional
    networks. Without momentum, ``param -= learning_rate * grad``. With momentum:

        trace = momentum * trace + grad
        param -= learning_rate * trace

    Sparse gradients: the step is sparse. With momentum or weight decay, it is sparse under
    ``TrainState`` or with ``catch_up``, and otherwise dense.

    Paper: Sutskever et al., 2013, http://proceedings.mlr.press/v28/sutskever13.pdf

    Args:
        learning_rate: The step size, as a number or a schedule.
        momentum: The decay rate of ``trace``, in [0, 1], as a number or a schedule. ``None`` turns
            momentum off and stores no trace.
        nesterov: Whether to use Nesterov momentum, which subtracts
            ``learning_rate * (grad + momentum * trace)``.
        accumulator_dtype: The dtype in which to store ``trace``. It overrides ``state_dtype``.
        state_dtype: How to store ``trace``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        lr_in_trace: Whether to use Keras's form:
            ``trace = momentum * trace - learning_rate * grad``, then ``param += trace``. The two
            forms differ once the learning rate changes, and their traces are not interchangeable.
        dampening: As in PyTorch, only ``(1 - dampening) * grad`` is added to the trace after the
            first step. In [0, 1].
        decoupled_weight_decay: If given, each step also subtracts
            ``learning_rate * decoupled_weight_decay * param``, outside the momentum, as Keras and
            ``adamw`` do. A number or a schedule. ``update`` then needs ``params``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        Minimize a quadratic.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.sgd(0.1, momentum=0.9), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 1. -2.]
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
        return [*(reversed(steps) if self.lr_in_trace else steps), *decoupled_decay_stages(self)]


class noisy_sgd(Optimizer):
    """Gradient descent with Gaussian noise that fades during training.

    The noise can move the weights off saddle points and plateaus. At step ``t``, counted from 1:

        noise ~ Normal(mean=0, variance=eta / t**gamma)
        param -= learning_rate * (grad + noise)

    The state holds the PRNG key, so ``update`` needs none.

    Sparse gradients: the step is dense, unless it is inside ``lazy``. There, only the touched rows
    get noise.

    Paper: Neelakantan et al., 2015, https://arxiv.org/abs/1511.06807

    Args:
        learning_rate: The step size, as a number or a schedule.
        eta: The variance of the noise in the first step.
        gamma: The exponent with which the variance falls. 0 keeps it constant.
        key: An integer seed or a PRNG key. By default, the seed 0.
        state_dtype: Has no effect, since this optimizer keeps no arrays for the parameters.
        seed: Another name for ``key``. Give only one of the two.

    Examples:
        Start on a maximum, where the gradient is zero and ``sgd`` would stay. The noise sends the
        weight to a minimum at 1 or -1.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return (w**2 - 1) ** 2
        >>> tx, w = gradtx.noisy_sgd(0.05, key=0), jnp.zeros(())
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(100):
        ...     w, state, value = step(w, state)
        >>> print(f"{abs(w):.1f}")
        1.0
    """

    learning_rate: ScalarOrSchedule = rate()
    eta: Scalar = non_negative(default=0.01)
    gamma: Scalar = non_negative(default=0.55)
    key: SeedOrKey | None = checked(as_key, default=None)
    _: KW_ONLY
    seed: SeedOrKey | None = checked(as_key, default=None)

    stage_types = add_noise, scale_by_learning_rate


def decoupled_decay_stages(optimizer: Optimizer) -> list[Stage]:
    """Returns the stage for the optimizer's ``decoupled_weight_decay``, if that is set."""
    option = "decoupled_weight_decay"
    return stage_if(optimizer, option, decoupled_decay, weight_decay=option)
