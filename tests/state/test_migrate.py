import jax
import jax.numpy as jnp
import numpy as np
import optax
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx as g
from tests.catalogue import TRANSFORMS, name
from tests.runs import assert_close, assert_equal, dense, normal, run, sparse_gradients, tree

GRADS = [tree(seed) for seed in (1, 2, 3)]


def without_template(state):
    return serialization.msgpack_restore(serialization.to_bytes(state))


@pytest.mark.exhaustive
@pytest.mark.parametrize("tx", [x for x in TRANSFORMS if name(x) != "scale_by_muon"], ids=name)
def test_to_the_same_optimizer_everything_is_kept(tx):
    params, state = run(tx, tree(0), GRADS, value=1.0)
    new, report = g.migrate(without_template(state), tx, params)
    assert_equal(new, state)
    assert report.fresh == report.dropped == report.grown == ()


def test_stages_and_leaves_may_be_added_and_removed(tmp_path):
    old_tx, tx = g.chain(g.ema(0.5), g.adam(0.1)), g.chain(g.adam(0.1), g.trace(0.5))
    params, old = run(old_tx, tree(0), [*GRADS, {**tree(4), "bias": None}])
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(tmp_path / "state", old)
        checkpointer.wait_until_finished()
        restored = checkpointer.restore(tmp_path / "state")
    state, report = g.migrate(restored, tx, {"table": params["table"], "unseen": 1.0})
    assert_equal(state["scale_by_adam"]["nu"]["table"], old["scale_by_adam"]["nu"]["table"])
    assert state["scale_by_adam"]["leaf_counts"].tolist() == [4, 0]
    assert {"scale_by_adam/mu/unseen", "trace/trace/table"} < set(report.fresh)
    assert {"scale_by_adam/mu/bias", "ema/ema/table"} < set(report.dropped)
    assert "kept: scale_by_adam/count" in str(report)


@pytest.mark.parametrize(
    "wrapped",
    [
        g.apply_if_finite(g.adam(g.linear_schedule(0.1, 0.0, 9)), 3),
        g.partition(
            dict.fromkeys("ab", g.adam(g.linear_schedule(0.1, 0.0, 9))), {"a": "b*", "b": "*"}
        ),
        g.adam(g.linear_schedule(0.1, 0.0, 9), catch_up=True),
    ],
)
def test_a_wrapper_may_be_added_and_removed(wrapped):
    plain = g.adam(g.linear_schedule(0.1, 0.0, 9))
    params, state = run(plain, tree(0), GRADS[:1])
    for tx, grads in (wrapped, GRADS[1:2]), (plain, GRADS[2:]):
        params, state = run(tx, params, grads, g.migrate(state, tx, params)[0])
    assert_close(params, run(plain, tree(0), GRADS)[0], 1e-6)


def test_a_new_stage_does_not_copy_the_state_of_one_with_the_same_name():
    _, old = run(g.trace(0.5), tree(0), GRADS)
    state, _ = g.migrate(old, tx := g.chain(g.trace(0.5), g.masked(g.trace(0.5), True)), tree(0))
    assert_equal(state, {**tx.init(tree(0)), **old})


@pytest.mark.slow
def test_lagging_rows_survive_a_longer_history_or_migrate_asks_for_a_flush():
    tx = g.adamw(0.1, weight_decay=0.5, catch_up=True)
    table, old = run(tx, normal(0, 9, 3), sparse_gradients(4, 9, 2))
    want, flushed = g.flush(tx, table, old)
    grown = jnp.concatenate([table, jnp.ones((30_000, 3))])
    state, _ = g.migrate(old, g.chain(g.clip(1.0), tx), grown)
    assert state["catch_up"]["history"].shape[1] > old["catch_up"]["history"].shape[1]
    assert_close(g.flush(g.chain(g.clip(1.0), tx), grown, state)[0][:9], want, 1e-6)
    for other in g.adamw(0.1), g.chain(tx, g.params_ema(0.9, catch_up=True)):
        with pytest.raises(ValueError, match=r"gradtx\.flush\(old_tx, params, state\) first"):
            g.migrate(old, other, table)
        assert "scale_by_adam/mu" in g.migrate(flushed, other, want)[1].kept


def test_shrinking_or_renaming_a_table_whose_rows_lag_needs_a_flush_and_removing_it_does_not():
    tx, grads = g.adamw(0.1, catch_up=True), sparse_gradients(4, 9, 2)
    params, old = run(tx, {"a": normal(0, 9, 3), "b": 1.0}, [{"a": x, "b": 1.0} for x in grads])
    with pytest.raises(ValueError, match="before you edit the model"):
        g.migrate(old, tx, {**params, "a": params["a"][:5]})
    with pytest.raises(ValueError, match="'a' was renamed"):
        g.migrate(old, tx, {"c": params["a"], "b": 1.0})
    assert "scale_by_adam/mu/a" in g.migrate(old, tx, {"b": 1.0})[1].dropped
    params, flushed = g.flush(tx, params, old)
    for edited in {**params, "a": params["a"][:5]}, {"c": params["a"], "b": 1.0}:
        assert "scale_by_adam/mu/a" in g.migrate(flushed, tx, edited)[1].dropped


