"""The private optimizers keep their bound, and their key."""

import json

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import P, lax

import gradtx as g
from gradtx.contrib import differentially_private_aggregate as aggregate
from gradtx.contrib import dpsgd
from tests.runs import assert_close, assert_equal, normal, run

SECRET, W = 1234567891, jnp.zeros(4)
PARAMS = {"a": jnp.zeros(8), "b": jnp.zeros(4)}
EXAMPLES = {"a": normal(0, 12, 8), "b": normal(1, 12, 4)}


def update(tx, grads=EXAMPLES, params=PARAMS):
    return tx.update(grads, tx.init(params), params)[0]


def noise(tx, state=None):
    return tx.update(jnp.zeros((1, 4)), tx.init(W) if state is None else state, W)[0]


def clipped_sum(examples, limit):
    norms = np.sqrt(sum(np.sum(np.square(x), 1) for x in examples.values()))
    return {k: np.minimum(1, limit / norms) @ np.asarray(x) for k, x in examples.items()}


MEAN = {k: x / 12 for k, x in clipped_sum(EXAMPLES, 3.0).items()}


def test_no_key_is_an_error():
    for build in lambda: dpsgd(0.1, 1.0, 1.0), lambda: aggregate(1.0, 1.0):
        with pytest.raises(TypeError, match=r"needs a secret key.*key=secrets\.randbits"):
            build()


def test_every_bit_of_a_seed_counts():
    seeds = [5, 5 + 2**32, 5 + 2**40, 5 + 2**63, 5 + 2**100, -(5 + 2**40)]
    assert len({noise(aggregate(1.0, 1.0, key=x)).tobytes() for x in seeds}) == len(seeds)


FORMS = {
    "dpsgd": lambda key: dpsgd(0.1, 1.0, 1.0, key),
    "seed": lambda key: g.chain(aggregate(1.0, 1.0, seed=key), g.adam(0.1)),
    "inject": lambda key: g.inject_hyperparams(dpsgd)(0.1, 1.0, 1.0, jax.random.key(key)),
    "wrapped": lambda key: g.named_chain(("all", g.lazy(dpsgd(0.1, 1.0, 1.0, key, batch_size=2)))),
}


@pytest.mark.parametrize("name", FORMS)
def test_the_key_is_in_nothing_that_is_printed_or_saved_and_loading_asks_for_it(name, tmp_path):
    tx = FORMS[name](SECRET)
    config, state = g.to_config(tx), g.TrainState.create(params=W, tx=tx)
    shown = tx, g.summary(tx, W), config, state, state.opt_state, jax.tree.structure(state)
    assert str(SECRET) not in repr(shown)
    with pytest.raises(TypeError, match=r"needs a secret key.*from_config or load_config"):
        g.from_config(config)
    (path := tmp_path / "tx.json").write_text(json.dumps(config))
    for loaded in (
        g.from_config(config, key=SECRET),
        g.load_config(path, key=jax.random.key(SECRET)),
    ):
        assert_equal(noise(loaded), noise(tx))


@pytest.mark.parametrize("static", [(), "seed"])
def test_a_factory_that_takes_the_key_as_a_hyperparameter_is_refused(static):
    with pytest.raises(ValueError, match=r"seed decides the key.*close over"):
        g.inject_hyperparams(lambda rate, seed: dpsgd(rate, 1.0, 1.0, 3 * seed), static)(
            0.1, SECRET
        )
    tx = g.inject_hyperparams(lambda rate, n: dpsgd(rate, n, 1.0, SECRET))(0.1, 1)
    assert_close(noise(tx), noise(dpsgd(0.1, 1.0, 1.0, SECRET)))


def test_a_config_that_holds_a_key_loads_and_a_given_key_replaces_it():
    arguments = {"learning_rate": 0.1, "l2_norm_clip": 1.0, "noise_multiplier": 1.0, "seed": 7}
    config = {"format_version": 1, "class_name": "dpsgd", "config": arguments}
    assert g.from_config(config) == dpsgd(**arguments)
    assert g.from_config(config, key=8) == dpsgd(0.1, 1.0, 1.0, 8)
    with pytest.raises(ValueError, match="has no private optimizer"):
        g.from_config(g.to_config(g.sgd(0.1)), key=8)


