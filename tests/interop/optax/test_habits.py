"""What programs written for optax do besides calling ``init`` and ``update``."""

import copy
import json
import pickle
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx as g
from tests.runs import assert_close, assert_equal, normal, run, run_optax, tree

GRADS = [tree(seed) for seed in (1, 2, 3)]


@pytest.mark.exhaustive
@pytest.mark.parametrize("state", [None, (), g.EmptyState(), (optax.EmptyState(),) * 2])
def test_a_stateless_stage_takes_any_empty_state_and_hands_it_back(state):
    for tx in g.clip_by_global_norm(1.0), g.sgd(0.1), g.masked(g.clip(0.5), "bias"):
        updates, after = jax.jit(tx.update)(tree(1), state, None)
        assert_close(updates, tx.update(tree(1), tx.init(tree(0)))[0])
        assert after == state
        assert_close(
            g.apply_gradients(tx, tree(0), tree(1), state)[0], g.tree.add(tree(0), updates)
        )


class Counting(g.Rule):
    def apply(self, grad, slots, step):
        return grad / step.count, {}


@pytest.mark.parametrize(
    "tx", [g.adam(0.1), g.sgd(lambda step: 0.1), g.add_noise(1.0, 0.5, 0), Counting()]
)
def test_a_stage_that_depends_on_earlier_steps_refuses_an_empty_state(tx):
    with pytest.raises(ValueError, match="not a state at all"):
        tx.update(tree(1), None)


def test_update_is_one_object_and_a_copy_has_its_own():
    tx = g.adam(0.1)
    assert tx.update is tx.update
    assert tx.init is tx.init
    for other in copy.copy(tx), pickle.loads(pickle.dumps(tx)):
        assert other == tx
        assert other.update.__self__ is other


def test_a_subclass_that_calls_the_inherited_update_keeps_its_own():
    class Doubled(g.scale):
        def update(self, *args):
            updates, state = super().update(*args)
            return 2 * updates, state

    tx = Doubled(3.0)
    assert [tx.update(1.0, tx.init(0.0))[0] for _ in range(2)] == [6.0, 6.0]


def test_replace_gives_a_pair_with_another_function():
    tx = g.trace(0.5)._replace(init=lambda params: g.trace(0.5).init(params["bias"]))
    assert_close(tx.update(tree(1)["bias"], tx.init(tree(0)), value=1.0)[0], tree(1)["bias"])


@pytest.mark.parametrize("lib", [g, optax], ids=["our class", "optax's class"])
def test_a_foreign_stage_sees_masked_nodes_and_the_stored_state_has_none(lib):
    def init(params):
        assert isinstance(params["bias"], lib.MaskedNode)
        return {"sum": {"table": jnp.zeros((6, 4)), "bias": lib.MaskedNode()}}

    def update(grads, state, params):
        assert all(isinstance(x["bias"], lib.MaskedNode) for x in (grads, state["sum"], params))
        total = jax.tree.map(jnp.add, grads, state["sum"])
        return total, {"sum": total}

    mine = g.GradientTransformation(init, update)
    tx = g.partition({"a": mine, "b": g.sgd(0.1)}, {"table": "a", "bias": "b"})
    got, state = run(tx, tree(0), GRADS, jit=True)
    same = g.partition({"a": g.trace(1.0), "b": g.sgd(0.1)}, {"table": "a", "bias": "b"})
    assert_close(got, run(same, tree(0), GRADS)[0])
    assert state["partition"]["a"]["sum"]["bias"] is None
    assert_equal(serialization.from_bytes(tx.init(tree(0)), serialization.to_bytes(state)), state)


@pytest.mark.parametrize("mask", [{"table": True, "bias": False}, ["table", "bias"]])
def test_inside_optaxs_partition_a_mask_may_name_the_other_groups_leaves(mask):
    def tx(inner):
        return optax.partition({"a": inner, "b": optax.sgd(0.1)}, {"table": "a", "bias": "b"})

    got = run_optax(tx(g.adamw(0.1, weight_decay=0.5, mask=mask)), tree(0), GRADS)
    assert_close(got, run_optax(tx(optax.adamw(0.1, weight_decay=0.5)), tree(0), GRADS))


