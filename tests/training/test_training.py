import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from tests.runs import abstract, assert_close, normal, run_optax, tree

IDS = jnp.array([1, 4, 1])


def loss(params, ids, weight):
    error = params["table"][ids] @ params["bias"]
    return weight * jnp.mean(error**2), error


@pytest.mark.exhaustive
@pytest.mark.parametrize("is_lazy", [True, False])
@pytest.mark.parametrize("sparse", [True, "table", False])
def test_a_step_donates_returns_aux_and_decays_untouched_rows_unless_lazy(sparse, is_lazy):
    tx, params = g.adamw(0.1, weight_decay=1.0), {**tree(0), "epoch": jnp.array(3)}
    tx = g.lazy(tx) if is_lazy else tx
    step = g.train_step(loss, tx, sparse=sparse, has_aux=True)
    state = tx.init(params)
    new, _, output = step(params, state, IDS, 2.0)
    assert params["table"].is_deleted()
    assert state["scale_by_adam"]["mu"]["table"].is_deleted()
    assert_close(output, loss(tree(0), IDS, 2.0))
    assert_close(new["table"][0], tree(0)["table"][0] * (1 if sparse and is_lazy else 0.9))
    assert new["epoch"] == 3


@pytest.mark.slow
def test_the_step_compiles_once():
    traces = []

    def counted(params):
        traces.append(1)
        return loss(params, IDS, 1.0)[0]

    tx = g.adamw(0.1, catch_up=True)
    step, params = g.train_step(counted, tx, sparse=True), tree(0)
    state = tx.init(params)
    for _ in range(3):
        params, state, _ = step(params, state)
    assert len(traces) == 1


@pytest.mark.usefixtures("standard_promotion")
def test_an_optax_optimizer_gets_sparse_gradients_as_arrays():
    tx, grads = optax.adamw(0.1), jax.grad(loss, has_aux=True)(tree(0), IDS, 1.0)[0]
    got = g.train_step(loss, tx, sparse=True, has_aux=True)(tree(0), tx.init(tree(0)), IDS, 1.0)
    assert_close(got[0], run_optax(tx, tree(0), [grads]))


def test_the_first_two_arguments_may_come_by_name_and_the_loss_may_have_those_names_too():
    step = g.train_step(lambda w, state=1.0: w * state, tx := g.sgd(1.0))
    assert step(params=3.0, state=tx.init(3.0))[0] == 2
    assert step(3.0, tx.init(3.0), state=2.0)[0] == 1


def test_keywords_reach_the_loss_and_static_ones_compile_once_for_each_value():
    traces = []

    def loss(w, power, *, shift, doubled=False):
        traces.append(power)
        return {1: w, 2: w * w}[power] * (2 if doubled else 1) + shift

    step = g.train_step(loss, tx := g.sgd(1.0), static_argnames=["power", "doubled"])
    calls = [((1,), {}), ((1,), {}), ((2,), {}), ((), {"power": 2, "doubled": True})]
    got = [step(3.0, tx.init(3.0), *x, shift=n, **y)[::2] for n, (x, y) in enumerate(calls)]
    assert got == [(2, 3), (2, 4), (-3, 11), (-9, 21)]
    assert traces == [1, 2, 2]
    with pytest.raises(TypeError, match="'power' is in static_argnames, so it must be hashable"):
        step(3.0, tx.init(3.0), [1], shift=0)
    with pytest.raises(ValueError, match=r"'powr', but .* \['power', 'shift', 'doubled'\]"):
        g.train_step(loss, tx, static_argnames="powr")


@pytest.mark.exhaustive
@pytest.mark.parametrize("fused", [None, False])
def test_a_rounding_key_changes_the_noise_of_bfloat16_weights_and_does_not_reach_the_loss(fused):
    step = g.train_step(lambda w, key: jnp.sum(w, dtype="f") * key, tx := g.sgd(1e-3), fused=fused)
    ends = []
    for rounds in False, True:
        weights = jnp.ones(4000, jnp.bfloat16)
        state = tx.init(weights)
        for n in range(20):
            key = jax.random.key(n) if rounds else None
            weights, state, _ = step(weights, state, key=1.0, rounding_key=key)
        assert_close(weights.astype("f").mean(), jnp.float32(0.98), 4e-4)
        ends.append(weights)
    assert jnp.mean(ends[0] != ends[1]) > 0.5


