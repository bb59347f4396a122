import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import assert_close, normal


def rosenbrock(x):
    return jnp.sum(100 * (x[1:] - x[:-1] ** 2) ** 2 + (1 - x[:-1]) ** 2)


def trained(loss, tx, params, steps, *batch, **options):
    step, state = g.train_step(loss, tx, **options), tx.init(params)
    params = jax.tree.map(jnp.copy, params)
    for _ in range(steps):
        params, state, _ = step(params, state, *batch)
    return params, state


@pytest.mark.exhaustive
@pytest.mark.parametrize("start", [jnp.zeros(10), jnp.full(10, 2.0)], ids=["zeros", "twos"])
def test_lbfgs_takes_rosenbrocks_function_below_a_millionth_in_100_steps(start):
    assert rosenbrock(trained(rosenbrock, g.lbfgs(), start, 100)[0]) < 1e-6


SEARCHES = {
    "lbfgs": lambda lib: lib.lbfgs(memory_size=3),
    "tight": lambda lib: lib.lbfgs(
        0.01, linesearch=lib.scale_by_zoom_linesearch(9, 300.0, curv_rtol=0.1, approx_dec_rtol=None)
    ),
    "failing": lambda lib: lib.chain(
        lib.sgd(0.01), lib.scale_by_zoom_linesearch(2, curv_rtol=0.01)
    ),
    "backtracking": lambda lib: lib.lbfgs(
        linesearch=lib.scale_by_backtracking_linesearch(15, 0.1, 0.5, store_grad=True)
    ),
}


@pytest.mark.slow
@pytest.mark.parametrize("build", SEARCHES.values(), ids=SEARCHES)
def test_each_step_and_each_line_search_matches_optax(build, x64, standard_promotion):
    def loss(params, power):
        return rosenbrock(jnp.concatenate([params["a"], params["b"].ravel()])) ** power

    def history(lib):
        tx = build(lib)

        def step(carry, _):
            params, state = carry
            value, grad = lib.value_and_grad_from_state(loss)(params, state=state, power=1)
            updates, state = tx.update(
                grad, state, params, value=value, grad=grad, value_fn=loss, power=1
            )
            params = lib.apply_updates(params, updates)
            return (params, state), (params, value, tuple(lib.tree.get(state, "info")))

        start = {"a": jnp.array([-1.2, 1.0]), "b": jnp.zeros((2, 2))}
        return jax.lax.scan(step, (start, tx.init(start)), length=10)[1]

    (*ours, (our_rounds, *our_errors)), (*theirs, (rounds, *errors)) = history(g), history(optax)
    assert_close((ours, our_rounds), (theirs, rounds), 1e-10)
    # A failed search reports on a trial that it rejects. In the tight case that trial comes from an
    # ever shorter interval, which magnifies rounding a thousand times in each of the last steps.
    assert_close(*([x[:8] for x in each] for each in (our_errors, errors)), 1e-10)


INPUTS, TARGETS = normal(0, 16, 3) * jnp.array([[1, 10, 0.3]]), normal(1, 16)
SOLUTION = np.linalg.lstsq(INPUTS, TARGETS)[0]


def squared_error(weights, inputs, targets):
    return jnp.mean((inputs @ weights - targets) ** 2)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (g.lbfgs(), {"microbatches": 4}),
        (g.dynamic_loss_scale(g.lbfgs()), {}),
        (g.apply_if_finite(g.lbfgs(linesearch=g.scale_by_backtracking_linesearch(30)), 1), {}),
    ],
)
def test_train_step_gives_a_line_search_the_whole_unscaled_loss(tx, options):
    got, _ = trained(squared_error, tx, jnp.zeros(3), 25, INPUTS, TARGETS, **options)
    assert_close(got, SOLUTION, 4e-5)


@pytest.mark.slow
def test_under_pmap_the_line_search_uses_the_loss_of_all_devices():
    tx = g.lbfgs()
    step = jax.pmap(g.train_step(squared_error, tx, axis_name="i"), "i", devices=jax.devices()[:2])
    weights = jnp.zeros((2, 3))
    state = jax.vmap(tx.init)(weights)
    for _ in range(25):
        weights, state, _ = step(weights, state, INPUTS.reshape(2, 8, 3), TARGETS.reshape(2, 8))
    assert_close(np.asarray(weights), np.stack([SOLUTION] * 2))


@pytest.mark.slow
def test_lbfgs_finds_a_complex_minimum_and_leaves_frozen_leaves_in_the_loss():
    def loss(params):
        return jnp.sum(jnp.abs(jnp.array([1, 5j]) * (params["z"] - params["target"])) ** 2)

    params = {"z": jnp.zeros(2, complex), "target": jnp.array([1 + 2j, -3j])}
    tx = g.selective_transform(g.lbfgs(), freeze_mask="target")
    got, state = trained(loss, tx, params, 15)
    assert_close(got["z"], params["target"])
    with pytest.raises(ValueError, match=r"does not see 'target'.*jax\.value_and_grad"):
        g.value_and_grad_from_state(loss)(got, state=state)


