"""``SparseRows`` give the dense gradient's result. Only the cost of the step differs."""

import warnings

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.testing.subject import assert_same_to_rounding
from tests.backends.native.steps import steps
from tests.catalogue import TRANSFORMS, WITH_MORE_INPUTS, name
from tests.runs import (
    abstract,
    assert_close,
    dense,
    is_rows,
    normal,
    run,
    run_optax,
    scratch_bytes,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"table": normal(0, 12, 4), "bias": normal(1, 4)}
# Ids repeat, row 3 comes back after a gap, one batch is all padding, and most rows never come.
IDS = np.array([[3, 7, 3], [0, -1, 7], [-1, -1, -1], [3, 11, 0], [1, 1, 1]], np.int32)
GRADS = [
    {"table": g.SparseRows(ids, normal(n, 3, 4), 12), "bias": normal(n, 4)}
    for n, ids in enumerate(IDS, start=2)
]


def loss(params, ids):
    return jnp.sum((g.lookup(params["table"], ids) @ params["bias"] - 1) ** 2)


def trained(tx, **options):
    step, params = g.train_step(loss, tx, **options), jax.tree.map(jnp.copy, PARAMS)
    state = tx.init(params)
    for ids in IDS:
        params, state, _ = step(params, state, ids)
    return params


@pytest.mark.exhaustive("adamw")
@pytest.mark.parametrize("tx", [x for x in TRANSFORMS if name(x) != "lazy"], ids=name)
def test_each_transformation_gives_the_dense_weights_and_slots(tx):
    if name(tx) == "scale_by_muon":
        tx = g.masked(tx, "table")
    got, want = (g.flush(tx, *run(tx, PARAMS, x, value=1.0)) for x in (GRADS, dense(GRADS)))
    for _, state in got, want:
        if isinstance(state, dict):
            state.pop("catch_up", None)  # The clock counts only sparse steps.
    assert_same_to_rounding(got, want)


@pytest.mark.slow
@pytest.mark.parametrize("tx", WITH_MORE_INPUTS[3:5], ids=name)
def test_a_line_search_gives_the_dense_weights(tx):
    assert_close(trained(tx, sparse=True), trained(tx))


