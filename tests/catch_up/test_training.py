"""Real training, where each gradient depends on the rows as they are read."""

import contextlib
import functools

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradtx as g
from benchmarks import untouched_rows
from benchmarks.catch_up_error import COSINE, distance, loss, problem
from tests.runs import abstract, assert_close, assert_equal, scratch_bytes

pytestmark = pytest.mark.usefixtures("standard_promotion")

CATCH_UP = {"catch_up": True}
START, BATCHES = problem()
SHORT = jax.tree.map(lambda x: x[:60], BATCHES)
# An optimizer from either library, and how far from the dense run it may end.
CASES = {
    "momentum": (lambda m, **up: m.sgd(0.5, 0.9, **up), 1e-5),
    "rmsprop": (lambda m, **up: m.rmsprop(1e-3, momentum=0.9, **up), 1e-5),
    "adam": (lambda m, **up: m.adam(0.01, **up), 9e-4),
    "adamw": (lambda m, **up: m.adamw(COSINE, weight_decay=0.1, **up), 2e-4),
}


def trained(tx, params, batches, **options):
    step = g.train_step(loss, tx, **options)
    carry, _ = lax.scan(
        lambda x, batch: (step(*x, batch)[:2], None), (params, tx.init(params)), batches
    )
    return g.flush(tx, *carry)[0]


@functools.cache
def dense_run(name):
    return trained(CASES[name][0](optax), START, BATCHES)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("name", CASES)
def test_train_step_ends_where_optaxs_dense_run_does(name, fused):
    build, limit = CASES[name]
    got = trained(build(g, **CATCH_UP), START, BATCHES, sparse=True, fused=fused)
    assert distance(got, dense_run(name), START) < limit


@pytest.mark.slow
def test_on_movielens_the_held_out_error_is_the_dense_one():
    ends = {name: errors[-1] for name, errors in untouched_rows.curves().items()}
    assert abs(ends["gradtx"] - ends["dense (optax)"]) < 7e-6
    assert ends["lazy"] > ends["dense (optax)"] + 0.02


@pytest.mark.slow
def test_momentum_converges_where_stale_rows_would_diverge():
    def loss(table, row):
        return 0.5 * jnp.sum((table[row] - 1) ** 2)

    step = g.train_step(loss, tx := g.sgd(0.15, 0.9, **CATCH_UP), sparse=True)
    table, rows = jnp.zeros((100, 1)), (jnp.arange(6000) % 100)[:, None]
    carry, _ = lax.scan(lambda x, row: (step(*x, row)[:2], None), (table, tx.init(table)), rows)
    assert_close(g.flush(tx, *carry)[0], jnp.ones((100, 1)))


def momentum(library, **options):
    return library.chain(
        library.add_decayed_weights(0.01, **options), library.sgd(0.5, 0.9, **options)
    )


@pytest.mark.slow
@pytest.mark.parametrize(
    "wrap",
    [
        lambda m, tx: m.MultiSteps(tx, 3, **({"max_rows": {"[ui]*": 32}} if m is g else {})),
        lambda m, tx: m.apply_if_finite(tx, 2),
        lambda m, tx: g.dynamic_loss_scale(tx) if m is g else tx,
    ],
    ids=["MultiSteps", "apply_if_finite", "dynamic_loss_scale"],
)
def test_catch_up_inside_a_wrapper_ends_where_the_dense_run_does(wrap):
    got = trained(wrap(g, momentum(g, **CATCH_UP)), START, SHORT, sparse=True)
    assert_close(got, trained(wrap(optax, momentum(optax)), START, SHORT))


