"""Hyperparameters that must not change while rows have yet to catch up, such as Adam's ``eps``."""

import warnings
from typing import Any

import jax.numpy as jnp

from gradtx.combinators.inject import Injected
from gradtx.core.spec.slots import LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import nested
from gradtx.core.tree.clock import LAST_FLUSH, Clock
from gradtx.sparse.indexing import is_known
from gradtx.state.knobs import Knob


def warn_if_rows_lag(tx: Transform, state: Any, knob: Knob) -> None:
    """For a hyperparameter that is about to be set."""
    for part in pipeline_of(tx).parts():
        if isinstance(part.stage, Clock) and _is_unrecorded(knob, part.stage, part.keys):
            own = nested.get(state, part.keys)
            lags = jnp.any(jnp.asarray(own[LEAF_COUNTS]) != own[LAST_FLUSH])
            if is_known(lags) and lags:
                warnings.warn(
                    f"set_hyperparams: rows that have yet to catch up would get the new "
                    f"{knob.name} for the steps that they have already missed.\n"
                    "  Call params, state = gradtx.flush(tx, params, state) first.",
                    stacklevel=3,
                )


def _is_unrecorded(knob: Knob, clock: Clock, at: nested.Keys) -> bool:
    for site in knob.sites:
        for key in clock.rules:
            place = *at[:-1], key
            is_inside = isinstance(site.stage, Injected) and place[: len(site.keys)] == site.keys
            if (is_inside or place == site.keys) and site.field in clock.unrecorded(key):
                return True
    return False
