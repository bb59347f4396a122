import pickle

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx as g
from tests.backends.native.steps import steps
from tests.catalogue import NEED_WHOLE_LEAVES, TRANSFORMS, catches_up, name
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    dense,
    is_rows,
    normal,
    run,
    run_optax,
    scratch_bytes,
    sparse_gradients,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

PARAMS = {"table": normal(0, 12, 4), "bias": normal(1, 4)}
GRADS = [{"table": x, "bias": x.values[0]} for x in sparse_gradients(5, 12, 3, columns=4)]
ADAMW = g.adamw(0.1, weight_decay=0.5)


def lazy_adamw_in_numpy(rate=0.1):
    table, (mu, nu) = np.float64(PARAMS["table"]), np.zeros((2, 12, 4))
    for t, rows in enumerate((x["table"] for x in GRADS), start=1):
        grad, ids = np.zeros((12, 4)), np.unique(rows.indices)
        np.add.at(grad, np.asarray(rows.indices), np.asarray(rows.values))
        mu[ids] = 0.9 * mu[ids] + 0.1 * grad[ids]
        nu[ids] = 0.999 * nu[ids] + 0.001 * grad[ids] ** 2
        direction = mu[ids] / (1 - 0.9**t) / (np.sqrt(nu[ids] / (1 - 0.999**t)) + 1e-8)
        table[ids] -= rate * (direction + 0.5 * table[ids])
    return table


STAGES = g.scale_by_adam(), g.add_decayed_weights(0.5), g.scale_by_learning_rate(0.1)
# Each is AdamW for the table, with `mark` in some place.
PLACES = {
    "alone": lambda mark: mark(ADAMW),
    "twice": lambda mark: mark(mark(ADAMW)),
    "around a chain": lambda mark: mark(g.chain(*STAGES)),
    "first in a chain": lambda mark: g.chain(mark(g.chain(*STAGES[:2])), STAGES[2]),
    "last in a chain": lambda mark: g.chain(g.clip_by_global_norm(1e9), mark(ADAMW)),
    "stage by stage": lambda mark: g.chain(*map(mark, STAGES)),
    "among namesakes": lambda mark: g.chain(
        g.scale(1), mark(g.chain(g.scale(1), ADAMW)), g.scale(1)
    ),
    "in a named_chain": lambda mark: g.named_chain(("a", g.clip(1e9)), ("b", mark(ADAMW))),
    "around a named_chain": lambda mark: mark(g.named_chain(("a", g.clip(1e9)), ("b", ADAMW))),
    "in a partition": lambda mark: g.partition(
        {"a": mark(ADAMW), "b": ADAMW}, {"a": "t*", "b": "*"}
    ),
    "around a partition": lambda mark: mark(g.partition({"a": ADAMW}, "a")),
    "in a mask": lambda mark: g.chain(g.masked(mark(g.chain(*STAGES[:2])), "table"), STAGES[2]),
    "deep inside": lambda mark: g.apply_if_finite(g.master_weights(mark(ADAMW)), 2),
    "far outside": lambda mark: mark(g.apply_if_finite(g.master_weights(ADAMW), 2)),
    "in MultiSteps": lambda mark: g.MultiSteps(mark(ADAMW), 1, max_rows={"table": 3}),
    "around MultiSteps": lambda mark: mark(g.MultiSteps(ADAMW, 1, max_rows={"table": 3})),
    "around a loss scale": lambda mark: mark(g.dynamic_loss_scale(ADAMW, initial_scale=1)),
    "around injection": lambda mark: mark(g.inject_hyperparams(g.adamw)(0.1, weight_decay=0.5)),
    "in injection": lambda mark: g.inject_hyperparams(
        lambda learning_rate: mark(g.adamw(learning_rate, weight_decay=0.5))
    )(0.1),
}
every_place = pytest.mark.parametrize("place", PLACES)


def with_and_without(place):
    return PLACES[place](g.lazy), PLACES[place](lambda tx: tx)


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
@every_place
def test_it_is_numpys_lazy_adamw_at_any_depth(place, fused):
    got, _ = steps(PLACES[place](g.lazy), PARAMS, GRADS, fused)
    assert_close(got["table"], lazy_adamw_in_numpy())


@pytest.mark.exhaustive
@every_place
def test_its_step_allocates_no_table_at_any_depth(place):
    def loss(params, ids):
        return jnp.sum(params["table"][ids] @ params["bias"])

    params = {"table": abstract(10**7, 4), "bias": abstract(4)}
    assert scratch_bytes(loss, PLACES[place](g.lazy), params, jnp.arange(3)) < 100_000


@every_place
def test_it_changes_no_key_of_the_state_no_hyperparameter_and_no_row_of_the_summary(place):
    tx, plain = with_and_without(place)
    assert_equal(state := tx.init(PARAMS), plain.init(PARAMS))
    assert_equal(g.hyperparams(tx, state), g.hyperparams(plain, state))
    got, want = (
        [(x.name, x.leaves, x.nbytes) for x in g.summary(y, PARAMS).rows] for y in (tx, plain)
    )
    assert got == want


@pytest.mark.exhaustive
@every_place
def test_a_checkpoint_moves_to_it_and_from_it_whole(place):
    for old, new in (pair := with_and_without(place)), pair[::-1]:
        params, state = run(old, PARAMS, GRADS[:2])
        restored = serialization.from_bytes(new.init(PARAMS), serialization.to_bytes(state))
        migrated, report = g.migrate(state, new, params)
        assert_equal((restored, migrated), (state, state))
        assert report.fresh == report.dropped == ()


