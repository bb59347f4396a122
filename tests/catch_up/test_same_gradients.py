"""Caught-up sparse runs against optax's dense ones, on the same gradients."""

import chex
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    dense,
    normal,
    run,
    run_optax,
    sparse_gradients,
)

CATCH_UP = {"catch_up": True}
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
    """Returns the distance from the dense run, relative to how far that run moved."""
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
    "decay into momentum": lambda m, **up: m.chain(
        m.add_decayed_weights(0.1, **up), m.sgd(DROPS, 0.9, True, **up)
    ),
    # These rates are exact in float32, so they do not depend on how XLA rounds the formula.
    "warm restarts": lambda m, **up: m.sgd(lambda n: (1 - n % 32 / 32) / 128, 0.99, **up),
    "two momenta": lambda m, **up: m.chain(m.sgd(DROPS, 0.9, **up), m.ema(0.8, **up)),
    "a norm between": lambda m, **up: m.chain(
        m.scale_by_rms(**up), m.clip_by_global_norm(1.0), m.sgd(0.1, 0.9, **up)
    ),
    "adadelta": lambda m, **up: m.adadelta(1.0, **up),
    "amsgrad": lambda m, **up: m.amsgrad(DROPS, eps=0.1, **up),
    "adamax": lambda m, **up: m.adamaxw(DROPS, weight_decay=0.1, **up),
    "lion": lambda m, **up: m.lion(DROPS, weight_decay=0.1, **up),
    "injected schedules": lambda m, **up: m.inject_hyperparams(m.sgd)(
        lambda n: 0.125 - n / 2048, lambda n: 0.5 + n / 512, **up
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", EXACT)
def test_exact_catch_up_equals_the_dense_optimizer_to_rounding(name, x64):
    table, grads = TABLE.astype(float), sparse_gradients(STEPS, ROWS, 4, dtype=np.float64)
    # optax's schedules compute in float32, where `1 - rate` would be rounded.
    got, want = (
        flushed(EXACT[name](g, **CATCH_UP), table, grads)[0],
        run_optax(EXACT[name](optax), table, grads),
    )
    assert_close(got, want, 1e-6 if name in ("rmsprop", "decay") else 1e-12)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["momentum", "rmsprop", "momentum and decay"])
def test_exact_catch_up_equals_the_dense_optimizer_in_float32_too(name):
    assert_close(
        flushed(EXACT[name](g, **CATCH_UP))[0], run_optax(EXACT[name](optax), TABLE, GRADS)
    )


