import jax
import jax.numpy as jnp
import pytest

import gradtx as g
from tests.catalogue import TRANSFORMS, name
from tests.runs import assert_close, run, tree

GRADS = [tree(1), tree(2)]


def floats(tx, state):
    return {key: round(float(x), 6) for key, x in g.hyperparams(tx, state).items()}


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", [x for x in TRANSFORMS if name(x) != "scale_by_muon"], ids=name)
def test_setting_every_value_matches_an_optimizer_built_with_those_values(tx):
    state = tx.init(tree(0))
    higher = ("threshold", "eta_plus")
    values = {k: x * (1.25 if k in higher else 0.75) for k, x in floats(tx, state).items()}
    state = g.set_hyperparams(tx, state, **values)
    assert floats(tx, state) == pytest.approx(values, abs=1e-6)
    if name(tx) != "stateless":
        twin = g.from_config(g.to_config(tx, state))
        assert floats(twin, twin.init(tree(0))) == pytest.approx(values, abs=1e-6)
        got = run(tx, tree(0), GRADS, state, value=1.0)[0]
        assert_close(got, run(twin, tree(0), GRADS, value=1.0)[0])


@pytest.mark.parametrize("kind", [g.sgd, g.inject_hyperparams(g.sgd)])
def test_a_number_replaces_a_schedule_until_none_brings_it_back(kind):
    tx = kind(g.linear_schedule(1.0, 0.0, 4))
    _, state = run(tx, 0.0, [1.0])
    assert floats(tx, state) == {"learning_rate": 0.75}
    moved, state = run(tx, 0.0, [1.0], g.set_hyperparams(tx, state, learning_rate=0.1))
    assert moved == jnp.float32(-0.1)
    assert g.from_config(g.to_config(tx, state)) == kind(0.1)
    state = g.set_hyperparams(tx, state, learning_rate=None)
    assert floats(tx, state) == {"learning_rate": 0.5}
    assert g.to_config(tx, state) == g.to_config(tx)


def test_a_change_inside_or_outside_jit_causes_no_retrace():
    tx, traces = g.sgd(1.0, 0.9), []

    @jax.jit
    def step(state, rate):
        traces.append(1)
        return tx.update(jnp.ones(()), g.set_hyperparams(tx, state, learning_rate=rate))

    _, state = step(tx.init(jnp.ones(())), 1.0)
    update, state = step(g.set_hyperparams(tx, state, momentum=0.5), 0.1)
    assert (update, len(traces)) == (jnp.float32(-0.1) * 1.5, 1)
    assert g.from_config(g.to_config(tx, state)) == g.sgd(0.1, 0.5)


def test_a_sweep_runs_under_vmap():
    tx, rates = g.sgd(1.0), jnp.array([0.5, 0.25])
    states = jax.vmap(lambda x: g.set_hyperparams(tx, tx.init(0.0), learning_rate=x))(rates)
    assert_close(g.hyperparams(tx, states), {"learning_rate": rates})
    assert_close(jax.vmap(lambda state: tx.update(1.0, state)[0])(states), -rates)
    with pytest.raises(ValueError, match="several runs"):
        g.to_config(tx, states)


@pytest.mark.parametrize(
    ("tx", "names"),
    [
        (g.chain(g.trace(0.9), g.ema(0.9), g.sgd(1)), "trace.decay ema.decay learning_rate"),
        (
            g.chain(g.scale(1), g.masked(g.scale(1), True), g.scale(1)),
            "scale.step_size masked.step_size scale_2.step_size",
        ),
        (
            g.partition({"a": g.sgd(1), "b": g.sgd(1, 0.5)}, ["a", "b"]),
            "a.learning_rate b.learning_rate momentum",
        ),
        (
            g.named_chain(("x", g.sgd(1)), ("y", g.MultiSteps(g.sgd(1), 2))),
            "x.learning_rate multi_steps.learning_rate",
        ),
        (g.lars(1), "learning_rate weight_decay trust_coefficient eps momentum"),
    ],
)
def test_names_are_the_users_arguments_and_each_sets_only_its_own_value(tx, names):
    names = names.split()
    state = tx.init([1.0, 1.0])
    assert list(g.hyperparams(tx, state)) == names
    for each in names:
        assert floats(tx, g.set_hyperparams(tx, state, **{each: 0.125})) == {
            **floats(tx, state),
            each: 0.125,
        }


@pytest.mark.parametrize(
    ("values", "message"),
    [
        ({"lr": 1}, "Did you mean 'learning_rate'?"),
        ({"momentun": 0.5}, "Did you mean 'momentum'?"),
        ({"momentum": 1.5}, "sgd: momentum must be in [0, 1], got 1.5"),
        ({"learning_rate": "1e-3"}, "must be a number or None"),
        ({"learning_rate": jnp.ones(2)}, "an array of shape (2,)"),
        ({"decay": 0.5}, "Name one of ['ema.decay', 'scale_by_rms.decay']"),
    ],
)
def test_a_wrong_name_or_value_is_an_error(values, message):
    tx = g.chain(g.ema(0.9), g.scale_by_rms(), g.sgd(0.1, 0.9))
    with pytest.raises((TypeError, ValueError)) as caught:
        g.set_hyperparams(tx, tx.init(0.0), **values)
    assert message in str(caught.value)


def test_the_state_of_another_optimizer_is_an_error():
    with pytest.raises(ValueError, match="another optimizer"):
        g.hyperparams(g.adam(0.1), g.sgd(0.1).init(0.0))
