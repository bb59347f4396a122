"""Caught-up sparse runs against optax's dense ones, on the same gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from benchmarks import untouched_rows
from tests.runs import assert_close, assert_equal, dense, normal, run, run_optax, sparse_gradients

UP = {"catch_up": True}
ROWS, STEPS = 60, 200
TABLE = normal(0, ROWS, 3)
GRADS = sparse_gradients(STEPS, ROWS, ids=4)
COSINE = optax.warmup_cosine_decay_schedule(0.0, 0.02, 30, STEPS)
DROPS = optax.piecewise_constant_schedule(0.02, {50: 0.1, 120: 5.0})

pytestmark = pytest.mark.usefixtures("standard_promotion")
flush = jax.jit(g.flush, static_argnums=0)


def flushed(tx, params=TABLE, grads=GRADS):
    return flush(tx, *run(tx, params, grads))


def error(got, want):
    """As a share of the dense run's movement."""
    return np.linalg.norm(got - want) / np.linalg.norm(want - TABLE)


EXACT = {
    "momentum": lambda m, **up: m.sgd(0.05, 0.9, **up),
    "nesterov": lambda m, **up: m.sgd(0.05, 0.99, True, **up),
    "no momentum": lambda m, **up: m.sgd(0.05, 0.0, **up),
    "undamped": lambda m, **up: m.sgd(0.001, 1.0, **up),
    "rate in the trace": lambda m, **up: m.chain(m.sgd(DROPS), m.trace(0.9, **up)),
    "rmsprop": lambda m, **up: m.rmsprop(COSINE, **up),
    "centered": lambda m, **up: m.rmsprop(
        DROPS, 0.95, 1e-3, 1.0, centered=True, momentum=0.8, **up
    ),
    "decay": lambda m, **up: m.chain(m.add_decayed_weights(0.5, **up), m.sgd(COSINE)),
    "scheduled decay": lambda m, **up: m.chain(
        m.scale_by_rss(), m.add_decayed_weights(DROPS, **up), m.scale(-0.5)
    ),
    "momentum and decay": lambda m, **up: m.chain(
        m.clip_by_global_norm(1.0),
        m.trace(0.9, **up),
        m.scale(3.0),
        m.add_decayed_weights(0.5, **up),
        m.sgd(0.05),
    ),
}


@pytest.mark.parametrize("name", EXACT)
def test_these_equal_the_dense_optimizer_to_rounding(name, x64):
    table, grads = TABLE.astype(float), sparse_gradients(STEPS, ROWS, 4, dtype=np.float64)
    # optax's schedules compute in float32, where `1 - rate` would be rounded.
    got, want = (
        flushed(EXACT[name](g, **UP), table, grads)[0],
        run_optax(EXACT[name](optax), table, grads),
    )
    assert_close(got, want, 1e-6 if name in ("rmsprop", "decay") else 1e-12)


@pytest.mark.parametrize("name", ["momentum", "rmsprop", "momentum and decay"])
def test_they_do_so_in_float32_too(name):
    assert_close(flushed(EXACT[name](g, **UP))[0], run_optax(EXACT[name](optax), TABLE, GRADS))


ADAMS = {
    "adam": lambda m, **up: m.adam(0.01, **up),
    "adamw": lambda m, **up: m.adamw(0.01, weight_decay=0.3, **up),
    "cosine": lambda m, **up: m.adamw(COSINE, weight_decay=0.3, **up),
    "drops": lambda m, **up: m.adamw(DROPS, 0.9, 0.95, weight_decay=0.1, **up),
    "nesterov": lambda m, **up: m.adam(COSINE, nesterov=True, **up),
    "slow": lambda m, **up: m.adam(COSINE, 0.99, **up),
    "large eps": lambda m, **up: m.adam(0.01, eps=0.1, **up),
    "no first moment": lambda m, **up: m.adam(0.01, 0.0, **up),
}


@pytest.mark.parametrize("name", ADAMS)
def test_adam_ends_within_one_percent_of_the_dense_movement(name):
    for steps in 15, STEPS:
        want = run_optax(ADAMS[name](optax), TABLE, GRADS[:steps])
        assert error(flushed(ADAMS[name](g, **UP), grads=GRADS[:steps])[0], want) < 0.01


@pytest.mark.parametrize("kind", [g.adamw, g.rowwise_adam])
def test_so_do_the_variants_that_optax_lacks(kind):
    want, _ = run(kind(COSINE, eps=1e-2, eps_hat=True), TABLE, dense(GRADS))
    assert error(flushed(kind(COSINE, eps=1e-2, eps_hat=True, **UP))[0], want) < 0.01


def test_on_movielens_adamw_is_within_two_thousandths_of_dense():
    ends = {name: errors[-1] for name, errors in untouched_rows.curves().items()}
    assert abs(ends["caught up"] - ends["dense (optax)"]) < 0.002
    assert ends["frozen"] > ends["dense (optax)"] + 0.02


def test_dense_and_none_gradients_may_come_between_sparse_ones():
    grads = [
        None if i % 3 == 0 else x.to_dense() if i % 50 == 1 else x for i, x in enumerate(GRADS)
    ]
    want, _ = run(g.adamw(COSINE, weight_decay=0.3), TABLE, dense(grads))
    assert error(flushed(g.adamw(COSINE, weight_decay=0.3, **UP), grads=grads)[0], want) < 0.01


