"""How far caught-up Adam ends from dense Adam on the same gradients, as a share of the movement."""

from typing import Any

import jax
import numpy as np
import optax

import gradtx

ROWS, COLUMNS, IDS, STEPS = 500, 8, 16, 400
COSINE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 40, STEPS)
DROPS = optax.piecewise_constant_schedule(0.01, {100: 0.1, 250: 0.1})
CASES: dict[str, dict[str, Any]] = {
    "constant rate": {"learning_rate": 0.01},
    "warm-up and cosine": {"learning_rate": COSINE},
    "two drops by 10": {"learning_rate": DROPS},
    "cosine, b1=0.99": {"learning_rate": COSINE, "b1": 0.99},
    "cosine, b2=0.95": {"learning_rate": COSINE, "b2": 0.95},
    "cosine, eps=0.01": {"learning_rate": COSINE, "eps": 0.01},
    "cosine, b2=0.95, eps=0.1": {"learning_rate": COSINE, "b2": 0.95, "eps": 0.1},
}


def final(tx: Any, table: np.ndarray, grads: Any) -> np.ndarray:
    def step(carry: Any, grad: Any) -> Any:
        updates, state = tx.update(grad, carry[1], carry[0])
        return (gradtx.apply_updates(carry[0], updates), state), None

    (table, state), _ = jax.lax.scan(step, (table, tx.init(table)), grads)
    return np.asarray(gradtx.flush(tx, table, state)[0])


def main() -> None:
    rng = np.random.default_rng(0)
    table = rng.normal(size=(ROWS, COLUMNS)).astype(np.float32)
    values = rng.normal(size=(STEPS, IDS, COLUMNS)).astype(np.float32)
    rows = gradtx.SparseRows(rng.zipf(1.1, (STEPS, IDS)) % ROWS, values, ROWS)
    dense = jax.vmap(gradtx.SparseRows.to_dense)(rows)
    print(f"{'':26} {'frozen':>8} {'caught up':>10}")
    for name, options in CASES.items():
        want = final(optax.adamw(**options, weight_decay=0.1), table, dense)
        frozen, caught_up = (
            np.linalg.norm(
                final(gradtx.adamw(**options, weight_decay=0.1, catch_up=up), table, rows) - want
            )
            / np.linalg.norm(want - table)
            for up in (False, True)
        )
        print(f"{name:26} {frozen:8.0%} {caught_up:10.2%}")


if __name__ == "__main__":
    main()
