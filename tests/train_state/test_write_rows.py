import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import abstract, assert_close, assert_equal, normal

ROWS, WIDTH = 2000, 8
NEW = np.array([3, 1999, 700])


def loss(params, ids):
    table = params["items"].reshape(-1, WIDTH)
    return jnp.mean(jnp.sin(table[ids].astype(jnp.float32) @ params["head"]))


def start(shape=(ROWS, WIDTH)):
    return {"items": normal(0, *shape), "head": normal(1, WIDTH)}


BEFORE = [np.array([3, 700, 5, 5]), np.array([1999, 6, 7, 8]), np.array([9, 10, 11, 12])]
AFTER = [np.array([20, 21, 22, 5]), np.array([3, 6, 23, 24]), np.array([1999, 3, 25, 26])]


def in_table(shape, ids):
    return ids if len(shape) == 2 else divmod(ids, shape[1])


def trained(state, batches):
    for ids in batches:
        state, _ = state.minimize(loss, ids)
    return state


def edited_by_hand(tx, params, values):
    """optax's dense run, with the rows of each table-shaped array taken from a fresh state."""

    def run(params, state, batches):
        for ids in batches:
            updates, state = tx.update(jax.grad(loss)(params, ids), state, params)
            params = optax.apply_updates(params, updates)
        return params, state

    def with_rows(old, new):
        if old.shape != params["items"].shape:
            return old
        rows = new.reshape(-1, WIDTH)[NEW] if new.shape == old.shape else new
        return old.reshape(-1, WIDTH).at[NEW].set(rows).reshape(old.shape)

    params, state = run(params, tx.init(params), BEFORE)
    params["items"] = with_rows(params["items"], values)
    return run(params, jax.tree.map(with_rows, state, tx.init(params)), AFTER)[0]


OPTIMIZERS = {
    "momentum": lambda m: m.chain(m.add_decayed_weights(0.1), m.sgd(0.5, 0.9)),
    "adamw": lambda m: m.adamw(0.05, weight_decay=0.1),
    "adagrad": lambda m: m.adagrad(0.5),
    "lion": lambda m: m.lion(0.01),
    "optax's own": lambda m: optax.adam(0.05),
    "accumulated": lambda m: m.MultiSteps(m.adam(0.05), 2),
    "buffered": lambda m: m.MultiSteps(
        m.sgd(0.5), 2, **({"max_rows": {"items": 4}} if m is g else {})
    ),
    "schedule-free": lambda m: m.contrib.schedule_free_sgd(0.5),
}


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (2, ROWS // 2, WIDTH)], ids=["flat", "stacked"])
@pytest.mark.parametrize("name", OPTIMIZERS)
@pytest.mark.usefixtures("standard_promotion")
def test_training_goes_on_as_dense_training_would_with_those_rows_started_afresh(name, shape):
    values = normal(2, 3, WIDTH)
    state = trained(g.TrainState.create(params=start(shape), tx=OPTIMIZERS[name](g)), BEFORE)
    state = trained(state.write_rows("items", in_table(shape, NEW), values), AFTER)
    assert_close(state.params, edited_by_hand(OPTIMIZERS[name](optax), start(shape), values))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(ROWS, WIDTH), (2, ROWS // 2, WIDTH)], ids=["flat", "stacked"])
@pytest.mark.parametrize(
    "tx",
    [
        g.adam(0.1, state_dtype="int8"),
        g.rowwise_adagrad(0.1),
        g.chain(g.master_weights(g.adam(0.1, state_dtype="bfloat16"))),
        g.chain(g.adamw(0.1), g.params_ema(0.9)),
        g.lookahead(g.adam(0.1), 2, 0.5),
    ],
    ids=["int8", "row-wise", "master copy", "average", "lookahead"],
)
def test_the_rows_have_the_slots_of_a_new_state_and_no_other_row_changes(tx, shape):
    params = start(shape) | {"items": start(shape)["items"].astype(jnp.bfloat16)}
    state = trained(g.TrainState.create(params=params, tx=tx), BEFORE)
    before = state.opt_state
    state = state.write_rows("items", in_table(shape, NEW), normal(2, 3, WIDTH))
    is_new = np.isin(np.arange(ROWS), NEW)[:, None]

    def expected(old, fresh):
        if old.size < ROWS:
            return old
        return np.where(is_new, fresh.reshape(ROWS, -1), old.reshape(ROWS, -1)).reshape(old.shape)

    assert_equal(state.opt_state, jax.tree.map(expected, before, tx.init(state.params)))


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.adamw(0.1),
        g.adam(0.1, state_dtype="int8"),
        g.chain(g.master_weights(g.rowwise_adagrad(0.1))),
        g.chain(g.sgd(0.1, 0.9), g.params_ema(0.9, state_dtype="bfloat16")),
        optax.adagrad(0.1),
    ],
    ids=["adamw", "int8", "master copy", "average", "optax's own"],
)
@pytest.mark.parametrize("shape", [(10**6, 64), (4, 10**6, 64)], ids=["flat", "stacked"])
def test_under_jit_it_costs_only_those_rows(tx, shape):
    def create(table):
        return g.TrainState.create(params={"items": table}, tx=tx)

    @jax.jit(donate_argnums=0)
    def write(state, ids, values):
        return state.write_rows("items", in_table(shape, ids), values)

    state = jax.eval_shape(create, abstract(*shape))
    compiled = write.lower(state, abstract(16, dtype=np.int32), abstract(16, 64)).compile()
    memory = compiled.memory_analysis()
    assert (
        memory.temp_size_in_bytes + memory.output_size_in_bytes - memory.alias_size_in_bytes < 1e5
    )


