import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from gradtx.testing import check_contract
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    normal,
    run,
    scratch_bytes,
    sparse_gradients,
    staying_sparse,
    tree,
)

NARROW = "bfloat16", "float16", "int8"


def bytes_per_parameter(tx, *shape):
    state = jax.eval_shape(tx.init, abstract(*shape))
    return sum(x.size * x.dtype.itemsize for x in jax.tree.leaves(state)) / np.prod(shape)


def repeated(tx, params, grads, steps, **options):
    def step(carry, key):
        updates, state = tx.update(grads, carry[1], carry[0])
        return (g.apply_updates(carry[0], updates, **dict.fromkeys(options, key)), state), None

    keys = jax.random.split(jax.random.key(0), steps)
    return jax.lax.scan(step, (params, tx.init(params)), keys)[0]


def widened(state, tx, params):
    return g.migrate(state, tx, params)[0]


@pytest.mark.parametrize("shape", [(999, 64), (999, 65), (999, 127), (99, 5, 50), (9, 50257)])
def test_bfloat16_halves_adams_state_and_int8_takes_at_most_2_2_bytes(shape):
    assert bytes_per_parameter(g.adam(0.1, state_dtype=jnp.bfloat16), *shape) < 4.01
    assert bytes_per_parameter(g.adam(0.1, state_dtype="int8"), *shape) <= 2.2


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", NARROW)
def test_a_slow_average_still_moves(dtype):
    grads = jnp.linspace(0.5, 1, 64)[None] * jnp.ones((64, 1))
    _, state = repeated(g.scale_by_adam(0.999, state_dtype=dtype), grads, grads, 3000)
    slots = widened(state, g.scale_by_adam(), grads)["scale_by_adam"]
    for got, want in (slots["mu"], grads), (slots["nu"], grads**2):
        assert np.mean(got / want) == pytest.approx(1 - 0.999**3000, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", NARROW)
def test_narrow_rows_equal_the_dense_ones_and_untouched_rows_keep_their_bits(dtype):
    tx = g.lazy(g.scale_by_adam(state_dtype=dtype))
    table, grad = normal(0, 5, 128), normal(1, 5, 128)
    _, before = run(tx, table, [grad])
    _, whole = run(tx, table, [grad], before)
    _, rows = run(tx, table, [g.SparseRows([3, -1, 1], grad[jnp.array([3, 0, 1])], 5)], before)
    for old, dense, sparse in zip(*map(jax.tree.leaves, (before, whole, rows)), strict=True):
        if old.ndim == 2:
            assert_equal((sparse[1::2], sparse[::2]), (dense[1::2], old[::2]))


@pytest.mark.slow
@pytest.mark.parametrize("dtype", NARROW)
def test_a_sparse_step_on_narrow_state_allocates_nothing_of_the_tables_size(dtype):
    def loss(p, ids):
        return jnp.mean((p["table"][ids] + p["bias"][ids, None]) ** 2)

    params, tx = (
        {"table": abstract(10**7, 64), "bias": abstract(10**7)},
        g.lazy(g.adamw(0.1, state_dtype=dtype)),
    )
    assert scratch_bytes(loss, tx, params, abstract(64, dtype=np.int32)) < 1e6


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", NARROW)
def test_gradients_of_very_different_sizes_in_one_row_give_no_large_step(dtype):
    tx, sizes = g.scale_by_adam(state_dtype=dtype), jnp.logspace(-9, 4, 64)[None]
    state = tx.init(sizes)
    for seed in range(8):
        updates, state = tx.update(sizes * normal(seed, 1, 64) * float(seed < 4), state)
        assert jnp.abs(updates).max() < 5


@pytest.mark.slow
def test_flushing_narrow_state_twice_is_flushing_it_once():
    tx = g.adam(0.1, catch_up=True, state_dtype="int8")
    once = g.flush(tx, *run(tx, normal(0, 9, 8), sparse_gradients(3, 9, 2, columns=8)))
    assert_equal(g.flush(tx, *once), once)


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [g.adamw(0.01, state_dtype="bfloat16"), g.rprop(0.01, state_dtype="int8")]
)
def test_narrow_state_passes_check_contract(tx):
    check_contract(tx)


