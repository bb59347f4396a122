"""``up_to_date`` against the flushed parameters, and what ``flush`` itself costs and refuses."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import lax

import gradtx as g
from gradtx.base.jax_internals import CPU_KEEPS_BARRIERS
from gradtx.catch_up import flushing
from tests.runs import abstract, assert_close, assert_equal, dense, is_rows, normal, run

pytestmark = pytest.mark.usefixtures("standard_promotion")

TX = g.adamw(0.1, weight_decay=0.5, catch_up=True)
IDS = jnp.array([3, 0, 3, -1, 7])


def lagging(tx=TX, dtype=np.float32, shape=(12, 4), num_rows=12):
    params = {"table": normal(0, *shape, dtype=dtype), "head": normal(1, shape[-1], dtype=dtype)}
    rows = (g.SparseRows([n, n + 5], normal(n, 2, shape[-1]), num_rows) for n in range(6))
    return run(tx, params, [{"table": x, "head": x.values[0]} for x in rows])


@pytest.fixture(scope="module")
def carry():
    return lagging()


READS = {
    "brackets": lambda t, i: t[i],
    "an id outside": lambda t, i: t[i + 6],
    "fill": lambda t, i: jnp.take(t, i + 6, axis=0, fill_value=2.0),
    "a bag": lambda t, i: g.lookup(t, i[None], combine="mean"),
    "some columns": lambda t, i: t[i, 1:3],
    "one row": lambda t, i: t[i[0]] * t[2],
    "normalized": lambda t, i: (t / jnp.linalg.norm(t, axis=1, keepdims=True))[i],
    "a padding row": lambda t, i: jnp.concatenate([jnp.zeros((1, 4)), t])[i + 1],
    "scan": lambda t, i: lax.scan(lambda x, n: (jnp.sin(x + t[n]), x), jnp.zeros(4), i)[0],
    "cond": lambda t, i: lax.cond(i[0] > 1, lambda: t[i], lambda: t[i // 2]),
    "checkpoint": lambda t, i: jax.checkpoint(lambda t: jnp.sin(t[i]))(t),
}
WHOLE = {
    "a product": lambda t, i: t[i] @ t.T,
    "while": lambda t, i: lax.stop_gradient(
        lax.while_loop(lambda x: x[0] < 3, lambda x: (x[0] + 1, x[1] + t[i[x[0]]]), (0, 0 * t[0]))[
            1
        ]
    ),
}


def loss_of(read):
    return lambda params, ids: jnp.sin(read(params["table"], ids) * params["head"][1]).sum()


@pytest.mark.slow
@pytest.mark.parametrize("name", [*READS, *WHOLE])
def test_value_and_gradient_are_those_at_the_flushed_parameters(name, carry):
    (params, state), loss = carry, loss_of({**READS, **WHOLE}[name])
    if name == "while":  # JAX cannot differentiate it.
        both = lambda f: lambda *x: (f(*x), {})  # noqa: E731
        ours = theirs = both
    else:
        ours, theirs = g.value_and_grad, jax.value_and_grad
    want = jax.jit(theirs(loss))(g.flush(TX, params, state)[0], IDS)
    got = jax.jit(lambda p, s, i: ours(g.up_to_date(loss, TX, s))(p, i))(params, state, IDS)
    assert_close(dense(got), want)
    assert is_rows(got[1].get("table")) == (name in READS)
    assert abs(want[0] - loss(params, IDS)) > 0.01


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", READS)
def test_train_step_reads_the_flushed_values_too(name, carry):
    loss = loss_of(READS[name])
    step = g.train_step(loss, TX, sparse="table")
    assert_close(step(*jax.tree.map(jnp.array, carry), IDS)[2], loss(g.flush(TX, *carry)[0], IDS))


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", READS)
def test_up_to_date_allocates_no_table(name):
    params = {"table": abstract(10**7, 4), "head": abstract(4)}
    step = jax.jit(
        lambda p, s, i: g.value_and_grad(g.up_to_date(loss_of(READS[name]), TX, s))(p, i)
    )
    memory = step.lower(params, jax.eval_shape(TX.init, params), IDS).compile().memory_analysis()
    assert memory.temp_size_in_bytes < 1e6


def test_a_leaf_that_is_none_is_left_out(carry):
    (params, state), want = carry, g.flush(TX, *carry)[0]["table"]
    part = {**params, "head": None}
    assert_close(g.up_to_date(lambda p: p["table"][IDS], TX, state)(part), want[IDS])
    assert_close(g.flush(TX, part, state)[0], {"table": want, "head": None})
    with pytest.raises(TypeError, match="swapped"):
        g.up_to_date(print, state, TX)


def test_up_to_date_keeps_a_checkpoint(carry):
    caught_up = g.up_to_date(loss_of(READS["checkpoint"]), TX, carry[1])
    names = {eqn.primitive.name for eqn in jax.make_jaxpr(caught_up)(carry[0], IDS).eqns}
    assert "remat2" in names


@pytest.mark.slow
def test_outside_jit_the_function_may_branch_and_return_anything_and_jax_differentiates_it(carry):
    def report(params, ids, *, name):
        return {"name": name, "rows": params["table"][ids], "head": params["head"]}

    def branching(params, ids):
        return params["table"][ids].sum() if params["head"][1] > 0 else 0.0

    (params, state), flushed = carry, g.flush(TX, *carry)[0]
    got = g.up_to_date(report, TX, state)(params, IDS, name="test")
    assert got.pop("name") == "test"
    assert_close(got, {"rows": flushed["table"][IDS], "head": flushed["head"]})
    assert_close(g.up_to_date(branching, TX, state)(params, IDS), flushed["table"][IDS].sum())
    loss = loss_of(READS["brackets"])
    for grad in jax.grad, g.grad:
        got = grad(g.up_to_date(loss, TX, state))(params, IDS)
        assert_close(dense(got), jax.grad(loss)(flushed, IDS))


@pytest.mark.slow
@pytest.mark.parametrize(
    ("tx", "options"),
    [
        (g.master_weights(TX), {"dtype": jnp.bfloat16}),
        (g.adam(0.1, state_dtype="int8", catch_up=True), {"shape": (12, 64)}),
        (g.rowwise_adam(0.1, catch_up=True), {"shape": (2, 6, 4), "num_rows": (2, 6)}),
        (g.inject_hyperparams(g.sgd)(g.linear_schedule(1.0, 0.1, 9), 0.9, catch_up=True), {}),
        (g.lazy(g.adamw(0.1)), {}),
    ],
    ids=["master weights", "int8", "stacked", "injected", "lazy"],
)
def test_up_to_date_reads_what_flush_stores_and_chunks_change_nothing(tx, options, monkeypatch):
    params, state = lagging(tx, **options)
    ids = (IDS % 2, IDS % 6) if "num_rows" in options else (IDS,)
    whole = g.flush(tx, params, state)
    for fused in None, False:
        read = jax.jit(
            lambda p, s, f=fused: g.up_to_date(lambda p: p["table"][ids], tx, s, fused=f)(p)
        )
        assert_close(read(params, state), whole[0]["table"][ids])
    monkeypatch.setattr(flushing, "_CHUNK_ROWS", 5)
    assert_close(jax.jit(lambda *x: g.flush(tx, *x))(params, state), whole)


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "shape",
    [(10**8,), (10**7, 1), (10**7, 64), (26, 10**6, 16), (8, 4096, 14336), (3, 3, 2048, 2048)],
)
def test_flush_needs_under_64_mb_at_any_size(shape):
    tx, table = g.chain(TX, g.params_ema(0.9, catch_up=True)), abstract(*shape)
    flush = jax.jit(g.flush, static_argnums=0, donate_argnums=(1, 2))
    compiled = flush.lower(tx, table, jax.eval_shape(tx.init, table)).compile()
    # Before JAX 0.12.1, such a weight is flushed by slices: two copies for each of four arrays.
    slices = 2 * 4 * 4 * np.prod(shape[1:]) * (shape[0] < 10 and not CPU_KEEPS_BARRIERS)
    assert compiled.memory_analysis().temp_size_in_bytes < 64e6 + slices


@pytest.mark.slow
def test_outside_jit_flush_compiles_once(caplog):
    carry = lagging(tx := g.adamw(0.123, catch_up=True), shape=(13, 4), num_rows=13)
    with jax.log_compiles():
        first, second = g.flush(tx, *carry), g.flush(tx, *carry)
    assert_equal(first, second)
    assert sum(record.getMessage().startswith("Compiling") for record in caplog.records) == 1


@pytest.mark.parametrize(
    "wrap",
    [optax.chain, lambda tx: g.GradientTransformation(tx.init, lambda *x: tx.update(*x))],
    ids=["optax.chain", "a pair"],
)
def test_rows_that_lag_inside_a_foreign_pair_are_an_error_whose_advice_works(wrap, carry):
    (params, inner), tx = carry, wrap(TX)
    state = jax.tree.unflatten(jax.tree.structure(tx.init(params)), jax.tree.leaves(inner))
    for call in lambda: g.flush(tx, params, state), lambda: g.up_to_date(print, tx, state):
        with pytest.raises(TypeError, match=r"Join the stages with gradtx\.chain"):
            call()
    assert_equal(g.flush(g.chain(TX), params, inner), g.flush(TX, params, inner))
    assert_equal(g.flush(tx, params, tx.init(params))[0], params)
