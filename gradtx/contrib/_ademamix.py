"""AdEMAMix: Adam with a second, much slower momentum."""

from typing import Any

from jax import Array

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.leaf.arithmetic import square
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    selector,
    slot_dtype,
)
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step
from gradtx.optimizers.recipe import Optimizer
from gradtx.transforms.adam import scaled
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.scale import scale_by_learning_rate


class scale_by_ademamix(Rule):
    """AdEMAMix's direction (Pagliardini et al., 2024): Adam's, with ``m1 + alpha * m2`` for ``mu``.

    Args:
        b1: The decay of ``m1``, the fast running mean of the gradient, which is bias-corrected.
        b2: The decay of the running mean of squares.
        b3: The decay of ``m2``, the slow mean, which is not corrected. A number or a schedule.
        alpha: The weight of ``m2``. A number or a schedule.
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: How the two means are stored. By default float32 or wider.

    >>> tx = scale_by_ademamix(b3=0.9)
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    1.600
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
        update = scaled(mean, nu, self.one_minus("b2", step.count), self.eps, self.eps_root)
        return update, {"m1": m1, "m2": m2, "nu": nu}


class ademamix(Optimizer):
    """AdEMAMix (Pagliardini et al., 2024), with the decay of ``adamw``. See ``scale_by_ademamix``.

    >>> tx = ademamix(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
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
