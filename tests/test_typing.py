"""What a type checker makes of users' code."""

import json
import subprocess
import sys
from pathlib import Path

import pytest

import gradtx

PROGRAM = """\
import jax, jax.numpy as jnp, numpy as np, optax, gradtx

def loss(params: jax.Array, ids: jax.Array) -> jax.Array:
    return params[ids].sum()

schedule = gradtx.warmup_cosine_decay_schedule(0, 1e-3, 0.1 * 1000, 1000)
tx = gradtx.chain(
    optax.clip(1.0),
    gradtx.adamw(schedule, b1=np.float32(0.9), mu_dtype=jnp.bfloat16, mask=["!*/bias"]),
    gradtx.GradientTransformation(lambda p: (), lambda g, s, p=None: (g, s)),
)
stages: list[gradtx.GradientTransformation] = [gradtx.clip(1.0)]
stages.append(gradtx.adam(0.1))
schedules: list[gradtx.Schedule] = [schedule, gradtx.constant_schedule(0.1)]
init, update = tx
params = jnp.zeros((4, 2))
updates, state = tx.update(params, tx.init(params), params)
gradtx.apply_updates(params, updates)
gradtx.train_step(loss, optax.sgd(0.1), sparse="*")(params, state, jnp.arange(2))
gradtx.sgd(optax.linear_schedule(1, 0, 9), state_dtype="int8")
gradtx.sgd(lambda step: 1 / (1 + step), 0.9)
gradtx.partition({"a": tx, "b": optax.sgd(0.1)}, "a")
gradtx.MultiSteps(gradtx.masked(tx, True), 4)
gradtx.inject_hyperparams(gradtx.sgd)(learning_rate=0.1)
gradtx.SparseRows([0, 1], np.ones((2, 2)), 4).to_dense()
gradtx.flush(gradtx.from_config(gradtx.to_config(tx)), params, state)
from gradtx import optax as adapted
real: optax.GradientTransformation = adapted.chain(adapted.contrib.muon(0.1), adapted.adam(0.1))

adapted.adam(0.1, beta1=0.9)  # refused
gradtx.chain(1, 2)  # refused
gradtx.chain([tx])  # refused
gradtx.chain(gradtx.zero_nans, tx)  # refused
gradtx.named_chain(("a", 1))  # refused
gradtx.adam("0.1")  # refused
gradtx.adam(0.1, beta1=0.9)  # refused
gradtx.adam(0.1, state_dtype=8)  # refused
gradtx.masked(0.1, True)  # refused
gradtx.MultiSteps(4, tx)  # refused
gradtx.partition({"a": 0.1}, "a")  # refused
gradtx.linear_schedule(1.0, 0.0, "100")  # refused
gradtx.train_step(tx, loss)  # refused
gradtx.flush(params, tx, state)  # refused
"""


@pytest.mark.slow
def test_pyright_refuses_each_mistake_and_nothing_else(tmp_path):
    (tmp_path / "program.py").write_text(PROGRAM)
    settings = {"extraPaths": [str(Path(gradtx.__file__).parents[1])]}
    (tmp_path / "pyrightconfig.json").write_text(json.dumps(settings))
    command = [sys.executable, "-m", "pyright", "--pythonpath", sys.executable, "--outputjson"]
    printed = subprocess.run(command, cwd=tmp_path, capture_output=True, text=True).stdout
    found, lines = json.loads(printed[printed.index("{") :]), PROGRAM.splitlines()
    refused = {lines[x["range"]["start"]["line"]] for x in found["generalDiagnostics"]}
    assert refused == {line for line in lines if line.endswith("# refused")}
