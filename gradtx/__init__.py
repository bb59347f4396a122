"""Composable optimizers for JAX whose embedding updates cost only the rows touched."""

import importlib
from typing import TYPE_CHECKING

from gradtx import schedules, transforms
from gradtx.base.aliases import OptState, Params, ScalarOrSchedule, Schedule, Updates
from gradtx.combinators.accumulate import MultiSteps, MultiStepsState, ShouldSkipUpdateFunction
from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.conditional import (
    ConditionallyMaskState,
    ConditionallyTransformState,
    ConditionFn,
    conditionally_mask,
    conditionally_transform,
)
from gradtx.combinators.guard import (
    ApplyIfFiniteState,
    apply_if_finite,
    skip_large_updates,
    skip_not_finite,
)
from gradtx.combinators.inject import InjectHyperparamsState, inject_hyperparams
from gradtx.combinators.lazy import lazy
from gradtx.combinators.lookahead import lookahead
from gradtx.combinators.mask import masked, selective_transform
from gradtx.combinators.partition import partition
from gradtx.combinators.precision import dynamic_loss_scale, master_weights, scale_loss
from gradtx.core.apply_updates import apply_updates
from gradtx.core.foreign import stateless, stateless_with_tree_map, with_extra_args_support
from gradtx.core.min_rank import min_rank
from gradtx.core.rule import LeafRule, Rule
from gradtx.core.transformation import (
    ArrayTree,
    EmptyState,
    GradientTransformation,
    GradientTransformationExtraArgs,
    MaskOrFn,
    TransformInitFn,
    TransformUpdateExtraArgsFn,
    TransformUpdateFn,
    init_empty_state,
)
from gradtx.engine.slow_weights import LookaheadParams
from gradtx.interop.masked_node import MaskedNode
from gradtx.interop.optax_names import other_names as _other_names
from gradtx.line_search.stages import (
    ZoomLinesearchInfo,
    scale_by_backtracking_linesearch,
    scale_by_zoom_linesearch,
    value_and_grad_from_state,
)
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
from gradtx.optimizers.adaptive_step import lbfgs, polyak_sgd
from gradtx.optimizers.layerwise import fromage, lamb, lars, novograd
from gradtx.optimizers.rms import adadelta, adafactor, adagrad, rmsprop, rowwise_adagrad, sm3
from gradtx.optimizers.sgd import noisy_sgd, sgd
from gradtx.optimizers.sign import lion, rprop, sign_sgd, signum
from gradtx.rule.fields import hyperparameter
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Slot
from gradtx.rule.step import Step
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
from gradtx.sparse.collective import all_reduce
from gradtx.sparse.lookup import lookup
from gradtx.sparse.rows import SparseRows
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
from gradtx.transforms.clipping import (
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
from gradtx.transforms.elementary import (
    centralize,
    freeze,
    keep_params_nonnegative,
    set_to_zero,
    zero_nans,
)
from gradtx.transforms.factored import scale_by_factored_rms
from gradtx.transforms.global_scale import normalize_by_update_norm, scale_by_polyak
from gradtx.transforms.layerwise import (
    scale_by_novograd,
    scale_by_param_block_norm,
    scale_by_param_block_rms,
    scale_by_trust_ratio,
)
from gradtx.transforms.lbfgs import scale_by_lbfgs
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.noise import add_noise
from gradtx.transforms.per_example import per_example_global_norm_clip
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
from gradtx.transforms.sm3 import scale_by_sm3
from gradtx.transforms.tracking import incremental_update, moving_average, periodic_update

__version__ = "0.1.0"

# optax's other names for them.
multi_transform = partition
inject_stateful_hyperparams = inject_hyperparams
InjectStatefulHyperparamsState = InjectHyperparamsState

__all__ = [
    "ApplyIfFiniteState",
    "ArrayTree",
    "ConditionFn",
    "ConditionallyMaskState",
    "ConditionallyTransformState",
    "EmptyState",
    "GradientTransformation",
    "GradientTransformationExtraArgs",
    "Idle",
    "InjectHyperparamsState",
    "InjectStatefulHyperparamsState",
    "LeafRule",
    "LookaheadParams",
    "MaskOrFn",
    "MaskedNode",
    "MultiSteps",
    "MultiStepsState",
    "OptState",
    "Params",
    "Rule",
    "ScalarOrSchedule",
    "Schedule",
    "ShouldSkipUpdateFunction",
    "Slot",
    "SparseRows",
    "Step",
    "TrainState",
    "TransformInitFn",
    "TransformUpdateExtraArgsFn",
    "TransformUpdateFn",
    "Updates",
    "ZoomLinesearchInfo",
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
    "as_optax",
    "averaged_params",
    "bias_correction",
    "cap_row_norms",
    "centralize",
    "chain",
    "clip",
    "clip_by_block_norm",
    "clip_by_block_rms",
    "clip_by_global_norm",
    "conditionally_mask",
    "conditionally_transform",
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
    "from_torch",
    "fromage",
    "ftrl",
    "global_norm",
    "grad",
    "hyperparameter",
    "hyperparams",
    "identity",
    "incremental_update",
    "init_empty_state",
    "inject_hyperparams",
    "inject_stateful_hyperparams",
    "inverse_time_schedule",
    "join_schedules",
    "keep_params_nonnegative",
    "lamb",
    "lars",
    "lazy",
    "lbfgs",
    "linear_onecycle_schedule",
    "linear_schedule",
    "lion",
    "load_config",
    "lookahead",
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
    "noisy_sgd",
    "normalize_by_update_norm",
    "novograd",
    "params_ema",
    "partition",
    "per_example_global_norm_clip",
    "periodic_update",
    "piecewise_constant_schedule",
    "piecewise_interpolate_schedule",
    "plot_schedule",
    "polyak_sgd",
    "polynomial_schedule",
    "radam",
    "register",
    "reset",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "rprop",
    "safe_increment",
    "safe_int32_increment",
    "scale",
    "scale_by_adadelta",
    "scale_by_adam",
    "scale_by_adamax",
    "scale_by_adan",
    "scale_by_amsgrad",
    "scale_by_backtracking_linesearch",
    "scale_by_belief",
    "scale_by_factored_rms",
    "scale_by_group",
    "scale_by_inverse_time",
    "scale_by_lbfgs",
    "scale_by_learning_rate",
    "scale_by_lion",
    "scale_by_nadam",
    "scale_by_novograd",
    "scale_by_param_block_norm",
    "scale_by_param_block_rms",
    "scale_by_polyak",
    "scale_by_radam",
    "scale_by_rms",
    "scale_by_rowwise_adam",
    "scale_by_rowwise_rss",
    "scale_by_rprop",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_sign",
    "scale_by_sm3",
    "scale_by_stddev",
    "scale_by_trust_ratio",
    "scale_by_yogi",
    "scale_by_zoom_linesearch",
    "scale_loss",
    "schedules",
    "selective_transform",
    "set_hyperparams",
    "set_to_zero",
    "sgd",
    "sgdr_schedule",
    "sign_sgd",
    "signum",
    "skip_large_updates",
    "skip_not_finite",
    "sm3",
    "state_shardings",
    "stateless",
    "stateless_with_tree_map",
    "summary",
    "to_config",
    "trace",
    "train_step",
    "transforms",
    "tree",
    "tree_map_params",
    "tree_utils",
    "up_to_date",
    "update_infinity_moment",
    "update_moment",
    "update_moment_per_elem_norm",
    "value_and_grad",
    "value_and_grad_from_state",
    "warmup_constant_schedule",
    "warmup_cosine_decay_schedule",
    "warmup_exponential_decay_schedule",
    "warmup_stable_decay_schedule",
    "with_extra_args_support",
    "yogi",
    "zero_nans",
]

# These are imported on first use, so that a program pays only for what it needs.
if TYPE_CHECKING:
    from gradtx import contrib, nnx, tree, tree_utils  # noqa: F401
    from gradtx.config.registry import register
    from gradtx.core.apply_gradients import apply_gradients
    from gradtx.interop.importers.api import from_config, load_config, to_config
    from gradtx.interop.importers.torch_run.api import from_torch
    from gradtx.interop.optax.as_optax import as_optax
    from gradtx.sparse.autodiff import explain_sparsity, grad, value_and_grad
    from gradtx.state.flush import averaged_params, flush, up_to_date
    from gradtx.state.hyperparams import hyperparams, set_hyperparams
    from gradtx.state.metrics import metrics
    from gradtx.state.migrate import migrate
    from gradtx.state.reset import reset
    from gradtx.state.shardings import state_shardings
    from gradtx.state.summary import summary
    from gradtx.train_state.state import TrainState
    from gradtx.training.api import train_step
    from gradtx.training.copies import explain_copies
    from gradtx.tree_utils.map_params import tree_map_params
    from gradtx.tree_utils.moments import (
        bias_correction,
        safe_increment,
        safe_int32_increment,
        update_infinity_moment,
        update_moment,
        update_moment_per_elem_norm,
    )
else:
    _LATER = {
        "config.registry": "register",
        "core.apply_gradients": "apply_gradients",
        "interop.importers.api": "from_config load_config to_config",
        "interop.importers.torch_run.api": "from_torch",
        "interop.optax.as_optax": "as_optax",
        "sparse.autodiff": "explain_sparsity grad value_and_grad",
        "state.flush": "averaged_params flush up_to_date",
        "state.hyperparams": "hyperparams set_hyperparams",
        "state.metrics": "metrics",
        "state.migrate": "migrate",
        "state.reset": "reset",
        "state.shardings": "state_shardings",
        "state.summary": "summary",
        "train_state.state": "TrainState",
        "training.api": "train_step",
        "training.copies": "explain_copies",
        "tree_utils.map_params": "tree_map_params",
        "tree_utils.moments": "bias_correction safe_increment safe_int32_increment "
        "update_infinity_moment update_moment update_moment_per_elem_norm",
    }
    _missing = _other_names(
        __name__, __all__, {"gradtx.contrib": ("differentially_private_aggregate", "dpsgd")}
    )

    def __getattr__(name: str) -> object:
        if name in ("contrib", "nnx", "optax", "tree", "tree_utils"):
            return importlib.import_module(f"gradtx.{name}")
        for module in (x for x, names in _LATER.items() if name in names.split()):
            globals()[name] = getattr(importlib.import_module(f"gradtx.{module}"), name)
            return globals()[name]
        return _missing(name)

    def __dir__() -> list[str]:
        return sorted({*globals(), *__all__})
