import equinox as eqx
import flax.linen as nn
import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax.training.train_state import TrainState

import gradtx as g
from tests.flax_nnx import import_nnx
from tests.runs import assert_close, is_rows, run, run_optax, tree

pytestmark = pytest.mark.usefixtures("standard_promotion")

IDS = jnp.array([1, 4, 1])


def adagrad(library):
    """Builds an optimizer whose sparse and dense runs are the same."""
    return library.chain(library.clip_by_global_norm(1.0), library.adagrad(0.1))


@pytest.mark.slow
@pytest.mark.parametrize("sparse", [False, True])
def test_flaxs_train_state(sparse):
    model = nn.Sequential([nn.Embed(9, 4), nn.Dense(1)])
    params = model.init(jax.random.key(0), IDS)

    def trained(tx, grad):
        @jax.jit
        def step(state):
            grads = grad(lambda p: jnp.mean((state.apply_fn(p, IDS) - 1) ** 2))(state.params)
            assert any(map(is_rows, jax.tree.leaves(grads, is_rows))) == (sparse and grad is g.grad)
            return state.apply_gradients(grads=grads)

        return step(step(TrainState.create(apply_fn=model.apply, params=params, tx=tx))).params

    assert_close(
        trained(adagrad(g), g.grad if sparse else jax.grad), trained(adagrad(optax), jax.grad)
    )


@pytest.mark.parametrize(
    ("build", "sparse"),
    [
        (adagrad, True),
        (lambda x: x.MultiSteps(x.adafactor(0.1, 2), 2), False),
        (
            lambda x: x.apply_if_finite(x.inject_hyperparams(x.contrib.muon, "ns_steps")(0.1), 1),
            False,
        ),
    ],
    ids=["sparse", "factored", "wrapped"],
)
def test_nnxs_optimizer(build, sparse):
    nnx = import_nnx()

    class Model(nnx.Module):
        def __init__(self):
            self.embed = nnx.Embed(9, 4, rngs=nnx.Rngs(0))
            self.head = nnx.Linear(4, 3, rngs=nnx.Rngs(1))

    def trained(tx, grad):
        model = Model()
        optimizer = nnx.Optimizer(model, tx, wrt=nnx.Param)

        @nnx.jit
        def step(model, optimizer):
            graph, params = nnx.split(model)

            def loss(params):
                model = nnx.merge(graph, params)
                return jnp.mean((model.head(model.embed(IDS)) - 1) ** 2)

            optimizer.update(model, grad(loss)(params))

        step(model, optimizer)
        step(model, optimizer)
        return jax.tree.leaves(nnx.state(model))

    assert_close(trained(build(g), g.grad if sparse else jax.grad), trained(build(optax), jax.grad))


@pytest.mark.slow
def test_equinoxs_filtered_trees():
    start = eqx.nn.MLP(2, 1, 3, 1, key=jax.random.key(0))

    def trained(library):
        mask = jax.tree.map(lambda x: x.ndim > 1, eqx.filter(start, eqx.is_array))
        tx = library.adamw(0.1, weight_decay=0.5, mask=mask if library is g else lambda _: mask)
        grads = eqx.filter_grad(lambda model: model(jnp.ones(2)).sum())(start)
        params = eqx.filter(start, eqx.is_array)
        updates, _ = eqx.filter_jit(tx.update)(
            grads, tx.init(params), start if library is g else params
        )
        assert eqx.tree_equal(g.apply_updates(start, updates), eqx.apply_updates(start, updates))
        return eqx.filter(eqx.apply_updates(start, updates), eqx.is_array)

    assert_close(trained(g), trained(optax))


@pytest.mark.exhaustive
@pytest.mark.parametrize(("outer", "inner"), [(g, optax), (optax, g)])
def test_each_librarys_stages_work_in_the_others_chain(outer, inner):
    def build(outer, inner):
        plateau = inner.contrib.reduce_on_plateau(0.5, 1)
        # optax's chain passes keyword arguments only to its own class.
        return outer.chain(
            outer.clip(1.0), inner.adamw(0.1), optax.GradientTransformationExtraArgs(*plateau)
        )

    grads = [tree(seed) for seed in (1, 2, 3)]
    got, _ = run(build(outer, inner), tree(0), grads, value=1.0, jit=True)
    assert_close(got, run_optax(build(optax, optax), tree(0), grads, value=1.0, jit=True))


def test_a_foreign_stage_gets_rows_as_an_array():
    grads = [g.SparseRows([1], [2.0], 3)]
    for tx in g.chain(optax.scale(0.5)), g.chain(g.densify(), optax.scale(0.5)):
        assert run(tx, np.zeros(3, np.float32), grads)[0].tolist() == [0, 1, 0]
