"""Composable optimizers for JAX whose embedding updates cost only the rows touched."""

import importlib
from typing import TYPE_CHECKING

from gradtx import contrib, schedules
from gradtx.absent import explain_absence as _explain_absence
from gradtx.combinators.accumulate import MultiSteps, MultiStepsState
from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.guard import (
    ApplyIfFiniteState,
    apply_if_finite,
    skip_large_updates,
    skip_not_finite,
)
from gradtx.combinators.inject import InjectHyperparamsState, inject_hyperparams
from gradtx.combinators.mask import masked, selective_transform
from gradtx.combinators.partition import partition
from gradtx.combinators.precision import dynamic_loss_scale, master_weights, scale_loss
from gradtx.config.api import from_config, load_config, to_config
from gradtx.config.registry import register
from gradtx.copies import explain_copies
from gradtx.core.apply_gradients import apply_gradients
from gradtx.core.foreign import stateless
from gradtx.core.min_rank import min_rank
from gradtx.core.rule import LeafRule, Rule
from gradtx.core.spec.fields import ScalarOrSchedule, Schedule, hyperparameter
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Slot
from gradtx.core.spec.step import Step
from gradtx.core.transformation import (
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    OptState,
    Params,
    Updates,
)
from gradtx.core.tree.apply import apply_updates
from gradtx.optimizers.adam import (
    adabelief,
    adam,
    adamax,
    adamaxw,
    adamw,
    adan,
    amsgrad,
    nadam,
    nadamw,
    radam,
    rowwise_adam,
    yogi,
)
from gradtx.optimizers.layerwise import lamb, lars, novograd
from gradtx.optimizers.rms import adadelta, adafactor, adagrad, rmsprop, rowwise_adagrad
from gradtx.optimizers.sgd import sgd
from gradtx.optimizers.sign import lion, rprop, sign_sgd
from gradtx.schedules import (
    constant_schedule,
    cosine_decay_schedule,
    cosine_onecycle_schedule,
    exponential_decay,
    inverse_time_schedule,
    join_schedules,
    linear_onecycle_schedule,
    linear_schedule,
    piecewise_constant_schedule,
    piecewise_interpolate_schedule,
    polynomial_schedule,
    sgdr_schedule,
    warmup_constant_schedule,
    warmup_cosine_decay_schedule,
    warmup_exponential_decay_schedule,
    warmup_stable_decay_schedule,
)
from gradtx.schedules.plot import plot_schedule
from gradtx.sparse.autodiff import explain_sparsity, grad, value_and_grad
from gradtx.sparse.collective import all_reduce
from gradtx.sparse.lookup import lookup
from gradtx.sparse.rows import SparseRows
from gradtx.state.flush import averaged_params, flush
from gradtx.state.hyperparams import hyperparams, set_hyperparams
from gradtx.state.metrics import metrics
from gradtx.state.migrate import migrate
from gradtx.state.reset import reset
from gradtx.state.shardings import state_shardings
from gradtx.state.summary import summary
from gradtx.state.up_to_date import up_to_date
from gradtx.training.api import train_step
from gradtx.transforms.adam import scale_by_adam, scale_by_rowwise_adam
from gradtx.transforms.adam_variants import (
    scale_by_adamax,
    scale_by_adan,
    scale_by_amsgrad,
    scale_by_belief,
    scale_by_nadam,
    scale_by_radam,
    scale_by_yogi,
)
from gradtx.transforms.average import params_ema
from gradtx.transforms.clip import (
    adaptive_grad_clip,
    cap_row_norms,
    clip,
    clip_by_block_norm,
    clip_by_block_rms,
    clip_by_global_norm,
    global_norm,
)
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.densify import densify
from gradtx.transforms.elementary import add_noise, centralize, freeze, set_to_zero, zero_nans
from gradtx.transforms.factored import scale_by_factored_rms
from gradtx.transforms.layerwise import (
    scale_by_novograd,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.proximal import ftrl
from gradtx.transforms.rms import (
    scale_by_adadelta,
    scale_by_rms,
    scale_by_rowwise_rss,
    scale_by_rss,
    scale_by_stddev,
)
from gradtx.transforms.scale import (
    identity,
    scale,
    scale_by_group,
    scale_by_inverse_time,
    scale_by_learning_rate,
    scale_by_schedule,
)
from gradtx.transforms.sign import scale_by_lion, scale_by_rprop, scale_by_sign
from gradtx.transforms.tracking import incremental_update, moving_average, periodic_update

multi_transform = partition

__all__ = [
    "ApplyIfFiniteState",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Idle",
    "InjectHyperparamsState",
    "LeafRule",
    "MultiSteps",
    "MultiStepsState",
    "OptState",
    "Params",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "Slot",
    "SparseRows",
    "Step",
    "Updates",
    "adabelief",
    "adadelta",
    "adafactor",
    "adagrad",
    "adam",
    "adamax",
    "adamaxw",
    "adamw",
    "adan",
    "adaptive_grad_clip",
    "add_decayed_weights",
    "add_noise",
    "all_reduce",
    "amsgrad",
    "apply_gradients",
    "apply_if_finite",
    "apply_updates",
    "averaged_params",
    "cap_row_norms",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_norm",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "constant_schedule",
    "contrib",
    "cosine_decay_schedule",
    "cosine_onecycle_schedule",
    "densify",
    "dynamic_loss_scale",
    "ema",
    "explain_copies",
    "explain_sparsity",
    "exponential_decay",
    "flush",
    "freeze",
    "from_config",
    "ftrl",
    "global_norm",
    "grad",
    "hyperparameter",
    "hyperparams",
    "identity",
    "incremental_update",
    "inject_hyperparams",
    "inverse_time_schedule",
    "join_schedules",
    "lamb",
    "lars",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_config",
    "lookup",
    "masked",
    "master_weights",
    "metrics",
    "migrate",
    "min_rank",
    "moving_average",
    "multi_transform",
    "nadam",
    "nadamw",
    "named_chain",
    "novograd",
    "params_ema",
    "partition",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "plot_schedule",
    "polynomial_schedule",
    "radam",
    "register",
    "reset",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "rprop",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_belief",
    "scale_by_factored_rms",
    "scale_by_group",
    "scale_by_inverse_time",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_nadam",
    "scale_by_novograd",
    "scale_by_param_block_rms",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rowwise_adam",
    "scale_by_rowwise_rss",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_loss",
    "schedules",
    "selective_transform",
    "set_hyperparams",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "sign_sgd",
    "skip_large_updates",
    "skip_not_finite",
    "state_shardings",
    "stateless",
    "summary",
    "to_config",
    "trace",
    "train_step",
    "up_to_date",
    "value_and_grad",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "yogi",
    "zero_nans",
]

if TYPE_CHECKING:
    import gradtx.nnx as nnx  # noqa: F401
else:
    _missing = _explain_absence(__name__, __all__)

    def __getattr__(name: str) -> object:
        # That module imports Flax, so it waits until it is used.
        return importlib.import_module("gradtx.nnx") if name == "nnx" else _missing(name)
