"""Finds the hyperparameters whose new value would also apply to steps that rows have missed.

The catch-up history records the effect of most hyperparameters at each step. A few, such as Adam's
``eps``, are unrecorded: a row reads their current value when it catches up.
"""

import jax.numpy as jnp

from gradtx.base.aliases import OptState
from gradtx.catch_up.clock import LAST_FLUSH, Clock
from gradtx.combinators.inject import Injected
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.engine import nested
from gradtx.rule.slots import LEAF_COUNTS
from gradtx.sparse.indexing import is_concrete
from gradtx.state.hyperparam_names import Hyperparam


def check_no_rows_lag(tx: Transform, state: OptState, hyperparam: Hyperparam) -> None:
    """Raises an error if ``hyperparam``, which is about to be set, is unrecorded and rows lag."""
    for part in pipeline_of(tx).parts():
        if isinstance(part.stage, Clock) and _is_unrecorded(hyperparam, part.stage, part.keys):
            clock_state = nested.get(state, part.keys)
            lags = jnp.any(jnp.asarray(clock_state[LEAF_COUNTS]) != clock_state[LAST_FLUSH])
            if is_concrete(lags) and lags:
                raise ValueError(
                    f"set_hyperparams: rows that have yet to catch up would get the new "
                    f"{hyperparam.name} for the steps that they have already missed.\n"
                    "  Call params, state = gradtx.flush(tx, params, state) first."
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
