"""Trajectories recorded from other frameworks."""

import json
from pathlib import Path

import jax
import numpy as np
import pytest

import gradtx
from tests.runs import assert_close, run

DATA = Path(__file__).parents[1] / "data"


def tfjs(_, c):
    return gradtx.sgd(c["learningRate"], c.get("momentum"), c.get("useNesterov", False))


def tensorflow(op, c):
    lr = c.get("lr", c.get("learning_rate"))
    if "RMSProp" in op:
        return gradtx.rmsprop(
            lr,
            decay=c.get("rho", c.get("decay")),
            eps=c["epsilon"],
            momentum=c["momentum"],
            centered="Centered" in op,
            initial_scale=float(op == "RMSPropOptimizer"),
        )
    if "Momentum" in op:
        return gradtx.sgd(lr, c["momentum"], c["use_nesterov"], lr_in_trace="Keras" in op)
    if "Ftrl" in op:
        return gradtx.ftrl(
            lr,
            learning_rate_power=c["lr_power"],
            initial_accumulator_value=c["initial_accumulator_value"],
            l1=c["l1"],
            l2=c["l2"],
        )
    return gradtx.adam(lr, c["beta1"], c["beta2"], c["epsilon"], eps_hat=True)


def bigdl(_, c):
    schedule = gradtx.inverse_time_schedule(c["learningRate"], c["learningRateDecay"])
    return gradtx.adam(schedule, c["beta1"], c["beta2"], c["Epsilon"], eps_hat=True)


def torch(_, c):
    sign = gradtx.scale(-1.0 if c["maximize"] else 1.0)
    return gradtx.chain(sign, gradtx.adam(c["lr"], *c["betas"], c["eps"], eps_hat=True))


def keras(name, c):
    if name == "Ftrl":
        return gradtx.ftrl(
            c["learning_rate"],
            learning_rate_power=c["learning_rate_power"],
            initial_accumulator_value=c["initial_accumulator_value"],
            l1=c["l1_regularization_strength"],
            l2=c["l2_regularization_strength"],
            l2_shrinkage=c["l2_shrinkage_regularization_strength"],
            beta=c["beta"],
        )
    lr = c["learning_rate"]
    stages = [gradtx.sgd(lr, c["momentum"], c["nesterov"], lr_in_trace=True)]
    if c["global_clipnorm"]:
        stages.insert(0, gradtx.clip_by_global_norm(c["global_clipnorm"]))
    if c["clipvalue"]:
        stages.insert(0, gradtx.clip(c["clipvalue"]))
    if c["weight_decay"]:
        flip = gradtx.scale(-1.0)
        stages += [flip, gradtx.add_decayed_weights(lr * c["weight_decay"]), flip]
    return gradtx.chain(*stages)


def cases(file):
    return json.loads((DATA / f"{file}.json").read_text())["cases"]


def gradient(recorded, param, id_dtype):
    if not isinstance(recorded, dict):
        return None if recorded is None else np.array(recorded, param.dtype)
    values = np.array(recorded["values"], param.dtype).reshape(-1, *param.shape[1:])
    return gradtx.SparseRows(np.array(recorded["indices"], id_dtype), values, len(param))


@pytest.mark.parametrize(
    ("build", "case"),
    [
        pytest.param(build, case, id=f"{build.__name__}-{case['name']}")
        for build in (tfjs, tensorflow, bigdl, keras, torch)
        for case in cases(build.__name__)
    ],
)
def test_each_step_matches_the_framework(build, case):
    dtype, config = case["dtype"], case["config"]["config"]
    tol = 1e-12 if dtype == "float64" and build is not keras else 2e-5
    with jax.enable_x64(dtype == "float64"):
        params, state = {name: np.array(x, dtype) for name, x in case["params"].items()}, None
        for step in case["steps"]:
            # The fields are the hyperparameters, so a new optimizer goes on from the old state.
            config = {**config, **step.get("set", {})}
            tx = build(case["config"]["class_name"], config)
            id_dtype = config.get("Tindices", "int32")
            grads = {name: gradient(x, params[name], id_dtype) for name, x in step["grads"].items()}
            state = tx.init(params) if state is None else state
            updates, state = tx.update(grads, state, params)
            params = gradtx.apply_updates(params, updates)
            want = {name: np.array(x, dtype) for name, x in step["params"].items()}
            assert_close(params, want, tol)


@pytest.mark.parametrize("case", cases("moving_average"), ids=lambda case: case["name"])
def test_moving_average_matches_tfjs(case):
    average = np.array(case["v0"], case["dtype"])
    update = jax.jit(
        lambda v, x, step: gradtx.moving_average(v, x, case["decay"], step, case["zero_debias"])
    )
    for step in case["steps"]:
        average = update(average, np.array(step["x"], case["dtype"]), step["step"])
        assert_close(average, np.array(step["v"], case["dtype"]))


def test_sparse_rmsprop_keeps_unnamed_rows_and_their_slots_bit_for_bit():
    tx, values = gradtx.rmsprop(0.05, momentum=0.8), np.ones((4, 2), np.float32)
    before = run(tx, np.full((4, 2), 0.3, np.float32), [values])
    after = run(tx, before[0], [gradtx.SparseRows([2, -1, 2, 2], values, 4)], before[1])
    tables = [
        (old, new)
        for old, new in zip(jax.tree.leaves(before), jax.tree.leaves(after), strict=True)
        if old.shape == (4, 2)
    ]
    assert len(tables) == 3
    for old, new in tables:
        assert (np.asarray(old) != np.asarray(new)).all(axis=1).tolist() == [0, 0, 1, 0]
        assert np.delete(old, 2, 0).tobytes() == np.delete(new, 2, 0).tobytes()
