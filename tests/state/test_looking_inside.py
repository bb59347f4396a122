import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from matplotlib.figure import Figure

import gradtx as g
from tests.catalogue import TRANSFORMS, name
from tests.runs import abstract, tree


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", TRANSFORMS, ids=name)
def test_a_summary_counts_every_byte_of_the_state(tx):
    state = jax.eval_shape(tx.init, tree(0))
    want = sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state))
    assert g.summary(tx, tree(0)).nbytes == want


@pytest.mark.usefixtures("standard_promotion")
def test_a_summary_shows_each_stages_leaves_from_shapes_and_escapes_their_names():
    groups = {"t": g.rowwise_adagrad(0.1), "r": g.chain(g.adamw(0.1, mask="<b>"), optax.trace(0.5))}
    params = {"table": abstract(10**9, 64), "<b>": abstract(3), "c": abstract(2), "n": 3}
    summary = g.summary(g.partition(groups, {"t": "table", "r": "*"}), params)
    rows = {row.name: row for row in summary.rows}
    assert [rows[x].leaves for x in ("custom", "add_decayed_weights")] == [("<b>", "c"), ("<b>",)]
    assert rows["scale_by_rowwise_rss"].nbytes == pytest.approx(4e9)
    assert "b1=0.9" in str(summary)
    assert "&lt;b&gt;" in summary._repr_html_()
    assert "<b>" not in summary._repr_html_()


def test_metrics_work_inside_jit_and_see_through_the_loss_scale():
    inner = g.partition({"a": g.sgd(0.5), "b": g.sgd(g.linear_schedule(2, 0, 9))}, ["a", "b"])
    tx, params = g.dynamic_loss_scale(inner, initial_scale=4), [jnp.zeros(9), jnp.zeros(())]

    @jax.jit
    def step(state, last):
        grads = [g.SparseRows([1, -1, 1, 5], [2.0, 9.0, 4.0, 0.0], 9), last]
        updates, new = tx.update(grads, state)
        return new, g.metrics(tx, state, grads, updates)

    _, logged = step(step(tx.init(params), jnp.inf)[0], 8.0)
    assert {key: x.item() for key, x in logged.items()} == pytest.approx(
        {
            "a.learning_rate": 0.5,
            "b.learning_rate": 2,
            "steps_skipped": 1,
            "loss_scale": 2,
            "grad_norm": 5,
            "update_norm": np.hypot(1.5, 8),
            "rows_touched": 2,
            "rows_touched/0": 2,
        }
    )


def test_a_schedule_is_drawn():
    axes = g.plot_schedule(g.linear_schedule(1, 0, 4), 5, ax=Figure().subplots(), label="falling")
    assert axes.lines[0].get_ydata().tolist() == [1, 0.75, 0.5, 0.25, 0, 0]
