"""Selectors, groups and master copies, as fine-tuning uses them."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.base.paths import Leaves, join
from tests.runs import assert_close, assert_equal, normal, run, run_optax

pytestmark = pytest.mark.usefixtures("standard_promotion")


def model(seed, dtype=np.float32):
    shapes = {
        "embed": {"embedding": (9, 4)},
        "layer": {"kernel": (4, 4), "bias": (4,), "scale": (4,)},
        "head": {"kernel": (4, 2), "bias": (2,)},
    }
    return jax.tree.map(lambda x: normal(seed, *x, dtype=dtype), shapes, is_leaf=_is_shape)


def _is_shape(x):
    return isinstance(x, tuple)


PARAMS, GRADS = model(0), [model(1), model(2)]


def paths(tree):
    return {join(path) for path, x in Leaves(tree).items() if x is not None and np.any(x)}


@pytest.mark.parametrize(
    ("selector", "want"),
    [
        ("!*/bias", "embed/embedding head/kernel layer/kernel layer/scale"),
        (["!*/bias", "!*/scale", "head/*"], "embed/embedding head/bias head/kernel layer/kernel"),
        (["layer/*", "!*/bias"], "layer/kernel layer/scale"),
        (g.min_rank(2), "embed/embedding head/kernel layer/kernel"),
        ([g.min_rank(2), "!embed/*"], "head/kernel layer/kernel"),
    ],
    ids=str,
)
def test_selectors_exclude_go_by_rank_and_can_be_saved(selector, want):
    tx = g.chain(g.add_decayed_weights(1.0, selector), g.scale_by_group({g.min_rank(1): 2.0}))
    assert g.from_config(json.loads(json.dumps(g.to_config(tx)))) == tx
    updates, _ = tx.update(jax.tree.map(jnp.zeros_like, PARAMS), tx.init(PARAMS), PARAMS)
    assert paths(updates) == set(want.split())


def test_an_exclusion_that_matches_nothing_is_an_error():
    with pytest.raises(ValueError, match=r"'bias' matches nothing. Did you mean '\*/bias'"):
        g.adamw(0.1, mask="!bias").init(PARAMS)


@pytest.mark.slow
def test_muon_takes_the_matrices_that_a_selector_names():
    tx = g.contrib.muon(0.02, matrices=["*/kernel", "!head/*"])
    assert g.from_config(g.to_config(tx)) == tx
    layouts = jax.tree.map(lambda _: None, PARAMS)
    layouts["layer"]["kernel"] = optax.contrib.MuonDimensionNumbers()
    theirs = optax.contrib.muon(0.02, muon_weight_dimension_numbers=layouts)
    assert_close(run(tx, PARAMS, GRADS)[0], run_optax(theirs, PARAMS, GRADS))
    with pytest.raises(ValueError, match=r"needs matrices, but 'layer/bias' has shape \(4,\)"):
        run(g.contrib.muon(0.02, matrices="layer/*"), PARAMS, GRADS)


def test_a_glob_sets_every_groups_rate_and_a_full_name_wins():
    tx = g.partition({k: g.adam(0.1) for k in PARAMS}, {k: f"{k}/*" for k in PARAMS})
    values = {"head.learning_rate": 0.5, "*.learning_rate": 0.25}
    state = g.set_hyperparams(tx, tx.init(PARAMS), **values)
    rates = {k: x for k, x in g.hyperparams(tx, state).items() if "rate" in k}
    assert rates == {f"{k}.learning_rate": 0.5 if k == "head" else 0.25 for k in PARAMS}
    assert_equal(g.set_hyperparams(tx, state, **{"*.learning_rate": None}), tx.init(PARAMS))
    with pytest.raises(ValueError, match=r"or all with '\*.learning_rate'"):
        g.set_hyperparams(tx, state, learning_rate=0.1)
    with pytest.raises(ValueError, match=r"no hyperparameter '\*.momentum'"):
        g.set_hyperparams(tx, state, **{"*.momentum": 0.1})


@pytest.mark.slow
def test_metrics_gives_norms_for_each_leaf_or_group():
    tx = g.dynamic_loss_scale(g.sgd(0.5), initial_scale=2.0)
    grads = {"a": g.SparseRows([1, 1], [2.0, 4.0], 3), "b": {"c": jnp.array([8.0]), "d": None}}
    state = tx.init(params := {"a": jnp.zeros(3), "b": {"c": jnp.zeros(1), "d": 0.0}})
    updates, _ = tx.update(grads, state, params)

    def norms(groups):
        found = jax.jit(lambda: g.metrics(tx, state, grads, updates, groups=groups))()
        return {name: x.item() for name, x in found.items() if "norm/" in name}

    each = {"grad_norm/a": 3, "grad_norm/b/c": 4, "update_norm/a": 1.5, "update_norm/b/c": 2}
    assert norms(True) == each
    assert norms({"all": "*"}) == {"grad_norm/all": 5, "update_norm/all": 2.5}
    with pytest.raises(ValueError, match="matches nothing"):
        norms({"typo": "e"})


def by_label(rest):
    return g.partition({"off": g.set_to_zero(), "on": rest}, {"off": "!head/*", "on": "*"})


ADAMW = g.adamw(0.01, weight_decay=0.5)
FREEZING = {
    "selective_transform": g.selective_transform(ADAMW, freeze_mask="!head/*"),
    "partition": by_label(ADAMW),
    "freeze": g.chain(ADAMW, g.freeze("!head/*")),
    "a factor of 0": g.chain(ADAMW, g.scale_by_group({"!head/*": 0})),
    "nested": g.apply_if_finite(g.chain(by_label(ADAMW), g.scale(0.5)), 2),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", FREEZING)
def test_master_weights_keeps_no_copy_of_frozen_leaves(name):
    tx, params = g.master_weights(FREEZING[name]), model(0, jnp.bfloat16)
    got, state = run(tx, params, GRADS)
    assert paths(state["master_weights"]["master"]) == {"head/bias", "head/kernel"}
    want, _ = run(FREEZING[name], jax.tree.map(lambda x: x.astype("f"), params), GRADS)
    assert_equal(got, jax.tree.map(lambda x: x.astype(jnp.bfloat16), want))


def test_master_weights_keeps_its_stored_form_where_freeze_comes_before_the_optimizer():
    tx = g.master_weights(g.chain(g.freeze("!head/*"), ADAMW))
    assert paths(tx.init(model(0, jnp.bfloat16))["master_weights"]["master"]) == paths(PARAMS)
