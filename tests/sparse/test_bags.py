"""Pooled lookups give JAX's and NumPy's numbers, with no array that has a row for each id."""

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax.experimental.sparse import BCOO

import gradtx as g
from tests.runs import abstract, assert_close, normal

ROWS, WIDTH, BAGS, SIZE = 1200, 83, 6, 5


def batch(seed, bags=BAGS, size=SIZE):
    rng = np.random.default_rng(seed)
    ids = rng.integers(0, 20, (bags, size), np.int32) * 59
    return ids, rng.uniform(0.5, 2, ids.shape).astype(np.float32)


def padded(ids):
    return jnp.where(ids % 3 == 0, -1, ids)


def offsets(ids):
    """The first and the last id are in no bag, and the first bag is empty."""
    return jnp.clip(jnp.arange(-1, len(ids)) * ids.shape[1], 1, ids.size - 1)


def matrix(table, ids, weights):
    rows = jnp.repeat(jnp.arange(len(ids)), ids.shape[1])
    # The last entry is outside the matrix, as BCOO's own padding is.
    places = jnp.stack([rows, ids.ravel().at[-1].set(len(table))], 1)
    return BCOO((weights.ravel(), places), shape=(len(ids), len(table)))


FORMS = {
    "sum": lambda t, i, w: t[i].sum(-2),
    "mean": lambda t, i, w: t[i].mean(-2),
    "masked": lambda t, i, w: (w[..., None] * t[i]).sum(1) / 3,
    "first axis": lambda t, i, w: t[i.T].sum(0),
    "take": lambda t, i, w: jnp.take(t, i, axis=0).sum(1),
    "filled": lambda t, i, w: (
        t.at[i + 100 * (i % 3 == 0) * len(t)].get(mode="fill", fill_value=2).sum(1)
    ),
    "two bags": lambda t, i, w: t[i].sum(1) + g.lookup(t, i // 2, weights=w, combine="sum"),
    "a bag and a row": lambda t, i, w: t[i].sum(1) * t[i[:, 0]],
    "lookup": lambda t, i, w: g.lookup(t, padded(i), combine="sum"),
    "weighted mean": lambda t, i, w: g.lookup(t, padded(i), weights=w, combine="mean"),
    "ragged": lambda t, i, w: g.lookup(t, i.ravel(), offsets=offsets(i), combine="sum"),
    "ragged mean": lambda t, i, w: g.lookup(
        t, padded(i).ravel(), offsets=offsets(i), weights=w.ravel(), combine="mean"
    ),
    "segments": lambda t, i, w: jax.ops.segment_sum(t[i.ravel()], i.ravel() % (len(i) + 1), len(i)),
    "matrix": lambda t, i, w: matrix(t, i, w) @ t,
}

OPTIMIZERS = {
    "sgd": lambda m: m.sgd(0.1),
    "clipped adagrad": lambda m: m.chain(m.clip_by_global_norm(0.5), m.adagrad(0.1)),
    "clipped momentum": lambda m: m.chain(m.clip_by_global_norm(0.5), m.sgd(0.1, 0.9)),
    "adamw": lambda m: m.adamw(0.01, weight_decay=0.1),
}


def loss_of(form):
    def loss(tables, ids, weights):
        pooled = (FORMS[form](t, jnp.asarray(ids), weights).astype(jnp.float32) for t in tables)
        return sum(jnp.mean(jnp.sin(x + n)) for n, x in enumerate(pooled))

    return loss


def trained_densely(loss, tx, params, batches):
    state, step = tx.init(params), jax.jit(jax.value_and_grad(loss))
    for each in batches:
        value, grads = step(params, *each)
        updates, state = tx.update(grads, state, params)
        params = optax.apply_updates(params, updates)
    return params, value


def trained(loss, tx, params, batches, **options):
    state = g.TrainState.create(params=params, tx=tx)
    for each in batches:
        state, value = state.minimize(loss, *each, sparse="*", **options)
    return state.params, value


@pytest.mark.exhaustive("sum-sgd", "ragged mean-adamw", "matrix-clipped adagrad")
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.parametrize("form", FORMS)
def test_training_on_bags_gives_optaxs_dense_result(form, name, standard_promotion):
    params, batches, loss = [normal(0, ROWS, WIDTH)], list(map(batch, range(3))), loss_of(form)
    want = trained_densely(loss, OPTIMIZERS[name](optax), params, batches)
    for fused in None, False:
        assert_close(trained(loss, OPTIMIZERS[name](g), params, batches, fused=fused), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("name", ["adamw", "clipped adagrad"])
def test_many_tables_of_any_sizes_give_optaxs_dense_result(name, standard_promotion):
    sizes = [*range(ROWS, ROWS + 17), 10 * ROWS, 20]
    params, loss = [normal(n, n, 8) for n in sizes], loss_of("take")
    params[-1] = normal(0, ROWS, 3)
    batches = [batch(seed, 40, 40 if name == "adamw" else 5) for seed in range(3)]
    want = trained_densely(loss, OPTIMIZERS[name](optax), params, batches)
    assert_close(trained(loss, OPTIMIZERS[name](g), params, batches), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("form", FORMS)
def test_grad_gives_rows_that_mean_jaxs_gradient_and_the_weights_gradient(
    form, wrap, standard_promotion
):
    tables, (ids, weights) = [normal(0, ROWS, 4)], batch(0)
    (rows,), of_weights = wrap(g.grad(loss_of(form), (0, 2)))(tables, ids, weights)
    (want,), want_of_weights = jax.grad(loss_of(form), (0, 2))(tables, ids, weights)
    assert rows.indices.size <= 2 * ids.size
    assert_close((rows.to_dense(), of_weights), (want, want_of_weights), 1e-6)


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "float64"])
def test_the_pooled_lookup_reads_every_dtype(dtype, standard_promotion):
    with jax.enable_x64(dtype == "float64"):
        table, (ids, weights) = normal(0, ROWS, WIDTH).astype(dtype), batch(0)
        want = np.einsum("bi,bij->bj", np.float64(weights), np.asarray(table, np.float64)[ids])

        def loss(table):
            pooled = g.lookup(table, ids, weights=weights, combine="sum")
            return pooled.astype(jnp.float32).sum(), pooled

        state = g.TrainState.create(params=table, tx=g.sgd(0.0))
        _, (_, got) = state.minimize(loss, has_aux=True, fused=True)
        assert got.dtype == dtype
        np.testing.assert_allclose(np.float64(got), want, float(jnp.finfo(dtype).eps) * 4, 1e-6)


def test_values_that_tree_code_changes_are_the_ones_that_train():
    table, (ids, _), tx = normal(0, ROWS, 4), batch(0), g.sgd(1.0)

    @jax.jit
    def step(table):
        rows = g.grad(lambda t: t[ids].sum(1).sum())(table)
        doubled = jax.tree.map(lambda x: 2 * x if x.ndim == 2 else x, rows)
        return [g.apply_gradients(tx, table, x, tx.init(table))[0] for x in (doubled, rows * 2)]

    want = table - 2 * np.bincount(ids.ravel(), minlength=ROWS).astype(np.float32)[:, None]
    assert_close(step(table), [want, want], 1e-6)


@pytest.mark.parametrize("size", [1e-25, 1e25, 3e38])
def test_the_global_clip_of_bags_is_right_where_squares_overflow_or_vanish(size):
    table, ids = jnp.zeros((ROWS, 4)), np.arange(30).reshape(6, 5)
    tx = g.chain(g.normalize_by_update_norm(eps=0.0), g.sgd(1.0))
    step = g.train_step(lambda t: (t[ids].sum(1) * size).sum(), tx, sparse=True, fused=True)
    assert_close(step(table, tx.init(table))[0][:30], np.full((30, 4), -(120**-0.5)), 1e-6)


LEAN = {
    "row-wise adagrad": g.rowwise_adagrad(0.1),
    "clipped and caught up": g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1, catch_up=True)),
}


