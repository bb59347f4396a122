"""Optimizers that size each leaf's step by a norm. They need ``params``, and dense gradients."""

from collections.abc import Sequence

from gradtx.aliases import Scalar, ScalarOrSchedule, Selector
from gradtx.core.spec.fields import decay_rate, momentum_rate, non_negative, rate, selector
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage
from gradtx.transforms.adam import scale_by_adam
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.layerwise import fromage_step, scale_by_novograd, scale_by_trust_ratio
from gradtx.transforms.momentum import trace
from gradtx.transforms.scale import scale_by_learning_rate


class lamb(Optimizer):
    """LAMB (You et al., 2020): the step of ``adamw``, with the norm ``lr * |param|`` in each leaf.

    ``mask`` selects the leaves to decay.

    >>> tx = lamb(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-6)
    eps_root: Scalar = non_negative(default=0.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mask: Selector = selector(default=None)

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, scale_by_adam),
            stage(self, add_decayed_weights),
            stage(self, scale_by_trust_ratio, {"eps": 0.0, "mask": None}),
            stage(self, scale_by_learning_rate),
        ]


class lars(Optimizer):
    """LARS (You et al., 2017): momentum on the decayed gradient, scaled by its trust ratio.

    The learning rate is inside the momentum. The two masks are selectors. See
    ``scale_by_trust_ratio`` and ``trace``.

    >>> tx = lars(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.001
    """

    learning_rate: ScalarOrSchedule = rate()
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=True)
    trust_coefficient: Scalar = non_negative(default=0.001)
    eps: Scalar = non_negative(default=0.0)
    trust_ratio_mask: Selector = selector(default=True)
    momentum: Scalar = momentum_rate(default=0.9)
    nesterov: bool = False

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, add_decayed_weights, mask="weight_decay_mask"),
            stage(self, scale_by_trust_ratio, mask="trust_ratio_mask"),
            stage(self, scale_by_learning_rate),
            stage(self, trace, decay="momentum"),
        ]


class novograd(Optimizer):
    """NovoGrad (Ginsburg et al., 2019), with one ``nu`` a leaf. See ``scale_by_novograd``.

    >>> tx = novograd(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.25)
    eps: Scalar = non_negative(default=1e-6)
    eps_root: Scalar = non_negative(default=0.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)

    stage_types = scale_by_novograd, scale_by_learning_rate


class fromage(Optimizer):
    """Fromage (Bernstein et al., 2020): each leaf moves by a share of its own norm.

    ``param = (param - lr * grad * |param| / |grad|) / sqrt(1 + lr**2)``. Each norm is taken to be
    at least ``min_norm``.

    >>> tx = fromage(0.01)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    min_norm: Scalar = non_negative(default=1e-6)

    stage_types = scale_by_trust_ratio, fromage_step
