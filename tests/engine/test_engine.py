import collections

import chex
import jax
import jax.numpy as jnp
import numpy as np
import pytest

import gradtx as g
from tests.runs import (
    abstract,
    assert_close,
    assert_equal,
    dense,
    history_bytes,
    normal,
    run,
    scratch_bytes,
    sparse_gradients,
    staying_sparse,
    tree,
)

FULL = g.lazy(g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1, weight_decay=0.1), g.ema(0.5)))


@pytest.mark.slow
def test_a_lazy_chain_on_rows_equals_numpy_on_those_rows(x64):
    grads = sparse_gradients(10, rows=20, ids=6, dtype=np.float64)
    table = np.array(normal(0, 20, 3, dtype=np.float64))
    got, _ = run(FULL, table, grads)
    mu, nu, mean = np.zeros((3, 20, 3))
    for t, rows in enumerate(grads, start=1):
        whole = np.zeros((20, 3))
        np.add.at(whole, np.asarray(rows.indices), np.asarray(rows.values))
        ids = np.unique(rows.indices)
        grad = whole[ids] / max(1, np.linalg.norm(whole))
        mu[ids] = 0.9 * mu[ids] + 0.1 * grad
        nu[ids] = 0.999 * nu[ids] + 0.001 * grad**2
        step = mu[ids] / (1 - 0.9**t) / (np.sqrt(nu[ids] / (1 - 0.999**t)) + 1e-8)
        mean[ids] = 0.5 * mean[ids] - 0.5 * 0.1 * (step + 0.1 * table[ids])
        table[ids] += mean[ids] / (1 - 0.5**t)
    assert_close(got, table, 1e-12)


@pytest.mark.slow
def test_scratch_stays_under_16_mb_for_a_table_of_50m_rows():
    def loss(table, ids):
        return jnp.mean((table[ids] - 1) ** 2)

    ids = abstract(4096, dtype=np.int32)
    assert scratch_bytes(loss, FULL, abstract(50_000_000, 64), ids) < 16e6


@pytest.mark.slow
@pytest.mark.skipif(jax.__version_info__ < (0, 12, 1), reason="The CPU drops barriers.")
def test_the_gradients_overflow_guard_is_computed_once_and_not_in_each_gather():
    tx, table = g.lazy(g.adam(0.1)), abstract(10**6, 64)
    step = g.train_step(lambda table, ids: jnp.sum(table[ids] ** 2), tx, sparse=True, fused=False)
    lowered = step.lower(table, jax.eval_shape(tx.init, table), abstract(4096, dtype=np.int32))
    lines = lowered.compile().as_text().splitlines()
    assert sum(" clamp(" in line and "= f32[4096,64]" in line for line in lines) == 1


@pytest.mark.slow
@pytest.mark.parametrize("catch_up", [False, True])
def test_tables_that_feed_each_others_gradients_are_not_copied(catch_up):
    def loss(p, a, b):
        return jnp.mean((jnp.sum(p["u"][a] * p["v"][b], 1) + p["bias"][a] * p["bias"][b]) ** 2)

    params = {"u": abstract(10**7, 8), "v": abstract(10**7, 8), "bias": abstract(10**7)}
    tx, ids = staying_sparse(g.adamw, 0.1, catch_up=catch_up), abstract(256, dtype=np.int32)
    assert scratch_bytes(loss, tx, params, ids, ids) < 1e6 + history_bytes(tx, params)


@pytest.mark.parametrize("wrap", [g.lazy, g.chain])
def test_a_none_gradient_advances_only_the_trees_count_and_empty_rows_advance_the_leafs_too(wrap):
    params = {"a": jnp.ones(2), "b": {"x": jnp.ones(2), "y": jnp.ones(2)}, "c": jnp.ones(2)}
    grads = {"a": g.SparseRows([], [], 2), "b": None, "c": jnp.ones(2)}
    tx = wrap(g.adam(g.inverse_time_schedule(1.0, 1.0)))
    updates, state = tx.update(grads, tx.init(params))
    assert updates["b"] is None
    assert state["scale_by_adam"]["leaf_counts"].tolist() == [1, 0, 0, 1]
    # This is the leaf's first Adam step, of size 1, times the schedule's second learning rate.
    assert_close(tx.update(params, state)[0]["b"]["x"], jnp.full(2, -0.5))