@pytest.mark.slow
def test_narrow_averages_of_the_weights_are_read_back():
    tx = g.chain(
        g.contrib.schedule_free_adamw(0.1, state_dtype="int8"),
        g.params_ema(0.0, state_dtype="int8"),
    )
    params, state = run(tx, normal(0, 2, 64), [normal(1, 2, 64)])
    assert_close(g.averaged_params(tx, state, params), params, 1e-2)
    assert_close(g.contrib.schedule_free_eval_params(state, params), params, 3e-3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
@pytest.mark.parametrize("sparse", [False, True])
def test_small_updates_move_a_narrow_weight_on_average_with_a_key(dtype, sparse):
    weights, grads = jnp.full(2000, 4, dtype), jnp.ones(2000)
    grads = g.SparseRows(jnp.arange(2000), grads, 2000) if sparse else grads
    moved, _ = repeated(g.scale(1e-3), weights, grads, 100, key=True)
    assert np.mean(np.float32(moved)) == pytest.approx(4.1, abs=0.004)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_stochastic_rounding_keeps_exact_and_special_values(dtype):
    info = jnp.finfo(dtype)
    weights = jnp.array([0, 1, -3, info.max, -info.max, info.tiny, jnp.inf, jnp.nan] * 50, dtype)
    got = g.apply_updates(weights, jnp.zeros(400), key=jax.random.key(0))
    np.testing.assert_array_equal(np.float32(got), np.float32(weights))


@pytest.mark.slow
@pytest.mark.parametrize("catch_up", [False, True])
def test_master_weights_train_as_float32_does(catch_up):
    plain, table = (
        staying_sparse(g.adamw, 1e-3, weight_decay=0.5, catch_up=catch_up),
        normal(0, 9, 3, dtype=jnp.bfloat16),
    )
    tx, grads = g.master_weights(plain), sparse_gradients(5, 9, 2)
    got, state = g.flush(tx, *run(tx, table, grads))
    want, _ = g.flush(plain, *run(plain, table.astype(jnp.float32), grads))
    assert_equal((state["master_weights"]["master"], got), (want, want.astype(jnp.bfloat16)))


@pytest.mark.slow
def test_a_master_table_is_not_copied():
    def loss(table, ids):
        return jnp.mean(table[ids].astype(jnp.float32) ** 2)

    table, ids = abstract(10**7, 8, dtype=jnp.float16), abstract(64, dtype=np.int32)
    tx = g.dynamic_loss_scale(g.master_weights(g.lazy(g.adamw(0.1))))
    assert scratch_bytes(loss, tx, table, ids) < 1e6


def test_loss_scaling_skips_overflows_adapts_and_saves_gradients_that_would_vanish():
    def loss(w, size):
        return jnp.sum(w.astype(jnp.float16)).astype(jnp.float32) * size, w

    tx = g.dynamic_loss_scale(g.sgd(1e9), growth_interval=2)
    step, w = g.train_step(loss, tx, has_aux=True), jnp.ones(1)
    state, seen = tx.init(w), []
    for size in 4.0, 1e-9, 1e-9:
        w, state, (value, _) = step(w, state, size)
        seen.append((round(float(w[0]), 2), float(state["dynamic_loss_scale"]["scale"])))
    assert seen == [(1, 2**14), (0, 2**14), (-1, 2**15)]
    assert abs(value) < 4e-12
    assert state["dynamic_loss_scale"]["total_notfinite"] == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.adam(0.1),
        g.rowwise_adam(0.1),
        g.adagrad(0.1),
        g.adabelief(0.1),
        g.adan(0.1),
        g.novograd(0.1),
        g.lamb(0.1),
        g.adafactor(0.1, 2),
        g.contrib.muon(0.1),
        g.adam(0.1, state_dtype="bfloat16"),
    ],
)
def test_a_gradient_whose_square_overflows_gives_an_ordinary_step(tx):
    ordinary, huge = (jax.tree.map(lambda x, n=n: n * jnp.sign(x), tree(1)) for n in (1e9, 3e38))
    got, state = run(tx, tree(0), [huge, huge])
    chex.assert_tree_all_finite(state)
    assert_close(got, run(tx, tree(0), [ordinary, ordinary])[0], 2e-3)


def test_an_infinite_gradient_is_not_hidden():
    assert np.isnan(run(g.adam(0.1), 1.0, [jnp.inf])[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "kind",
    [
        g.scale_by_adam,
        g.scale_by_amsgrad,
        g.scale_by_radam,
        g.scale_by_nadam,
        g.scale_by_belief,
        g.scale_by_yogi,
    ],
)
def test_b2_near_one_gives_the_float64_steps(kind):
    grads = [normal(seed, 4) for seed in range(5 if kind is g.scale_by_radam else 1)]
    tx = kind(b2=0.9999999, **({"threshold": 4.5} if kind is g.scale_by_radam else {}))
    got, _ = run(tx, np.zeros(4, np.float32), grads)
    with jax.enable_x64():
        assert_close(np.asarray(got), run(tx, np.zeros(4), grads)[0], 1e-5)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.adam(0.02),
        g.lion(0.02),
        g.rprop(0.02),
        g.adafactor(0.02, 2),
        g.contrib.muon(0.02),
        g.lamb(0.02),
        g.contrib.prodigy(),
    ],
)
def test_complex_parameters_converge(tx):
    target = jax.lax.complex(normal(0, 3, 2), normal(1, 3, 2))
    params = jnp.ones((3, 2), complex)
    step, state = g.train_step(lambda z: jnp.sum(jnp.abs(z - target) ** 2), tx), tx.init(params)
    for _ in range(400):
        params, state, loss = step(params, state)
    assert loss < 0.02