@pytest.mark.slow
def test_a_custom_step_reads_through_up_to_date_and_pmap_agrees():
    tx = momentum(g, **CATCH_UP)

    def own(carry, batch):
        params, state = carry
        grads = g.grad(g.up_to_date(loss, tx, state))(params, batch)
        assert grads["users"].indices.shape == (32,)
        updates, state = tx.update(grads, state, params)
        return (g.apply_updates(params, updates), state), None

    want = trained(momentum(optax), START, SHORT)
    assert_close(g.flush(tx, *lax.scan(own, (START, tx.init(START)), SHORT)[0])[0], want)
    step = g.train_step(loss, tx, sparse=True, axis_name="data")

    def on_device(batches):
        carry, _ = lax.scan(lambda x, b: (step(*x, b)[:2], None), (START, tx.init(START)), batches)
        return g.flush(tx, *carry)[0]

    shares = jax.tree.map(lambda x: x.reshape(60, 2, 16), SHORT)
    both = jax.device_get(jax.pmap(on_device, "data", in_axes=1)(shares))
    assert_close(both, jax.tree.map(lambda x: np.stack([x, x]), want))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "lags"),
    [
        (momentum(g, **CATCH_UP), True),
        (
            g.apply_if_finite(g.MultiSteps(g.adam(0.1, **CATCH_UP), 2, max_rows={"[ui]*": 64}), 2),
            True,
        ),
        (g.rmsprop(0.1, **CATCH_UP), False),
        (
            g.partition(
                {"a": g.adam(0.1, **CATCH_UP), "b": g.lazy(g.adam(0.1))}, {"a": "head", "b": "*"}
            ),
            False,
        ),
    ],
    ids=["momentum", "wrapped", "no row moves", "lazy tables"],
)
def test_a_custom_step_that_forgets_up_to_date_is_an_error_where_rows_move(tx, lags):
    def step(read, params, state, batches):
        def on_device(batch):
            grads = g.all_reduce(g.grad(read(state))(params, batch), "data")
            return tx.update(grads, state, params)

        return jax.vmap(on_device, axis_name="data")(batches)

    def trace(read):
        batches = [x[:2] for x in BATCHES]
        jax.eval_shape(functools.partial(step, read), START, tx.init(START), batches)

    trace(lambda state: jax.jit(g.up_to_date(loss, tx, state)))
    refused = pytest.raises(ValueError, match=r"up_to_date\(loss, tx, state\)")
    with refused if lags else contextlib.nullcontext():
        trace(lambda state: loss)


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
def test_a_table_that_another_step_reads_whole_is_caught_up_for_it(fused):
    def penalized(params, batch):
        return loss(params, batch) + 0.01 * jnp.sum(params["users"] ** 2)

    def run(tx, **options):
        steps = [g.train_step(f, tx, **options) for f in (loss, penalized)]
        params = jax.tree.map(jnp.array, START)
        state = tx.init(params)
        for n in range(20):
            params, state, _ = steps[n % 7 == 6](params, state, [x[n] for x in BATCHES])
        return g.flush(tx, params, state)[0]

    assert_close(run(momentum(g, **CATCH_UP), sparse=True, fused=fused), run(momentum(optax)))


@pytest.mark.slow
def test_leaves_that_are_always_dense_get_the_plain_step():
    def operations(tx, fused):
        """Counts the operations on the matrix, outside the branch that would flush it."""
        params = {"table": abstract(999, 8), "matrix": abstract(8, 77)}
        step = g.train_step(
            lambda p, ids: jnp.sin(p["table"][ids] @ p["matrix"]).sum(),
            tx,
            sparse=True,
            fused=fused,
        )
        arguments = params, jax.eval_shape(tx.init, params), abstract(5, dtype=np.int32)
        text = step.lower(*arguments).compile().as_text()
        lines = (x.partition(" = ")[2] for x in text[text.index("\nENTRY") :].splitlines())
        kinds = " fusion(", " custom-call(", " copy("
        return sum(
            "f32[8,77]" in x.partition(kind)[0] for x in lines for kind in kinds if kind in x
        )

    for fused in None, False:
        plain = operations(g.lazy(g.adamw(0.1)), fused)
        assert 0 < operations(g.adamw(0.1, **CATCH_UP), fused) <= plain


@pytest.mark.slow
def test_a_step_allocates_no_table_however_the_loss_reads_it():
    def loss(table, ids):
        unit = table / jnp.linalg.norm(table, axis=1, keepdims=True)
        looped = lax.scan(lambda total, n: (total + table[n, :2].sum(), None), 0.0, ids)[0]
        return jnp.sin(unit[ids]).sum() + looped + table[3].sum()

    table, ids = abstract(10**7, 8), abstract(4, dtype=np.int32)
    assert scratch_bytes(loss, g.adamw(0.1, **CATCH_UP), table, ids) < 2e6


@pytest.mark.slow
def test_a_short_run_writes_only_the_rows_that_it_touches():
    tx, table = g.adamw(0.1, weight_decay=0.5, **CATCH_UP), jnp.ones((1000, 4))
    step, state = g.train_step(lambda t, i: t[i].sum(), tx, sparse=True), tx.init(table)
    for row in range(100):
        table, state, _ = step(table, state, jnp.array([row]))
    assert_equal(table[100:], jnp.ones((900, 4)))
