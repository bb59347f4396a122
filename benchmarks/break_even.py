"""From what size of table a sparse step beats a dense one, for 4,096 ids and 64 columns."""

import numpy as np
import optax

import gradtx
from benchmarks.timing import gradtx_step, machine, optax_step, race


def main() -> None:
    print(machine())
    contenders = {
        "optax": optax_step(optax.adamw(1e-3)),
        "frozen": gradtx_step(gradtx.adamw(1e-3)),
        "caught up": gradtx_step(gradtx.adamw(1e-3, catch_up=True)),
    }
    print(f"{'rows':>10}", *(f"{name:>10}" for name in contenders), " median ms of an AdamW step")
    for rows in 1000, 4000, 8000, 16_000, 32_000, 64_000, 250_000:
        times = race(contenders, rows, 64, 4096)
        print(f"{rows:>10,}", *(f"{np.median(each):>10.2f}" for each in times.values()))


if __name__ == "__main__":
    main()