def small_state():
    return g.TrainState.create(params={"a": jnp.zeros((4, 1)), "b": jnp.zeros(())}, tx=g.adam(0.1))


@pytest.mark.parametrize("call", [lambda f: f, jax.jit], ids=["eager", "jit"])
def test_the_last_copy_of_an_id_counts_and_padding_writes_nothing(call):
    write = call(lambda state, ids, values: state.write_rows("a", ids, values))
    state = write(small_state(), np.array([[2, -1], [0, 2]]), np.arange(1.0, 5).reshape(2, 2, 1))
    assert state.params["a"].ravel().tolist() == [3, 0, 4, 0]


def test_rows_of_stacked_tables_need_the_table_too():
    state = g.TrainState.create(params={"stack": jnp.zeros((3, 1024, 2))}, tx=g.sgd(0.1))
    ids, values = np.array([[10, -1, 30]]), np.ones((1, 3, 2))
    with pytest.raises(ValueError, match=r"ids is a pair \(tables, rows\)"):
        state.write_rows("stack", ids, values)
    with pytest.raises(ValueError, match="outside the 1,024 rows"):
        state.write_rows("stack", (np.arange(3), ids + 1000), values)
    written = state.write_rows("stack", (np.arange(3), ids), values).params["stack"]
    assert np.argwhere(written[..., 0]).tolist() == [[0, 10], [2, 30]]


def test_it_uses_up_the_state_but_not_what_was_read_from_it():
    old = small_state()
    params = old.params
    assert old.write_rows("a", [1], [[5]]).write_rows("a", [], np.zeros((0, 1))).params["a"][1] == 5
    assert not params["a"].any()
    with pytest.raises(RuntimeError, match="used up"):
        old.write_rows("a", [1], [[5]])


@pytest.mark.parametrize(
    ("path", "ids", "values", "words"),
    [
        ("c", [0], [[1.0]], "'c'"),
        ("*", [0], [[1.0]], "must name one table"),
        ("b", [0], [1.0], "'b' is not a float array with rows"),
        ("a", [0], [1.0], r"into 'a' need shape \(1, 1\)"),
        ("a", [0.0], [[1.0]], "must be integers"),
        ("a", [4], [[1.0]], "outside the 4 rows of 'a'"),
        ("a", np.array([2**32 + 1]), [[1.0]], "outside the 4 rows of 'a'"),
        ("a", [0], [[1j]], "complex"),
    ],
)
def test_bad_input_is_an_error_that_leaves_the_state_whole(path, ids, values, words):
    state = small_state()
    with pytest.raises((TypeError, ValueError), match=words):
        state.write_rows(path, ids, values)
    assert not state.params["a"].any()
