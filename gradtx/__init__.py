"""Composable optimizers for JAX whose embedding updates cost only the rows touched."""

from gradtx.combinators.accumulate import MultiSteps, MultiStepsState
from gradtx.combinators.chain import chain
from gradtx.combinators.partition import partition
from gradtx.core.apply import apply_updates
from gradtx.core.engine import Step
from gradtx.core.fields import hyperparameter
from gradtx.core.rule import Rule
from gradtx.core.slots import Slot
from gradtx.core.transformation import GradientTransformation
from gradtx.optimizers.adam import adam, adamw, rowwise_adam
from gradtx.optimizers.rms import adagrad, rmsprop, rowwise_adagrad
from gradtx.optimizers.sgd import sgd
from gradtx.schedules import inverse_time_schedule
from gradtx.sparse.autodiff import explain_sparsity, grad, value_and_grad
from gradtx.sparse.rows import SparseRows
from gradtx.state.flush import averaged_params, flush
from gradtx.training import train_step
from gradtx.transforms.adam import scale_by_adam, scale_by_rowwise_adam
from gradtx.transforms.average import moving_average, params_ema
from gradtx.transforms.clip import cap_row_norms, clip, clip_by_global_norm
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.densify import densify
from gradtx.transforms.momentum import ema, trace
from gradtx.transforms.proximal import ftrl
from gradtx.transforms.rms import scale_by_rms, scale_by_rowwise_rss, scale_by_rss, scale_by_stddev
from gradtx.transforms.scale import identity, scale, scale_by_learning_rate, scale_by_schedule

__all__ = [
    "GradientTransformation",
    "MultiSteps",
    "MultiStepsState",
    "Rule",
    "Slot",
    "SparseRows",
    "Step",
    "adagrad",
    "adam",
    "adamw",
    "add_decayed_weights",
    "apply_updates",
    "averaged_params",
    "cap_row_norms",
    "chain",
    "clip",
    "clip_by_global_norm",
    "densify",
    "ema",
    "explain_sparsity",
    "flush",
    "ftrl",
    "grad",
    "hyperparameter",
    "identity",
    "inverse_time_schedule",
    "moving_average",
    "params_ema",
    "partition",
    "rmsprop",
    "rowwise_adagrad",
    "rowwise_adam",
    "scale",
    "scale_by_adam",
    "scale_by_learning_rate",
    "scale_by_rms",
    "scale_by_rowwise_adam",
    "scale_by_rowwise_rss",
    "scale_by_rss",
    "scale_by_schedule",
    "scale_by_stddev",
    "sgd",
    "trace",
    "train_step",
    "value_and_grad",
]
