"""Lookahead and sharpness-aware minimization."""

import jax
import jax.numpy as jnp
import optax
import pytest

import gradtx as g
from tests.runs import assert_close, run, run_optax, tree

GRADS = [tree(seed) for seed in range(1, 8)]
LOOKAHEADS = {
    "alone": lambda lib: lib.lookahead(lib.adamw(0.1, weight_decay=0.5), 3, 0.4),
    "reset": lambda lib: lib.lookahead(lib.adam(lib.linear_schedule(0.1, 0, 9)), 2, 0.5, True),
    "chained": lambda lib: lib.chain(lib.clip(0.5), lib.lookahead(lib.sgd(0.1, 0.9), 2, 0.5)),
}


@pytest.mark.parametrize("build", LOOKAHEADS.values(), ids=LOOKAHEADS)
def test_lookahead_matches_optax_with_the_slow_weights_in_the_parameters_or_in_the_state(build):
    want = run_optax(build(optax), optax.LookaheadParams.init_synced(tree(0)), GRADS)
    got, state = run(build(g), g.LookaheadParams.init_synced(tree(0)), GRADS)
    assert_close(tuple(got), tuple(want))
    assert g.tree.get(state, "slow") is None
    fast, state = run(build(g), tree(0), GRADS)
    assert_close((fast, g.tree.get(state, "slow")), tuple(want))


def test_lookahead_params_work_under_wrappers_and_in_apply_gradients():
    groups = {"a": g.lookahead(g.sgd(0.1), 2, 0.5), "b": g.lookahead(g.adam(0.1), 3, 0.2)}
    tx = g.apply_if_finite(g.partition(groups, {"table": "a", "bias": "b"}), 1)
    params = g.LookaheadParams.init_synced(tree(0))
    state = tx.init(params)
    step = jax.jit(lambda *given: g.apply_gradients(tx, *given), donate_argnums=(0, 2))
    for grads in GRADS:
        params, state = step(params, grads, state)
    for name, inner in zip(("table", "bias"), groups.values(), strict=True):
        fast, state = run(inner, tree(0)[name], [x[name] for x in GRADS])
        assert_close((params.fast[name], params.slow[name]), (fast, g.tree.get(state, "slow")))


def test_lookaheads_reset_state_keeps_a_learning_rate_from_set_hyperparams():
    def final_params(inner, **values):
        tx = g.lookahead(inner, 2, 0.5, reset_state=True)
        return run(tx, tree(0), GRADS, g.set_hyperparams(tx, tx.init(tree(0)), **values))[0]

    assert_close(final_params(g.adam(0.1), learning_rate=0.3), final_params(g.adam(0.3)))
    assert_close(
        final_params(g.inject_hyperparams(g.adam)(0.1), learning_rate=0.3),
        final_params(g.adam(0.3)),
    )


def test_mistakes_with_lookahead_are_errors():
    tx, both = g.lookahead(g.sgd(0.1), 2, 0.5), g.LookaheadParams.init_synced(tree(0))
    with pytest.raises(ValueError, match="Move scale inside lookahead"):
        g.chain(tx, g.scale(0.5))
    with pytest.raises(TypeError, match=r"Differentiate at params\.fast"):
        tx.update(both, tx.init(both), both)
    with pytest.raises(ValueError, match="update needs them too"):
        tx.update(tree(1), tx.init(both), tree(0))


def loss(params):
    return jnp.sum(jnp.sin(params["table"] @ params["bias"]) ** 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize("reset_state", [True, False])
def test_train_step_takes_a_whole_round_of_sam_as_optax_does(reset_state, standard_promotion):
    def sam(lib):
        climb = lib.chain(lib.contrib.normalize(), lib.sgd(0.1, 0.5))
        return lib.contrib.sam(lib.adamw(0.05), climb, 3, reset_state, opaque_mode=True)

    want, state = tree(0), sam(optax).init(tree(0))
    got, ours, step = tree(0), sam(g).init(tree(0)), g.train_step(loss, sam(g))
    for _ in range(4):
        updates, state = sam(optax).update(
            jax.grad(loss)(want), state, want, grad_fn=lambda params, _: jax.grad(loss)(params)
        )
        want = optax.apply_updates(want, updates)
        got, ours, _ = step(got, ours)
    assert_close(got, want)
    with pytest.raises(ValueError, match="grad_fn="):
        sam(g).update(tree(1), ours, got)


def test_sam_with_no_ascent_steps_equals_its_base_optimizer():
    got, _ = run(g.contrib.sam(g.adam(0.1), g.sgd(1.0), 1), tree(0), GRADS)
    assert_close(got, run(g.adam(0.1), tree(0), GRADS)[0])


def test_the_hyperparameters_of_each_part_have_names_of_their_own():
    tx = g.contrib.sam(g.contrib.schedule_free(g.sgd(0.5), 0.25), g.sgd(0.125))
    state = g.set_hyperparams(tx, tx.init(0.0), **{"base_optimizer.learning_rate": 1.0})
    want = g.contrib.sam(g.contrib.schedule_free(g.sgd(1.0), 0.25), g.sgd(0.125))
    assert g.from_config(g.to_config(tx, state)) == want
    assert g.hyperparams(tx, state)["adv_optimizer.learning_rate"] == 0.125


def test_migrate_tells_sams_descent_from_its_ascent():
    sam = g.contrib.sam(g.adam(0.1), g.adam(0.01), reset_state=False)
    _, state = run(sam, tree(0), GRADS[:2])
    plain = g.migrate(state, g.adam(0.1), tree(0))[0]
    assert_close(g.tree.get(plain, "mu"), g.tree.scale(0.1, GRADS[1]))
    again = g.migrate(plain, sam, tree(0))[0]["sam"]
    assert_close(g.tree.get(again["opt_state"], "mu"), g.tree.get(plain, "mu"))
    assert g.tree.norm(g.tree.get(again["adv_state"], "mu")) == 0
