"""Times gradtx beside each installed peer, on the same work."""

import argparse
import gc
import os
import time
from pathlib import Path

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import floors, torch_steps
from benchmarks.jax_steps import training, update_step, updating, zipf_batches
from benchmarks.timing import machine, race, report

MILLION, IDS = [10**6], 4096


def adam() -> None:
    contenders = {
        "optax": training(optax.adam(1e-3), MILLION),
        "SparseAdam": torch_steps.sparse_adam(MILLION),
        "gradtx": training(gradtx.adam(1e-3), MILLION),
        "gradtx adamw": training(gradtx.adamw(1e-3), MILLION),
        "gradtx adamw, caught up": training(gradtx.adamw(1e-3, catch_up=True), MILLION),
        "gradtx, bfloat16 state": training(gradtx.adam(1e-3, state_dtype="bfloat16"), MILLION),
        "gradtx, int8 state": training(gradtx.adam(1e-3, state_dtype="int8"), MILLION),
        "floor: unsummed Adam": floors.unsummed_adam(*MILLION),
        "floor: gradient alone": floors.gradient_alone(*MILLION),
    }
    ratios = (
        ("optax", "gradtx"),
        ("SparseAdam", "gradtx"),
        ("gradtx adamw, caught up", "gradtx adamw"),
        ("SparseAdam", "floor: unsummed Adam"),
    )
    report("Adam, 1M x 64, 4,096 ids", race(contenders, zipf_batches(MILLION, IDS)), *ratios)


def rowwise() -> None:
    contenders = {
        "FBGEMM": torch_steps.fbgemm_rowwise_adagrad(MILLION[0], IDS),
        "gradtx": training(gradtx.rowwise_adagrad(0.1), MILLION),
        "floor: gradient alone": floors.gradient_alone(*MILLION),
    }
    report(
        "Row-wise Adagrad, the same",
        race(contenders, zipf_batches(MILLION, IDS)),
        ("FBGEMM", "gradtx"),
        ("FBGEMM", "floor: gradient alone"),
    )


def rows() -> None:
    contenders = {f"{n}M rows": training(gradtx.adam(1e-3), [n * 10**6]) for n in (1, 10)}
    report("Adam by rows", race(contenders, zipf_batches([10**7], IDS)), ("10M rows", "1M rows"))


def _against_sparse_adam(title: str, tables: list[int], ids: int) -> None:
    contenders = {
        "SparseAdam": torch_steps.sparse_adam(tables),
        "gradtx": training(gradtx.adam(1e-3), tables),
    }
    report(title, race(contenders, zipf_batches(tables, ids)), ("SparseAdam", "gradtx"))


def tables() -> None:
    sizes = [round(x) for x in np.geomspace(100, 10**6, 26)]
    _against_sparse_adam("26 tables of 100 to 1M rows under two dense layers", sizes, IDS)


def ids() -> None:
    for count in 4096, 16_384, 65_536:
        _against_sparse_adam(f"Adam, 1M x 64, {count:,} ids", MILLION, count)


def small() -> None:
    for size in 100, 1000, 4000:
        forms = {"sparse": True, "dense": False}
        contenders = {k: training(gradtx.adam(1e-3), [size], sparse=x) for k, x in forms.items()}
        times = race(contenders, zipf_batches([size], IDS))
        report(f"Adam, {size:,} rows, 4,096 ids", times, ("sparse", "dense"))


def gpt2() -> None:
    block = [(768, 2304), (2304,), (768, 768), (768, 3072), (3072,), (3072, 768), *[(768,)] * 6]
    shapes = [(50257, 768), (1024, 768), (768,), (768,), *block * 6]
    grads = [jax.random.normal(jax.random.key(0), shape) for shape in shapes]
    txs = {
        "optax": optax.adamw(1e-3),
        "gradtx": gradtx.adamw(1e-3),
        "gradtx, bfloat16 state": gradtx.adamw(1e-3, state_dtype="bfloat16"),
    }
    contenders = {name: updating(tx, grads) for name, tx in txs.items()}
    times = race({**contenders, "fused PyTorch": torch_steps.fused_adamw(grads)})
    ratios = ("gradtx", "optax"), ("gradtx", "fused PyTorch"), ("gradtx, bfloat16 state", "optax")
    report(f"AdamW update of {sum(x.size for x in grads) / 1e6:.0f}M parameters", times, *ratios)
    for name, tx in txs.items():
        compiled = update_step(tx).lower(grads, jax.eval_shape(tx.init, grads), grads).compile()
        print(f"  scratch, {name}: {compiled.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB")


def leaves() -> None:
    block = [(64, 192), (192,), (64, 64), (64, 256), (256,), (256, 64), *[(64,)] * 6]
    grads = [jnp.full(shape, 0.1) for shape in block * 84]
    txs = {"optax": optax.adamw(1e-3), "gradtx": gradtx.adamw(1e-3)}
    compiling: dict[str, list[float]] = {name: [] for name in txs}
    stepping: dict[str, list[float]] = {name: [] for name in txs}
    # Two compilations of one program can differ by a tenth in speed, so each one's step is timed.
    for _ in range(7):
        contenders = {}
        for name, tx in txs.items():
            state = jax.eval_shape(tx.init, grads)
            jax.clear_caches()
            gc.collect()
            start = time.perf_counter()
            step = update_step(tx).lower(grads, state, grads).compile()
            compiling[name].append(1e3 * (time.perf_counter() - start))
            contenders[name] = updating(tx, grads, step)
        for name, each in race(contenders, rounds=4).items():
            stepping[name].extend(each)
    report("Trace and compile AdamW, 1,008 leaves", compiling, ("gradtx", "optax"))
    report("Its step", stepping, ("gradtx", "optax"))


def sizes(picture: Path | None = None) -> None:
    counts, medians = [1000, 4000, 16_000, 64_000, 250_000, 10**6], {}
    for count in counts:
        contenders = {
            "optax AdamW": training(optax.adamw(1e-3), [count]),
            "PyTorch SparseAdam": torch_steps.sparse_adam([count]),
            "gradtx AdamW, caught up": training(gradtx.adamw(1e-3, catch_up=True), [count]),
            "gradtx AdamW": training(gradtx.adamw(1e-3), [count]),
        }
        report(f"{count:,} rows, 4,096 ids", times := race(contenders, zipf_batches([count], IDS)))
        for name, each in times.items():
            medians.setdefault(name, []).append(np.median(each))
    if picture:
        from matplotlib.figure import Figure

        figure = Figure(figsize=(6, 3.6), layout="constrained")
        axes = figure.subplots()
        for (name, each), marker in zip(medians.items(), "s^Do", strict=False):
            axes.loglog(counts, each, marker=marker, label=name)
        axes.set(xlabel="rows of 64 columns", ylabel="milliseconds", title="A step of 4,096 ids")
        axes.legend()
        figure.savefig(picture, dpi=110)


def main() -> None:
    cases = {x.__name__: x for x in (adam, rowwise, rows, tables, ids, small, gpt2, leaves, sizes)}
    parser = argparse.ArgumentParser("python -m benchmarks", description=__doc__)
    parser.add_argument("cases", nargs="*", metavar="CASE", help=f"of {list(cases)}; default: all")
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the case 'sizes'")
    args = parser.parse_args()
    if unknown := set(args.cases) - set(cases):
        parser.error(f"no case is called {min(unknown)}")
    print(machine())
    for name in args.cases or cases:
        sizes(args.plot) if name == "sizes" else cases[name]()
        gc.collect()


if __name__ == "__main__":
    main()
