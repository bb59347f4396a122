"""Times whole training steps on one table, with the contenders taking turns."""

import os
import platform
import time
from collections.abc import Mapping
from importlib.metadata import version
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx

ROUNDS = 12
SECONDS_A_TURN = 0.25


def machine() -> str:
    packages = ", ".join(f"{name} {version(name)}" for name in ("jax", "optax"))
    device = jax.devices()[0].device_kind
    return f"{device}, {os.cpu_count()} cores, Python {platform.python_version()}, {packages}"


def loss(table: jax.Array, ids: jax.Array, targets: jax.Array) -> jax.Array:
    return jnp.mean((table[ids] - targets) ** 2)


def optax_step(tx: Any) -> tuple[Any, Any]:
    """The step that an optax user writes. No gradtx code runs in it."""

    def step(table: jax.Array, state: Any, *batch: jax.Array) -> Any:
        value, grads = jax.value_and_grad(loss)(table, *batch)
        updates, state = tx.update(grads, state, table)
        return optax.apply_updates(table, updates), state, value

    return tx.init, jax.jit(step, donate_argnums=(0, 1))


def gradtx_step(tx: Any, *, sparse: bool = True) -> tuple[Any, Any]:
    return tx.init, gradtx.train_step(loss, tx, sparse=sparse)


def race(
    contenders: Mapping[str, tuple[Any, Any]], rows: int, columns: int, ids: int
) -> dict[str, np.ndarray]:
    """Milliseconds for each step. Every step gets new Zipf(1.1) ids, spread over the table."""
    rng = np.random.default_rng(0)
    places = rng.permutation(rows).astype(np.int32)
    targets = jnp.asarray(rng.normal(size=(ids, columns)), jnp.float32)
    runs = {}
    for name, (init, _) in contenders.items():
        table = jax.random.normal(jax.random.key(0), (rows, columns))
        runs[name] = table, init(table)

    def timed(name: str) -> float:
        batch = jnp.asarray(places[rng.zipf(1.1, ids) % rows]).block_until_ready()
        start = time.perf_counter()
        table, state, _ = jax.block_until_ready(contenders[name][1](*runs[name], batch, targets))
        runs[name] = table, state
        return time.perf_counter() - start

    times: dict[str, list[float]] = {name: [] for name in contenders}
    for name in [*contenders] * 3:
        timed(name)
    for _ in range(ROUNDS):
        for name in contenders:
            deadline = time.perf_counter() + SECONDS_A_TURN
            while time.perf_counter() < deadline:
                times[name].append(timed(name))
    return {name: 1e3 * np.array(seconds) for name, seconds in times.items()}


def describe(times: np.ndarray) -> str:
    low, median, high = np.percentile(times, [25, 50, 75])
    return f"{median:8.2f} ms (quartiles {low:.2f} to {high:.2f})"