def test_a_new_key_decides_the_noise_of_a_resumed_run():
    old = aggregate(1.0, 1.0, key=1)
    _, state = old.update(jnp.zeros((1, 4)), old.init(W), W)
    draws = [noise(aggregate(1.0, 1.0, key=x), state) for x in (1, 2, 3)]
    draws += [noise(aggregate(1.0, 1.0, key=x)) for x in (1, 2, 3)]
    assert len({x.tobytes() for x in draws}) == 6


def test_a_state_that_holds_the_bare_key_opens_and_its_noise_is_still_secret():
    def resumed(key):
        tx = aggregate(1.0, 1.0, key=key)
        return noise(tx, g.tree.set(tx.init(W), key_data=jax.random.PRNGKey(key))).tobytes()

    assert len({resumed(1), resumed(2), noise(aggregate(1.0, 1.0, key=0)).tobytes()}) == 3


@pytest.mark.slow
def test_dpsgd_never_repeats_its_noise():
    tx, zeros = dpsgd(1.0, 1.0, 1.0, key=1), jnp.zeros((1, 4))
    first, state = tx.update(zeros, tx.init(W), W)
    second = noise(tx, g.reset(tx, state, W, keep_step=False))
    assert_equal(second, noise(tx, state))
    assert_close(run(g.lookahead(tx, 1, 1.0, True), W, [zeros] * 2)[0], first + second)


def test_a_batchs_gradient_is_refused():
    tx = dpsgd(0.1, 1.0, 1.0, key=1)
    with pytest.raises(ValueError, match=r"a dense gradient for each example(.|\n)*jax\.vmap"):
        g.train_step(jnp.sum, tx)(jnp.zeros(4), tx.init(W))


@pytest.mark.parametrize("bad", [jnp.inf, -jnp.inf, jnp.nan])
def test_an_example_that_is_not_finite_adds_nothing_to_any_leaf(bad):
    got = update(aggregate(3.0, 0.0, 1), {**EXAMPLES, "b": EXAMPLES["b"].at[0, 1].set(bad)})
    others = clipped_sum({k: x[1:] for k, x in EXAMPLES.items()}, 3.0)
    assert_close(got, {k: x / 12 for k, x in others.items()})


def test_an_example_whose_square_overflows_is_clipped():
    got = update(aggregate(1.0, 0.0, 1), jnp.array([[3e30, 4e30], [0, 0]]), jnp.zeros(2))
    assert_close(got, jnp.array([0.3, 0.4]))


def test_a_fixed_divisor_hides_how_many_examples_were_sampled():
    tx = dpsgd(1.0, 3.0, 0.5, 1, batch_size=7.5)
    empty = update(tx, {k: x[:0] for k, x in EXAMPLES.items()})
    want = {k: empty[k] - x / 7.5 for k, x in clipped_sum(EXAMPLES, 3.0).items()}
    assert_close(update(tx), want)
    with pytest.raises(ValueError, match=r"the batch is empty.*batch_size"):
        update(dpsgd(1.0, 3.0, 0.5, 1), {k: x[:0] for k, x in EXAMPLES.items()})


def test_both_parts_of_a_complex_parameter_get_the_whole_noise():
    w = jnp.zeros(20_000, jnp.complex64)
    got = update(aggregate(2.0, 1.5, 1), w[None], w)
    assert [got.real.std(), got.imag.std()] == pytest.approx([3, 3], rel=0.02)


DP = dpsgd(1.0, 3.0, 0.0, 1)


