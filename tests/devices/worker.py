"""One of two processes that train a row-sharded table together, and then save it."""

import sys

import jax
import numpy as np
import orbax.checkpoint as ocp

import gradtx as g
from benchmarks.modes import Mode, loss

TX = g.chain(g.clip_by_global_norm(1.0), g.adamw(0.1))
ROWS, IDS = 2048, 256


def placed(tree, shardings):
    def place(x, sharding):
        return jax.make_array_from_callback(x.shape, sharding, lambda index: x[index])

    return jax.tree.map(place, tree, shardings)


def start(mode):
    rng = np.random.default_rng(0)
    params = {"table": rng.normal(size=(ROWS, 8)), "head": rng.normal(size=8)}
    return g.TrainState.create(params=placed(jax.tree.map(np.float32, params), mode.params), tx=TX)


def train(mode, state, steps):
    for n in steps:
        # Most ids are the first device's, so they take several rounds.
        ids = np.random.default_rng(n).zipf(1.1, IDS) % (ROWS // 4 + 50 * n)
        batch = np.int32(ids), np.ones(IDS, np.float32)
        state, _ = state.minimize(loss, *placed(batch, (mode.batch, mode.batch)))
    return state


if __name__ == "__main__":
    address, rank, folder = sys.argv[1:]
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", 2)
    jax.distributed.initialize(address, 2, int(rank), coordinator_bind_address=address)
    mode = Mode("rows", 4)
    with ocp.StandardCheckpointer() as checkpointer:
        checkpointer.save(folder, train(mode, start(mode), range(2)))