ADAMS = {
    "adam": lambda m, **up: m.adam(0.01, **up),
    "adamw": lambda m, **up: m.adamw(0.01, weight_decay=0.3, **up),
    "cosine": lambda m, **up: m.adamw(COSINE, weight_decay=0.3, **up),
    "drops": lambda m, **up: m.adamw(DROPS, 0.9, 0.95, weight_decay=0.1, **up),
    "nesterov": lambda m, **up: m.adam(COSINE, nesterov=True, **up),
    "slow": lambda m, **up: m.adam(COSINE, 0.99, **up),
    "large eps": lambda m, **up: m.adam(0.01, eps=0.1, **up),
    "no first moment": lambda m, **up: m.adam(0.01, 0.0, **up),
    "adabelief": lambda m, **up: m.adabelief(COSINE, **up),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", ADAMS)
def test_adam_ends_within_one_percent_of_the_dense_movement(name):
    for steps in 15, STEPS:
        want = run_optax(ADAMS[name](optax), TABLE, GRADS[:steps])
        assert error(flushed(ADAMS[name](g, **CATCH_UP), grads=GRADS[:steps])[0], want) < 0.01


@pytest.mark.slow
@pytest.mark.parametrize("kind", [g.adamw, g.rowwise_adam])
def test_adam_variants_that_optax_lacks_end_where_the_dense_run_does(kind):
    want, _ = run(kind(COSINE, eps=1e-2, eps_hat=True), TABLE, dense(GRADS))
    assert error(flushed(kind(COSINE, eps=1e-2, eps_hat=True, **CATCH_UP))[0], want) < 3e-5


@pytest.mark.slow
def test_dense_and_none_gradients_may_come_between_sparse_ones():
    grads = [
        None if i % 3 == 0 else x.to_dense() if i % 50 == 1 else x for i, x in enumerate(GRADS)
    ]
    want, _ = run(g.adamw(COSINE, weight_decay=0.3), TABLE, dense(grads))
    assert (
        error(flushed(g.adamw(COSINE, weight_decay=0.3, **CATCH_UP), grads=grads)[0], want) < 5e-6
    )


@pytest.mark.slow
def test_a_rule_that_counts_the_whole_trees_steps_catches_up_across_none_gradients():
    def build(**up):
        return g.chain(g.ema(0.9, global_step=True, **up), g.sgd(COSINE))

    grads = [None if n % 3 == 0 else x for n, x in enumerate(GRADS[:40])]
    assert_close(flushed(build(**CATCH_UP), grads=grads)[0], run(build(), TABLE, dense(grads))[0])


@pytest.mark.slow
def test_a_mask_keeps_a_leaf_from_decaying():
    tx = g.chain(g.add_decayed_weights(0.5, "a", **CATCH_UP), g.sgd(1.0))
    nothing = g.SparseRows([], [], 1)
    got, _ = flushed(tx, {"a": jnp.ones(1), "b": jnp.ones(1)}, [{"a": nothing, "b": nothing}] * 3)
    assert_close(got, {"a": np.float32([1 / 8]), "b": np.float32([1])})


@pytest.mark.slow
def test_flush_twice_is_flush_once_and_leaves_dense_leaves_alone_and_training_goes_on():
    tx = g.chain(g.adamw(0.01, weight_decay=0.3, **CATCH_UP), g.params_ema(0.9, **CATCH_UP))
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
    assert error(got["table"], want["table"]) < 1e-5
    assert_close(got["bias"], want["bias"])


def test_flush_does_nothing_without_catch_up():
    for tx in g.adam(0.1), g.lazy(g.adam(0.1)):
        before = run(tx, TABLE, GRADS[:3])
        assert_equal(g.flush(tx, *before), before)


@pytest.mark.slow
def test_a_gap_of_a_million_steps_stays_finite_and_keeps_a_tiny_decay():
    tx = g.chain(g.adamw(1e-3, weight_decay=1e-3, **CATCH_UP), g.params_ema(0.999, **CATCH_UP))
    table, state = run(tx, jnp.ones(3), [g.SparseRows([0], [1.0], 3)])

    def idle(_, carry):
        return g.apply_gradients(tx, carry[0], g.SparseRows([], [], 3), carry[1], fused=False)

    table, state = jax.lax.fori_loop(0, 10**6, idle, (table, state))
    with jax.debug_nans(), jax.debug_infs():
        got, state = flush(tx, *run(tx, table, [g.SparseRows([1], [0.0], 3)], state))
    chex.assert_tree_all_finite((got, state))
    assert_close(got[1:], np.full(2, (1 - 1e-6) ** (10**6 + 2)), 1e-6)


def test_catch_up_keeps_one_number_a_row_and_a_history_that_grows_with_the_root_of_the_size():
    clock = jax.eval_shape(g.adamw(0.1, **CATCH_UP).init, abstract(10**6, 64))["catch_up"]
    assert sorted(x.shape for x in jax.tree.leaves(clock)) == [(1,), (1,), (6, 8192), (10**6,)]


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(
    ("shape", "num_rows", "ids", "first"),
    [
        ((700, 2), 700, 2, g.identity()),
        ((700, 2), 700, 2, g.clip_by_global_norm(1e9)),
        ((5, 2), 5, 4, g.clip_by_global_norm(1e9)),
        ((3, 200, 2), (3, 200), 2, g.identity()),
        ((9, 30, 2), 9, 1, g.identity()),
    ],
    ids=["raw", "coalesced", "small", "stacked", "whole tables"],
)
def test_rows_that_are_idle_for_longer_than_the_history_are_swept(
    shape, num_rows, ids, first, fused
):
    rng, depth = np.random.default_rng(0), np.size(num_rows)
    rows = rng.integers(0, np.prod(num_rows), (900, ids))
    rows[100:800] = np.where(np.prod(num_rows) < 10, -1, rows[100:800])
    grads = g.SparseRows(rows, normal(1, 900, ids, *shape[depth:]), num_rows)

    def final(tx, grads, **options):
        def step(carry, grad):
            return g.apply_gradients(tx, carry[0], grad, carry[1], **options), None

        table = normal(0, *shape)
        return flush(tx, *jax.lax.scan(step, (table, tx.init(table)), grads)[0])[0]

    def build(m, **up):
        return m.chain(m.add_decayed_weights(0.01, **up), m.sgd(lambda n: 1 / (99 + n), 0.99, **up))

    want = final(build(optax), jax.vmap(g.SparseRows.to_dense)(grads))
    assert_close(final(g.chain(first, build(g, **CATCH_UP)), grads, fused=fused), want)


@pytest.mark.slow
def test_after_a_block_of_none_gradients_the_schedule_is_read_where_the_leaf_stepped():
    grads = [None if 20 <= n < 120 else x for n, x in enumerate(GRADS)]
    want, _ = run(g.sgd(COSINE, 0.9), TABLE, dense(grads))
    assert_close(flushed(g.sgd(COSINE, 0.9, **CATCH_UP), grads=grads)[0], want)


@pytest.mark.slow
@pytest.mark.parametrize("how", ["set_hyperparams", "another optimizer", "state.hyperparams"])
def test_hyperparameters_may_change_with_no_flush(how):
    def final(grads, **up):
        make = g.inject_hyperparams(g.sgd) if how == "state.hyperparams" else g.sgd
        params, state = run(tx := make(0.1, 0.9, **up), TABLE, grads[:20])
        if how == "set_hyperparams":
            state = g.set_hyperparams(tx, state, learning_rate=0.01, momentum=0.5)
        elif how == "another optimizer":
            tx = g.sgd(0.01, 0.5, **up)
        else:
            state.hyperparams.update(learning_rate=jnp.float32(0.01), momentum=jnp.float32(0.5))
        return flush(tx, *run(tx, params, grads[20:40], state))[0]

    assert_close(final(GRADS, **CATCH_UP), final(dense(GRADS)))


@pytest.mark.slow
@pytest.mark.parametrize("wrap", [lambda x: x, g.inject_hyperparams], ids=["plain", "injected"])
def test_a_new_eps_asks_for_a_flush_and_is_right_after_one(wrap):
    tx = g.apply_if_finite(wrap(g.adam)(0.01, **CATCH_UP), 2)
    params, state = run(tx, TABLE, GRADS[:20])
    g.set_hyperparams(tx, state, b1=0.8, learning_rate=0.1)
    with pytest.raises(ValueError, match=r"the new eps(.|\n)*gradtx\.flush"):
        g.set_hyperparams(tx, state, eps=1e-3)
    params, state = flush(tx, params, state)
    got, _ = flush(tx, *run(tx, params, GRADS[20:40], g.set_hyperparams(tx, state, eps=1e-3)))
    theirs = optax.inject_hyperparams(optax.adam)(0.01, eps=lambda n: jnp.where(n < 20, 1e-8, 1e-3))
    assert_close(got, run_optax(theirs, TABLE, GRADS[:40]))


@pytest.mark.slow
def test_betas_whose_idle_steps_hardly_shrink_get_the_dense_result():
    tx = g.adam(0.01, 0.85, 0.85, **CATCH_UP)
    assert error(flushed(tx)[0], run_optax(optax.adam(0.01, 0.85, 0.85), TABLE, GRADS)) < 2e-6
    for name, b2 in ("adam", 0.85), ("adam", 0.5), ("adamax", 0.92):
        tx = g.from_config(g.to_config(getattr(g, name)(0.01, 0.9, b2, 0.01, **CATCH_UP)))
        theirs = getattr(optax, name)(0.01, 0.9, b2, 0.01)
        assert_close(run(tx, TABLE, GRADS[:20])[0], run_optax(theirs, TABLE, GRADS[:20]))


FALLING = g.linear_schedule(1.0, 0.1, 40)
TENTH = optax.masked(optax.scale(0.1), {"a": True, "b": False})
AFTER = {
    "masked": (g.masked(g.scale(0.1), "a"), TENTH),
    "scale_by_group": (g.scale_by_group({"a": 0.1, "[ab]": 1.0}), TENTH),
    "partition": (g.partition({"a": g.scale(0.1), "b": g.identity()}, {"a": "a", "b": "b"}), TENTH),
    "injected": (g.inject_hyperparams(g.sgd)(FALLING), optax.sgd(FALLING)),
    "plateau": (g.contrib.reduce_on_plateau(0.5, 9), optax.contrib.reduce_on_plateau(0.5, 9)),
}


@pytest.mark.slow
@pytest.mark.parametrize("name", AFTER)
def test_a_rate_after_adam_applies_to_the_missed_steps_too(name):
    (ours, theirs), params = AFTER[name], {"a": TABLE, "b": TABLE}
    tx, grads = g.chain(g.adamw(0.1, **CATCH_UP), ours), [{"a": x, "b": x} for x in GRADS[:40]]
    want = run_optax(optax.chain(optax.adamw(0.1), theirs), params, grads, value=1.0)
    assert_close(flush(tx, *run(tx, params, grads, value=1.0))[0], want)


@pytest.mark.slow
def test_muons_adam_leaves_catch_up():
    def build(m, **up):
        layouts = {"table": None, "matrix": m.contrib.MuonDimensionNumbers()}
        return m.contrib.muon(0.02, muon_weight_dimension_numbers=layouts, **up)

    params = {"table": TABLE, "matrix": normal(1, 4, 3)}
    grads = [{"table": rows, "matrix": rows.values} for rows in GRADS[:30]]
    got, want = (
        flushed(build(g, **CATCH_UP), params, grads)[0],
        run_optax(build(optax), params, grads),
    )
    assert_close(got["table"], want["table"])


@pytest.mark.slow
def test_the_average_of_weights_that_move_while_idle_is_the_dense_one():
    def average(grads, **up):
        rate = g.masked(g.scale(0.5), True)
        tx = g.chain(g.adamw(COSINE, weight_decay=0.3, **up), rate, g.params_ema(0.95, **up))
        params, state = run(tx, TABLE, grads)
        return g.averaged_params(tx, state, params)

    assert_close(average(GRADS, **CATCH_UP), average(dense(GRADS)))


@pytest.mark.slow
def test_wrappers_catch_up_inside():
    params, grads = {"a": TABLE, "b": TABLE}, [{"a": x, "b": x} for x in GRADS]

    def build(m, **up):
        multi = m.MultiSteps(m.sgd(0.1, 0.8, **up), 3, **({"max_rows": {"b": 4}} if up else {}))
        parts = m.partition({"a": m.sgd(0.1, 0.9, **up), "b": multi}, {"a": "a", "b": "b"})
        return m.chain(m.clip_by_global_norm(1.0), parts)

    tx = build(g, **CATCH_UP)
    assert_close(flushed(tx, params, grads)[0], run_optax(build(optax), params, grads))


def inside(tx):
    return g.partition({"all": tx}, "all")


@pytest.mark.parametrize(
    ("stages", "message"),
    [
        (lambda: [g.adam(0.1, **CATCH_UP), g.ema(0.9)], "Give it catch_up=True too"),
        (
            lambda: [g.add_decayed_weights(0.1), g.sgd(0.1, **CATCH_UP)],
            "add_decayed_weights does not catch up",
        ),
        (lambda: [g.adam(0.1, **CATCH_UP), g.params_ema(0.9)], "Give it catch_up=True too"),
        (lambda: [g.adam(0.1, **CATCH_UP), g.lazy(g.ema(0.9))], "ema does not catch up"),
        (lambda: [g.params_ema(0.9, global_step=True, **CATCH_UP)], "Do without catch_up"),
        (lambda: [optax.clip(1.0), g.adam(0.1, **CATCH_UP)], "what custom does"),
        (lambda: [inside(g.scale_by_adam(**CATCH_UP)), g.scale(-1)], "Move it inside partition"),
        (
            lambda: [g.scale_by_adam(**CATCH_UP), inside(g.clip(1.0))],
            "partition cannot come after scale_by_adam",
        ),
        (
            lambda: [g.add_decayed_weights(0.1), g.adam(0.1, **CATCH_UP)],
            "scale_by_adam cannot come after add_decayed_weights",
        ),
        (lambda: [g.scale_by_adam(**CATCH_UP), inside(g.trace(0.9))], "a whole chain of its own"),
        (lambda: [g.scale_by_rms(**CATCH_UP), g.densify(), g.sgd(0.1)], "Put densify first"),
        (
            lambda: [g.inject_hyperparams(g.adam)(0.1, eps=FALLING, **CATCH_UP)],
            "a schedule for eps",
        ),
        (lambda: [g.scale_by_lion(mode="smooth", **CATCH_UP)], "Use mode='hard'"),
    ],
)
def test_a_chain_that_cannot_catch_up_is_refused_with_the_reason(stages, message):
    with pytest.raises(ValueError, match=message):
        g.chain(*stages())


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        lambda m, **up: m.chain(m.adam(0.1, **up), m.clip(0.05)),
        lambda m, **up: m.chain(m.add_decayed_weights(0.1, **up), m.adam(0.1, **up)),
        lambda m, **up: m.adadelta(1.0, weight_decay=0.1, **up),
    ],
    ids=["clipped updates", "decay into Adam", "decay into Adadelta"],
)
def test_what_has_no_closed_form_gets_advice_that_gives_the_dense_result(build):
    with pytest.raises(ValueError, match="dense cost, do without catch_up"):
        build(g, **CATCH_UP)
    got, _ = run(build(g), TABLE, GRADS[:5])
    assert_close(got, run_optax(build(optax), TABLE, GRADS[:5]))