@pytest.mark.slow
def test_a_row_with_a_zero_gradient_is_touched():
    grads = [g.SparseRows([0, 1], [1.0, 1.0], 2), g.SparseRows([0], [0.0], 2)]
    assert run(g.lazy(g.sgd(1.0, 0.5)), jnp.zeros(2), grads)[0].tolist() == [-1.5, -1]


def test_padding_adds_nothing_to_a_later_norm():
    tx = g.lazy(g.chain(g.add_decayed_weights(1.0), g.clip_by_global_norm(1.0)))
    table = jnp.array([100.0, 2.0])
    updates, _ = tx.update(g.SparseRows([1, -1], [0.0, 0.0], 2), tx.init(table), table)
    assert updates.to_dense().tolist() == [0, 1]


@pytest.mark.parametrize("pass_params", [True, False])
def test_integers_booleans_and_keys_are_left_alone_and_have_no_slots(pass_params):
    params = {"n": jnp.array([100]), "on": jnp.array(True), "key": jax.random.key(0), "w": 1.0}
    grads = {name: np.zeros(jnp.shape(x), jax.dtypes.float0) for name, x in params.items()}
    tx = FULL if pass_params else g.adam(0.1)
    for grad in grads["n"], jnp.array([3.0]):
        given = {**grads, "n": grad, "w": 1.0}
        updates, state = tx.update(given, tx.init(params), params if pass_params else None)
        new = g.apply_updates(params, updates)
        assert all(new[name] is params[name] for name in ("n", "on", "key"))
        assert updates["n"] == 0
        assert new["w"] < 1
    assert len(jax.tree.leaves(state["scale_by_adam"]["mu"])) == 1


Pair = collections.namedtuple("Pair", "query value")


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "params",
    [{}, (), 2.0, jnp.zeros((0, 3)), jnp.zeros((3, 0)), [Pair(1.0, {"a": None, "b": 2.0})]],
)
@pytest.mark.parametrize("tx", [FULL, g.rowwise_adam(0.1, catch_up=True)], ids=["full", "rowwise"])
def test_odd_trees_work(params, tx):
    new, state = run(tx, params, [params])
    chex.assert_trees_all_equal_structs(new, params)
    assert all(np.all(x < y) for x, y in zip(*map(jax.tree.leaves, (new, params)), strict=True))
    chex.assert_tree_all_finite(state)


def test_a_field_called_value_is_part_of_the_path():
    tx, params = g.add_decayed_weights(1.0, mask="*/value"), {"attention": Pair(1.0, 1.0)}
    assert tx.update(params, tx.init(params), params)[0] == {"attention": Pair(1.0, 2.0)}


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", [jnp.bfloat16, jnp.float16])
def test_narrow_parameters_get_float32_slots_and_arithmetic(dtype):
    grads = [tree(seed, dtype) for seed in range(1, 9)]
    wide = jax.tree.map(jnp.float32, (tree(0, dtype), grads))
    got, want = run(g.adam(0.1), tree(0, dtype), grads), run(g.adam(0.1), *wide)
    chex.assert_trees_all_equal_dtypes(got, (tree(0, dtype), want[1]))
    assert_close(got[1], want[1], 1e-6)


def test_mu_dtype_sets_how_mu_is_stored():
    tx = g.lazy(g.adam(0.1, mu_dtype=jnp.bfloat16))
    _, state = run(tx, normal(0, 9, 3), sparse_gradients(2, 9, 4))
    assert [state["scale_by_adam"][x].dtype for x in ("mu", "nu")] == [jnp.bfloat16, jnp.float32]


