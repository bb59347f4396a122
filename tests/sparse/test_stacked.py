"""Tables stacked as ``[fields, vocabulary, width]``, against the same rows in one flat table."""

import dataclasses

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from flax import serialization

import gradtx as g
from gradtx.sparse.rows import at_depth
from tests.backends.native.steps import steps
from tests.recorded import DATA
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    dense,
    normal,
    run,
    run_optax,
    scratch_bytes,
)

pytestmark = pytest.mark.usefixtures("standard_promotion")

FIELDS, ROWS, WIDTH = 3, 20, 8
TABLES = normal(0, FIELDS, ROWS, WIDTH)
IDS = jnp.array([[1, 1, 19], [1, 4, -2]])

LOOKUPS = {
    "brackets": lambda t, i: t[jnp.arange(FIELDS), i],
    "vmap": lambda t, i: jax.vmap(lambda table, ids: table[ids], (0, 1))(t, i),
    "vmap of one id": lambda t, i: jax.vmap(lambda table, n: table[n])(t, i[1]),
    "vmap of some columns": lambda t, i: jax.vmap(lambda table, n: table[n, :2], (0, 1))(t, i),
    "vmap of take": lambda t, i: jax.vmap(lambda t, i: jnp.take(t, i, axis=0), (0, 1))(t, i),
    "vmap of lookup": lambda t, i: jax.vmap(g.lookup, (0, 1))(t, i.clip(-1)),
    "the same ids": lambda t, i: t[:, i[0]],
    "take_along_axis": lambda t, i: jnp.take_along_axis(t, i.T[..., None], 1),
    "a loop": lambda t, i: sum(table[i[:, n]] + t[n, i[0, n]] for n, table in enumerate(t)),
    "a traced field": lambda t, i: t[i[0, 0]][i[1]] + t[2, 5],
    "flattened": lambda t, i: t.reshape(-1, WIDTH)[i + t.shape[1] * jnp.arange(FIELDS)],
    "cast and masked": lambda t, i: (t.astype(jnp.float16) * (jnp.arange(t.shape[1]) > 1)[:, None])[
        jnp.arange(FIELDS), i
    ],
    "normalized": lambda t, i: (t / jnp.linalg.norm(t, axis=-1, keepdims=True))[:, i[1], 1:],
    "padding rows": lambda t, i: jnp.pad(t, ((0, 0), (1, 0), (0, 0)))[jnp.arange(FIELDS), i - 1],
}


def loss_of(lookup):
    return lambda tables, ids: jnp.sin(lookup(tables, ids).astype(float)).sum()


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", LOOKUPS)
def test_an_id_names_a_row_of_one_table_and_the_step_holds_no_table(name):
    loss = loss_of(LOOKUPS[name])
    value, rows = jax.jit(g.value_and_grad(loss))(TABLES, IDS)
    assert rows.num_rows == (FIELDS, ROWS)
    assert_close((value, rows.to_dense()), jax.jit(jax.value_and_grad(loss))(TABLES, IDS))
    assert scratch_bytes(loss, g.sgd(0.1), abstract(FIELDS, 10**6, WIDTH), IDS) < 100_000


@pytest.mark.slow
def test_a_table_whose_first_axis_is_the_longer_keeps_whole_rows():
    rows = g.grad(lambda table: table[IDS[0], IDS[0] % 2].sum() + table[3][IDS[0] % 2].sum())
    assert rows(jnp.ones((20, 2, 4))).num_rows == 20


OPTIMIZERS = {
    "adamw": lambda: g.lazy(g.adamw(0.1)),
    "caught up": lambda: g.adamw(g.linear_schedule(0.1, 0.05, 9), catch_up=True),
    "rowwise_adagrad": lambda: g.rowwise_adagrad(0.1),
    "rowwise_adam": lambda: g.rowwise_adam(0.1, catch_up=True),
    "int8": lambda: g.adam(0.1, state_dtype="int8", catch_up=True),
    "bfloat16": lambda: g.lazy(g.adam(0.1, state_dtype="bfloat16")),
    "clipped and capped": lambda: g.lazy(
        g.chain(g.clip_by_global_norm(1.0), g.sgd(0.1, momentum=0.9), g.cap_row_norms(2.0))
    ),
    "accumulated": lambda: g.chain(
        g.MultiSteps(g.apply_if_finite(g.lazy(g.adam(0.1)), 3), 2, max_rows={"t": 6}),
        g.params_ema(0.9, catch_up=True),
    ),
}


