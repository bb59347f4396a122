"""Adam and its variants."""

from collections.abc import Sequence
from dataclasses import KW_ONLY
from typing import Any

from gradtx.core.fields import (
    Scalar,
    ScalarOrSchedule,
    decay_rate,
    non_negative,
    rate,
    selector,
    slot_dtype,
)
from gradtx.core.transformation import Stage
from gradtx.optimizers.recipe import Recipe
from gradtx.selectors import Selector
from gradtx.transforms.adam import scale_by_adam, scale_by_rowwise_adam
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class adam(Recipe):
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

    def stages(self) -> Sequence[Stage]:
        return [self.stage(scale_by_adam), self.stage(scale_by_learning_rate)]


class adamw(adam):
    """Adam with decoupled weight decay (Loshchilov and Hutter, 2019). It needs ``params``.

    As in optax and PyTorch, and unlike the paper, the decay is multiplied by the learning rate:
    ``param -= lr * (direction + weight_decay * param)``.

    Args:
        weight_decay: A number or a schedule.
        mask: A selector of the leaves to decay. By default all. The rest is as in ``adam``.
    """

    weight_decay: ScalarOrSchedule = rate(default=1e-4)
    mask: Selector = selector(default=None)

    def stages(self) -> Sequence[Stage]:
        kinds = scale_by_adam, add_decayed_weights, scale_by_learning_rate
        return [self.stage(kind) for kind in kinds]


class rowwise_adam(adam):
    """``adam`` with one second moment for each row, of the mean of that row's squares."""

    def stages(self) -> Sequence[Stage]:
        return [self.stage(scale_by_rowwise_adam), self.stage(scale_by_learning_rate)]
