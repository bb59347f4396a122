"""The memory that ``init`` takes, what a sweep leaves behind, and the work of building a chain."""

import dataclasses
import gc
import pickle
import subprocess
import sys
import weakref

import jax
import jax.numpy as jnp
import numpy as np
import optax
import pytest

import gradtx as g
from gradtx.core import compiled
from gradtx.storage import codec
from tests.runs import assert_equal, normal

IDS = np.int32([1, 2])

PEAK = """
import re, jax, jax.numpy as jnp, gradtx as g
def used(key):
    return 1024 * int(re.search(key + r":\\s*(\\d+)", open("/proc/self/status").read())[1])
params = jax.block_until_ready(jnp.ones((1_000_000, 64)))
init = {}
init(params[:20_000])
before, state = used("VmRSS"), jax.block_until_ready(init(params))
print((used("VmHWM") - before) / sum(x.nbytes for x in jax.tree.leaves(state)))
"""


@pytest.mark.slow
@pytest.mark.skipif(sys.platform != "linux", reason="It reads /proc.")
@pytest.mark.parametrize(
    "init",
    [
        *(f"g.adamw(0.1, state_dtype={x!r}).init" for x in ("int8", "bfloat16", "float16")),
        "g.params_ema(0.9, state_dtype='float16').init",
        "lambda x: g.TrainState.create(params=x, tx=g.adamw(0.1, state_dtype='int8'))",
    ],
)
def test_init_takes_little_more_memory_than_a_narrow_state(init):
    assert float(subprocess.check_output([sys.executable, "-c", PEAK.format(init)])) < 1.5


@pytest.mark.parametrize("dtype", ["int8", "bfloat16", "float16"])
@pytest.mark.parametrize("shape", [(), (0, 9), (5,), (3, 192), (2, 3, 70)])
def test_a_narrow_slot_starts_as_the_converted_wide_one_on_its_parameters_device(dtype, shape):
    params = jax.device_put(jnp.ones(shape), jax.devices()[-1])
    wide, narrow = (
        g.rmsprop(0.1, initial_scale=0.3, momentum=0.5, state_dtype=x) for x in (None, dtype)
    )
    state = narrow.init(params)
    assert_equal(state, g.migrate(wide.init(params), narrow, params)[0])
    slots = (x for stage in state.values() for k, x in stage.items() if k.startswith(("nu", "tr")))
    assert {x.device for x in jax.tree.leaves(list(slots))} == {params.device}


def test_a_large_copy_of_the_weights_is_rounded_to_the_nearest_float16():
    params = normal(0, codec._SLICE // 7 + 9, 7)
    state = g.params_ema(0.9, state_dtype="float16").init(params)["params_ema"]["average"]
    assert np.all(
        np.abs(np.float32(state) - params) <= np.abs(np.float32(np.float16(params)) - params)
    )


def loss(table, ids):
    return (table[ids] ** 2).sum()


def table():
    return jnp.ones((2000, 8))


def with_train_state(tx):
    state, _ = g.TrainState.create(params=table(), tx=tx).minimize(loss, IDS)
    return state.evaluate(loss, IDS), state.params, state.apply_gradients(grads=table())


USES = {
    "TrainState": with_train_state,
    "update": lambda tx: tx.update(table(), tx.init(table()), table()),
    "jit": lambda tx: jax.jit(tx.update)(table(), tx.init(table()), table()),
    "apply_gradients": lambda tx: g.apply_gradients(tx, table(), table(), tx.init(table())),
    "train_step": lambda tx: g.train_step(loss, tx, sparse=True)(table(), tx.init(table()), IDS),
    "flush": lambda tx: g.flush(tx, table(), tx.init(table())),
}


class Own(g.Rule):
    function: object

    def apply(self, grad, slots, step):
        return self.function(step.count) * grad, {}


OPTIMIZERS = {
    "schedule": lambda rate: g.sgd(rate, 0.9, catch_up=True),
    "rule": lambda rate: g.chain(Own(rate), g.sgd(0.1)),
    "array": lambda rate: g.chain(g.sgd(rate), g.scale(np.ones(8))),
    "optax": optax.sgd,
}


@pytest.mark.slow
@pytest.mark.usefixtures("standard_promotion")
@pytest.mark.parametrize("kind", OPTIMIZERS)
@pytest.mark.parametrize("use", USES)
def test_a_dropped_optimizer_is_freed(use, kind):
    def rate(count):
        return 0.1

    USES[use](OPTIMIZERS[kind](rate))
    rate = weakref.ref(rate)
    for _ in range(2):  # JAX's weak caches let go of their values after the first collection.
        gc.collect()
    assert rate() is None


@pytest.mark.parametrize("build", [lambda x: g.adagrad(0.1, x), g.rprop, g.adam])
def test_an_eager_sweep_compiles_nothing_for_each_value(build, caplog):
    USES["update"](build(0.25))
    with jax.log_compiles():
        USES["update"](build(0.375))
    assert not caplog.records


@dataclasses.dataclass
class Unhashable:
    rate: float

    def __call__(self, count):
        return self.rate


@pytest.mark.slow
@pytest.mark.parametrize("rate", [0.125, Unhashable(0.125)])
def test_equal_optimizers_share_a_step_until_many_others_have_run(rate, monkeypatch):
    traces = []

    def counted(params):
        traces.append(0)
        return params.sum()

    def traces_of(tx):
        traces.clear()
        g.TrainState.create(params=jnp.ones(2), tx=tx).minimize(counted)
        gc.collect()
        return len(traces)

    monkeypatch.setattr(compiled, "_MOST_OPTIMIZERS", 2)
    first, others = g.sgd(rate), [g.sgd(0.25), g.sgd(0.5)]
    assert traces_of(first)
    assert traces_of(others[0])
    assert not traces_of(pickle.loads(pickle.dumps(first)))
    assert traces_of(others[1])
    assert not traces_of(first)
    assert traces_of(others[0])


@pytest.mark.parametrize("stage", [g.trace(0.5), g.masked(g.chain(g.scale(2.0)), True)])
def test_building_a_chain_is_linear_in_its_length(stage):
    def calls(length):
        events = []
        sys.setprofile(lambda *_: events.append(0))
        try:
            g.chain(*[stage] * length)
        finally:
            sys.setprofile(None)
        return len(events)

    assert calls(200) < 2.1 * calls(100)
