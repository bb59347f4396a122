"""Narrow state cannot be misread, and its rounding makes no large step."""

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
import pytest
from flax import serialization

import gradtx as g
from gradtx.rule.value import with_values
from tests.recorded import DATA
from tests.runs import assert_close, normal, run

PARAMS = {"w": jnp.ones((2, 8))}


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    ("saved", "resumed"),
    [("bfloat16", None), (None, "bfloat16"), ("float16", "bfloat16"), ("int8", "float16")],
)
def test_orbax_refuses_another_state_dtype_and_migrate_converts_it(tmp_path, saved, resumed):
    old, new = (g.adam(0.1, state_dtype=x) for x in (saved, resumed))
    with ocp.StandardCheckpointer() as store:
        store.save(tmp_path / "state", run(old, PARAMS, [PARAMS])[1])
        store.wait_until_finished()
        with pytest.raises(ValueError, match="needs_migrate_unless_"):
            store.restore(tmp_path / "state", new.init(PARAMS))
        restored = store.restore(tmp_path / "state")
    with pytest.raises(ValueError, match=r"gradtx\.migrate"):
        new.update(PARAMS, restored)
    state, report = g.migrate(restored, new, PARAMS)
    assert not [x for x in report.fresh + report.dropped if "_scales" not in x]
    assert_close(new.update(PARAMS, state)[0]["w"], jnp.full((2, 8), -0.1), 2e-3)


EARLIER = {
    "adam": g.adam(0.1),
    "ftrl": g.ftrl(0.5),
    "centered": g.rmsprop(0.1, centered=True),
}


def stored_case(name, dtype, version):
    stored = serialization.msgpack_restore((DATA / f"narrow-{version}.msgpack").read_bytes())
    return stored[f"{name} {dtype}"], with_values(EARLIER[name], state_dtype=dtype)


@pytest.mark.exhaustive
@pytest.mark.parametrize("version", [2, 3])
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("name", EARLIER)
def test_migrate_reads_stored_narrow_state(name, dtype, version):
    case, tx = stored_case(name, dtype, version)
    params = case["params"]
    assert_close(g.migrate(case["state"], EARLIER[name], params)[0], case["wide"])
    migrated, report = g.migrate(case["state"], tx, params)
    assert not report.fresh
    assert jax.tree.map(jax.typeof, migrated) == jax.tree.map(jax.typeof, tx.init(params))


@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
def test_whatever_else_meets_narrow_state_of_format_2_names_migrate(dtype):
    case, tx = stored_case("adam", dtype, 2)
    params, grads, state = case["params"], case["grads"], case["state"]
    calls = [
        lambda: tx.update(grads, state, params),
        lambda: EARLIER["adam"].update(grads, state, params),
        lambda: g.apply_gradients(tx, params, grads, state),
        lambda: g.reset(tx, state, params),
        lambda: g.flush(tx, params, state),
        lambda: g.set_hyperparams(tx, state, b1=0.5),
        lambda: g.TrainState.create(params=params, tx=tx, opt_state=state),
        *[lambda: g.tree.get(state, "mu")] * (dtype == "int8"),
    ]
    for call in calls:
        with pytest.raises(ValueError, match=r"gradtx\.migrate"):
            call()


@pytest.mark.exhaustive
@pytest.mark.parametrize("dtype", ["bfloat16", "float16", "int8"])
@pytest.mark.parametrize("name", EARLIER)
def test_stored_narrow_state_goes_through_update_and_reset(name, dtype):
    case, tx = stored_case(name, dtype, 3)
    params = case["params"]
    updates, state = tx.update(case["grads"], case["state"], params)
    assert_close(updates, case["updates"])
    assert jax.tree.map(jax.typeof, state) == jax.tree.map(jax.typeof, case["state"])
    cleared = g.reset(tx, case["state"], params, keep_step=False)
    assert jax.tree.map(jax.typeof, cleared) == jax.tree.map(jax.typeof, case["state"])
    # FTRL's initial accumulator, 0.1, is rounded to the stored format.
    assert_close(g.migrate(cleared, EARLIER[name], params)[0], EARLIER[name].init(params), 2**-12)


@pytest.mark.slow
def test_int8_state_still_works_under_a_decay_that_would_pick_another_encoding():
    fast, slow = (g.trace(x, state_dtype="int8") for x in (0.5, 1.0))
    for old, new in (fast, slow), (slow, fast):
        updates, _ = new.update(PARAMS, run(old, PARAMS, [PARAMS])[1])
        assert_close(updates["w"], PARAMS["w"] + new.decay)


SPREADS = np.float32([3, 300, 1e3, 3e3, 6e3, 1e4, 3e4, 1e6, 1e9])


@pytest.mark.exhaustive
@pytest.mark.parametrize(
    "tx",
    [
        g.adam(1e-3),
        g.adam(1e-3, 0.99),
        g.sgd(0.1, 0.95),
        g.sgd(0.1, 0.99),
        g.rmsprop(1e-3, centered=True),
        g.adadelta(1.0),
        g.adamax(1e-3),
        g.adan(1e-3),
        g.yogi(1e-3, eps=1e-8),
        g.ftrl(0.1),
    ],
    ids=lambda tx: type(tx).__name__,
)
def test_int8_steps_stay_within_twice_float32s_largest_at_any_spread(tx):
    """Each row is one block, half of whose gradients are smaller by one of the spreads."""
    sizes = np.stack([np.repeat([1, 1 / spread], 32) for spread in SPREADS]).repeat(4, 0)

    def steps(tx):
        def step(carry, grads):
            updates, state = tx.update(grads, carry[1], carry[0])
            return (carry[0] + updates, state), updates

        start = jnp.zeros(sizes.shape)
        scan = jax.jit(lambda grads: jax.lax.scan(step, (start, tx.init(start)), grads)[1])
        noise = np.asarray(normal(0, 400, *sizes.shape))
        runs = [scan(np.float32((noise + mean) * sizes)) for mean in (0.3, 10)]
        return np.reshape(runs, (2, 400, len(SPREADS), 4, 2, 32))

    wide, narrow = steps(tx), steps(with_values(tx, state_dtype="int8"))
    largest = [np.abs(x).max((1, 3, 5)) for x in (wide, narrow)]
    assert np.all(largest[1] <= 2 * largest[0])
    moved = [x.sum(1).mean((2, 4))[:, SPREADS <= 3000] for x in (wide, narrow)]
    np.testing.assert_allclose(moved[1], moved[0], rtol=0.15)