def test_a_mask_keeps_a_leaf_from_decaying():
    tx = g.chain(g.add_decayed_weights(0.5, "a", **UP), g.sgd(1.0))
    nothing = g.SparseRows([], [], 1)
    got, _ = flushed(tx, {"a": jnp.ones(1), "b": jnp.ones(1)}, [{"a": nothing, "b": nothing}] * 3)
    assert_close(got, {"a": np.float32([1 / 8]), "b": np.float32([1])})


def test_flush_twice_is_flush_once_and_leaves_dense_leaves_alone_and_training_goes_on():
    tx = g.chain(g.adamw(0.01, weight_decay=0.3, **UP), g.params_ema(0.9, **UP))
    params = {"table": TABLE, "bias": normal(1, 3)}
    grads = [{"table": rows, "bias": rows.values[0]} for rows in GRADS]
    before = run(tx, params, grads[:100])
    once = flush(tx, *before)
    assert_equal(flush(tx, *once), once)
    for (path, old), new in zip(
        jax.tree.leaves_with_path(before), jax.tree.leaves(once), strict=True
    ):
        assert "bias" not in jax.tree_util.keystr(path) or np.array_equal(old, new)
    got, _ = flush(tx, *run(tx, once[0], grads[100:], once[1]))
    want = run_optax(optax.adamw(0.01, weight_decay=0.3), params, grads)
    assert error(got["table"], want["table"]) < 0.01
    assert_close(got["bias"], want["bias"])


def test_flush_does_nothing_without_catch_up():
    before = run(g.adam(0.1), TABLE, GRADS[:3])
    assert_equal(g.flush(g.adam(0.1), *before), before)


def test_a_gap_of_a_million_steps_stays_finite_and_keeps_a_tiny_decay():
    tx = g.chain(g.adamw(1e-3, weight_decay=1e-3, **UP), g.params_ema(0.999, **UP))
    table, state = run(tx, jnp.ones(3), [g.SparseRows([0], [1.0], 3)])

    def idle(_, state):
        return tx.update(g.SparseRows([], [], 3), state, table)[1]

    state = jax.lax.fori_loop(0, 10**6, idle, state)
    with jax.debug_nans(), jax.debug_infs():
        got, state = flush(tx, *run(tx, table, [g.SparseRows([1], [0.0], 3)], state))
    chex.assert_tree_all_finite((got, state))
    assert_close(got[1:], np.full(2, (1 - 1e-6) ** (10**6 + 2)), 1e-6)


def test_catch_up_keeps_three_numbers_a_row():
    def size(tx):
        return sum(x.size for x in jax.tree.leaves(tx.init(jnp.zeros((1000, 8)))))

    assert (size(g.adamw(0.1, **UP)) - size(g.adamw(0.1))) // 1000 == 3


def test_wrappers_catch_up_inside_and_pass_the_movement_out():
    params, grads = {"a": TABLE, "b": TABLE}, [{"a": x, "b": x} for x in GRADS]

    def build(m, **up):
        multi = m.MultiSteps(m.sgd(0.1, 0.8, **up), 3, **({"max_rows": {"b": 4}} if up else {}))
        parts = m.partition({"a": m.sgd(0.1, 0.9, **up), "b": multi}, {"a": "a", "b": "b"})
        return m.chain(m.clip_by_global_norm(1.0), parts)

    tx = g.chain(build(g, **UP), g.params_ema(0.9, **UP))
    assert_close(flushed(tx, params, grads)[0], run_optax(build(optax), params, grads))


def inside(tx):
    return g.partition({"all": tx}, "all")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [g.adam(0.1, **UP), g.ema(0.9)], "no closed form for what ema does"),
        (lambda: [g.adam(0.1, **UP), g.clip(1.0)], "Put clip before scale_by_adam"),
        (lambda: [g.add_decayed_weights(0.1, **UP), g.sgd(0.1, 0.9, **UP)], "what trace then does"),
        (lambda: [g.add_decayed_weights(0.1), g.sgd(0.1, **UP)], "add_decayed_weights would leave"),
        (lambda: [g.adam(0.1, **UP), g.params_ema(0.9)], "Give it catch_up=True too"),
        (lambda: [optax.clip(1.0), g.adam(0.1, **UP)], "what custom does"),
        (lambda: [inside(g.scale_by_adam(**UP)), g.scale(-1)], "Move it inside partition"),
        (lambda: [g.scale_by_adam(**UP), inside(g.scale(-1))], "what partition then does"),
        (lambda: [g.scale_by_rms(**UP), g.densify(), g.sgd(0.1)], "Put densify first"),
        (lambda: [g.adam(0.1, 0.9, 0.5, **UP)], r"Keep b1 below sqrt\(b2\)"),
        (lambda: [g.adamw(2.0, weight_decay=0.5, **UP)], "weight_decay below 1"),
    ],
)
def test_a_chain_that_cannot_catch_up_is_refused_with_the_reason(stages, message):
    with pytest.raises(ValueError, match=message):
        g.chain(*stages())


@pytest.mark.parametrize("options", [{"dampening": 0.3}, {"lr_in_trace": True}])
def test_other_frameworks_forms_of_sgd_catch_up_too(options, x64):
    table, grads = TABLE.astype(float), sparse_gradients(STEPS, ROWS, 4, dtype=np.float64)
    dense_tx, tx = (
        g.sgd(0.05, 0.9, decoupled_weight_decay=0.5, catch_up=x, **options) for x in (0, 1)
    )
    want, _ = run(dense_tx, table, [rows.to_dense() for rows in grads])
    assert_close(flushed(tx, table, grads)[0], want, 1e-12)
