"""Finding out which stored rows lag, and bringing them up to date.

Every function here takes a ``Plan`` and its arrays, and works under ``jit`` too.
"""

import functools
from collections.abc import Callable, Iterable, Mapping
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import Updates
from gradtx.base.branching import changed_if
from gradtx.base.flat_tree import Flat, flattened
from gradtx.base.paths import Leaves, Path
from gradtx.catch_up.clock import TOO_SMALL
from gradtx.catch_up.lagging_rows import LaggingRows
from gradtx.catch_up.optimizer import flushed, views, visit_lagging_rows
from gradtx.catch_up.order import NOT_CLOSE
from gradtx.combinators.scaled_loss import if_in_gradients
from gradtx.core.apply_gradients import apply_gradients
from gradtx.core.foreign import is_own_update
from gradtx.core.transformation import cached_with, pipeline_of
from gradtx.rule.hyperparameters import with_current_values
from gradtx.rule.idle import Idle
from gradtx.sparse.indexing import is_concrete
from gradtx.sparse.rows import is_rows, set_from_stored_rows
from gradtx.sparse.substitution import with_tangent_of
from gradtx.train_state.plan import OPTIMIZER, WEIGHTS, Plan, Stored
from gradtx.training.jitting import ShardingKeepingJit

_OWN_SCALE = "dynamic_loss_scale/scale"


class Lag(NamedTuple):
    """What is known on the host about a state's rows, so that a step need not check them.

    Attributes:
        tracked: The leaves whose rows can lag.
        lagging: The leaves whose rows may lag now.
        stays_close: Whether catch-up is close to the dense run until a hyperparameter is set.
    """

    tracked: frozenset[Path]
    lagging: frozenset[Path]
    stays_close: bool


ALL_DENSE = Lag(frozenset(), frozenset(), stays_close=True)
"""Stands in until the first sparse gradient, so that a model without tables needs no survey."""


class _Survey(NamedTuple):
    lags: dict[Path, Array]
    verdicts: list[Array]
    has_schedule: bool


def _survey(plan: Plan, stored: Stored) -> _Survey:
    """Returns whether each leaf lags, and whether each rule that could be inexact is close now."""
    lags, verdicts = {}, []
    schedules: list[object] = []

    def look(lagging: LaggingRows) -> None:
        leaves = lagging.leaves()
        lags.update({leaf.path: lagging.any_lag([leaf]) for leaf in leaves})
        for part in (x for x in lagging.parts if leaves and x.stage.when_idle is Idle.COASTS):
            rule = with_current_values(part.stage.rule, part.in_force(jnp.float32))
            if (verdict := rule._catches_up_closely()) is not True:
                verdicts.append(verdict)
                schedules.extend(filter(callable, part.stage.hyperparameters().values()))

    visit_lagging_rows(pipeline_of(plan.sparse_tx), *plan.unpack(stored), look)
    return _Survey(lags, verdicts, bool(schedules))


def _compiled_survey(plan: Plan, stored: Stored) -> _Survey:
    return cached_with(plan.transform, _jitted_survey)(plan)(stored)


def _jitted_survey(plan: Plan) -> Callable[[Stored], _Survey]:
    return jax.jit(lambda stored: _survey(plan, stored))


def lag_of(plan: Plan, stored: Stored) -> Lag:
    """Reads the lag from the device. It assumes the worst about what it cannot read."""
    lags, verdicts, has_schedule = _compiled_survey(plan, stored)
    lagging = frozenset(path for path, x in lags.items() if not is_concrete(x) or x)
    is_close = all(is_concrete(x) and x for x in verdicts)
    is_fixed = not verdicts or (is_concrete(has_schedule) and not has_schedule)
    return Lag(frozenset(lags), lagging, is_close and is_fixed)


