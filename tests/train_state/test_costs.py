"""What a step costs, read from its compiled program."""

import functools
from unittest import mock

import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from gradtx.train_state import evaluation
from tests.runs import abstract, assert_close
from tests.train_state.problem import batches, create, loss

IDS = batches(1)[0]
TX = g.chain(g.clip_by_global_norm(1.0), g.adamw(0.01))


def large(tx, rows=10**7):
    params = {"table": abstract(rows, 4), "small": abstract(7, 4), "head": abstract(4)}
    return jax.eval_shape(lambda params: create(tx, params), params)


@pytest.mark.exhaustive("adamw-None", "adamw-False")
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(
    "tx",
    [
        TX,
        g.inject_hyperparams(g.adam)(g.linear_schedule(0.1, 0.0, 9)),
        g.chain(g.sgd(0.1, 0.9), g.params_ema(0.9)),
        g.rowwise_adagrad(0.1),
    ],
    ids=["adamw", "injected", "averaged", "rowwise_adagrad"],
)
def test_a_step_inside_the_users_jit_copies_no_table(tx, fused):
    step = jax.jit(lambda state, ids: state.minimize(loss, ids, fused=fused), donate_argnums=0)
    assert not g.explain_copies(step)(large(tx), IDS)
    # One table takes 160 MB. The flush that the step may need works in slices.
    assert step.lower(large(tx), IDS).compile().memory_analysis().temp_size_in_bytes < 64e6


def test_a_step_works_in_place_on_native_kernels():
    state = create(TX)
    addresses = {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state) if x.shape == (2000, 4)}
    state, _ = state.minimize(loss, IDS, fused=True)
    assert len(addresses) == 3
    assert addresses <= {x.unsafe_buffer_pointer() for x in jax.tree.leaves(state)}


def test_evaluate_allocates_no_table():
    program = jax.jit(lambda state, ids: state.evaluate(loss, ids)).lower(large(TX), IDS).compile()
    assert program.memory_analysis().temp_size_in_bytes < 1e6


def test_a_jit_that_does_not_donate_the_state_gets_a_warning_about_the_cost():
    with pytest.warns(UserWarning, match="does not donate 'table'"):
        jax.jit(lambda state, ids: state.minimize(loss, ids)).lower(large(TX), IDS)


@pytest.mark.slow
def test_a_callback_in_the_loss_gets_a_warning_about_the_cost_whose_advice_works():
    def calling_back(table, ids):
        return table[ids].sum() * jax.pure_callback(np.float32, abstract(), 1.0)

    state = create(g.sgd(1.0), jnp.zeros((100_000, 4)))
    with pytest.warns(UserWarning, match="each step copies"):
        state, _ = state.minimize(calling_back, np.array([3]))
    step = jax.jit(lambda state, ids: state.minimize(calling_back, ids), donate_argnums=0)
    assert not g.explain_copies(step)(state, np.array([3]))
    assert step(state, np.array([3]))[0].params[3, 0] == -2


def test_a_changed_rate_or_a_read_compiles_nothing_new():
    traces = []

    def counted(params, ids):
        traces.append(ids)
        return loss(params, ids)

    state, _ = create(TX).minimize(counted, IDS)
    first = len(traces)
    for change in (lambda x: x.set_hyperparams(learning_rate=0.1)), (lambda x: x.params and x):
        state, _ = change(state).minimize(counted, IDS)
    assert len(traces) == first


def test_the_state_of_a_model_without_tables_is_hardly_larger():
    params = {"kernels": [abstract(1024, 4096)] * 2, "bias": abstract(4096)}
    ours = jax.eval_shape(lambda params: create(TX, params), params)
    sizes = [g.tree.size(x) for x in (ours, (params, jax.eval_shape(TX.init, params)))]
    assert sizes[0] < 1.01 * sizes[1]


def scores(params, users):
    items = jnp.tanh(params["items"] * 2 + 1)
    return jnp.sum(params["users"][users][:, None] * (items * items + items)[None], -1)


def catalogue_state(rows):
    def loss(params, ids):
        return jnp.sum(params["users"][ids] * params["items"][ids])

    params = {"users": jnp.ones((rows, 64)), "items": jnp.ones((rows, 64))}
    state = g.TrainState.create(params=params, tx=g.adamw(0.1))
    for row in range(2):
        state, _ = state.minimize(loss, np.array([row]))
    return state


def test_scoring_the_catalogue_under_jit_needs_one_table_and_a_few_numbers_for_each_row():
    state, users = jax.eval_shape(lambda: catalogue_state(10**6)), np.arange(4)
    program = jax.jit(lambda x: x.evaluate(scores, users)).lower(state).compile()
    assert program.memory_analysis().temp_size_in_bytes < 4e6 * (64 + 8)


def test_outside_jit_evaluate_holds_no_more_arrays_than_the_function_does():
    def tables():
        return sum(x.shape == (1009, 64) for x in jax.live_arrays())

    def counting(params, users):
        items = params["items"]
        for _ in range(8):
            items = jnp.tanh(items)
        jax.debug.callback(lambda _: held.append(tables()), items.sum())
        return params["users"][users] @ items.T

    state, held = catalogue_state(1009), []
    before = tables()
    state.evaluate(counting, np.arange(4))
    assert held[0] - before == 2


def test_a_jitted_function_stays_one_program_and_keeps_its_static_arguments():
    @functools.partial(jax.jit, static_argnames="k")
    def best(params, users, k):
        return jax.lax.top_k(scores(params, users), k)[0]

    state, seen = catalogue_state(1013), []
    with mock.patch.object(evaluation, "_call", wraps=evaluation._call) as call:
        seen += [state.evaluate(best, np.arange(n, n + 4), k=2) for n in range(2)]
    assert call.call_count == 1
    assert_close(seen, [best(state.params, np.arange(n, n + 4), k=2) for n in range(2)])
