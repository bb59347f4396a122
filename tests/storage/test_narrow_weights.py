"""16-bit weights follow float32 training on average, with no key, and so do 16-bit averages."""

import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization
from jax import lax

import gradtx as g
from tests.runs import abstract, assert_close, assert_equal, dense_scratch, normal, run

pytestmark = pytest.mark.usefixtures("standard_promotion")
BF16 = jnp.bfloat16


def total(w):
    return jnp.sum(w, dtype="f")


def two_calls(tx, w, state, with_params=True):
    updates, state = tx.update(jnp.ones_like(w), state, w if with_params else None)
    return g.apply_updates(w, updates), state


def on_rows(tx, w, state):
    updates, state = tx.update(g.grad(lambda w: total(w[jnp.arange(len(w))]))(w), state, w)
    return g.apply_updates(w, updates), state


STEPS = {
    "two calls": two_calls,
    "no params": functools.partial(two_calls, with_params=False),
    "rows": on_rows,
    "kernel": lambda tx, w, state: g.apply_gradients(tx, w, jnp.ones_like(w), state),
    "XLA": lambda tx, w, state: g.apply_gradients(tx, w, jnp.ones_like(w), state, fused=False),
    "wide gradients": lambda tx, w, state: g.apply_gradients(tx, w, jnp.ones(w.shape), state),
    "train_step": lambda tx, w, state: g.train_step(total, tx)(w, state)[:2],
}


def moved(step, tx, w, steps):
    end, _ = lax.fori_loop(0, steps, lambda _, x: step(tx, *x), (w, tx.init(w)))
    assert end.dtype == w.dtype
    return np.float32(w).mean() - np.float32(end).mean()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [BF16, jnp.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("kind", [g.adam, g.sgd])
@pytest.mark.parametrize("name", STEPS)
def test_a_constant_update_far_below_the_resolution_moves_the_weights_by_its_sum(name, kind, dtype):
    got = moved(STEPS[name], kind(2**-15), jnp.ones((512, 8), dtype), 2048)
    assert got == pytest.approx(2**-4, rel=0.015)


@pytest.mark.slow
@pytest.mark.parametrize("name", ["two calls", "kernel"])
def test_a_lone_weight_keeps_moving_for_more_steps_than_one_sweep_of_the_last_bits(name):
    got = moved(STEPS[name], g.sgd(2**-16), jnp.ones((), BF16), 30_000)
    assert got == pytest.approx(30_000 * 2**-16, rel=0.3)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["two calls", "wide gradients", "train_step"])
def test_an_optimizer_of_optax_that_counts_no_steps_moves_them_too(name):
    got = moved(STEPS[name], optax.sgd(2**-12), jnp.ones(4096, BF16), 256)
    assert got == pytest.approx(2**-4, rel=0.015)


@pytest.mark.slow
def test_a_train_state_counts_the_steps_for_an_optimizer_that_does_not():
    start = g.TrainState.create(params=jnp.ones((), BF16), tx=optax.sgd(2**-11))
    for step in (
        lambda x: x.minimize(total)[0],
        lambda x: x.apply_gradients(grads=jnp.ones((), BF16)),
    ):
        end = lax.fori_loop(0, 1024, lambda _, x, step=step: step(x), start)
        assert float(end.params) == pytest.approx(0.5, abs=0.13)


def lookup_loss(table, ids):
    return total(table[ids])


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
def test_weight_decay_shrinks_the_rows_that_no_batch_reads_and_all_readers_agree(fused):
    state = g.TrainState.create(
        params=jnp.ones((2000, 8), BF16), tx=g.adamw(0.01, weight_decay=1e-3)
    )
    for _ in range(100):
        state, _ = state.minimize(lookup_loss, jnp.array([0, 1]), fused=fused)
    ids = jnp.arange(5, 900, 7)
    rows, flushed = state.evaluate(lambda t: t[ids]), state.replace(tx=g.adamw(0.02))
    assert_equal((rows, flushed.params), (state.params[ids], state.params))
    assert 1 - np.float32(state.params[2:]).mean() == pytest.approx(1e-3, rel=0.05)