@pytest.mark.slow
def test_x64_leaves_float32_state_as_it_is(x64):
    tx = g.adamw(g.inverse_time_schedule(np.float64(0.1), 0.1), catch_up=True)
    with jax.enable_x64(False):
        want = tree(0), tx.init(tree(0))
    chex.assert_trees_all_equal_dtypes(run(tx, tree(0), [tree(1, np.float64)]), want)


def test_b2_near_one_is_right_in_the_first_step():
    updates, _ = (tx := g.scale_by_adam(b2=0.9999999)).update(3.0, state := tx.init(1.0))
    assert abs(updates - 1) < 1e-5
    assert_close(tx.update(3.0, state)[1]["scale_by_adam"]["nu"] * 1e7, 9.0, 1e-5)


def test_counts_stop_at_the_limit_of_int32():
    tx, limit = g.scale_by_adam(), np.iinfo(np.int32).max
    state = jax.tree.map(lambda x: x + limit - 1 if x.dtype == jnp.int32 else x, tx.init(1.0))
    params, state = run(tx, 1.0, [1.0] * 3, state)
    assert state["scale_by_adam"]["count"] == state["scale_by_adam"]["leaf_counts"][0] == limit
    assert np.isfinite(params)


def test_an_override_in_the_state_replaces_the_field_to_full_precision(x64):
    tx, value = g.scale_by_adam(), 0.9999999
    state, high = tx.init(1.0), np.float32(value)
    state["scale_by_adam"]["overrides"]["b2"] = np.float32([1, high, value - float(high)])
    got, want = run(tx, 1.0, [3.0], state), run(g.scale_by_adam(b2=value), 1.0, [3.0])
    np.testing.assert_allclose(got[1]["scale_by_adam"]["nu"], want[1]["scale_by_adam"]["nu"], 1e-7)


@pytest.mark.slow
def test_pmap_gives_each_device_its_own_result():
    grads, table = sparse_gradients(2, rows=9, ids=4), normal(0, 9, 3)
    stacked = jax.tree.map(lambda *x: jnp.stack(x), *grads)
    got = jax.pmap(lambda rows: run(FULL, table, [rows])[0])(stacked)
    assert_close(np.asarray(got), np.stack([run(FULL, table, [rows])[0] for rows in grads]))


@pytest.mark.slow
@pytest.mark.parametrize(
    "tx", [FULL, g.lazy(g.rmsprop(0.1, eps_in_sqrt=False)), g.adam(0.1, catch_up=True), g.adam(0.1)]
)
def test_a_sparse_step_differentiates_like_the_dense_one_and_is_finite_at_zero(tx):
    def outcome(values, convert):
        rows = convert(g.SparseRows([0, 1, 1], values, 2))
        return jnp.sum(run(tx, jnp.ones((2, 2)), [rows, rows * 2])[0] ** 2)

    values = jnp.array([[0.0, 0.3], [0.1, 0.2], [0.3, -0.1]])
    got, want = (
        jax.jit(jax.grad(outcome), static_argnums=1)(values, f) for f in (lambda x: x, dense)
    )
    chex.assert_tree_all_finite(got)
    assert_close(got, want)


@pytest.mark.slow
def test_complex_parameters_converge_through_train_step():
    target = jnp.array([1 + 2j, -1j])
    step = g.train_step(lambda z, ids: jnp.sum(jnp.abs(z[ids] - target) ** 2), FULL, sparse=True)
    params = jnp.zeros(3, complex)
    state = FULL.init(params)
    for _ in range(200):
        params, state, loss = step(params, state, jnp.array([0, 2]))
    assert loss < 0.02
    assert state["scale_by_adam"]["nu"].dtype == jnp.float32


class SignMomentum(g.Rule):
    decay: float = g.hyperparameter(0.5, at_least=0, below=1)

    def slots(self):
        return {"mean": g.Slot()}

    def apply(self, grad, slots, step):
        mean = self.decay * slots["mean"] + grad
        return jnp.sign(mean) * step.count + step.param, {"mean": mean}


