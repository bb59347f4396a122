"""Tables split by rows: the result is one device's, and rows travel only to and from an owner."""

import functools
import os
import subprocess
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest
from jax import NamedSharding, P
from jax.sharding import AxisType

import gradtx as g
from benchmarks.modes import bytes_sent
from tests.runs import assert_close, normal

ROWS, WIDTH, BATCH = 4096, 16, 512
KINDS = pytest.mark.parametrize("kind", [AxisType.Auto, AxisType.Explicit], ids=lambda x: x.name)
ADAMW = g.chain(g.clip_by_global_norm(0.1), g.adamw(0.05))


def take(table, *ids):
    explicit = jax.typeof(table).sharding.mesh.explicit_axes
    return table.at[ids].get(out_sharding=P("data") if explicit else None)


def score(params, rows):
    return jnp.mean(jnp.sin(rows.reshape(len(rows), -1, WIDTH) @ params["head"]))


def single(params, ids):
    return score(params, take(params["table"], ids))


def twice(params, ids):
    return score(params, take(params["table"], ids) * take(params["table"], ids // 3))


def sequences(params, ids):
    return score(params, take(params["table"], ids.reshape(-1, 4)))


def bags(params, ids):
    padded = jnp.where(ids % 5 == 0, -1, ids).reshape(-1, 4)
    return score(params, g.lookup(params["table"], padded, combine="mean"))


def ragged_bags(params, ids):
    def of_one_device(ids):
        return g.lookup(params["table"], ids, offsets=[0, 3, 3, 20, 60], combine="sum")

    return score(params, jax.vmap(of_one_device)(ids.reshape(8, -1)))


def in_a_scan(params, ids):
    return jnp.mean(jax.lax.map(lambda n: single(params, ids // n), jnp.array([1, 2])))


def batches(skew="even", rows=ROWS):
    rng = np.random.default_rng(0)
    draw = {
        "even": lambda: rng.integers(0, rows, BATCH),
        "one owner": lambda: rng.integers(0, rows // 8, BATCH),
        "one id": lambda: np.full(BATCH, rng.integers(rows)),
        "consecutive": lambda: np.arange(BATCH) + rng.integers(8),
        "zipf": lambda: np.minimum(rng.zipf(1.1, BATCH), rows - 1),
    }[skew]
    return [np.int32(draw()) for _ in range(4)]


def start(shape=(ROWS, WIDTH), dtype=jnp.float32):
    return {"table": normal(0, *shape).astype(dtype), "head": normal(1, WIDTH) / 4}


class Split:
    """A mesh, and a way to place the model on it."""

    def __init__(self, kind, shape=(8,), spec=("data",)):
        names = ("data", "model")[: len(shape)]
        self.mesh, self.spec = jax.make_mesh(shape, names, (kind,) * len(shape)), P(*spec)

    def put(self, tree, spec):
        return jax.device_put(tree, NamedSharding(self.mesh, spec))

    def params(self, params):
        return {k: self.put(x, self.spec if k == "table" else P()) for k, x in params.items()}

    def trained(self, loss, tx, params, data, **options):
        """The state after the batches, and the compiled step, inside a jit of the user's own."""
        step = jax.jit(lambda state, ids: state.minimize(loss, ids, **options)[0], donate_argnums=0)
        with jax.set_mesh(self.mesh):
            state = g.TrainState.create(params=self.params(params), tx=tx)
            compiled = step.lower(state, self.put(data[0], P("data"))).compile()
            for ids in data:
                # JAX 0.10.2 can deadlock on the CPU if many steps with collectives are queued.
                state = jax.block_until_ready(compiled(state, self.put(ids, P("data"))))
            return jax.device_get((state.params, state.opt_state)), compiled


def on_one_device(loss, tx, params, data, **options):
    state = g.TrainState.create(params=params, tx=tx)
    for ids in data:
        state, _ = state.minimize(loss, ids, fused=False, **options)
    return jax.device_get((state.params, state.opt_state))


def assert_only_exchanges(compiled):
    """All else that is sent is smaller than the ids alone."""
    exchanged = bytes_sent(compiled, "all-to-all")
    assert exchanged > 0
    assert bytes_sent(compiled) - exchanged < 4 * BATCH


def check(split, loss=single, tx=ADAMW, params=None, data=None, **options):
    arguments = loss, tx, params or start(), data or batches()
    got, compiled = split.trained(*arguments, **options)
    assert_close(got, on_one_device(*arguments, **options))
    return compiled


@pytest.mark.exhaustive
@KINDS
@pytest.mark.parametrize("loss", [single, twice, sequences, bags, ragged_bags, in_a_scan])
def test_an_unchanged_model_sends_each_row_only_to_its_owner(loss, kind):
    assert_only_exchanges(check(Split(kind), loss))


@functools.cache
def step_and_mesh():
    return g.train_step(single, g.lazy(g.adam(0.05)), sparse=True), Split(AxisType.Auto)


@pytest.mark.parametrize("skew", ["even", "one owner", "one id", "consecutive", "zipf"])
@pytest.mark.usefixtures("standard_promotion")
def test_no_id_is_dropped_however_skewed_they_are(skew):
    (step, split), (ids, *_) = step_and_mesh(), batches(skew)
    params = split.params(start())
    state = g.lazy(g.adam(0.05)).init(params)
    _, state, value = step(params, state, split.put(ids, P("data")))
    want, grads = jax.value_and_grad(single)(start(), ids)
    got = jax.device_get((value, state["scale_by_adam"]["mu"]["table"] * 10))
    assert_close(got, (want, grads["table"]))


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("skew", ["one owner", "consecutive", "zipf"])
@pytest.mark.usefixtures("standard_promotion")
def test_skewed_ids_give_optaxs_dense_run(skew, kind):
    params, tx = start(), optax.chain(optax.clip_by_global_norm(0.1), optax.sgd(0.5, 0.9))
    state = tx.init(params)
    for ids in batches(skew):
        updates, state = tx.update(jax.grad(twice)(params, ids), state)
        params = optax.apply_updates(params, updates)
    ours = g.chain(g.clip_by_global_norm(0.1), g.sgd(0.5, 0.9))
    assert_close(Split(kind).trained(twice, ours, start(), batches(skew))[0][0], params)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize(
    "tx",
    [
        g.sgd(0.1),
        g.rowwise_adagrad(0.1),
        g.lazy(g.adam(0.05, state_dtype="int8")),
        g.chain(g.clip(0.001), g.clip_by_global_norm(0.1), g.adam(0.05)),
        g.apply_if_finite(g.adamw(0.05), 2),
        g.chain(g.adagrad(0.05), g.clip_by_global_norm(0.1)),
        g.chain(g.adamw(0.05), g.params_ema(0.9)),
        g.partition({"a": g.adamw(0.05), "b": g.sgd(0.1)}, {"table": "a", "head": "b"}),
    ],
    ids=lambda tx: repr(tx)[:40],
)
def test_so_do_other_optimizers(tx, kind):
    assert_only_exchanges(check(Split(kind), tx=tx))


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("tx", [g.sgd(8.0), g.master_weights(g.sgd(8.0))], ids=["plain", "master"])
@pytest.mark.usefixtures("standard_promotion")
def test_bfloat16_rows_get_the_noise_that_they_would_on_one_device(tx, kind):
    def loss(params, ids):  # Its gradient is exact, in any order of summation.
        return take(params["table"].astype(jnp.float32), ids).sum() / 2**14

    arguments = loss, tx, start(dtype=jnp.bfloat16), batches()
    (got, _), compiled = Split(kind).trained(*arguments)
    np.testing.assert_array_equal(got["table"], on_one_device(*arguments)[0]["table"])
    assert np.any(got["table"] != start(dtype=jnp.bfloat16)["table"])
    assert_only_exchanges(compiled)


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("spec", [("data",), (None, "data")], ids=["by table", "by vocabulary"])
def test_stacked_tables_may_be_split_along_either_axis(spec, kind):
    def loss(params, ids):
        ids = ids.reshape(-1, 8) % 1024
        return score(params, take(params["table"], np.arange(8)[None], ids))

    assert_only_exchanges(check(Split(kind, spec=spec), loss, params=start((8, 1024, WIDTH))))


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("over", ["model", ("data", "model"), ("model", "data")], ids=str)
def test_a_mesh_may_have_two_axes(over, kind):
    compiled = check(Split(kind, (2, 4), [over]), twice, data=batches("zipf"))
    assert bytes_sent(compiled, "all-to-all") > 0


@pytest.mark.slow
@KINDS
@pytest.mark.parametrize("rows", [64, 1024])
def test_a_table_may_have_about_as_many_rows_as_the_batch_has_ids_or_fewer(rows, kind):
    compiled = check(Split(kind), params=start((rows, WIDTH)), data=batches(rows=rows))
    assert bytes_sent(compiled, "all-to-all") > 0


@pytest.mark.slow
@KINDS
def test_ids_that_the_devices_do_not_divide_are_padded(kind):
    def loss(params, ids):
        whole = {"out_sharding": P()} if jax.typeof(ids).sharding.mesh.explicit_axes else {}
        few = params["table"].at[jnp.array([5, 4000, 5])].get(**whole)
        return single(params, ids) + score(params, few)

    check(Split(kind), loss)


@pytest.mark.slow
def test_microbatches_keep_their_rows_apart_too():
    compiled = check(Split(AxisType.Auto), microbatches=2)
    assert bytes_sent(compiled) - bytes_sent(compiled, "all-to-all") < 16 * BATCH


@pytest.mark.slow
@KINDS
def test_rows_that_stay_idle_beyond_the_history_catch_up(kind):
    data = batches("one owner") * 80
    check(Split(kind), tx=g.sgd(0.1, 0.9, decoupled_weight_decay=0.01), data=data)


def test_a_state_that_is_placed_after_create_is_seen_as_it_enters_jit():
    split, state = Split(AxisType.Auto), g.TrainState.create(params=start(), tx=g.adagrad(0.1))
    placed = jax.tree.map(
        lambda x: split.put(x, P("data") if x.shape[:1] == (ROWS,) else P()), state
    )
    step = jax.jit(lambda state, ids: state.minimize(single, ids))
    assert_only_exchanges(step.lower(placed, split.put(batches()[0], P("data"))).compile())
    assert jax.tree.structure(placed) == jax.tree.structure(state)


@pytest.mark.slow
@KINDS
def test_evaluate_asks_the_owners_for_caught_up_rows(kind):
    split, (ids, other, *_) = Split(kind), batches()
    want = jax.jit(single)(on_one_device(single, ADAMW, start(), [ids, other])[0], ids)
    with jax.set_mesh(split.mesh):
        state = g.TrainState.create(params=split.params(start()), tx=ADAMW)
        ids, other = split.put((ids, other), P("data"))
        state = state.minimize(single, ids)[0].minimize(single, other)[0]
        compiled = jax.jit(lambda x, ids: x.evaluate(single, ids)).lower(state, ids).compile()
        got = jax.device_get([compiled(state, ids), state.evaluate(single, ids)])
    assert_close(got, [want, want])
    assert_only_exchanges(compiled)


@pytest.mark.slow
@KINDS
def test_a_step_can_be_differentiated(kind):
    def after_a_step(scale, state, ids):
        state, _ = state.minimize(lambda p, ids, scale: scale * single(p, ids), ids, scale)
        return single(state.params, ids)

    split, ids, tx = Split(kind), batches("zipf")[0], g.sgd(5.0)
    derivative = jax.jit(jax.grad(after_a_step))
    want = derivative(1.0, g.TrainState.create(params=start(), tx=tx), ids)
    with jax.set_mesh(split.mesh):
        state = g.TrainState.create(params=split.params(start()), tx=tx)
        assert_close(float(derivative(1.0, state, split.put(ids, P("data")))), float(want))
    assert abs(want) > 0.01


@pytest.mark.slow
@KINDS
def test_rows_are_written_and_added_on_a_mesh(kind):
    def run(params, put):
        ids, other = (put(x, P("data")) for x in batches()[:2])
        state, _ = g.TrainState.create(params=params, tx=ADAMW).minimize(single, ids)
        state = state.write_rows("table", ids, put(normal(3, BATCH, WIDTH), P("data")))
        grown = np.concatenate([state.params["table"], np.ones((64, WIDTH), np.float32)])
        state, _ = state.migrate(params=state.params | {"table": put(grown, P("data"))})
        return jax.device_get(state.minimize(single, other)[0].params)

    split, want = Split(kind), run(start(), lambda x, _: x)
    with jax.set_mesh(split.mesh):
        assert_close(run(split.params(start()), split.put), want)


@pytest.mark.slow
def test_each_device_sends_under_8_mb_and_little_more_on_64_devices_than_on_8():
    code = (
        "import jax; jax.config.update('jax_num_cpu_devices', 64)\n"
        "from benchmarks.devices import AxisType, bytes_sent, compiled\n"
        "for kind in AxisType.Auto, AxisType.Explicit:\n"
        "    case = 'Split by rows, AdamW with a global clip'\n"
        "    print(*(bytes_sent(compiled(case, n, 10**8, kind)) for n in (8, 64)))"
    )
    env = {k: x for k, x in os.environ.items() if k != "XLA_FLAGS"}
    output = subprocess.check_output(
        [sys.executable, "-c", code], cwd=Path(__file__).parents[2], env=env
    )
    few, many = np.array(output.split(), int).reshape(2, 2).T
    assert np.all((many > 1e6) & (many <= np.minimum(8e6, 1.5 * few)))