def test_one_array_under_two_keys_is_an_error_that_loses_nothing():
    step = g.train_step(lambda p: jnp.sum(p["in"] * p["out"]), tx := g.sgd(0.5, 0.9))
    params = dict.fromkeys(("in", "out"), jnp.ones(3))
    state = tx.init(params)
    with pytest.raises(ValueError, match=r"'in' and 'out' are one array(.|\n)*jnp.copy"):
        step(params, state)
    assert step({**params, "out": jnp.copy(params["out"])}, state)[0]["in"].tolist() == [0.5] * 3


@pytest.mark.slow
@pytest.mark.parametrize("fused", [None, False])
@pytest.mark.parametrize(("rows", "ids"), [(40, 12), (9, 120_000)], ids=["few ids", "many ids"])
def test_microbatches_give_the_whole_batchs_step(rows, ids, fused):
    def trained(tx, **options):
        step, params = g.train_step(loss, tx, has_aux=True, **options), tree(0)
        params["table"] = normal(1, rows, len(params["bias"]))
        state = tx.init(params)
        for n in range(3):
            batch = np.random.default_rng(n).integers(n, n + 5, ids, np.int32)
            params, state, (value, errors) = step(params, state, batch, weight=0.5)
        return g.flush(tx, params, state)[0], value, errors.ravel()

    got = trained(g.sgd(0.1, 0.9, catch_up=True), sparse="table", microbatches=3, fused=fused)
    with jax.enable_x64(), jax.numpy_dtype_promotion("standard"):
        want = trained(optax.sgd(0.1, 0.9))
    assert_close(got, want, 2e-5 if ids < 100 else 4e-4)  # 40,000 terms are summed in float32.


@pytest.mark.slow
@pytest.mark.parametrize("tx", [g.lazy(g.adam(0.1)), g.adamw(0.1, catch_up=True)], ids=repr)
def test_microbatches_need_less_memory_and_copy_no_table(tx):
    def wide(params, ids):
        return jnp.tanh(params["table"][ids] @ params["matrix"]).var()

    def scratch(microbatches):
        params = {"table": abstract(10**7, 8), "matrix": abstract(8, 4096)}
        step = g.train_step(wide, tx, sparse=True, microbatches=microbatches)
        lowered = step.lower(params, jax.eval_shape(tx.init, params), abstract(2048, dtype="i"))
        return lowered.compile().memory_analysis().temp_size_in_bytes

    assert scratch(16) < scratch(1) / 6


def test_each_microbatch_gets_a_key_of_its_own_and_narrow_gradients_are_summed_wide():
    def loss(w, x, key):
        return jnp.sum(w * x, dtype="f"), jax.random.uniform(key)

    step = g.train_step(loss, tx := g.sgd(1.0), has_aux=True, microbatches=512)
    w, x = jnp.zeros((), jnp.bfloat16), jnp.ones(512, jnp.bfloat16)
    w, _, (_, drawn) = step(w, tx.init(w), x, jax.random.key(0))
    assert w == -1
    assert len(set(drawn.tolist())) > 500


@pytest.mark.slow
def test_microbatches_work_under_shard_map():
    def plain(params, ids):
        return loss(params, ids, 1.0)[0]

    tx, ids = g.sgd(0.1, 0.9, catch_up=True), jnp.arange(8) % 5
    step = g.train_step(plain, tx, sparse=True, axis_name="data", microbatches=2)
    mesh = jax.make_mesh((2,), ("data",), (jax.sharding.AxisType.Auto,))
    specs = {"in_specs": (jax.P(), jax.P(), jax.P("data")), "out_specs": jax.P()}
    got = jax.jit(jax.shard_map(step, mesh=mesh, **specs))(tree(0), tx.init(tree(0)), ids)
    want = g.train_step(plain, tx)(tree(0), tx.init(tree(0)), ids)
    assert_close(jax.device_get(got[::2]), want[::2])


@pytest.mark.parametrize(
    ("batch", "message"),
    [
        ((jnp.ones(5),), r"batch\[0\] has 5 entries there.\n  Use a batch size that 2 divides"),
        ((jnp.ones(4), jax.random.PRNGKey(0)), r"batch\[1\] has 2 (.|\n)*jax.random.key"),
        ((1.0,), "no array to split"),
    ],
)
def test_a_batch_that_cannot_be_split_is_an_error(batch, message):
    step = g.train_step(lambda w, *_: w, tx := g.sgd(0.1), microbatches=2)
    with pytest.raises(ValueError, match=message):
        step(1.0, tx.init(1.0), *batch)