@pytest.mark.slow
def test_the_advice_for_wrappers_gives_the_dense_result():
    params, grads = {"a": TABLE, "b": TABLE}, [{"a": x, "b": x} for x in GRADS[:20]]
    decay = optax.masked(optax.add_decayed_weights(0.5), {"a": True, "b": False})
    want = run_optax(optax.chain(optax.trace(0.9), decay, optax.scale(-0.1)), params, grads)
    stages = g.trace(0.9, **CATCH_UP), g.add_decayed_weights(0.5, "a", **CATCH_UP), g.scale(-0.1)
    groups = {"a": g.chain(*stages), "b": g.chain(stages[0], stages[2])}
    for tx in g.chain(*stages), g.partition(groups, {"a": "a", "b": "b"}):
        assert_close(flushed(tx, params, grads)[0], want)


@pytest.mark.slow
def test_freezing_after_or_around_an_optimizer_that_catches_up_gives_the_dense_result():
    params, grads = {"a": TABLE, "b": TABLE}, [{"a": x, "b": x} for x in GRADS[:20]]
    tx, frozen = g.sgd(0.1, 0.9, **CATCH_UP), {"a": False, "b": True}
    want = run_optax(optax.chain(optax.sgd(0.1, 0.9), optax.freeze(frozen)), params, grads)
    for each in g.selective_transform(tx, freeze_mask=frozen), g.chain(tx, g.freeze(frozen)):
        assert_close(flushed(each, params, grads)[0], want)


@pytest.mark.slow
@pytest.mark.parametrize("options", [{"dampening": 0.3}, {"lr_in_trace": True}])
def test_other_frameworks_forms_of_sgd_catch_up_too(options, x64):
    table, grads = TABLE.astype(float), sparse_gradients(STEPS, ROWS, 4, dtype=np.float64)
    dense_tx, tx = (
        g.sgd(0.05, 0.9, decoupled_weight_decay=0.5, catch_up=x, **options) for x in (0, 1)
    )
    want, _ = run(dense_tx, table, [rows.to_dense() for rows in grads])
    assert_close(flushed(tx, table, grads)[0], want, 1e-12)
