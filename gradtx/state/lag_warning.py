"""Warns when a new hyperparameter value would also apply to the steps that rows have missed.

The catch-up history records the effect of most hyperparameters at each step. A few, such as Adam's
``eps``, are unrecorded: a row reads their current value when it catches up.
"""

import warnings

import jax.numpy as jnp

from gradtx.aliases import OptState
from gradtx.combinators.inject import Injected
from gradtx.core.spec.slots import LEAF_COUNTS
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import nested
from gradtx.core.tree.clock import LAST_FLUSH, Clock
from gradtx.sparse.indexing import is_concrete
from gradtx.state.hyperparam_names import Hyperparam


def warn_if_rows_lag(tx: Transform, state: OptState, hyperparam: Hyperparam) -> None:
    """Warns if ``hyperparam``, which is about to be set, is unrecorded and rows may be lagging."""
    for part in pipeline_of(tx).parts():
        if isinstance(part.stage, Clock) and _is_unrecorded(hyperparam, part.stage, part.keys):
            clock_state = nested.get(state, part.keys)
            lags = jnp.any(jnp.asarray(clock_state[LEAF_COUNTS]) != clock_state[LAST_FLUSH])
            if is_concrete(lags) and lags:
                warnings.warn(
                    f"set_hyperparams: rows that have yet to catch up would get the new "
                    f"{hyperparam.name} for the steps that they have already missed.\n"
                    "  Call params, state = gradtx.flush(tx, params, state) first.",
                    stacklevel=3,
                )


def _is_unrecorded(hyperparam: Hyperparam, clock: Clock, at: nested.Keys) -> bool:
    for location in hyperparam.locations:
        for key in clock.rules:
            place = *at[:-1], key
            is_inside = (
                isinstance(location.stage, Injected)
                and place[: len(location.keys)] == location.keys
            )
            if (is_inside or place == location.keys) and location.field in clock.unrecorded(key):
                return True
    return False