def inexact(plan: Plan, stored: Stored, paths: Iterable[Path]) -> dict[Path, str]:
    """Returns these leaves, each with the reason, if their catch-up is known to be inexact now."""
    is_close = all(not is_concrete(x) or x for x in _compiled_survey(plan, stored).verdicts)
    return {} if is_close else dict.fromkeys(paths, NOT_CLOSE)


def costly(densified: Mapping[Path, str]) -> dict[Path, str]:
    """Leaves out the tables that take a dense step only because it costs no more."""
    return {path: reason for path, reason in densified.items() if reason != TOO_SMALL}


def flushed_unless_close(plan: Plan, stored: Stored) -> Stored:
    """Flushes if catch-up is not close at this step's hyperparameters. One missed step is exact."""
    if not (verdicts := _survey(plan, stored).verdicts):
        return stored
    return changed_if(~jnp.stack(verdicts).all(), functools.partial(all_flushed, plan), stored)


def current_weights(plan: Plan, stored: Stored, batch_axes: int) -> Flat:
    """Returns up-to-date copies of the weights."""
    return _compiled(plan, _current_weights, batch_axes)(stored[WEIGHTS], stored)[0]


def current(plan: Plan, stored: Stored, batch_axes: int) -> Stored:
    """Returns copies of all the arrays, in which no row lags."""
    return _compiled(plan, _current, batch_axes)(stored)[0]


def with_gradients(plan: Plan, stored: Stored, grads: Updates, step: jax.Array) -> Stored:
    """Returns copies of all the arrays after a step with gradients from up-to-date weights."""
    if (scale := stored[OPTIMIZER].get(_OWN_SCALE)) is not None:
        # Inside the compiled step, the gradients are arguments and show nothing of their origin.
        values = [x.values if is_rows(x) else x for x in Leaves(grads).values()]
        scale = if_in_gradients(scale, list(filter(dtypes.is_trainable, values)))
        stored = {**stored, OPTIMIZER: {**stored[OPTIMIZER], _OWN_SCALE: scale}}
    return _compiled(plan, _with_gradients, 0)(stored, grads, step)[0]


def all_flushed(plan: Plan, stored: Stored) -> Stored:
    return plan.pack(stored, *flushed(pipeline_of(plan.sparse_tx), *plan.unpack(stored)))


def _current(plan: Plan, stored: Stored) -> Stored:
    return jax.tree.map(jnp.copy, all_flushed(plan, stored))


def _current_weights(plan: Plan, weights: Flat, stored: Stored) -> Flat:
    params, state = plan.unpack({**stored, WEIGHTS: weights})
    tables, leaves = views(pipeline_of(plan.sparse_tx), params, state), Leaves(params)
    read = {path: with_tangent_of(leaves[path], view.whole()) for path, view in tables.items()}
    return jax.tree.map(jnp.copy, flattened(leaves.rebuild({**leaves, **read}))[0])


def _with_gradients(plan: Plan, stored: Stored, grads: Updates, step: jax.Array) -> Stored:
    for rows in (tables := list(filter(is_rows, Leaves(grads).values()))):
        set_from_stored_rows(rows, False)
    params, state = plan.unpack(stored := flushed_unless_close(plan, stored) if tables else stored)
    tx = plan.sparse_tx if is_own_update(plan.transform) else plan.tx
    return plan.pack(
        stored, *apply_gradients(tx, params, grads, state, key=plan.rounding_key(step))
    )


def _compiled(plan: Plan, fn: Callable[..., Any], batch_axes: int) -> ShardingKeepingJit:
    return cached_with(plan.transform, _jitted)(plan, fn, batch_axes)


def _jitted(plan: Plan, fn: Callable[..., Any], batch_axes: int) -> ShardingKeepingJit:
    """Jits ``fn(plan, arrays, ...) -> arrays``, over the leading axes that ``pmap`` has added."""
    run: Callable[..., Any] = functools.partial(fn, plan)
    for _ in range(batch_axes):
        run = jax.vmap(run)
    return ShardingKeepingJit(lambda *args: (run(*args), None), kept=1, donates=False)
