"""Adam and its variants."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any, ClassVar

from gradtx.core.spec.fields import (
    Scalar,
    ScalarOrSchedule,
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
    slot_dtype,
)
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.selectors import Selector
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
    mu_dtype: Any = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False
    catch_up: bool = False

    kinds: ClassVar[Any] = scale_by_adam, scale_by_learning_rate


class adamw(adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It needs ``params``.

    As in optax and PyTorch, and unlike the paper, the decay is multiplied by the learning rate:
    ``param -= lr * (direction + weight_decay * param)``.

    Args:
        weight_decay: A number or a schedule.
        mask: A selector of the leaves to decay. By default all. The rest is as in ``adam``.

    >>> tx = adamw(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    kinds = scale_by_adam, add_decayed_weights, scale_by_learning_rate


class rowwise_adam(adam):
    """``adam`` with one second moment for each row, of the mean of that row's squares.

    >>> tx = rowwise_adam(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    kinds = scale_by_rowwise_adam, scale_by_learning_rate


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
    mu_dtype: Any = slot_dtype(default=None)
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    _: KW_ONLY
    catch_up: bool = False

    kinds = scale_by_amsgrad, scale_by_learning_rate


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

    kinds: ClassVar[Any] = scale_by_adamax, scale_by_learning_rate


class adamaxw(adamax):
    """``adamax`` with the weight decay of ``adamw``.

    >>> tx = adamaxw(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    kinds = scale_by_adamax, add_decayed_weights, scale_by_learning_rate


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

    kinds = scale_by_radam, scale_by_learning_rate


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

    kinds = scale_by_yogi, scale_by_learning_rate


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

    kinds = scale_by_adan, add_decayed_weights, scale_by_learning_rate