@pytest.mark.exhaustive("sum-row-wise adagrad", "ragged mean-clipped and caught up")
@pytest.mark.parametrize("name", LEAN)
@pytest.mark.parametrize("form", [x for x in FORMS if x != "a bag and a row"])
def test_a_step_on_bags_has_no_array_with_a_row_for_each_id(form, name, standard_promotion):
    (ids, weights), tables, tx = batch(0, 64, 200), [abstract(10**6, 256)], LEAN[name]
    step = g.train_step(loss_of(form), tx, sparse=True, fused=True)
    compiled = step.lower(tables, jax.eval_shape(tx.init, tables), ids, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < ids.size * 256 * 4 / 4


def pooled_by_numpy(table, ids, starts, weights, combine):
    rows = []
    for own in map(slice, starts[:-1], starts[1:]):
        factors = np.where(ids[own] == -1, 0, weights[own])
        total = factors @ np.asarray(table)[ids[own]]
        rows.append(total / (factors.sum() or 1) if combine == "mean" else total)
    return np.float32(rows)


@pytest.mark.parametrize("wrap", [jax.jit, lambda f: f], ids=["jit", "eager"])
@pytest.mark.parametrize("combine", ["sum", "mean"])
def test_a_ragged_bag_is_a_slice_of_the_ids_and_the_rest_are_padding(combine, wrap):
    table, ids = normal(0, 9, 3), np.array([99, 4, -1, 4, 0, 8, -1, 2, -7])
    starts, weights = np.array([1, 1, 4, 6, 7, 7, 8]), np.linspace(1, 2, 9, dtype=np.float32)
    pool = wrap(lambda i, o: g.lookup(table, i, offsets=o, weights=weights, combine=combine))
    assert_close(pool(ids, starts), pooled_by_numpy(table, ids, starts, weights, combine), 1e-6)


@pytest.mark.parametrize("starts", [[0, 3, 2], [0, 2, 5], [-1, 2, 4]])
def test_offsets_that_fall_or_overshoot_are_an_error_or_under_jit_nan(starts):
    def pool(offsets):
        return g.lookup(jnp.ones((9, 2)), [1, 2, 3, 4], offsets=offsets, combine="sum")

    with pytest.raises(ValueError, match=r"must be in \[0, 4\] .* offsets=np.cumsum"):
        pool(starts)
    assert np.isnan(jax.jit(pool)(np.array(starts))).all()
    assert pool(np.cumsum([0, 3, 1])).tolist() == [[3, 3], [1, 1]]


@pytest.mark.parametrize(
    ("ids", "options", "message"),
    [
        ([1, 2], {"offsets": [0, 2]}, "pass combine="),
        ([[1, 2]], {"offsets": [0, 2], "combine": "sum"}, "ids must be flat"),
        ([1, 2], {"offsets": [], "combine": "sum"}, "one entry more than there are bags"),
        ([1, 2], {"offsets": [0.0, 2.0], "combine": "sum"}, "offsets must be integers"),
        ([1, 20], {"offsets": [0, 2], "combine": "sum"}, "id 20 is outside"),
    ],
)
def test_mistakes_with_offsets_are_errors(ids, options, message):
    with pytest.raises((TypeError, ValueError), match=message):
        g.lookup(jnp.ones((9, 2)), ids, **options)


def ragged_loss(table, ids, offsets):
    return jnp.sum(g.lookup(table, ids, offsets=offsets, combine="sum") ** 2) / 2


def test_offsets_that_make_no_bag_train_no_row():
    table = normal(0, ROWS, 8)
    got, value = trained(ragged_loss, g.sgd(1.0), table, [(np.arange(6), np.array([0]))])
    assert_close((got, value), (table, 0.0), 0)


def test_microbatches_refuse_to_cut_ragged_bags_and_take_them_stacked():
    table, ids, starts = normal(0, ROWS, 8), np.arange(4), np.array([0, 1, 1, 2])
    with pytest.raises(ValueError, match=r"(?s)flat ids.*ids\[0\] and offsets\[0\]"):
        trained(ragged_loss, g.sgd(1.0), table, [(ids, starts)], microbatches=2)

    def of_one_part(table, ids, offsets):
        return 2 * ragged_loss(table, ids[0], offsets[0])

    stacked = ids.reshape(2, 2), np.array([[0, 2], [0, 1]])
    got = trained(of_one_part, g.sgd(1.0), table, [stacked], microbatches=2)
    assert_close(got, trained(ragged_loss, g.sgd(1.0), table, [(ids, np.array([0, 2, 3]))]))


def test_microbatches_refuse_to_split_a_sparse_matrix(standard_promotion):
    table, (ids, weights) = normal(0, ROWS, 8), map(jnp.asarray, batch(0))
    batches = [(matrix(table, ids, weights),)]
    with pytest.raises(TypeError, match=r"(?s)sparse matrix batch\[0\].*MultiSteps"):
        trained(lambda t, x: jnp.mean(x @ t), g.sgd(1.0), table, batches, microbatches=2)


@pytest.mark.slow
def test_bags_with_more_ids_than_the_table_has_rows_still_have_no_row_for_each_id(
    standard_promotion,
):
    (ids, weights), tables, tx = batch(0, 64, 200), [normal(0, ROWS, 256)], g.adagrad(0.1)
    step = g.train_step(loss_of("sum"), tx, sparse=True, fused=True)
    compiled = step.lower(tables, tx.init(tables), ids, weights).compile()
    assert compiled.memory_analysis().temp_size_in_bytes < tables[0].nbytes
    want, _ = trained_densely(loss_of("sum"), optax.adagrad(0.1), tables, [(ids, weights)])
    assert_close(step(tables, tx.init(tables), ids, weights)[0], want)