OPTAXS = {
    "adamw": lambda m: m.adamw(0.1, weight_decay=0.5),
    "momentum": lambda m: m.sgd(0.01, 0.9),
    "rmsprop": lambda m: m.rmsprop(0.1),
    "radam": lambda m: m.radam(0.01),
    "yogi": lambda m: m.yogi(0.1),
    "adan": lambda m: m.adan(0.1),
    "lion": lambda m: m.lion(0.1, weight_decay=0.5),
    "lamb": lambda m: m.lamb(0.1),
    "adafactor": lambda m: m.adafactor(0.1, 2),
    "muon": lambda m: m.contrib.muon(0.02),
    "adagrad": lambda m: m.adagrad(0.1),
    "decay after a clip": lambda m: m.chain(m.clip(0.5), m.add_decayed_weights(0.5), m.sgd(0.1)),
    "a norm after momentum": lambda m: m.chain(m.trace(0.9), m.clip_by_global_norm(1), m.sgd(0.1)),
    "MultiSteps": lambda m: m.MultiSteps(m.adam(0.1), 2),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("kind", OPTAXS)
def test_sparse_training_ends_where_optax_on_jaxs_gradients_does(kind, fused):
    theirs, want = OPTAXS[kind](optax), PARAMS
    state, update = theirs.init(want), jax.jit(theirs.update)
    for ids in IDS:
        updates, state = update(jax.grad(loss)(want, ids), state, want)
        want = optax.apply_updates(want, updates)
    assert_close(trained(OPTAXS[kind](g), sparse=True, fused=fused), want)


WRAPPERS = {
    "named_chain": lambda tx: g.named_chain(("clip", g.clip(1.0)), ("step", tx)),
    "partition": lambda tx: g.partition({"a": tx, "b": g.sgd(0.1)}, {"a": "table", "b": "*"}),
    "masked": lambda tx: g.chain(g.masked(tx, "table"), g.masked(g.sgd(0.1), "bias")),
    "selective_transform": lambda tx: g.selective_transform(tx, freeze_mask="bias"),
    "MultiSteps": lambda tx: g.MultiSteps(tx, 2),
    "MultiSteps with max_rows": lambda tx: g.MultiSteps(tx, 2, max_rows={"table": 3}),
    "apply_if_finite": lambda tx: g.apply_if_finite(tx, 2),
    "inject_hyperparams": lambda tx: g.inject_hyperparams(lambda unused: tx)(1.0),
    "master_weights": g.master_weights,
    "dynamic_loss_scale": lambda tx: g.dynamic_loss_scale(tx, initial_scale=2, factor=1),
    "lookahead": lambda tx: g.lookahead(tx, 2, 0.5),
    "sam": lambda tx: g.contrib.sam(tx, g.sgd(0.01)),
    "conditionally_mask": lambda tx: g.conditionally_mask(tx, lambda step: step != 1),
    "conditionally_transform": lambda tx: g.conditionally_transform(tx, lambda step: step != 1),
    "an average after it": lambda tx: g.chain(g.apply_if_finite(tx, 2), g.params_ema(0.5)),
    "momentum after it": lambda tx: g.chain(g.masked(tx, True), g.trace(0.5)),
    "momentum before it": lambda tx: g.chain(g.trace(0.5), g.masked(tx, True)),
}
INNERS = {
    "adamw": g.adamw(0.1, weight_decay=0.5),
    "adagrad": g.adagrad(0.1),
    "optax": optax.sgd(0.1, 0.9),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("inner", INNERS)
@pytest.mark.parametrize("wrapper", WRAPPERS)
def test_each_wrapper_gives_the_dense_weights(wrapper, inner):
    tx = WRAPPERS[wrapper](INNERS[inner])
    on_arrays = WRAPPERS[wrapper.removesuffix(" with max_rows")](INNERS[inner])
    assert_close(steps(tx, PARAMS, GRADS, None)[0], run(on_arrays, PARAMS, dense(GRADS))[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.chain(g.clip(0.5), optax.adam(0.1)),
        g.chain(optax.clip(0.5), g.adam(0.1)),
        optax.chain(optax.clip(0.5), optax.adam(0.1)),
        optax.chain(g.clip(0.5), g.adam(0.1)),
        g.chain(g.stateless_with_tree_map(lambda x, _: jnp.clip(x, -0.5, 0.5)), g.adam(0.1)),
    ],
    ids=["last", "first", "alone", "outside", "stateless"],
)
def test_a_foreign_stage_gives_the_dense_weights(tx):
    want = run_optax(optax.chain(optax.clip(0.5), optax.adam(0.1)), PARAMS, GRADS)
    assert_close(steps(tx, PARAMS, GRADS, None)[0], want)


class Drifting(g.Rule):
    """It does not say what it does to a row with no gradient."""

    def slots(self):
        return {"mean": g.Slot()}

    def apply(self, grad, slots, step):
        mean = 0.5 * slots["mean"] + grad
        return 0.01 - 0.1 * mean, {"mean": mean}


class Softened(g.Rule):
    when_idle = g.Idle.RESTS

    def apply(self, grad, slots, step):
        return -jnp.tanh(grad), {}


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
def test_a_users_rule_acts_on_every_row(fused):
    want, mean = np.float64(PARAMS["table"]), 0
    for grads in dense(GRADS):
        mean = 0.5 * mean + np.float64(grads["table"])
        want += 0.01 - 0.1 * mean
    assert_close(steps(Drifting(), PARAMS, GRADS, fused)[0]["table"], want)


RESTING = {
    "sgd": g.sgd(g.cosine_decay_schedule(0.1, 9)),
    "adagrad": g.adagrad(0.1),
    "rowwise_adagrad": g.rowwise_adagrad(0.1),
    "sign_sgd": g.sign_sgd(0.1),
    "clipped": g.chain(g.zero_nans(), g.clip(1.0), g.clip_by_global_norm(1.0), g.adagrad(0.1)),
    "a falling rate": g.chain(g.scale_by_inverse_time(0.1), g.sgd(0.1)),
    "a user's rule": Softened(),
    "decay of other leaves": g.chain(g.add_decayed_weights(0.1, "bias"), g.sgd(0.1)),
    "momentum of other leaves": g.chain(g.masked(g.trace(0.9), "bias"), g.sgd(0.1)),
    "partition": g.partition({"a": g.adagrad(0.1), "b": g.lamb(0.1)}, {"a": "table", "b": "*"}),
    "frozen": g.selective_transform(g.adamw(0.1), freeze_mask="table"),
    "wrapped": g.dynamic_loss_scale(g.apply_if_finite(g.adagrad(0.1), 2)),
    "injected": g.inject_hyperparams(g.adagrad)(0.1),
    "accumulated": g.MultiSteps(g.adagrad(0.1), 2, max_rows={"table": 3}),
}
HUGE = {"table": abstract(10**7, 4), "bias": abstract(4)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("kind", RESTING)
def test_a_chain_that_rests_keeps_the_step_sparse(kind):
    tx = RESTING[kind]
    updates, _ = tx.update(GRADS[0], tx.init(PARAMS), PARAMS)
    assert is_rows(updates["table"])
    assert scratch_bytes(loss, tx, HUGE, IDS[0]) < 100_000


def traced(tx):
    step = g.train_step(loss, tx, sparse=True)
    return step.trace(HUGE, jax.eval_shape(tx.init, HUGE), IDS[0])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("build", "reason"),
    [
        (lambda: g.adamw(0.1), "adamw also works on the rows that have no gradient"),
        (lambda: g.apply_if_finite(g.chain(g.trace(0.9), g.adam(0.1)), 2), "trace also works"),
        (lambda: g.lamb(0.1), "lamb"),
        (lambda: g.MultiSteps(g.sgd(0.1), 2), "MultiSteps without max_rows"),
        (lambda: g.inject_hyperparams(g.adam)(0.1), "adam also works"),
        (lambda: g.chain(optax.sgd(0.1)), "a custom stage"),
    ],
    ids=["adamw", "two stages", "lamb", "MultiSteps", "injected", "a foreign stage"],
)
def test_a_dense_step_of_a_large_table_gives_one_warning_with_the_cost_and_why(build, reason):
    tx = build()
    step = g.train_step(loss, tx, sparse=True)
    with warnings.catch_warnings(record=True, action="always") as caught:
        for ids in IDS[0], IDS[0, :2]:
            step.trace(HUGE, jax.eval_shape(tx.init, HUGE), ids)
    (message,) = (str(x.message) for x in caught)
    for part in "40,000,000 numbers of 'table'", reason, "gradtx.TrainState", "gradtx.lazy(tx)":
        assert part in message


def test_an_optax_optimizer_gets_the_warning_too():
    with pytest.warns(UserWarning, match="40,000,000 numbers of 'table'.*not gradtx's own"):
        traced(optax.sgd(0.1))


def test_update_gives_the_warning_too_but_not_for_a_small_table_or_a_dense_gradient():
    def update(rows, convert=lambda grads: grads):
        tx, table = g.trace(0.9), abstract(rows)
        grads = g.SparseRows([0], [1.0], rows)
        jax.eval_shape(lambda table: tx.update(convert(grads), tx.init(table)), table)

    update(2**18)  # Any warning fails a test.
    update(2**18 + 1, dense)
    with pytest.warns(UserWarning, match="262,145 numbers"):
        update(2**18 + 1)


@pytest.mark.slow
def test_the_warnings_advice_works():
    traced(g.chain(g.densify(), g.adamw(0.1)))  # Any warning fails a test.
    traced(g.chain(g.densify(), optax.adamw(0.1)))
    assert scratch_bytes(loss, g.lazy(g.adamw(0.1)), HUGE, IDS[0]) < 100_000