def examples(seed):
    return {"table": normal(seed, 5, 6, 4), "bias": normal(seed, 5, 4)}


def mean(lib):
    return lib.stateless(lambda grads, _: jax.tree.map(lambda x: x.mean(0), grads))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "build",
    [
        lambda lib: lib.chain(mean(optax), lib.adam(0.1)),
        lambda lib: lib.chain(optax.clip(0.5), mean(lib), lib.adam(0.1)),
        lambda lib: lib.apply_if_finite(lib.chain(mean(lib), lib.adam(0.1)), 1),
        lambda lib: lib.contrib.dpsgd(0.1, 5.5, 0.7, 3, 0.9, True),
        lambda lib: lib.inject_hyperparams(lib.contrib.dpsgd, "nesterov")(
            0.1, 5.5, 0.7, jax.random.key(3)
        ),
    ],
)
def test_a_first_stage_may_reduce_per_example_gradients(build):
    grads = [examples(seed) for seed in (1, 2, 3)]
    theirs = build(optax)
    if isinstance(build(g), g.apply_if_finite):  # optax's two branches differ in shape.
        theirs = optax.chain(mean(optax), optax.adam(0.1))
    assert_close(run(build(g), tree(0), grads)[0], run_optax(theirs, tree(0), grads))


@pytest.mark.parametrize(
    "tx",
    [g.chain(optax.clip(1.0), g.adam(0.1)), g.chain(optax.clip(1.0)), g.chain(g.sgd(0.1), mean(g))],
)
def test_per_example_gradients_that_nothing_has_reduced_are_an_error(tx):
    with pytest.raises(ValueError, match=r"'bias' has shape \(5, 4\), but the parameter has"):
        run(tx, tree(0), [examples(1)])


def test_an_array_of_rates_is_a_value_and_runs_in_a_training_step():
    rates = np.array([0.1, 0.2, 0.0, 0.3])
    tx = g.sgd(rates, 0.5)
    assert tx == g.from_config(json.loads(json.dumps(g.to_config(tx)))) != g.sgd(2 * rates, 0.5)
    assert hash(tx) == hash(g.sgd(rates.copy(), 0.5))
    step = g.train_step(lambda params: g.tree.vdot(params, tree(1)), tx)
    assert_close(
        step(tree(0), tx.init(tree(0)))[0], run_optax(optax.sgd(rates), tree(0), [tree(1)])
    )
    assert_close(g.hyperparams(tx, tx.init(tree(0)))["learning_rate"], rates)


@pytest.mark.slow
def test_an_array_of_rates_is_checked():
    with pytest.raises(ValueError, match="in every element, must be finite and at least 0"):
        g.sgd(np.array([0.1, -0.1]))
    with pytest.raises(ValueError, match=r"learning_rate has shape \(6, 4\).* to 'bias'"):
        run(g.sgd(np.ones((6, 4))), tree(0), GRADS)
    with pytest.raises(TypeError, match=r"is an array(.|\n)*Do without lazy"):
        run(g.lazy(g.sgd(np.ones(4))), jnp.ones(4), [g.SparseRows([1], [1.0], 4)])
    got, _ = run(g.sgd(np.arange(4.0)), jnp.ones(4), [g.SparseRows([2], [1.0], 4)])
    assert got.tolist() == [1, 1, -1, 1]
    with pytest.raises(ValueError, match=r"put scale\(array\) after the optimizer"):
        g.contrib.prodigy(np.ones(4))
    scaled = g.chain(g.contrib.prodigy(estim_lr0=0.1), g.scale(np.array([1.0, 0, 0, 0])))
    assert np.count_nonzero(run(scaled, tree(0), GRADS)[0]["bias"] - tree(0)["bias"]) == 1


