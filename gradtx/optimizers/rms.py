"""RMSProp and Adagrad."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

from gradtx.core.fields import (
    Scalar,
    ScalarOrSchedule,
    decay_rate,
    momentum_rate,
    non_negative,
    rate,
    starting_value,
)
from gradtx.core.transformation import Stage
from gradtx.optimizers.recipe import Recipe
from gradtx.transforms.momentum import trace
from gradtx.transforms.rms import scale_by_rms, scale_by_rowwise_rss, scale_by_rss, scale_by_stddev
from gradtx.transforms.scale import scale_by_learning_rate


class rmsprop(Recipe):
    """RMSProp (Tieleman and Hinton, 2012), with the learning rate inside the momentum.

    ``nu = decay * nu + (1 - decay) * grad**2``, ``a = momentum * a + lr * grad / sqrt(nu + eps)``,
    then ``param -= a``.

    Args:
        learning_rate: A number or a schedule.
        centered: Whether to divide by the standard deviation: see ``scale_by_stddev``.
        momentum: In [0, 1], or ``None`` to keep no trace.
        nesterov: See ``trace``. The other arguments are those of ``scale_by_rms``.

    >>> tx = rmsprop(0.5, decay=0.75, eps=0.0)
    >>> print(tx.update(2.0, tx.init(1.0))[0])
    -1.0
    """

    learning_rate: ScalarOrSchedule = rate()
    decay: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)
    initial_scale: Scalar = starting_value(default=0.0)
    eps_in_sqrt: bool = True
    centered: bool = False
    momentum: Scalar | None = momentum_rate(default=None)
    nesterov: bool = False
    bias_correction: bool = False
    _: KW_ONLY
    catch_up: bool = False

    def stages(self) -> Sequence[Stage]:
        scaling = self.stage(scale_by_stddev if self.centered else scale_by_rms)
        momentum = [] if self.momentum is None else [self.stage(trace, decay=self.momentum)]
        return [scaling, self.stage(scale_by_learning_rate), *momentum]


class adagrad(Recipe):
    """Adagrad (Duchi et al., 2011): ``s += grad**2``, then ``param -= lr * grad / sqrt(s + eps)``.

    It leaves rows with no gradient alone, so it has nothing to catch up.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: What ``s`` starts from.
        eps: Keeps the denominator from zero.
    """

    learning_rate: ScalarOrSchedule = rate()
    initial_accumulator_value: Scalar = starting_value(default=0.1)
    eps: Scalar = non_negative(default=1e-7)

    def stages(self) -> Sequence[Stage]:
        return [self.stage(scale_by_rss), self.stage(scale_by_learning_rate)]


class rowwise_adagrad(adagrad):
    """``adagrad`` with one number of state for each row: ``s += mean(grad**2)`` over the row."""

    def stages(self) -> Sequence[Stage]:
        return [self.stage(scale_by_rowwise_rss), self.stage(scale_by_learning_rate)]