@pytest.mark.slow
def test_a_resumed_run_the_other_back_end_and_dense_steps_round_alike():
    def train(state, steps, **options):
        for n in steps:
            state, _ = state.minimize(lookup_loss, jnp.arange(n, n + 50), **options)
        return state

    def start():
        return g.TrainState.create(params=normal(0, 2000, 8, dtype=BF16), tx=g.sgd(2**-10))

    want = train(start(), range(8)).params
    saved = serialization.to_bytes(train(start(), range(4)))
    assert_equal(train(serialization.from_bytes(start(), saved), range(4, 8)).params, want)
    assert_equal(train(start(), range(8), fused=False).params, want)
    assert_equal(train(start(), range(8), sparse=False).params, want)
    assert jnp.sum(want != start().params) > 100


@pytest.mark.slow
def test_replicas_round_alike():
    tx, w = g.adam(1e-3), normal(0, 300, dtype=BF16)
    copies = jax.tree.map(lambda x: jnp.stack([x] * 4), (w, tx.init(w)))
    for name in "two calls", "XLA":
        got, _ = jax.pmap(functools.partial(STEPS[name], tx))(*copies)
        assert (np.asarray(got) == np.asarray(got)[0]).all()
        assert (np.asarray(got)[0] != np.asarray(w)).any()


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
def test_rounding_needs_no_array_of_noise(fused):
    assert dense_scratch(g.sgd(0.1), abstract(2000, 1000, dtype=BF16), fused=fused) < 1e5


def test_updates_stay_those_of_float32_and_one_that_aims_at_zero_reaches_it():
    tx, w = g.chain(g.sgd(1e-4), g.keep_params_nonnegative()), jnp.array([1, 1e-5], BF16)
    for count, off in (0, 0), (9, 1e-5), (10**6 + 4095, 4e-3):
        updates, _ = tx.update(jnp.ones(2), g.tree.set(tx.init(w), count=count), w)
        assert abs(updates[0] / np.float32(-1e-4) - 1) <= off
        assert g.apply_updates(w, updates)[1] == 0


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "step",
    [
        lambda mean, x: g.moving_average(mean, x, 0.999, zero_debias=False),
        lambda mean, x: g.update_moment(x, mean, 0.999, 1),
        lambda mean, x: g.update_moment_per_elem_norm(x, mean, 0.999, 1),
        lambda mean, x: g.incremental_update(x, mean, 0.001),
        lambda mean, x: 2 - g.update_infinity_moment(0 * x, 2 - mean, 0.999, 0.0),
    ],
)
def test_an_average_of_16_bit_values_does_not_stall(step):
    with jax.numpy_dtype_promotion("strict"):
        mean = jnp.ones((), BF16)
        for _ in range(200):
            mean = step(mean, jnp.full((), 2, BF16))
    assert float(mean) == pytest.approx(2 - 0.999**200, abs=1e-4)


@pytest.mark.slow
def test_a_slow_average_in_optaxs_accumulator_dtype_does_not_stall():
    tx, grads = g.ema(0.999, accumulator_dtype=BF16), [jnp.ones(4096)] * 1000
    _, state = run(tx, jnp.zeros(4096), grads)
    assert np.float32(state["ema"]["ema"]).mean() == pytest.approx(1 - 0.999**1000, rel=0.01)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [BF16, jnp.float16], ids=["bfloat16", "float16"])