@pytest.mark.exhaustive
@pytest.mark.parametrize("key", [jax.random.key(5), jax.random.PRNGKey(5)], ids=["typed", "raw"])
def test_a_factory_with_a_key_can_be_injected(key):
    def noisy(key, rate):
        return g.chain(g.add_noise(0.1, 0.5, key), g.sgd(rate))

    got, _ = run(g.inject_hyperparams(noisy)(key=key, rate=0.1), tree(0), GRADS, jit=True)
    assert_close(got, run(noisy(key, 0.1), tree(0), GRADS)[0])


def test_a_schedule_with_a_state_runs_under_optaxs_injection_as_the_error_says():
    schedule = optax.schedules.WrappedSchedule(optax.linear_schedule(0.1, 0.0, 5))
    with pytest.raises(TypeError, match="only optax's own inject_hyperparams"):
        g.inject_hyperparams(g.sgd)(schedule)
    got = run_optax(optax.inject_hyperparams(g.sgd)(schedule), tree(0), GRADS)
    assert_close(got, run(g.sgd(g.linear_schedule(0.1, 0.0, 5)), tree(0), GRADS)[0])


@pytest.mark.slow
def test_as_optax_works_on_bfloat16_inside_optaxs_guard(standard_promotion):
    params, grads = tree(0, jnp.bfloat16), [tree(1, jnp.bfloat16)]
    got = run_optax(optax.apply_if_finite(g.as_optax(g.adam(0.5)), 3), params, grads)
    assert_close(got, run(g.adam(0.5), params, grads)[0], 2**-7)
    tx = g.as_optax(g.adam(0.5))
    assert tx.update(grads[0], tx.init(tree(0)), tree(0))[0]["bias"].dtype == jnp.float32


@pytest.mark.slow
def test_gradtx_sees_through_as_optax():
    tx = g.sgd(0.5, 0.5, catch_up=True)

    def trained(tx):
        step = g.train_step(lambda table, row: table[row].sum(), tx, sparse=True)
        table, state = jnp.ones((9, 2)), tx.init(jnp.ones((9, 2)))
        for row in 1, 2:
            table, state, _ = step(table, state, jnp.array([row]))
        return g.flush(tx, table, state), g.hyperparams(tx, state)

    assert_equal(trained(g.as_optax(tx)), trained(tx))
    assert g.to_config(g.chain(g.as_optax(tx))) == g.to_config(g.chain(tx))


@pytest.mark.slow
def test_numpyros_svi_takes_as_optax(standard_promotion):
    import numpyro
    from numpyro import distributions, infer

    def model():
        numpyro.sample("x", distributions.Normal(numpyro.param("mean", 0.0)), obs=jnp.arange(5.0))

    def fitted(tx):
        svi = infer.SVI(model, lambda: None, tx, infer.Trace_ELBO())
        return svi.run(jax.random.key(0), 100, progress_bar=False).params["mean"]

    got = fitted(g.as_optax(g.adam(0.1)))
    assert_close(got, fitted(optax.adam(0.1)))
    assert abs(got - 2) < 0.05


@pytest.mark.slow
def test_pyright_takes_as_optax_for_nnxs_optimizer(tmp_path):
    (tmp_path / "program.py").write_text(
        "import gradtx\n"
        "from flax import nnx\n"
        "model = nnx.Linear(1, 1, rngs=nnx.Rngs(0))\n"
        "nnx.Optimizer(model, gradtx.as_optax(gradtx.adam(0.1)), wrt=nnx.Param)\n"
        "nnx.Optimizer(model, gradtx.adam(0.1), wrt=nnx.Param)\n"
    )
    settings = {"extraPaths": [str(Path(g.__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "--outputjson"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found = json.loads(printed[printed.index("{") :])["generalDiagnostics"]
    assert [each["range"]["start"]["line"] for each in found] == [4]


def test_a_condition_may_read_the_loss_in_a_training_step():
    tx = g.conditionally_mask(g.sgd(0.25), lambda step, value: value < 5, forward_extra_args=True)
    step = g.train_step(jnp.square, tx)
    assert [step(jnp.array(x), tx.init(x))[0] for x in (2.0, 3.0)] == [1, 3]
