"""Checks catch-up against the dense run."""

import jax
import numpy as np

from gradtx.base.aliases import TransformationLike
from gradtx.core.foreign import as_transform
from gradtx.core.rule import Rule
from gradtx.core.transformation import pipeline_of
from gradtx.engine.flow import Flow
from gradtx.rule.idle import Idle
from gradtx.rule.value import with_values
from gradtx.sparse.rows import SparseRows
from gradtx.state.flush import flush
from gradtx.testing.subject import ROWS, Subject, all_stages, tree

_STEPS, _MAX_ERROR = 40, 0.005


def catches_up(subject: Subject) -> None:
    """Rows that catch up end within 0.5% of where the dense run would have moved them."""
    if not _table_catches_up(subject.tx):
        return
    for stage in all_stages(subject.tx):
        if stage.when_idle is Idle.RESTS and isinstance(stage.value, Rule) and stage.value.slots():
            _check_rests(stage.value)
    got, want = (_final_table(subject, zeros=zeros) for zeros in (False, True))
    error, movement = (np.linalg.norm(x - want) for x in (got, tree(0)["table"]))
    assert error <= _MAX_ERROR * movement, (
        f"the error is {error / movement:.1%} of the distance that the rows moved. "
        "Check each rule's when_idle, idle_step and idle_end against its apply."
    )


def _check_rests(rule: Rule) -> None:
    """Checks the slots directly, since a slow decay would not show in a run of 40 steps."""
    params, rule = tree(0), with_values(rule, state_dtype=None)  # Rounding would hide a change.
    _, before = rule.update(tree(1), rule.init(params), params)
    _, after = rule.update(jax.tree.map(np.zeros_like, params), before, params)
    for name in (name for name, slot in rule.slots().items() if slot.axes != ()):
        old, new = (jax.tree.leaves(state[rule.stage_name][name]) for state in (before, after))
        assert all(map(np.array_equal, old, new)), (
            f"{type(rule).__name__} declares RESTS, but a zero gradient changes its slot {name!r}."
        )


def _final_table(subject: Subject, *, zeros: bool) -> np.ndarray:
    """Trains a table whose row ``n`` has a gradient once in every ``2n + 1`` steps.

    In the other steps the row gets a gradient of zero if ``zeros`` is true, and else is left out.
    """
    rows, all_grads = np.arange(ROWS), []
    for step in range(_STEPS):
        grads, is_read = tree(step + 1), step % (2 * rows + 1) == rows
        values = np.where(is_read[:, None], grads["table"], 0)
        table = SparseRows(np.where(is_read | zeros, rows, -1), values, ROWS)
        all_grads.append({**grads, "table": table})
    params, _ = flush(subject.tx, *subject.run(all_grads, jit=True))
    return np.asarray(params["table"])


def _table_catches_up(tx: TransformationLike) -> bool:
    stages = pipeline_of(as_transform(tx, "tx")).in_order(Flow.of_params(tree(0)))
    return any(stage.requires_catch_up and ("table",) in flow.leaves for stage, flow in stages)
