"""Whatever the optimizer, ``TrainState`` ends where dense training does."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests import catalogue
from tests.runs import assert_close, normal
from tests.train_state.problem import (
    ROWS,
    batches,
    create,
    distance,
    loss,
    start,
    train,
    train_dense,
)

IDS = batches(12)


def table_step(tx):
    return create(tx).summary(loss, IDS[0]).steps["table"]


def catalogue_loss(params, ids):
    return jnp.mean((params["table"][ids] @ params["bias"] - 1) ** 2)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.exhaustive("adamw", "lamb")
@pytest.mark.parametrize(
    "tx",
    [x for x in catalogue.TRANSFORMS + catalogue.WITH_MORE_INPUTS[3:5] if "lazy" not in repr(x)],
    ids=catalogue.name,
)
def test_every_optimizer_gives_the_weights_and_state_of_its_dense_run(tx):
    if catalogue.name(tx) == "scale_by_muon":
        tx = g.masked(tx, "table")
    params = {"table": normal(0, ROWS, 4), "bias": normal(1, 4)}
    state, opt_state, step = create(tx, params), tx.init(params), g.train_step(catalogue_loss, tx)
    for ids in IDS[:3]:
        params, opt_state, _ = step(params, opt_state, ids)
        state, _ = state.minimize(catalogue_loss, ids)
    assert_close((state.params, state.opt_state), (params, opt_state))


def decay(m):
    return m.add_decayed_weights(0.1)


SPARSE = {
    "adamw": lambda m: m.adamw(m.cosine_decay_schedule(0.01, 50), weight_decay=0.1),
    "sgd": lambda m: m.sgd(0.01),
    "momentum with decay": lambda m: m.chain(decay(m), m.sgd(0.01, 0.9, nesterov=True)),
    "adagrad": lambda m: m.adagrad(0.1),
    "rmsprop": lambda m: m.rmsprop(0.01, momentum=0.9),
    "amsgrad": lambda m: m.amsgrad(0.01),
    "adamax": lambda m: m.adamax(0.01),
    "nadamw": lambda m: m.nadamw(0.01),
    "clipped": lambda m: m.chain(m.clip_by_global_norm(0.5), m.adam(0.01, b2=0.95)),
    "named": lambda m: m.named_chain(("clip", m.clip(1.0)), ("step", m.adam(0.01))),
    "finite": lambda m: m.apply_if_finite(m.adam(0.01), 3),
    "injected": lambda m: m.inject_hyperparams(m.adamw)(m.linear_schedule(0.01, 0.0, 50)),
    "beside lamb": lambda m: m.partition(
        {"a": m.adam(0.01), "b": m.lamb(0.01)}, {"table": "a", "small": "b", "head": "b"}
    ),
}
DENSE = {
    "b1 = b2": (lambda m: m.adam(0.01, 0.95, 0.95, 1e-4), "b1 and b2"),
    "b1 > b2": (lambda m: m.adam(0.001, 0.99, 0.9, 1e-2), "b1 and b2"),
    "lion": (lambda m: m.lion(0.001), "Lion"),
    "adabelief": (lambda m: m.adabelief(0.01), "AdaBelief"),
    "radam": (lambda m: m.radam(0.01), "radam"),
    "yogi": (lambda m: m.yogi(0.01), "yogi"),
    "lamb": (lambda m: m.lamb(0.01), "whole array"),
    "decay into adam": (lambda m: m.chain(decay(m), m.adam(0.01)), "decay"),
    "a clip after adam": (lambda m: m.chain(m.adam(0.01), m.clip(0.005)), "clip"),
    "a scheduled eps": (
        lambda m: m.inject_hyperparams(m.adam)(0.01, eps=m.linear_schedule(1e-3, 1e-2, 9)),
        "eps",
    ),
    "accumulated": (lambda m: m.MultiSteps(m.adam(0.01), 3), "MultiSteps"),
    "optax's": (lambda m: optax.adamw(0.01), "custom"),
    "with a stage of optax's": (lambda m: m.chain(m.adam(0.01), optax.ema(0.5)), "custom"),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("kind", SPARSE)
def test_a_sparse_run_ends_where_optaxs_does(kind, fused):
    tx = SPARSE[kind](g)
    assert table_step(tx).sparse
    got = train(create(tx), IDS, fused=fused).params
    assert_close(got, train_dense(SPARSE[kind](optax), IDS)[0])


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", DENSE)
def test_a_table_that_cannot_catch_up_takes_dense_steps_and_the_summary_says_why(kind):
    build, reason = DENSE[kind]
    step = table_step(build(g))
    assert not step.sparse
    assert reason in step.reason
    assert_close(train(create(build(g)), IDS).params, train_dense(build(optax), IDS)[0])
    with pytest.raises(ValueError, match=r"'table' is in sparse=, but its step would be dense"):
        create(build(g)).minimize(loss, IDS[0], sparse="table")


@pytest.mark.slow
def test_the_advice_for_a_selected_table_that_would_be_dense_works():
    own = g.partition({"a": g.adam(0.01), "b": g.lion(0.001)}, {"a": "table", "b": "*"})
    for tx in own, g.lazy(g.lion(0.001)):
        state = train(create(tx), IDS[:2], sparse="table")
        assert state.summary(loss, IDS[0], sparse="table").steps["table"].sparse


@pytest.mark.slow
def test_lazy_keeps_its_meaning():
    tx = g.lazy(g.adamw(0.01))
    step, params = g.train_step(loss, tx, sparse=True), start()
    opt_state = tx.init(params)
    for ids in IDS:
        params, opt_state, _ = step(params, opt_state, ids)
    state = train(create(tx), IDS)
    assert_close((state.params, state.opt_state), (params, opt_state))
    untouched = np.setdiff1d(np.arange(ROWS), IDS)
    np.testing.assert_array_equal(state.params["table"][untouched], start()["table"][untouched])


@pytest.mark.slow
@pytest.mark.parametrize(("b1", "b2"), [(0.9, 0.95), (0.9, 0.999), (0.98, 0.99)])
def test_adam_is_within_three_thousandths_where_eps_is_near_the_gradients(b1, b2):
    all_ids = batches(400)

    def scaled(params, ids):
        return 0.01 * loss(params, ids)

    tx, theirs = (m.adam(0.001, b1, b2, eps=1e-3) for m in (g, optax))
    assert table_step(tx).sparse
    got = train(create(tx), all_ids, scaled).params
    assert distance(got, train_dense(theirs, all_ids, fn=scaled)[0]) < 0.003


@pytest.mark.slow
def test_a_schedule_that_brings_b1_up_to_b2_is_followed_exactly_from_there_on():
    def build(m):
        return m.inject_hyperparams(m.adam)(0.01, m.linear_schedule(0.5, 0.97, 3), 0.95, 1e-2)

    got = train(create(build(g)), IDS).params
    assert distance(got, train_dense(build(optax), IDS)[0]) < 2e-6


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        optax.lbfgs,
        lambda: optax.chain(optax.adam(0.1), optax.contrib.reduce_on_plateau(patience=1)),
        lambda: optax.polyak_sgd(0.1),
    ],
    ids=["lbfgs", "plateau", "polyak"],
)
def test_optaxs_optimizers_get_the_loss_that_they_ask_for(build):
    tx, params = build(), start()
    opt_state = tx.init(params)

    @jax.jit
    def step(params, opt_state, ids):
        value, grads = jax.value_and_grad(loss)(params, ids)
        extra = {"value": value, "grad": grads, "value_fn": lambda params: loss(params, ids)}
        updates, opt_state = tx.update(grads, opt_state, params, **extra)
        return optax.apply_updates(params, updates), opt_state

    for ids in IDS[:3]:
        params, opt_state = step(params, opt_state, ids)
    assert_close(train(create(tx), IDS[:3]).params, params)


@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.exhaustive
@pytest.mark.parametrize("library", [g, optax])
def test_lookahead_takes_optaxs_pair_of_weights(library):
    tx, theirs = (m.lookahead(m.sgd(0.01, 0.9), 2, 0.5) for m in (library, optax))
    params = optax.LookaheadParams.init_synced(start())
    state, opt_state = create(tx, params), theirs.init(params)
    for ids in IDS[:3]:
        state = state.apply_gradients(grads=jax.grad(loss)(state.params.fast, ids))
        updates, opt_state = theirs.update(jax.grad(loss)(params.fast, ids), opt_state, params)
        params = optax.apply_updates(params, updates)
    assert_close(state.params, params)


@pytest.mark.slow
def test_float16_weights_get_a_loss_scale_that_keeps_small_gradients():
    def faint(params, ids):
        return 1e-8 * jnp.sum(params["table"][ids].astype(jnp.float32))

    params = {"table": jnp.zeros((ROWS, 4), jnp.float16)}
    assert not jax.grad(faint)(params, IDS[0])["table"].any()
    tx = g.sgd(1e6, 0.5)
    state, value = create(tx, params).minimize(faint, np.array([3]))
    state, value = state.minimize(faint, np.array([3, 5]))
    assert_close(value, np.float32(-4e-10), 1e-12)
    assert_close(np.float32(state.params["table"][3:6, 0]), np.float32([-0.025, 0, -0.01]))
    assert jax.tree.structure(state.opt_state) == jax.tree.structure(tx.init(params))


@pytest.mark.slow
def test_a_float16_step_that_overflows_is_skipped():
    def steep(params, ids):
        return 100 * jnp.sum(params["table"][ids].astype(jnp.float32))

    state = create(g.sgd(0.01), {"table": jnp.zeros((ROWS, 4), jnp.float16)})
    firsts = [
        (state := train(state, [np.array([3])], steep)).params["table"][3, 0] for _ in range(9)
    ]
    assert firsts[0] == 0
    assert firsts[-1] - firsts[-2] == -1


@pytest.mark.slow
def test_training_goes_on_past_two_to_the_31_steps():
    state = create(g.sgd(0.01, 0.9))
    near_the_end = jax.tree.map(
        lambda x: jnp.full_like(x, 2**31 - 256) if x.dtype == jnp.int32 else x, state
    )
    all_ids = batches(300)
    got = train(near_the_end, all_ids)
    assert_close(got.params, train_dense(optax.sgd(0.01, 0.9), all_ids)[0])
    assert got.step == 2**31 - 1
