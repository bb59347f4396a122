"""``TrainState.summary``: whether each leaf's step is sparse, and why not."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any

from jax import Array

from gradtx.base.paths import Leaves, join
from gradtx.sparse.autodiff import Sparsity, explain_sparsity
from gradtx.state.summary import Summary, summary
from gradtx.train_state import lag
from gradtx.train_state.plan import Plan, Stored
from gradtx.train_state.step import step_for
from gradtx.training.step import Options


def summary_of(
    plan: Plan,
    stored: Stored,
    count: Array,
    loss: Callable[..., Any],
    args: tuple[Any, ...],
    keywords: Mapping[str, Any],
) -> Summary:
    """Describes the step that ``minimize(loss, *args, **keywords)`` would take."""
    kwargs = dict(keywords)
    options = Options(**{name: kwargs.pop(name) for name in Options._fields if name in kwargs})
    options, key = options._replace(axis_name=None), kwargs.pop("rounding_key", None)
    step = step_for(plan, loss, options, kwargs.pop("static_argnames", ()))
    facts, params = step.facts(stored, count, step.batch(args, kwargs), key), plan.unpack(stored)[0]
    tracked = lag.lag_of(plan, stored).tracked
    inexact = lag.inexact(plan, stored, tracked)
    steps = explain_sparsity(loss, has_aux=options.has_aux)(params, *args, **kwargs)
    left_out = Sparsity(False, "the argument sparse leaves it out")
    steps = {path: left_out if x.sparse else x for path, x in steps.items()}
    for path in facts.tables:
        dense = facts.densified.get(path) or inexact.get(path)
        others = "catch up when they are read" if path in tracked else "stay as they are"
        steps[join(path)] = Sparsity(not dense, dense or f"the rows outside the batch {others}")
    leaves = Leaves(params)
    selected = leaves.rebuild({path: path in facts.tables for path in leaves}, unboxed=leaves)
    return dataclasses.replace(summary(plan.sparse_tx, params, sparse=selected), steps=steps)
