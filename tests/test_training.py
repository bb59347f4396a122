import jax.numpy as jnp
import optax
import pytest

import gradtx as g
from tests.runs import assert_close, tree

IDS = jnp.array([1, 4, 1])


def loss(params, ids, weight):
    error = params["table"][ids] @ params["bias"]
    return weight * jnp.mean(error**2), error


@pytest.mark.parametrize("sparse", [True, "table", False])
def test_a_step_donates_returns_aux_and_decays_untouched_rows_only_when_dense(sparse):
    tx, params = g.adamw(0.1, weight_decay=1.0), {**tree(0), "epoch": jnp.array(3)}
    step = g.train_step(loss, tx, sparse=sparse, has_aux=True)
    state = tx.init(params)
    new, _, output = step(params, state, IDS, 2.0)
    assert params["table"].is_deleted()
    assert state["scale_by_adam"]["mu"]["table"].is_deleted()
    assert_close(output, loss(tree(0), IDS, 2.0))
    assert_close(new["table"][0], tree(0)["table"][0] * (1 if sparse else 0.9))
    assert new["epoch"] == 3


def test_it_compiles_once():
    traces = []

    def counted(params):
        traces.append(1)
        return loss(params, IDS, 1.0)[0]

    tx = g.adamw(0.1, catch_up=True)
    step, params = g.train_step(counted, tx, sparse=True), tree(0)
    state = tx.init(params)
    for _ in range(3):
        params, state, _ = step(params, state)
    assert len(traces) == 1


def test_an_optax_optimizer_is_refused_sparse_gradients():
    tx = optax.sgd(0.1)
    with pytest.raises(TypeError, match=r"'table' has a SparseRows gradient(.|\n)*densify\(\)"):
        g.train_step(loss, tx, sparse=True, has_aux=True)(tree(0), tx.init(tree(0)), IDS, 1.0)