def test_a_grown_table_keeps_its_rows_and_its_new_rows_are_up_to_date():
    tx, new_rows = g.adamw(0.1, weight_decay=0.5, catch_up=True), jnp.ones((2, 3))
    table, old = run(tx, normal(0, 9, 3), sparse_gradients(4, 9, 2))
    state, report = g.migrate(old, tx, grown := jnp.concatenate([table, new_rows]))
    assert "scale_by_adam/mu" in report.grown
    assert_close(
        g.flush(tx, grown, state)[0], jnp.concatenate([g.flush(tx, table, old)[0], new_rows]), 1e-6
    )
    assert "scale_by_adam/mu" in g.migrate(g.flush(tx, table, old)[1], tx, table[:5])[1].dropped


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_slots_are_converted_between_state_dtypes(dtype):
    params, old = run(g.adam(0.1), normal(0, 4, 64), [normal(1, 4, 64)])
    narrow, _ = g.migrate(old, g.adam(0.1, state_dtype=dtype), params)
    back, _ = g.migrate(narrow, g.adam(0.1), params)
    for slot in "mu", "nu":
        want = old["scale_by_adam"][slot]
        np.testing.assert_allclose(back["scale_by_adam"][slot], want, atol=0.02 * abs(want).max())
    for tx, state in (g.adam(0.1), narrow), (g.adam(0.1, state_dtype=dtype), old):
        with pytest.raises(ValueError, match="migrate"):
            tx.update(params, state)


@pytest.mark.exhaustive
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize(
    "restore", [lambda state: state, without_template], ids=["live", "restored"]
)
@pytest.mark.parametrize(
    "make",
    [
        lambda m: m.sgd(0.1),
        lambda m: m.sgd(m.linear_schedule(0.1, 0.0, 9), 0.9),
        lambda m: m.rmsprop(0.1, momentum=0.5),
        lambda m: m.rmsprop(0.1, eps=0.1, centered=True, bias_correction=True),
        lambda m: m.adam(0.1),
        lambda m: m.chain(
            m.clip_by_global_norm(1.0), m.adamw(m.linear_schedule(0.1, 0.0, 9), weight_decay=0.1)
        ),
        lambda m: m.MultiSteps(m.adam(0.1), 2),
        lambda m: m.inject_hyperparams(m.adam)(m.linear_schedule(0.1, 0.0, 9)),
    ],
)
def test_a_run_can_switch_from_optax(make, restore):
    theirs, ours = make(optax), make(g)
    params, old = run(theirs, tree(0), GRADS)
    state, report = g.migrate(restore(old), ours, params)
    assert_close(run(ours, params, GRADS, state)[0], run(theirs, params, dense(GRADS), old)[0])
    assert not [path for path in report.dropped if path.endswith(("table", "bias"))]


def test_the_result_shares_no_buffer_with_the_old_state():
    old = g.adam(0.1).init(tree(0))
    jax.tree.map(lambda x: x.delete(), g.migrate(old, g.adam(0.1), tree(0))[0])
    assert not any(x.is_deleted() for x in jax.tree.leaves(old))


def test_parameters_in_place_of_the_state_are_an_error():
    with pytest.raises(ValueError, match="not an optimizer state that gradtx recognizes"):
        g.migrate(tree(0), g.adam(0.1), tree(0))


@pytest.mark.exhaustive
@pytest.mark.parametrize("shape", [(2, 40, 8), (3, 40, 8)], ids=["vocabulary", "and fields"])
@pytest.mark.parametrize(
    "tx",
    [
        g.adam(0.1, catch_up=True),
        g.rowwise_adagrad(0.1),
        g.lazy(g.adam(0.1, state_dtype="int8")),
    ],
    ids=["lagging", "row-wise", "int8"],
)
def test_stacked_tables_that_grow_keep_their_old_rows_slots(tx, shape):
    def grads(seeds, sizes):
        for seed in seeds:
            fields, rows = np.random.default_rng(seed).integers(0, (2, 30), (6, 2)).T
            yield g.SparseRows(fields * sizes[1] + rows, normal(seed, 6, 8), sizes)

    large = normal(9, *shape)
    small, state = run(tx, large[:2, :30], grads(range(3), (2, 30)))
    grown = large.at[:2, :30].set(small)
    state, report = g.migrate(state, tx, grown)
    got = g.flush(tx, *run(tx, grown, grads(range(3, 5), shape[:2]), state))[0]
    want = g.flush(tx, *run(tx, large, grads(range(5), shape[:2])))[0]
    assert report.grown
    assert not report.fresh
    # Rounding noise depends on an element's place, which has moved.
    assert_close(got, want, 0.02 if "int8" in repr(tx) else 2e-5)
