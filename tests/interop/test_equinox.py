"""Equinox models as they are, with functions, flags and Python floats among their leaves."""

import equinox as eqx
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import assert_close, assert_equal, is_rows

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = np.random.default_rng(0).integers(0, 50, (5, 8), np.int32)


class Model(eqx.Module):
    embed: eqx.nn.Embedding
    dropout: eqx.nn.Dropout
    mlp: eqx.nn.MLP
    repeats: int = 2
    dtype: type = jnp.float32

    def __call__(self, word, key):
        x = self.dropout(self.embed(word), key=key).astype(self.dtype)
        return sum(self.mlp(n * x) for n in range(1, self.repeats + 1))


def new_model():
    key = jax.random.key(0)
    layers = eqx.nn.Embedding(50, 4, key=key), eqx.nn.Dropout(0.2)
    return Model(*layers, eqx.nn.MLP(4, "scalar", 6, 1, jax.nn.gelu, key=key))


def loss(model, ids, *, key):
    return jnp.mean((jax.vmap(model)(ids, jax.random.split(key, len(ids))) - 1) ** 2)


def arrays(model):
    return jax.tree.leaves(eqx.filter(model, eqx.is_array))


def trained(step, model, state):
    for n, ids in enumerate(IDS):
        model, state, *_ = step(model, state, ids, key=jax.random.key(n))
    return model, state


@pytest.fixture(scope="module")
def want():
    def matrices(model):
        return jax.tree.map(lambda x: x.ndim > 1, model)

    tx = optax.chain(optax.add_decayed_weights(0.1, matrices), optax.sgd(0.05, 0.9))

    @eqx.filter_jit
    def step(model, state, ids, key):
        grads = eqx.filter_grad(loss)(model, ids, key=key)
        updates, state = tx.update(grads, state, eqx.filter(model, eqx.is_array))
        return eqx.apply_updates(model, updates), state

    with jax.numpy_dtype_promotion("standard"), jax.numpy_rank_promotion("allow"):
        return trained(step, new_model(), tx.init(eqx.filter(new_model(), eqx.is_array)))[0]


TX = g.chain(
    g.add_decayed_weights(0.1, g.min_rank(2), catch_up=True), g.sgd(0.05, 0.9, catch_up=True)
)


@eqx.filter_jit(donate="all")
def own_step(model, state, ids, key):
    grads = g.grad(g.up_to_date(loss, TX, state))(model, ids, key=key)
    assert is_rows(grads.embed.weight)
    assert grads.dropout.p is None
    return g.apply_gradients(TX, model, grads, state)


@pytest.mark.slow
@pytest.mark.parametrize(
    "step",
    [g.train_step(loss, TX, sparse=True), g.train_step(loss, TX), own_step],
    ids=["sparse", "dense", "a step of one's own"],
)
@pytest.mark.parametrize("filtered", [False, True])
def test_a_model_trains_as_under_equinoxs_filters(step, filtered, want):
    model = new_model()
    state = TX.init(eqx.filter(model, eqx.is_array) if filtered else model)
    model, state = g.flush(TX, *trained(step, model, state))
    assert_close(arrays(model), arrays(want))
    rest = eqx.filter(model, eqx.is_array, inverse=True)
    assert eqx.tree_equal(rest, eqx.filter(new_model(), eqx.is_array, inverse=True), typematch=True)


@pytest.mark.slow
def test_a_changed_flag_compiles_the_step_again_and_a_module_may_be_in_the_batch():
    def distilled(model, teacher, ids):
        return loss(model, ids, key=jax.random.key(0)) - loss(teacher, ids, key=jax.random.key(0))

    step, teacher = g.train_step(distilled, TX), eqx.nn.inference_mode(new_model())
    for inference in False, True:
        model = eqx.nn.inference_mode(new_model(), inference)
        assert (abs(step(model, TX.init(model), teacher, IDS[0])[2]) < 1e-6) == inference


def test_a_float_that_jax_differentiates_is_trained_and_a_static_one_is_not_averaged():
    class Scale(eqx.Module):
        factor: float

    tx, model = g.chain(g.sgd(0.5, 0.9), g.params_ema(0.5)), Scale(2.0)
    state = tx.init(model)
    assert type(g.averaged_params(tx, state, model).factor) is float
    for update in g.apply_gradients, jax.jit(g.apply_gradients, static_argnums=0):
        assert update(tx, model, jax.grad(lambda m: m.factor)(model), state)[0].factor == 1.5


def test_python_floats_are_static_only_inside_a_module():
    params = {"gain": 2.0, "dropout": eqx.nn.Dropout(0.25)}
    grads = g.grad(lambda p: jnp.square(p["gain"] * p["dropout"].p))(params)
    assert grads["dropout"].p is None
    assert_equal(grads["gain"], jnp.float32(0.25))
    step = g.train_step(lambda p: jnp.square(p["gain"] * p["dropout"].p), tx := g.sgd(1.0))
    new = step(params, tx.init(params))[0]
    assert (new["gain"], new["dropout"].p) == (1.75, 0.25)
