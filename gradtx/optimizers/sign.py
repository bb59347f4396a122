"""Optimizers that follow the gradient's sign."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.spec.fields import (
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
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.momentum import ema
from gradtx.transforms.scale import scale, scale_by_learning_rate
from gradtx.transforms.sign import scale_by_lion, scale_by_rprop, scale_by_sign


class sign_sgd(Optimizer):
    """``param -= lr * sign(grad)`` (Bernstein et al., 2018).

    >>> tx = sign_sgd(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()

    stage_types = scale_by_sign, scale_by_learning_rate


class signum(Optimizer):
    """Signum (Bernstein et al., 2018): ``sign_sgd`` on a running mean with the decay ``beta``.

    >>> tx = signum(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    beta: Scalar = decay_rate(default=0.9)
    accumulator_dtype: DType | None = slot_dtype(default=None)

    def _stages(self) -> Sequence[Stage]:
        mean = stage(self, ema, {"debias": False}, decay="beta")
        return [mean, stage(self, scale_by_sign), stage(self, scale_by_learning_rate)]


class lion(Optimizer):
    """Lion (Chen et al., 2023), with the weight decay of ``adamw``. See ``scale_by_lion``.

    >>> tx = lion(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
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
    """Rprop (Riedmiller and Braun, 1993), for full batches. See ``scale_by_rprop``.

    As in optax, each step is applied one call late. That can drive the parameters away from a
    minimum that they have reached. The paper's algorithm, which stays there, is
    ``chain(scale_by_rprop(learning_rate, lags=False), scale(-1))``.

    >>> tx = rprop(0.01)
    >>> _, state = tx.update(2.0, tx.init(1.0))
    >>> print(f"{tx.update(2.0, state)[0]:.3f}")
    -0.010
    """

    learning_rate: Scalar = starting_value()
    eta_minus: Scalar = momentum_rate(default=0.5)
    eta_plus: Scalar = hyperparameter(1.2, at_least=1)
    min_step_size: Scalar = non_negative(default=1e-6)
    max_step_size: Scalar = limit(default=50.0)

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, scale_by_rprop), stage(self, scale, {"step_size": -1.0})]