def trained(tx, tables, lookup, fused):
    step = g.train_step(lambda p, i: loss_of(lookup)(p["t"], i), tx, sparse=True, fused=fused)
    params = {"t": jnp.copy(tables)}
    state = tx.init(params)
    for ids in np.random.default_rng(0).zipf(1.3, (8, 2, FIELDS)) % ROWS:
        params, state, _ = step(params, state, ids.astype(np.int32))
    params, state = jax.jit(g.flush, static_argnums=0)(tx, params, state)
    return jax.tree.map(lambda x: x.ravel().astype(float), (params, state))


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_stacked_tables_train_as_one_flat_table_does(name, fused):
    def flat(table, ids):
        return table[ids + ROWS * jnp.arange(FIELDS)]

    tx = OPTIMIZERS[name]()
    got = trained(tx, TABLES, LOOKUPS["brackets"], fused)
    assert_close(got, trained(tx, TABLES.reshape(-1, WIDTH), flat, fused))


@pytest.mark.slow
@pytest.mark.parametrize("name", OPTIMIZERS)
def test_no_optimizer_needs_scratch_of_a_tables_size(name):
    def loss(params, ids):
        return loss_of(LOOKUPS["brackets"])(params["t"], ids)

    params = {"t": abstract(FIELDS, 10**6, WIDTH)}
    assert scratch_bytes(loss, OPTIMIZERS[name](), params, IDS) < 500_000


@pytest.mark.slow
def test_rows_of_stacked_tables_can_be_built_and_added():
    rows, tables = (
        g.SparseRows([4, -1], [[1.0], [9.0]], (2, 3)),
        g.SparseRows(0, np.ones((3, 1)), 2),
    )
    assert rows.shape == (2, 3, 1)
    assert (rows + tables).to_dense()[..., 0].tolist() == [[1, 1, 1], [0, 1, 0]]
    assert (jnp.zeros((2, 3, 1), jnp.bfloat16) + rows)[..., 0].tolist() == [[0, 0, 0], [0, 1, 0]]
    with pytest.raises(ValueError, match="row id 6 is outside a table of 6 rows"):
        g.SparseRows([6], [[1.0]], (2, 3))


class LargestOfRow(g.Rule):
    def slots(self):
        return {"largest": g.Slot(per_row=True)}

    def apply(self, grad, slots, step):
        largest = jnp.abs(grad).max(tuple(range(1, grad.ndim)), keepdims=True)
        return grad / (largest + 0.1), {"largest": largest}


class UnitRows(g.Rule):
    """A row-wise rule with no slot that would show it to be one."""

    when_idle = g.Idle.RESTS

    def apply(self, grad, slots, step):
        return grad / (jnp.abs(grad).sum(tuple(range(1, grad.ndim)), keepdims=True) + 0.1), {}


ROW_WISE = {
    "rowwise_adagrad": g.rowwise_adagrad(0.1, 1e-6),
    "rowwise_adam": g.rowwise_adam(0.1),
    "caught up": g.chain(g.scale_by_rowwise_rss(), g.sgd(0.1, 0.9, catch_up=True)),
    "int8": g.chain(g.scale_by_rowwise_rss(), g.sgd(0.1, 0.9, state_dtype="int8")),
    "capped": g.chain(g.sgd(0.5), g.cap_row_norms(2.0)),
    "a rule with a slot": LargestOfRow(),
    "a rule with none": UnitRows(),
}
FORMS = {
    "dense": lambda rows: rows.to_dense(),
    "an id for each row": lambda rows: rows,
    "an id for each table": lambda rows: g.SparseRows([2, 0], rows.to_dense()[::-2], FIELDS),
}
ROW_IDS = np.array([[1, 1, 19, 45], [4, 59, -1, 1], [45, 0, 2, 3]])  # None is in the second table.


def row_gradients(num_rows):
    return [g.SparseRows(ids, normal(n, 4, WIDTH), num_rows) for n, ids in enumerate(ROW_IDS)]


