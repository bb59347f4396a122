"""RMSProp, Adagrad, Adadelta and Adafactor."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import jax.numpy as jnp

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.spec import fields
from gradtx.core.spec.fields import (
    checked,
    decay_rate,
    limit,
    momentum_rate,
    non_negative,
    rate,
    selector,
    starting_value,
    whole_number,
)
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import Optimizer, stage, stage_if
from gradtx.optimizers.sgd import decay_of
from gradtx.transforms.clipping import clip_by_block_rms
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.factored import scale_by_factored_rms
from gradtx.transforms.layerwise import scale_by_param_block_rms
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.rms import (
    scale_by_adadelta,
    scale_by_rms,
    scale_by_rowwise_rss,
    scale_by_rss,
    scale_by_stddev,
)
from gradtx.transforms.scale import scale, scale_by_learning_rate
from gradtx.transforms.sm3 import scale_by_sm3


class rmsprop(Optimizer):
    """RMSProp (Tieleman and Hinton, 2012), with the learning rate inside the momentum.

    ``nu = decay * nu + (1 - decay) * grad**2``, ``a = momentum * a + lr * grad / sqrt(nu + eps)``,
    then ``param -= a``.

    Args:
        learning_rate: A number or a schedule.
        centered: Whether to divide by the standard deviation: see ``scale_by_stddev``.
        momentum: In [0, 1], or ``None`` to keep no trace.
        nesterov: See ``trace``.
        decoupled_weight_decay: See ``sgd``. The other arguments are those of ``scale_by_rms``.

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
    decoupled_weight_decay: ScalarOrSchedule | None = rate(default=None)
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        scaling = stage(self, scale_by_stddev if self.centered else scale_by_rms)
        momentum = stage_if(self, "momentum", trace, decay="momentum")
        return [scaling, stage(self, scale_by_learning_rate), *momentum, *decay_of(self)]


class adagrad(Optimizer):
    """Adagrad (Duchi et al., 2011): ``s += grad**2``, then ``param -= lr * grad / sqrt(s + eps)``.

    It leaves rows with no gradient alone, so it has nothing to catch up.

    Args:
        learning_rate: A number or a schedule.
        initial_accumulator_value: What ``s`` starts from.
        eps: Keeps the denominator from zero.

    >>> tx = adagrad(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.099
    """

    learning_rate: ScalarOrSchedule = rate()
    initial_accumulator_value: Scalar = starting_value(default=0.1)
    eps: Scalar = non_negative(default=1e-7)

    stage_types = scale_by_rss, scale_by_learning_rate


class rowwise_adagrad(adagrad):
    """``adagrad`` with one number of state for each row: ``s += mean(grad**2)`` over the row.

    >>> tx = rowwise_adagrad(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.099
    """

    stage_types = scale_by_rowwise_rss, scale_by_learning_rate


class adadelta(Optimizer):
    """Adadelta (Zeiler, 2012). See ``scale_by_adadelta``. It needs ``params``.

    As in optax, the weight decay is added to the gradient first, and with no learning rate the
    result is a direction to subtract, not an update. It can ``catch_up`` only with no weight decay.

    >>> tx = adadelta(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.003
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    rho: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-6)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_decay_mask: Selector = selector(default=None)
    _: KW_ONLY
    catch_up: bool = False

    def _stages(self) -> Sequence[Stage]:
        steps = [stage(self, scale_by_adadelta), stage(self, scale_by_learning_rate)]
        if self.catch_up and isinstance(self.weight_decay, float) and self.weight_decay == 0:
            return steps
        return [stage(self, add_decayed_weights, mask="weight_decay_mask"), *steps]


class adafactor(Optimizer):
    """Adafactor (Shazeer and Stern, 2018), whose state for a matrix is a row and a column.

    Args:
        learning_rate: A number, a schedule, or ``None`` for 1.
        decay_offset: The ``step_offset`` of ``scale_by_factored_rms``, which also explains
            ``min_dim_size_to_factor``, ``decay_rate``, ``eps`` and ``factored``.
        multiply_by_parameter_scale: Whether steps are relative to the size of the weights.
        clipping_threshold: The bound of ``clip_by_block_rms``, or ``None``.
        momentum: The decay of a running mean of the steps, or ``None``.
        dtype_momentum: How that mean is stored.
        weight_decay_rate: As in optax, it is not multiplied by the learning rate.
        weight_decay_mask: A selector of the leaves to decay. By default all.

    >>> tx = adafactor(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.100
    """

    learning_rate: ScalarOrSchedule | None = rate(default=None)
    min_dim_size_to_factor: int = whole_number(at_least=0, default=128)
    decay_rate: Scalar = non_negative(default=0.8)
    decay_offset: int = whole_number(at_least=0, default=0)
    multiply_by_parameter_scale: bool = True
    clipping_threshold: Scalar | None = checked(
        fields.optional(fields.check_of(limit())), default=1.0, numeric=True
    )
    momentum: Scalar | None = fields.decay_rate(default=None)
    dtype_momentum: DType | None = checked(fields.as_narrower_dtype, default=jnp.float32)
    weight_decay_rate: ScalarOrSchedule | None = rate(default=None)
    eps: Scalar = non_negative(default=1e-30)
    factored: bool = True
    weight_decay_mask: Selector = selector(default=None)

    def _stages(self) -> Sequence[Stage]:
        relative = self.multiply_by_parameter_scale
        mean = {"decay": "momentum", "accumulator_dtype": "dtype_momentum"}
        decay = {"weight_decay": "weight_decay_rate", "mask": "weight_decay_mask"}
        return [
            stage(self, scale_by_factored_rms, step_offset="decay_offset", epsilon="eps"),
            *stage_if(
                self, "clipping_threshold", clip_by_block_rms, threshold="clipping_threshold"
            ),
            stage(self, scale_by_learning_rate, {"flip_sign": False}),
            *([stage(self, scale_by_param_block_rms)] if relative else []),
            *stage_if(self, "momentum", ema, {"debias": False}, **mean),
            *stage_if(self, "weight_decay_rate", add_decayed_weights, {}, **decay),
            stage(self, scale, {"step_size": -1.0}),
        ]


class sm3(Optimizer):
    """SM3 (Anil et al., 2019): Adagrad with memory for each axis alone. See ``scale_by_sm3``.

    >>> tx = sm3(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    -0.010
    """

    learning_rate: ScalarOrSchedule = rate()
    momentum: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)

    def _stages(self) -> Sequence[Stage]:
        return [stage(self, scale_by_sm3, b1="momentum"), stage(self, scale_by_learning_rate)]
