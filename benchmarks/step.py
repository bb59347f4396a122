"""A whole step (lookup, gradient, update) on a 1M x 64 table with 4,096 ids, beside optax."""

import jax
import numpy as np
import optax

import gradtx
from benchmarks.timing import describe, gradtx_step, loss, machine, optax_step, race

ROWS, COLUMNS, IDS = 1_000_000, 64, 4096


def scratch_megabytes(tx: gradtx.GradientTransformation, rows: int) -> float:
    table = jax.ShapeDtypeStruct((rows, COLUMNS), np.float32)
    batch = jax.ShapeDtypeStruct((IDS,), np.int32), jax.ShapeDtypeStruct((IDS, COLUMNS), np.float32)
    step = gradtx.train_step(loss, tx, sparse=True)
    compiled = step.lower(table, jax.eval_shape(tx.init, table), *batch).compile()
    return compiled.memory_analysis().temp_size_in_bytes / 1e6


def main() -> None:
    print(machine())
    contenders = {
        "optax adam": optax_step(optax.adam(1e-3)),
        "gradtx adam, dense": gradtx_step(gradtx.adam(1e-3), sparse=False),
        "gradtx adam": gradtx_step(gradtx.adam(1e-3)),
        "gradtx adamw": gradtx_step(gradtx.adamw(1e-3)),
        "gradtx adamw, caught up": gradtx_step(gradtx.adamw(1e-3, catch_up=True)),
        "gradtx rowwise_adagrad": gradtx_step(gradtx.rowwise_adagrad(0.1)),
    }
    times = race(contenders, ROWS, COLUMNS, IDS)
    for name, each in times.items():
        print(f"{name:26}{describe(each)}")
    for slow, fast in ("optax adam", "gradtx adam"), ("gradtx adamw, caught up", "gradtx adamw"):
        print(f"{slow} / {fast}: {np.median(times[slow]) / np.median(times[fast]):.2f}")
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), gradtx.adamw(1e-3), gradtx.ema(0.9))
    print(f"scratch for 50M rows through {tx}: {scratch_megabytes(tx, 50_000_000):.1f} MB")


if __name__ == "__main__":
    main()
