"""What each device sends and holds in a step, as devices are added and the batch grows with them.

The bytes are read from programs compiled for the CPU, which are never run. The rounds are counted.
"""

import argparse
from collections.abc import Iterator
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax.sharding import AxisType

import gradtx
from benchmarks.modes import Mode, bytes_sent
from gradtx.sparse.exchange import Owners, exchange

COLUMNS, IDS = 64, 4096
ADAMW = gradtx.adamw(1e-3, catch_up=True)
CLIPPED = gradtx.chain(gradtx.clip_by_global_norm(1.0), ADAMW)
CASES = {
    "Split by rows, row-wise Adagrad": ("rows", gradtx.rowwise_adagrad(0.1), True),
    "Split by rows, AdamW": ("rows", ADAMW, True),
    "Split by rows, AdamW with a global clip": ("rows", CLIPPED, True),
    "Split by rows, dense AdamW": ("rows", gradtx.adamw(1e-3), False),
    "Split by columns, AdamW": ("columns", ADAMW, True),
    "Replicated, AdamW": ("replicated", ADAMW, True),
    "Replicated, dense AdamW": ("replicated", gradtx.adamw(1e-3), False),
    "ZeRO-1, AdamW": ("zero", ADAMW, True),
}


def megabytes(count: float) -> str:
    return f"{count / 1e6:,.{int(count < 1e8)}f}"


def compiled(case: str, devices: int, rows: int, kind: AxisType = AxisType.Auto) -> Any:
    name, tx, sparse = CASES[case]
    return Mode(name, devices, kind).compiled(tx, rows, COLUMNS, IDS * devices, sparse)


def rounds(ids: np.ndarray, devices: int, rows: int) -> int:
    owners = Owners((mode := Mode("rows", devices)).mesh.abstract_mesh, ("data",), 0)

    def count(ids: jax.Array) -> jax.Array:
        start = jnp.zeros(devices, jnp.int32)
        return exchange(owners, (rows,), lambda _, n, __: (n + 1, None), ids, tables=start).tables

    return int(jax.jit(count)(jax.device_put(np.int32(ids), mode.batch))[0])


def id_cases(count: int, rows: int) -> Iterator[tuple[str, np.ndarray]]:
    rng = np.random.default_rng(0)
    yield "Uniform", rng.integers(0, rows, count)
    ranks = rng.zipf(1.1, count) % rows
    yield "Zipf(1.1), hashed", ranks * 2_654_435_761 % rows
    yield "Zipf(1.1), rows sorted by frequency", ranks
    yield "All distinct, on one device", np.arange(count)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--devices", type=int, nargs="+", default=[8, 32, 64])
    parser.add_argument("--rows", type=int, default=10**8)
    args = parser.parse_args()
    jax.config.update("jax_platforms", "cpu")
    jax.config.update("jax_num_cpu_devices", max(args.devices))
    print("| MB sent |", " | ".join(map(str, args.devices)), "| Arguments | Scratch |")
    for case in (x for x in CASES if "columns" not in x or max(args.devices) <= COLUMNS):
        steps = [compiled(case, devices, args.rows) for devices in args.devices]
        memory = steps[-1].memory_analysis()
        sizes = *map(bytes_sent, steps), memory.argument_size_in_bytes, memory.temp_size_in_bytes
        print(f"| {case} |", " | ".join(map(megabytes, sizes)), "|", flush=True)
    print("\n| Rounds |", " | ".join(map(str, args.devices)), "|")
    for cases in zip(*(id_cases(IDS * x, args.rows) for x in args.devices), strict=True):
        counts = (rounds(ids, len(ids) // IDS, args.rows) for _, ids in cases)
        print(f"| {cases[0][0]} |", " | ".join(map(str, counts)), "|", flush=True)


if __name__ == "__main__":
    main()
