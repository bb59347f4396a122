import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("size", "dtype", "max_norm", "want"),
    [
        (1e20, jnp.float32, 1.0, 0.5),
        (3e38, jnp.float32, 1.0, 0.5),
        (300, jnp.float16, 1.0, 0.5),
        (1e-30, jnp.float32, 1e-30, 5e-31),
        (1e-30, jnp.float32, 1.0, 1e-30),
        (1e20, jnp.float32, np.inf, 1e20),
        (0, jnp.float32, 0.0, 0),
    ],
)
def test_the_global_norm_is_right_where_squares_overflow_or_vanish(size, dtype, max_norm, want):
    tx, grads = g.clip_by_global_norm(max_norm), [jnp.full(2, size, dtype)] * 2
    updates, _ = jax.jit(tx.update)(grads, tx.init(grads))
    np.testing.assert_allclose(updates, np.full((2, 2), want), rtol=1e-6)


def test_duplicate_rows_are_summed_before_they_are_clipped():
    tx = g.clip(1.0)
    updates, _ = tx.update(g.SparseRows([0, 0], [5.0, -4.5], 1), tx.init(jnp.ones(1)))
    assert updates.to_dense() == 0.5


@pytest.mark.parametrize(
    "tx",
    [
        g.clip_by_global_norm(1.0),
        g.clip_by_block_rms(1.0),
        g.clip_by_block_norm(1.0),
        g.adaptive_grad_clip(1.0),
        g.cap_row_norms(1.0),
    ],
    ids=repr,
)
def test_a_nan_does_not_let_the_other_elements_pass_unclipped(tx):
    tx, params = g.chain(tx, g.zero_nans()), jnp.ones((1, 2))
    updates, _ = tx.update(jnp.array([[jnp.nan, 1e3]]), tx.init(params), params)
    np.testing.assert_array_equal(updates, [[0, 0]])


def test_an_example_with_a_nan_is_not_added_unclipped():
    total, _ = g.per_example_global_norm_clip(jnp.array([[jnp.nan, 1e3], [1, 0]]), 1.0)
    assert total.tolist() == [1, 0]


@pytest.mark.slow
@pytest.mark.parametrize("size", [1e18, 1e30, 3e37])
def test_muon_keeps_the_direction_of_a_huge_gradient(size):
    tx, grad = g.contrib.scale_by_muon(), jnp.array([[1.0, 0], [10, 0]])
    huge, plain = (tx.update(x * grad, tx.init(grad))[0] for x in (size, 1.0))
    np.testing.assert_allclose(huge, plain, rtol=5e-6)


def test_clipping_each_leaf_keeps_a_tables_step_sparse_and_gives_the_dense_run():
    def loss(params, ids):
        return jnp.sum(jnp.sin(params["table"][ids]) * params["scale"][None])

    def run(sparse):
        params = {"table": jnp.ones((2000, 4)), "scale": jnp.arange(4.0)}
        state = g.TrainState.create(
            params=params, tx=g.chain(g.clip_by_block_norm(2), g.sgd(0.1, 0.9))
        )
        for ids in [7, 7, 3], [1, 2, 1], [7, 9, 9]:
            state, _ = state.minimize(loss, np.array(ids), sparse=sparse)
        return state.params

    np.testing.assert_allclose(run("table")["table"], run(False)["table"], rtol=1e-6)
    tx, rows = g.clip_by_block_norm(1.0), g.SparseRows([7, 7, 2], [1.0, 2.0, 4.0], 9)
    clipped = tx.update(rows, tx.init(jnp.zeros(9)))[0].to_dense()
    np.testing.assert_allclose(clipped[np.array([7, 2])], [0.6, 0.8], rtol=1e-6)
