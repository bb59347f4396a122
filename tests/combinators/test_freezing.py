"""A frozen leaf never moves and counts in no norm. The oracle is the model without that leaf."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import assert_close, assert_equal, normal, run, run_optax, scratch_bytes

pytestmark = pytest.mark.usefixtures("standard_promotion")


def model(seed, size=1):
    return {"body": size * normal(seed, 5, 3), "head": normal(seed + 50, 3, 2)}


PARAMS, GRADS = model(0), [model(seed, 1000) for seed in (1, 2, 3)]
WAYS = {
    "freeze": g.freeze("body"),
    "selective_transform": g.selective_transform(g.identity(), freeze_mask="body"),
    "partition": g.partition(
        {"off": g.set_to_zero(), "on": g.identity()}, {"off": "body", "on": "*"}
    ),
    "masked": g.masked(g.set_to_zero(), "body"),
    "optax's set_to_zero": g.masked(optax.set_to_zero(), "body"),
    "a factor of 0": g.scale_by_group({"body": 0}),
    "nested": g.apply_if_finite(g.named_chain(("off", g.freeze("body"))), 1),
}


def around(lib, *middle):
    before = lib.clip_by_global_norm(1.0), lib.add_decayed_weights(0.5)
    return lib.chain(
        *before, *middle, lib.adamw(0.1, weight_decay=0.5), lib.clip_by_global_norm(0.1)
    )


def head_alone(tx, runner=run_optax):
    return runner(tx, {"head": PARAMS["head"]}, [{"head": x["head"]} for x in GRADS])


def through_train_state(tx):
    state = g.TrainState.create(params=PARAMS, tx=tx)
    for grads in GRADS:
        state, _ = state.minimize(optax.tree.vdot, grads)
    return state.params


@pytest.mark.exhaustive
@pytest.mark.parametrize("way", WAYS)
def test_a_frozen_leaf_is_left_out_of_the_stages_before_and_after(way):
    tx, want = around(g, WAYS[way]), head_alone(around(optax))
    for got in run(tx, PARAMS, GRADS)[0], through_train_state(tx):
        assert_equal(got["body"], PARAMS["body"])
        assert_close(got["head"], want["head"])


OTHERS = {
    "optax": optax.chain(optax.clip_by_global_norm(1.0), optax.adamw(0.1, weight_decay=0.5)),
    "stateless": g.stateless(lambda u, w: jax.tree.map(lambda a, b: -0.01 * a - 0.1 * b, u, w)),
    "lookahead": g.lookahead(g.adamw(0.1), 2, 0.5),
    "MultiSteps": g.MultiSteps(g.adamw(0.1), 2),
    "sam": g.contrib.sam(g.adamw(0.1), g.chain(g.contrib.normalize(), g.sgd(0.1))),
    "prodigy": g.contrib.prodigy(weight_decay=0.5, estim_lr0=0.1),
    "schedule_free": g.contrib.schedule_free_adamw(0.1, weight_decay=0.5),
    "muon": g.contrib.muon(0.1, weight_decay=0.5),
    "lbfgs": g.lbfgs(0.1, linesearch=None),
    "noise": g.chain(g.add_noise(0.0, 0.0), g.lamb(0.1, weight_decay=0.5)),
    "inject": g.inject_hyperparams(g.adamw)(0.1, weight_decay=0.5),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", OTHERS)
def test_any_optimizer_trains_the_other_leaves_as_if_the_frozen_one_were_not_there(name):
    got, _ = run(g.chain(g.freeze("body"), OTHERS[name]), PARAMS, GRADS, jit=True)
    assert_equal(got["body"], PARAMS["body"])
    assert_close(got["head"], head_alone(OTHERS[name], run)[0]["head"])


@pytest.mark.slow
def test_a_line_search_leaves_a_frozen_leaf_out():
    def loss(p):
        return jnp.sum((p["body"] @ p["head"] - 1) ** 2)

    state = g.TrainState.create(params=PARAMS, tx=g.chain(g.freeze("body"), g.lbfgs()))
    for _ in range(15):
        state, _ = state.minimize(loss)
    best = np.linalg.lstsq(PARAMS["body"], np.ones((5, 2)))[0].astype("f")
    assert_close(state.params, {"body": PARAMS["body"], "head": best})


def test_a_nan_in_a_frozen_leaf_skips_no_step_and_is_in_no_metric():
    tx = g.apply_if_finite(g.chain(g.sgd(1.0), g.freeze("body")), 5)
    params, grads = {"body": 0.0, "head": 0.0}, {"body": jnp.nan, "head": 2.0}
    assert_equal(run(tx, params, [grads])[0], {"body": 0.0, "head": -2.0})
    assert g.metrics(tx, tx.init(params), grads)["grad_norm"] == 2


def test_the_average_of_a_frozen_leaf_is_the_leaf_even_if_it_was_loaded_after_init():
    tx = g.chain(g.freeze("body"), g.sgd(0.1), g.params_ema(0.9))
    got, state = run(tx, PARAMS, GRADS, tx.init(model(7)))
    assert_equal(g.averaged_params(tx, state, got)["body"], PARAMS["body"])


def test_a_leaf_that_is_frozen_for_a_while_does_not_decay_then():
    early = g.conditionally_transform(g.freeze("body"), lambda step: step < 2)
    tx, later = g.chain(early, g.adamw(0.1, weight_decay=0.5)), optax.adamw(0.1, weight_decay=0.5)
    got, _ = run(tx, PARAMS, GRADS, jit=True)
    assert_close(got["body"], run_optax(later, PARAMS, GRADS[2:])["body"])
    assert_close(got["head"], run_optax(later, PARAMS, GRADS)["head"])


def test_a_leaf_that_only_the_ascent_of_sam_freezes_is_trained():
    tx = g.contrib.sam(g.sgd(1.0), g.chain(g.freeze("body"), g.sgd(0.1)))
    assert_close(run(tx, PARAMS, GRADS[:2])[0]["body"], PARAMS["body"] - GRADS[1]["body"])


@pytest.mark.slow
def test_freezing_after_adamw_keeps_the_other_table_sparse():
    def loss(p, ids):
        return jnp.sum(p["body"][ids] * p["head"][ids])

    params = {"body": normal(0, 2000, 8), "head": normal(1, 2000, 8)}
    tx = g.chain(g.adamw(0.1, weight_decay=0.5, catch_up=True), g.freeze("body"))
    state, dense = (g.TrainState.create(params=params, tx=tx) for _ in range(2))
    for ids in jnp.array([[1, 2], [3, 1], [4, 5]]):
        state, dense = state.minimize(loss, ids)[0], dense.minimize(loss, ids, sparse=False)[0]
    assert_equal(state.params["body"], params["body"])
    assert_close(state.params, dense.params)
    large = dict.fromkeys(params, jax.ShapeDtypeStruct((10**7, 8), "float32"))
    assert scratch_bytes(loss, tx, large, ids) < 1e7


LONE = g.masked(g.adamw(0.1), "head")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        LONE,
        g.chain(g.clip_by_global_norm(1.0), LONE, g.scale_by_group({"*": 2})),
        g.MultiSteps(g.masked(g.chain(g.scale_by_adam(), g.scale(-0.1)), "head"), 2),
        g.masked(optax.adam(0.1), "head"),
        g.masked(g.contrib.prodigy(), "head"),
        g.masked(g.ftrl(0.1), "head"),
        g.chain(
            g.clip_by_block_rms(1.0), LONE, g.scale_by_schedule(g.cosine_decay_schedule(1.0, 9))
        ),
    ],
)
def test_a_masked_optimizer_whose_other_leaves_nothing_takes_is_an_error(tx):
    for attempt in lambda: run(tx, PARAMS, GRADS), lambda: through_train_state(tx):
        with pytest.raises(
            ValueError, match=r"leaves out 'body'(.|\n)*selective_tra(.|\n)*as_optax"
        ):
            attempt()


@pytest.mark.slow
def test_a_masked_optimizer_runs_where_another_stage_takes_the_other_leaves():
    head = head_alone(optax.adamw(0.1))["head"]
    body = run_optax(optax.sgd(0.1), PARAMS, GRADS)["body"]
    chains = [
        g.chain(LONE, g.masked(x, "body")) for x in (g.sgd(0.1), g.scale(-0.1), optax.sgd(0.1))
    ]
    chains += [optax.chain(g.as_optax(LONE), g.as_optax(g.masked(g.sgd(0.1), "body")))]
    chains += [g.chain(LONE, g.masked(g.scale_by_schedule(lambda step: -0.1), "body"))]
    for tx in chains:
        assert_close(run(tx, PARAMS, GRADS)[0], {"body": body, "head": head})
    assert_close(run(g.chain(LONE, g.freeze("body")), PARAMS, GRADS)[0], {**PARAMS, "head": head})


def test_a_selector_of_max_rows_that_an_earlier_one_hides_is_an_error():
    with pytest.raises(ValueError, match="every leaf of 'body' belongs to an earlier group"):
        g.MultiSteps(g.sgd(0.1), 2, max_rows={"*": 4, "body": 8}).init(PARAMS)
