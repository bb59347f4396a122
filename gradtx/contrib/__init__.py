"""Optimizers that optax keeps in ``optax.contrib``, and SOAP and Shampoo.

This module is as stable as the rest of gradtx.
"""

from typing import TYPE_CHECKING

from gradtx.contrib._ademamix import ademamix, scale_by_ademamix
from gradtx.contrib._muon import MuonDimensionNumbers, muon, scale_by_muon
from gradtx.contrib._plateau import reduce_on_plateau
from gradtx.contrib._privacy import differentially_private_aggregate, dpsgd
from gradtx.contrib._prodigy import prodigy
from gradtx.contrib._sam import normalize, sam
from gradtx.contrib._schedule_free import (
    schedule_free,
    schedule_free_adamw,
    schedule_free_eval_params,
    schedule_free_sgd,
)
from gradtx.contrib._shampoo import shampoo, soap
from gradtx.interop.optax_names import other_names as _other_names

__all__ = [
    "MuonDimensionNumbers",
    "ademamix",
    "differentially_private_aggregate",
    "dpsgd",
    "muon",
    "normalize",
    "prodigy",
    "reduce_on_plateau",
    "sam",
    "scale_by_ademamix",
    "scale_by_muon",
    "schedule_free",
    "schedule_free_adamw",
    "schedule_free_eval_params",
    "schedule_free_sgd",
    "shampoo",
    "soap",
]

if not TYPE_CHECKING:
    __getattr__ = _other_names(__name__, __all__)
