"""A training run to checkpoint halfway. Run as a script, this file resumes the checkpoints."""

import json
import sys
from pathlib import Path

import jax
import jax.numpy as jnp
import numpy as np
import orbax.checkpoint as ocp
from flax import serialization

import gradtx as g

TX = g.dynamic_loss_scale(
    g.partition(
        {
            "table": g.MultiSteps(
                g.adamw(g.linear_schedule(0.1, 0.01, 9), catch_up=True, state_dtype="int8"),
                2,
                max_rows={"table": 3},
            ),
            "head": g.master_weights(
                g.chain(g.add_noise(0.1, 1), g.sgd(0.1, 0.9, state_dtype="bfloat16"))
            ),
        },
        {"table": "table", "head": "*"},
    )
)


def start():
    table = np.random.default_rng(0).normal(size=(9, 8))
    params = {"table": jnp.asarray(table, jnp.float32), "head": jnp.ones(8, jnp.bfloat16)}
    return {"params": params, "state": TX.init(params)}


def loss(params, ids):
    return jnp.mean((params["table"][ids] @ params["head"].astype(jnp.float32)) ** 2)


def train(step, run, steps):
    params, state = jax.tree.map(jnp.array, (run["params"], run["state"]))
    for n in steps:
        params, state, _ = step(params, state, np.random.default_rng(n).integers(0, 9, 3))
    return {"params": params, "state": state}


if __name__ == "__main__":
    folder = Path(sys.argv[1])
    jax.config.update("jax_disable_most_optimizations", True)
    step = g.train_step(
        loss, g.from_config(json.loads((folder / "tx.json").read_text())), sparse=True
    )
    with ocp.StandardCheckpointer() as checkpointer:
        runs = {"orbax": checkpointer.restore(folder / "orbax", start())}
    runs["flax"] = serialization.from_bytes(start(), (folder / "flax").read_bytes())
    for name, run in runs.items():
        run = jax.tree.map(np.asarray, run)
        (folder / f"{name}.end").write_bytes(serialization.to_bytes(train(step, run, range(3, 8))))