@pytest.mark.parametrize(
    "tx",
    [
        g.partition({"a": DP, "b": dpsgd(1.0, 3.0, 0.0, 2)}, {"a": "a", "b": "b"}),
        g.partition({"a": DP, "b": g.sgd(1.0)}, {"a": "a", "b": "b"}),
        g.chain(g.masked(aggregate(3.0, 0.0, 1), "a"), g.sgd(1.0)),
        optax.partition({"a": DP, "b": DP}, {"a": "a", "b": "b"}),
        g.apply_if_finite(DP, 3),
        g.dynamic_loss_scale(DP),
        g.chain(g.clip_by_global_norm(1.0), DP),
    ],
)
def test_a_chain_in_which_an_example_could_do_more_than_the_bound_is_an_error(tx):
    with pytest.raises(ValueError, match=r"Write chain\(contrib.differentially_private_aggregate"):
        tx.update(EXAMPLES, tx.init(PARAMS))


def test_groups_after_the_private_stage_and_frozen_groups_share_one_bound():
    groups = g.partition({"a": g.sgd(1.0), "b": g.sgd(2.0)}, {"a": "a", "b": "b"})
    got = update(g.chain(aggregate(3.0, 0.0, 1), groups))
    assert_close(got, {"a": -MEAN["a"], "b": -2 * MEAN["b"]})
    want = {"a": -clipped_sum({"a": EXAMPLES["a"]}, 3.0)["a"] / 12, "b": PARAMS["b"]}
    assert_close(update(g.partition({"a": DP, "b": g.set_to_zero()}, {"a": "a", "b": "b"})), want)
    for first in g.freeze("b"), g.masked(g.set_to_zero(), "b"):
        assert_close(update(g.chain(first, DP)), want)


def mapped(fn, in_specs, out_specs, **options):
    mesh = jax.sharding.Mesh(np.array(jax.devices()[:4]), "d")
    return jax.jit(jax.shard_map(fn, mesh=mesh, in_specs=in_specs, out_specs=out_specs, **options))


@pytest.mark.slow
def test_a_batch_that_is_split_over_devices_gives_one_devices_result_with_its_noise():
    tx = aggregate(3.0, 1.0, 1)
    assert_close(mapped(lambda x: update(tx, x), P("d"), P())(EXAMPLES), update(tx))
    parts = jax.tree.map(lambda x: x.reshape(4, 3, -1), EXAMPLES)
    with pytest.raises(ValueError, match=r"cannot tell what the devices(.|\n)*as axis_name"):
        jax.pmap(lambda x: update(tx, x), "d")(parts)
    got = jax.pmap(lambda x: update(aggregate(3.0, 1.0, 1, axis_name="d"), x), "d")(parts)
    assert_close(jax.device_get(got), jax.tree.map(lambda x: np.stack([x] * 4), update(tx)))


@pytest.mark.slow
def test_a_model_that_is_split_over_devices_has_one_bound_and_noise_of_its_own_in_each_shard():
    def split(tx):
        specs = {"a": P(None, "d"), "b": P()}, {"a": P("d"), "b": P()}
        return mapped(lambda x, w: update(tx, x, w), specs, specs[1])(EXAMPLES, PARAMS)

    assert_close(split(aggregate(3.0, 0.0, 1)), MEAN)
    added = np.asarray(split(aggregate(3.0, 1.0, 1))["a"]) - MEAN["a"]
    assert len(set(added.round(6))) == 8


@pytest.mark.slow
def test_models_that_train_side_by_side_get_noise_of_their_own():
    tx = aggregate(1.0, 1.0, 1, axis_name=())
    got = jax.pmap(lambda x: update(tx, x, W))(jnp.zeros((2, 1, 4)))
    assert not np.isclose(*np.asarray(got)).any()


@pytest.mark.slow
def test_examples_that_shard_map_has_added_up_are_an_error_whose_advice_works():
    def step(prepare):
        def private(w, x):
            grads = jax.vmap(jax.grad(jnp.vdot), (None, 0))(prepare(w), x)
            return update(aggregate(3.0, 0.0, 1), grads, w)

        return mapped(private, (P(), P("d")), P())(PARAMS["a"], EXAMPLES["a"])

    with pytest.raises(ValueError, match=r"already added up(.|\n)*pcast"):
        step(lambda w: w)
    got = step(lambda w: lax.pcast(w, "d", to="varying"))
    assert_close(got, clipped_sum({"a": EXAMPLES["a"]}, 3.0)["a"] / 12)