@pytest.mark.exhaustive
@pytest.mark.parametrize("search", [g.scale_by_zoom_linesearch, g.scale_by_backtracking_linesearch])
def test_a_search_that_meets_only_nan_stays_and_the_next_one_moves(search, capsys):
    tx, x = g.chain(g.sgd(0.25), search(3, verbose=True)), jnp.ones(())
    step = g.train_step(lambda x, bad: jnp.where(bad & (x < 1), jnp.nan, x**2), tx)
    x, state, _ = step(x, tx.init(x), True)
    assert x == 1
    jax.effects_barrier()
    assert "The line search failed" in capsys.readouterr().out
    assert step(x, state, False)[0] == 0.5


@pytest.mark.slow
def test_missing_or_unknown_line_search_arguments_are_errors():
    tx, x = g.lbfgs(), jnp.ones(3)
    with pytest.raises(TypeError, match="needs grad, value_fn"):
        tx.update(x, tx.init(x), x, value=1.0)
    with pytest.raises(TypeError, match="unexpected keyword argument 'stray'"):
        tx.update(x, tx.init(x), x, value=1.0, grad=x, value_fn=rosenbrock, stray=1)
    with pytest.raises(ValueError, match="store_grad=True"):
        g.value_and_grad_from_state(rosenbrock)(x, state=g.adam(0.1).init(x))


@pytest.mark.slow
def test_lbfgs_takes_sparse_rows_and_cannot_be_lazy():
    def loss(table):
        return jnp.sum((table[jnp.array([0, 2])] - 3) ** 2)

    with pytest.raises(TypeError, match="Do without lazy"):
        trained(loss, g.lazy(g.lbfgs()), jnp.zeros(4), 1, sparse=True)
    got, _ = trained(loss, g.lbfgs(), jnp.zeros(4), 3, sparse=True)
    assert_close(got, jnp.array([3.0, 0, 3, 0]))


@pytest.mark.exhaustive
@pytest.mark.parametrize("arguments", [(), (0.001, 0.5, 0.1, 1e-2), (1.0, 1.0, 9.0, 0.0, "sps+")])
def test_polyak_sgd_matches_optax(arguments, standard_promotion):
    tx, weights = optax.polyak_sgd(*arguments), jnp.ones(3)
    for _ in range(8):
        value, grad = jax.value_and_grad(squared_error)(weights, INPUTS, TARGETS)
        weights += tx.update(grad, tx.init(weights), value=value)[0]
    assert_close(
        trained(squared_error, g.polyak_sgd(*arguments), jnp.ones(3), 8, INPUTS, TARGETS)[0],
        weights,
    )


@pytest.mark.parametrize("size", [0.0, 1e-9, 1e-7, 1e-4])
def test_polyak_sgd_steps_on_the_same_small_gradients_as_optax(size, standard_promotion):
    weight = jnp.float32(size)
    ours, theirs = (
        tx.update(weight, tx.init(weight), weight, value=weight**2 / 2)[0]
        for tx in (g.polyak_sgd(), optax.polyak_sgd())
    )
    assert float(ours) == pytest.approx(float(theirs), rel=1e-6, abs=0)


@pytest.mark.slow
@pytest.mark.parametrize("where", [None, "b"])
def test_after_a_reset_lbfgs_starts_again_and_the_gradient_is_computed_anew(where):
    def loss(params):
        return (params["a"] - 100) ** 2 + 4 * (params["b"] - params["a"]) ** 4

    params, state = trained(loss, g.lbfgs(), {"a": 101.0, "b": 103.0}, 2)
    state = g.reset(g.lbfgs(), state, params, where=where)
    value, grad = g.value_and_grad_from_state(loss)(params, state=state)
    assert_close((value, grad), jax.value_and_grad(loss)(params))
    tx = g.lbfgs(linesearch=None)
    state = g.migrate(state, tx, params)[0]
    assert_close(tx.update(grad, state, params)[0], tx.update(grad, tx.init(params), params)[0])


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [g.lbfgs(), g.polyak_sgd(), g.contrib.sam(g.sgd(0.1), g.sgd(0.1), opaque_mode=True)]
)
def test_accumulating_gradients_for_a_stage_that_needs_their_loss_is_refused(tx):
    with pytest.raises(ValueError, match=r"loss of only the last.*microbatches"):
        trained(squared_error, g.MultiSteps(tx, 2), jnp.zeros(3), 1, INPUTS, TARGETS)
    whole, parts = (
        trained(squared_error, tx, jnp.zeros(3), 1, INPUTS, TARGETS, microbatches=k)[0]
        for k in (1, 2)
    )
    assert_close(parts, whole)
