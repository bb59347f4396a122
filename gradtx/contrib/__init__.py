"""What optax keeps under the same name. Here it is as stable as the rest."""

from typing import TYPE_CHECKING

from gradtx.absent import explain_absence
from gradtx.contrib._muon import MuonDimensionNumbers, muon, scale_by_muon
from gradtx.contrib._plateau import reduce_on_plateau
from gradtx.contrib._prodigy import prodigy
from gradtx.contrib._schedule_free import schedule_free_adamw, schedule_free_eval_params

__all__ = [
    "MuonDimensionNumbers",
    "muon",
    "prodigy",
    "reduce_on_plateau",
    "scale_by_muon",
    "schedule_free_adamw",
    "schedule_free_eval_params",
]

if not TYPE_CHECKING:
    __getattr__ = explain_absence(__name__, __all__)