@pytest.mark.parametrize("inner", [g.adamw(1e-3, weight_decay=0.5), optax.lamb(1e-3)])
def test_a_master_copy_takes_the_weights_that_were_edited_and_keeps_the_others(inner, dtype):
    tx, w, grads = g.master_weights(inner), normal(0, 6, 4, dtype=dtype), [normal(1, 6, 4)] * 3
    w, state = run(tx, w, grads, jit=True)
    own = state["master_weights"]
    want, _ = run(inner, own["master"].at[2].set(5), grads, own["inner_state"])
    got, state = run(tx, w.at[2].set(5), grads, state, jit=True)
    assert_close(state["master_weights"]["master"], want, 1e-6)
    assert_equal(got, state["master_weights"]["master"].astype(dtype))


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
def test_a_master_table_that_catches_up_follows_loaded_weights_in_rows_that_no_batch_reads(fused):
    def loss(table, ids):
        return total(table[ids] ** 2)

    def train(state):
        values = []
        for n in range(20):
            state, value = state.minimize(loss, jnp.array([n, 7]), fused=fused)
            values.append(value)
        return state.params, state.opt_state, values

    tx, loaded = g.master_weights(g.adamw(0.1, weight_decay=0.1)), normal(0, 2000, 8, dtype=BF16)
    blank = g.TrainState.create(params=jnp.ones_like(loaded), tx=tx)
    assert_equal(
        train(blank.replace(params=loaded)), train(g.TrainState.create(params=loaded, tx=tx))
    )


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [g.lookahead(g.sgd(0.1), 2, 0.5), g.contrib.schedule_free_adamw(0.1), g.contrib.prodigy()],
)
def test_other_copies_of_the_weights_follow_weights_that_are_loaded_after_init(tx):
    loaded, grads = normal(0, 4), [normal(1, 4)] * 4
    assert_equal(run(tx, loaded, grads, tx.init(jnp.zeros(4)))[0], run(tx, loaded, grads)[0])


def test_a_stage_that_would_change_the_update_of_a_master_copy_is_an_error_whose_advice_works():
    w, grads = jnp.ones(3, BF16), [jnp.ones(3)] * 8
    with pytest.raises(ValueError, match="Move scale inside master_weights"):
        run(g.chain(g.master_weights(g.sgd(2**-7)), g.scale(0.5)), w, grads)
    assert (
        run(g.master_weights(g.chain(g.sgd(2**-7), g.scale(0.5))), w, grads)[0] == 31 / 32
    ).all()


SCALING = g.dynamic_loss_scale(g.sgd(0.5), initial_scale=8.0)


def own_step(loss):
    def step(w, state):
        return SCALING.update(jax.grad(loss)(w, state), state, w)[0]

    return step


def unscaled(w, state):
    return lax.cond(w[0] > 0, lambda: jnp.sum(w**2), lambda: jnp.sum(w))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "transform",
    [
        jax.jit,
        lambda step: lambda w, state: lax.scan(lambda x, _: (x, step(*x)), (w, state), length=1)[1],
        lambda step: lambda *x: jax.pmap(step)(*jax.tree.map(lambda a: jnp.stack([a] * 2), x)),
    ],
    ids=["jit", "scan", "pmap"],
)
def test_a_loss_that_was_never_scaled_is_an_error_whose_advice_works(transform):
    w = jnp.ones(2)
    with pytest.raises(ValueError, match=r"never multiplied by it(.|\n)*scale_loss"):
        transform(own_step(unscaled))(w, SCALING.init(w))
    scaled = own_step(lambda w, state: g.scale_loss(SCALING, state, unscaled(w, state)))
    assert (transform(scaled)(w, SCALING.init(w)) == -1).all()


@pytest.mark.slow
def test_an_unscaled_loss_is_seen_in_an_inner_function_and_through_a_train_state():
    def step(state, scales):
        def loss(w):
            return g.scale_loss(SCALING, state.opt_state, total(w**2)) if scales else total(w**2)

        return state.apply_gradients(grads=jax.jit(jax.grad(loss))(state.params))

    state, step = (
        g.TrainState.create(params=jnp.ones(2), tx=SCALING),
        jax.jit(step, static_argnums=1),
    )
    with pytest.raises(ValueError, match="never multiplied by it"):
        step(state, False)
    assert (step(state, True).params == 0).all()


def test_gradients_that_were_scaled_by_hand_or_in_another_function_are_accepted():
    w, state = jnp.ones(2), SCALING.init(jnp.ones(2))
    by_hand = own_step(lambda w, state: state["dynamic_loss_scale"]["scale"] * unscaled(w, state))
    assert (jax.jit(by_hand)(w, state) == -1).all()
    assert (jax.jit(lambda x, state: SCALING.update(2 * x, state)[0])(8 * w, state) == -1).all()