def test_a_users_rule_gets_lazy_rows_argument_checks_and_a_state_key():
    grads = [g.SparseRows([1], [x], 2) for x in (4.0, -1.0)]
    got, state = run(g.lazy(SignMomentum()), jnp.ones(2), grads)
    assert_equal((got, state["sign_momentum"]["mean"]), (jnp.array([1.0, 8]), jnp.array([0.0, 1])))
    with pytest.raises(ValueError, match=r"SignMomentum: decay must be in \[0, 1\)"):
        SignMomentum(2)


@pytest.mark.parametrize(
    ("result", "message"),
    [
        (lambda x: x, r"must return \(update, dict"),
        (lambda x: (x, {}), r"slots\(\) declares \['mean'\]"),
        (lambda x: (x.sum(), {"mean": x}), r"an update of shape \(\) for 'bias'"),
    ],
)
def test_a_rule_that_returns_the_wrong_thing_gets_a_clear_error(result, message):
    class Broken(SignMomentum):
        def apply(self, grad, slots, step):
            return result(grad)

    with pytest.raises((TypeError, ValueError), match=message):
        run(Broken(), tree(0), [tree(1)])


def rule_with_a_field(name, base=g.Rule):
    def apply(self, grad, slots, step):
        return getattr(self, name) * grad, slots

    members = {"__annotations__": {name: float}, name: g.hyperparameter(2.0), "apply": apply}
    return type("Mine", (base,), members)()


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "name",
    ["transform", "stages", "store", "pipeline", "factor", "drift", "blend", "value", "rule"],
)
def test_a_rules_field_may_have_an_ordinary_name(name):
    tx = rule_with_a_field(name)
    assert run(tx, 0.0, [1.0])[0] == run(g.chain(tx), 0.0, [1.0], jit=True)[0] == 2
    assert g.hyperparams(tx, tx.init(0.0)) == {name: 2}


@pytest.mark.parametrize(
    ("name", "base"),
    [
        *((name, g.Rule) for name in ("init", "update", "slots", "shared", "stage_name")),
        ("blend", g.scale_by_adam),
        ("factor", g.add_decayed_weights),
    ],
)
def test_a_field_that_would_hide_a_method_in_use_is_refused_by_name(name, base):
    with pytest.raises(TypeError, match=f"'{name}'.*Rename the field"):
        rule_with_a_field(name, base)


def test_a_rule_that_reads_the_path_gets_each_leafs_own():
    class ByName(g.Rule):
        def apply(self, grad, slots, step):
            return int(step.path[0]) * grad, {}

    params = [jnp.ones(2)] * 9
    want = [jnp.full(2, 1.0 + n) for n in range(9)]
    assert_equal(run(ByName(), params, [params], jit=True)[0], want)
    step = jax.jit(lambda x: g.apply_gradients(ByName(), x, x, ByName().init(x))[0])
    assert_equal(step(params), want)


@pytest.mark.exhaustive
@pytest.mark.parametrize("state_dtype", [None, "bfloat16"])
def test_outside_jit_a_users_rule_and_schedule_may_branch_on_array_values(state_dtype):
    class Branching(SignMomentum):
        def apply(self, grad, slots, step):
            return grad if grad > 0 else 0 * grad, {"mean": grad}

    tx = g.chain(Branching(state_dtype=state_dtype), g.sgd(lambda step: 1.0 if step < 2 else 2.0))
    assert run(tx, 0.0, [1.0, -1.0, 1.0])[0] == -3
    assert g.apply_gradients(tx, 0.0, 1.0, tx.init(0.0))[0] == -1


def test_outside_jit_new_hyperparameters_compile_nothing(caplog):
    def step(rate):
        return run(g.chain(g.clip_by_global_norm(rate), g.adamw(rate)), tree(0), [tree(1)])[0]

    step(0.1)
    with jax.log_compiles():
        got = step(0.3)
    assert not [record for record in caplog.records if "Compiling" in record.getMessage()]
    assert_close(got["bias"], tree(0)["bias"] - 0.3 * jnp.sign(tree(1)["bias"]), 1e-4)