def after(tx, tables, all_grads, fused=None):
    return g.flush(tx, *steps(tx, tables, all_grads, fused))[0]


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize("name", ROW_WISE)
def test_a_row_wise_rule_steps_as_on_one_flat_table_however_the_gradient_arrives(name, fused):
    tx, flat = ROW_WISE[name], TABLES.reshape(-1, WIDTH)
    want = after(tx, flat, dense(row_gradients(FIELDS * ROWS)), False).reshape(TABLES.shape)
    for form in FORMS.values():
        assert_close(after(tx, TABLES, map(form, row_gradients((FIELDS, ROWS))), fused), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_rowwise_adagrad_on_stacked_tables_follows_its_formula_for_each_row(form):
    grads, want, sums = row_gradients((FIELDS, ROWS)), np.float64(TABLES), 1e-6
    for grad in map(np.float64, dense(grads)):
        sums += np.mean(grad**2, axis=-1, keepdims=True)
        want -= 0.1 * grad / np.sqrt(sums + 1e-7)
    assert_close(after(ROW_WISE["rowwise_adagrad"], TABLES, map(FORMS[form], grads)), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("form", FORMS)
def test_centralize_keeps_optaxs_rows_on_stacked_tables(form):
    grads = row_gradients((FIELDS, ROWS))
    want = run_optax(optax.centralize(), TABLES, grads)
    assert_close(after(g.centralize(), TABLES, map(FORMS[form], grads)), want)


def stored(version):
    return serialization.msgpack_restore((DATA / f"stacked-{version}.msgpack").read_bytes())


def next_gradient(saved):
    loss = loss_of(LOOKUPS["brackets"])
    return g.grad(lambda p: loss(p["t"], IDS))(jax.device_put(saved["params"]))


@pytest.mark.slow
@pytest.mark.parametrize("name", ["caught up", "rowwise_adagrad", "accumulated"])
def test_a_stored_state_of_stacked_tables_resumes(name):
    tx, saved = OPTIMIZERS[name](), stored(2)[name]
    state = serialization.from_state_dict(tx.init(saved["params"]), saved["state"])
    assert_close(run(tx, saved["params"], [next_gradient(saved)], state)[0], saved["end"])


@pytest.mark.parametrize("name", ["caught up", "rowwise_adagrad", "int8", "accumulated"])
def test_a_step_on_stacked_tables_of_format_1_names_migrate(name):
    tx, saved = OPTIMIZERS[name](), stored(1)[name]
    with pytest.raises(ValueError, match=r"gradtx\.migrate"):
        tx.update(next_gradient(saved), saved["state"], saved["params"])


@pytest.mark.slow
def test_migrate_keeps_the_int8_moments_of_stacked_tables_in_format_2():
    tx, saved = OPTIMIZERS["int8"](), stored(2)["int8"]
    wide = dataclasses.replace(tx, state_dtype=None)
    state, _ = g.migrate(saved["state"], wide, saved["params"])
    assert_close(run(wide, saved["params"], [next_gradient(saved)], state)[0], saved["end"])


@pytest.mark.slow
def test_gradients_that_wait_in_a_format_1_buffer_are_kept():
    tx, saved = OPTIMIZERS["accumulated"](), stored(1)["accumulated"]
    state, report = g.migrate(saved["state"], tx, saved["params"])
    assert all("catch_up" in path for path in report.fresh + report.dropped)
    # In format 1 a whole table was one row, so momentum also moved the rows with no gradient.
    waiting = saved["state"]["multi_steps"]["acc_grads"]["t"]["values"][0, :FIELDS].any(-1)
    trained = waiting | np.asarray(next_gradient(saved)["t"].to_dense()).any(-1)
    want = np.where(trained[..., None], saved["end"]["t"], saved["params"]["t"])
    for params, own in (saved["params"], state), g.flush(tx, saved["params"], saved["state"]):
        assert_close(run(tx, params, [next_gradient(saved)], own)[0]["t"], want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["caught up", "rowwise_adagrad", "int8"])
def test_migrate_gives_each_row_of_a_format_1_state_slots_of_its_own(name):
    tx, saved = OPTIMIZERS[name](), stored(1)[name]
    state, report = g.migrate(saved["state"], tx, saved["params"])
    assert all("catch_up" in path for path in report.fresh + report.dropped + report.grown)
    assert_equal(*(jax.tree.map(jnp.shape, x) for x in (state, tx.init(saved["params"]))))
    # In format 1, each table was one row.
    got, _ = run(tx, saved["params"], [{"t": at_depth(next_gradient(saved)["t"], 1)}], state)
    want = saved["end"]
    if name == "rowwise_adagrad":  # Each row starts from its table's sum, and now adds to its own.
        grad = np.asarray(dense(next_gradient(saved))["t"])
        (sums,) = (
            x for x in jax.tree.leaves(saved["state"]) if x.shape == (FIELDS,) and x.min() > 0
        )
        sums = sums[:, None, None] + np.mean(grad**2, -1, keepdims=True)
        want = {"t": saved["params"]["t"] - 0.1 * grad / np.sqrt(sums + 1e-7)}
    # Migration quantizes int8 state again.
    assert_close(got, want, 2e-2 if name == "int8" else 2e-5)