@pytest.mark.exhaustive
@pytest.mark.parametrize("place", [x for x in PLACES if x != "in injection"])  # That has a lambda.
def test_it_is_still_lazy_after_a_config_or_a_pickle(place):
    tx, plain = with_and_without(place)
    for twin in g.from_config(g.to_config(tx)), pickle.loads(pickle.dumps(tx)):
        assert twin == tx != plain
        assert_close(run(twin, PARAMS, GRADS)[0]["table"], lazy_adamw_in_numpy())


@pytest.mark.exhaustive
@every_place
def test_a_new_learning_rate_reaches_it(place):
    tx = PLACES[place](g.lazy)
    state = tx.init(PARAMS)
    rates = {x: 0.3 for x in g.hyperparams(tx, state) if x.endswith("learning_rate")}
    got, _ = run(tx, PARAMS, GRADS, g.set_hyperparams(tx, state, **rates))
    assert_close(got["table"], lazy_adamw_in_numpy(rate=0.3))


@pytest.mark.exhaustive("adamw")
@pytest.mark.parametrize("tx", [x for x in TRANSFORMS if not catches_up(x)], ids=name)
def test_on_dense_gradients_it_changes_nothing_and_on_rows_it_keeps_the_others_or_raises(tx):
    needs_whole_leaves = name(tx) in NEED_WHOLE_LEAVES
    tx = g.masked(tx, "table") if name(tx) == "scale_by_muon" else tx
    before = run(g.lazy(tx), PARAMS, dense(GRADS[:2]), value=1.0)
    assert_equal(before, run(tx, PARAMS, dense(GRADS[:2]), value=1.0))
    grads = [{**GRADS[2], "table": g.SparseRows([5, -1], np.ones((2, 4), np.float32), 12)}]
    if needs_whole_leaves:
        with pytest.raises(TypeError, match="cannot be lazy on the SparseRows gradient of 'table'"):
            run(g.lazy(tx), before[0], grads, before[1], value=1.0)
        return
    after = run(g.lazy(tx), before[0], grads, before[1], value=1.0)
    for old, new in zip(*map(jax.tree.leaves, (before, after)), strict=True):
        if old.shape[:1] == (12,):
            np.testing.assert_array_equal(np.delete(new, 5, 0), np.delete(old, 5, 0))


def test_it_leaves_the_optimizer_that_it_wraps_as_it_was():
    inner = g.apply_if_finite(g.sgd(0.1, 0.9), 2)
    for tx, stays_sparse in (inner, False), (g.lazy(inner), True), (inner, False):
        assert is_rows(tx.update(GRADS[0], tx.init(PARAMS))[0]["table"]) == stays_sparse


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
def test_a_stage_after_it_acts_on_every_row(fused):
    first, last = (
        g.lazy(g.trace(0.9)),
        lambda m: m.chain(m.add_decayed_weights(0.5), m.sgd(0.1, 0.5)),
    )
    state, updates = first.init(PARAMS), []
    for grads in GRADS:
        update, state = first.update(grads, state)
        updates.append(update)
    want = run_optax(last(optax), PARAMS, updates)
    assert_close(steps(g.chain(first, last(g)), PARAMS, GRADS, fused)[0], want)


@pytest.mark.slow
def test_one_table_may_be_lazy_while_others_are_dense_or_catch_up():
    groups = {"a": g.lazy(ADAMW), "b": ADAMW, "c": g.adamw(0.1, weight_decay=0.5, catch_up=True)}
    tx = g.partition(groups, {x: x for x in groups})
    params, *grads = (dict.fromkeys(groups, x["table"]) for x in (PARAMS, *GRADS))
    want = run_optax(optax.adamw(0.1, weight_decay=0.5), params, grads)
    assert_close(g.flush(tx, *run(tx, params, grads))[0], {**want, "a": lazy_adamw_in_numpy()})


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "before",
    [g.trace(0.5), g.masked(g.add_decayed_weights(0.1), "table")],
    ids=["a stage", "a wrapper"],
)
@pytest.mark.parametrize("wrap", [g.chain, lambda tx: g.masked(tx, True)], ids=["plain", "wrapped"])
def test_after_a_stage_that_makes_the_gradient_dense_it_is_an_error_whose_advice_works(
    before, wrap
):
    with pytest.raises(TypeError, match=r"cannot be lazy for 'table'(.|\n)*around the whole"):
        run(g.chain(before, g.lazy(wrap(ADAMW))), PARAMS, GRADS[:1])
    tx = g.lazy(g.chain(before, wrap(ADAMW)))
    assert is_rows(tx.update(GRADS[0], tx.init(PARAMS), PARAMS)[0]["table"])


@pytest.mark.exhaustive
@pytest.mark.parametrize("inner", [g.lamb(0.1), optax.adam(0.1)], ids=["lamb", "optax"])
def test_around_a_stage_that_needs_whole_arrays_it_is_an_error_whose_advice_works(inner):
    with pytest.raises(TypeError, match=r"Do without lazy, or .* partition\(\)"):
        run(g.lazy(inner), PARAMS, GRADS[:1])
    tx = g.lazy(g.partition({"a": ADAMW, "b": inner}, {"a": "table", "b": "*"}))
    assert_close(run(tx, PARAMS, GRADS)[0]["table"], lazy_adamw_in_numpy())


@pytest.mark.parametrize(
    ("mistake", "message"),
    [
        (lambda: g.lazy(g.adam(0.1, catch_up=True)), "adam has catch_up=True.*Keep one"),
        (lambda: g.lazy(g.masked(g.trace(0.5, catch_up=True), True)), "trace has catch_up=True"),
        (lambda: g.lazy(g.adam), "lazy: inner must be a transformation"),
    ],
)
def test_a_mistake_is_an_error_that_says_what_is_wrong(mistake, message):
    with pytest.raises((TypeError, ValueError), match=message):
        mistake()
