"""Adam and its variants."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import ClassVar

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.spec.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
    slot_dtype,
)
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, StageTypes, stage, stage_if
from gradtx.transforms.adam import scale_by_adam, scale_by_rowwise_adam
from gradtx.transforms.adam_variants import (
    scale_by_adamax,
    scale_by_adan,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_radam,
    scale_by_yogi,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class adam(Optimizer):
    """Adam (Kingma and Ba, 2015): ``param -= lr * mu / (sqrt(nu) + eps)``, with both debiased.

    ``learning_rate`` is a number or a schedule. The other arguments are those of ``scale_by_adam``.

    >>> tx = adam(0.5)
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    -0.500
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False
    catch_up: bool = False

    stage_types: ClassVar[StageTypes] = scale_by_adam, scale_by_learning_rate


class adamw(adam):
    """Adam with decoupled weight decay, the usual choice for transformers.

    Adam divides a running mean of the gradient by the root of a running mean of its square. AdamW
    also shrinks the weights directly, so the decay does not pass through those means. At step
    ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        direction = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)
        param -= learning_rate * (direction + weight_decay * param)

    As in optax and PyTorch, the decay is multiplied by the learning rate. ``update`` needs
    ``params``.

    Sparse gradients: takes ``SparseRows``, and updates only those rows. Supports ``catch_up``.

    Paper: Loshchilov and Hutter, 2019, https://arxiv.org/abs/1711.05101

    Args:
        learning_rate: The step size, as a number or a schedule.
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        weight_decay: The strength of the decay, as a number or a schedule.
        mask: The parameters to decay: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        nesterov: Whether to use Nesterov momentum, as ``nadamw`` does.
        eps_hat: Whether to add ``eps`` before the bias correction, as TensorFlow and Keras do.
        catch_up: Whether a row that sparse gradients skipped makes up the momentum and the weight
            decay that it missed, so that training matches the dense run. Otherwise it is frozen.

    Examples:
        Minimize a quadratic. The decay holds the weights a little short of the target.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.adamw(0.1, weight_decay=0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> print(jnp.array_str(w, precision=2))
        [ 0.99 -1.93]
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adam, add_decayed_weights, scale_by_learning_rate


class rowwise_adam(adam):
    """``adam`` with one second moment for each row, of the mean of that row's squares.

    >>> tx = rowwise_adam(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    stage_types = scale_by_rowwise_adam, scale_by_learning_rate


class nadam(adam):
    """``adam`` with Nesterov's momentum (Dozat, 2016), and as in optax with no schedule for it.

    >>> tx = nadam(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.015
    """

    _: KW_ONLY
    nesterov: bool = True


class nadamw(adamw):
    """``adamw`` with Nesterov's momentum.

    >>> tx = nadamw(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.015
    """

    _: KW_ONLY
    nesterov: bool = True


class amsgrad(Optimizer):
    """AMSGrad (Reddi et al., 2018), whose ``nu`` never falls. See ``scale_by_amsgrad``.

    >>> tx = amsgrad(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    _: KW_ONLY
    catch_up: bool = False

    stage_types = scale_by_amsgrad, scale_by_learning_rate


class adamax(Optimizer):
    """Adam with the largest recent gradient as its scale. See ``scale_by_adamax``.

    >>> tx = adamax(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    _: KW_ONLY
    catch_up: bool = False

    stage_types: ClassVar[StageTypes] = scale_by_adamax, scale_by_learning_rate


class adamaxw(adamax):
    """``adamax`` with the weight decay of ``adamw``.

    >>> tx = adamaxw(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adamax, add_decayed_weights, scale_by_learning_rate


class adabelief(Optimizer):
    """AdaBelief (Zhuang et al., 2020), with the weight decay of ``adamw`` if one is given.

    See ``scale_by_belief``.

    >>> tx = adabelief(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.011
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-16)
    eps_root: Scalar = non_negative(default=1e-16)
    weight_decay: ScalarOrSchedule | None = rate(default=None)
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    nesterov: bool = False
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        decay = stage_if(self, "weight_decay", add_decayed_weights, mask="weight_decay_mask")
        return [stage(self, scale_by_belief), *decay, stage(self, scale_by_learning_rate)]


class radam(Optimizer):
    """Rectified Adam (Liu et al., 2020), which warms itself up. See ``scale_by_radam``.

    >>> tx = radam(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.020
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    threshold: Scalar = hyperparameter(5.0, at_least=4)
    _: KW_ONLY
    nesterov: bool = False

    stage_types = scale_by_radam, scale_by_learning_rate


class yogi(Optimizer):
    """Yogi (Zaheer et al., 2018), whose ``nu`` changes by addition. See ``scale_by_yogi``.

    >>> tx = yogi(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-3)

    stage_types = scale_by_yogi, scale_by_learning_rate


class adan(Optimizer):
    """Adan (Xie et al., 2022), with the weight decay of ``adamw``. See ``scale_by_adan``.

    >>> tx = adan(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.98)
    b2: Scalar = decay_rate(default=0.92)
    b3: Scalar = decay_rate(default=0.99)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)

    stage_types = scale_by_adan, add_decayed_weights, scale_by_learning_rate
