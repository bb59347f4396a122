"""Times gradtx beside each installed peer, on the same work."""

import argparse
import gc
import itertools
import os
import tempfile
import time
from pathlib import Path
from typing import Any
from unittest import mock

os.environ.setdefault("XLA_PYTHON_CLIENT_PREALLOCATE", "false")  # PyTorch shares the GPU.

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx
from benchmarks import encoder, torch_steps
from benchmarks.jax_steps import (
    MANY_TABLES,
    gpt2_gradients,
    stepping,
    training,
    update,
    update_step,
    updating,
    zipf_batches,
)
from benchmarks.timing import Contender, machine, race, report

MILLION, IDS = [10**6], 4096


def _both(tx: Any, tables: list[int], name: str = "gradtx") -> dict[str, Contender]:
    """The default step, which on the CPU has native kernels, and the XLA back end's."""
    return {name: training(tx, tables), f"{name}, XLA": training(tx, tables, fused=False)}


def _against(peer: str) -> list[tuple[str, str]]:
    return [(peer, "gradtx"), (peer, "gradtx, XLA")]


def _relative_to(peer: str) -> list[tuple[str, str]]:
    return [pair[::-1] for pair in _against(peer)]


def adam() -> None:
    contenders = {
        "optax": training(optax.adam(1e-3), MILLION),
        "SparseAdam": torch_steps.sparse_adam(MILLION),
        **_both(gradtx.adam(1e-3), MILLION),
    }
    times = race(contenders, zipf_batches(MILLION, IDS))
    report("Adam, 1M x 64, 4,096 ids", times, *_against("optax"), *_against("SparseAdam"))


def variants() -> None:
    contenders = {
        **_both(gradtx.adamw(1e-3), MILLION, "frozen"),
        **_both(gradtx.adamw(1e-3, catch_up=True), MILLION, "caught up"),
        **_both(gradtx.adamw(1e-3, state_dtype="bfloat16"), MILLION, "bfloat16 state"),
        **_both(gradtx.adamw(1e-3, state_dtype="int8"), MILLION, "int8 state"),
    }
    ratios = ("caught up", "frozen"), ("caught up, XLA", "frozen, XLA")
    report("AdamW, the same", race(contenders, zipf_batches(MILLION, IDS)), *ratios)


def rowwise() -> None:
    contenders = {
        "FBGEMM": torch_steps.fbgemm_rowwise_adagrad(MILLION[0], IDS),
        **_both(gradtx.rowwise_adagrad(0.1), MILLION),
    }
    times = race(contenders, zipf_batches(MILLION, IDS))
    report("Row-wise Adagrad, the same", times, *_against("FBGEMM"))


def rows() -> None:
    for fused, suffix in (None, ""), (False, ", XLA"):
        names = [f"{n}M rows{suffix}" for n in (10, 1)]
        steps = (training(gradtx.adam(1e-3), [n * 10**6], fused=fused) for n in (10, 1))
        times = race(dict(zip(names, steps, strict=True)), zipf_batches([10**7], IDS))
        report("Adam by rows", times, (names[0], names[1]))
        gc.collect()


def _against_sparse_adam(title: str, tables: list[int], ids: int) -> None:
    contenders = {"SparseAdam": torch_steps.sparse_adam(tables), **_both(gradtx.adam(1e-3), tables)}
    report(title, race(contenders, zipf_batches(tables, ids)), *_against("SparseAdam"))


def tables() -> None:
    _against_sparse_adam("26 tables of 100 to 1M rows under two dense layers", MANY_TABLES, IDS)


def ids() -> None:
    for count in 16_384, 65_536:
        _against_sparse_adam(f"Adam, 1M x 64, {count:,} ids", MILLION, count)


def small() -> None:
    for size in 100, 1000, 4000:
        tx = gradtx.adam(1e-3)
        contenders = {**_both(tx, [size], "sparse"), "dense": training(tx, [size], sparse=False)}
        times = race(contenders, zipf_batches([size], IDS))
        report(f"Adam, {size:,} rows, 4,096 ids", times, ("sparse", "dense"))


def gpt2() -> None:
    grads = gpt2_gradients()
    narrow = gradtx.adamw(1e-3, state_dtype="bfloat16")
    forms = {
        "optax": (optax.adamw(1e-3), False),
        "gradtx": (gradtx.adamw(1e-3), None),
        "gradtx, XLA": (gradtx.adamw(1e-3), False),
        "bfloat16 state": (narrow, None),
        "bfloat16 state, XLA": (narrow, False),
    }
    contenders = {name: updating(x[0], grads, update_step(*x)) for name, x in forms.items()}
    times = race({**contenders, "fused PyTorch": torch_steps.fused_adamw(grads)})
    title = f"AdamW update of {sum(x.size for x in grads) / 1e6:.0f}M parameters"
    report(title, times, *_relative_to("optax"), *_relative_to("fused PyTorch"))
    for name, (tx, fused) in forms.items():
        compiled = (
            update_step(tx, fused).lower(grads, jax.eval_shape(tx.init, grads), grads).compile()
        )
        print(f"  scratch, {name}: {compiled.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB")


def _compiled(step: Any, *arguments: Any) -> tuple[Any, float]:
    """With the milliseconds that it took. The cache is empty, so they include building kernels."""
    jax.clear_caches()
    gc.collect()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, GRADTX_CACHE_DIR=cache),
    ):
        start = time.perf_counter()
        return step.lower(*arguments).compile(), 1e3 * (time.perf_counter() - start)


def leaves() -> None:
    block = [(64, 192), (192,), (64, 64), (64, 256), (256,), (256, 64), *[(64,)] * 6]
    grads = [jnp.full(shape, 0.1) for shape in block * 84]
    forms = {
        "optax": (optax.adamw(1e-3), False),
        "gradtx": (gradtx.adamw(1e-3), None),
        "gradtx, XLA": (gradtx.adamw(1e-3), False),
    }
    compiling: dict[str, list[float]] = {name: [] for name in forms}
    steps: dict[str, list[float]] = {name: [] for name in forms}
    # Two compilations of one program can differ by a tenth in speed, so each one's step is timed.
    for _ in range(5):
        contenders = {}
        for name, (tx, fused) in forms.items():
            state = jax.eval_shape(tx.init, grads)
            step, taken = _compiled(update_step(tx, fused), grads, state, grads)
            compiling[name].append(taken)
            contenders[name] = updating(tx, grads, step)
        for name, each in race(contenders, rounds=4).items():
            steps[name].extend(each)
    report("Trace and compile AdamW, 1,008 leaves", compiling, *_relative_to("optax"))
    report("Its step", steps, *_relative_to("optax"))


def first_steps() -> None:
    def lookups(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        return sum(jnp.sum(table[ids[n]] ** 2) for n, table in enumerate(tables))

    def first_step(model: Any, *, catch_up: bool, fused: bool | None) -> float:
        (loss, params, ids), tx = model, gradtx.adamw(1e-3, catch_up=catch_up)
        step = gradtx.train_step(loss, tx, sparse=True, fused=fused)
        return _compiled(step, params, jax.eval_shape(tx.init, params), ids)[1]

    models = {
        "a three-layer MiniLM": (encoder.loss, encoder.make_params(3), encoder.batches()()),
        "100 tables": (lookups, [jnp.ones((10_000, 16))] * 100, jnp.zeros((100, 64), int)),
    }
    for title, model in models.items():
        times: dict[str, list[float]] = {}
        for _, (fused, suffix) in itertools.product(range(3), [(None, ""), (False, ", XLA")]):
            for name in "frozen", "caught up":
                taken = first_step(model, catch_up=name != "frozen", fused=fused)
                times.setdefault(name + suffix, []).append(taken)
        ratios = ("caught up", "frozen"), ("caught up, XLA", "frozen, XLA")
        report(f"Trace and compile an AdamW step of {title}", times, *ratios)


def eager() -> None:
    grads = [jnp.full(shape, 0.1) for shape in [(64, 64), (64,)] * 10]
    forms = {"optax": (optax, False), "gradtx": (gradtx, None), "gradtx, XLA": (gradtx, False)}
    contenders = {}
    for name, (library, fused) in forms.items():
        tx = library.chain(library.clip_by_global_norm(1.0), library.adamw(1e-3))
        contenders[name] = updating(tx, grads, update(tx, fused))
    report("Un-jitted clip and AdamW, 20 leaves", race(contenders), *_relative_to("optax"))


def muon() -> None:
    def contender(library: Any, **options: Any) -> Contender:
        tx = library.contrib.muon(0.02, muon_weight_dimension_numbers=encoder.matrices(library))
        return stepping(encoder.loss, tx, encoder.make_params(3), **options)

    contenders = {
        "optax": contender(optax),
        "gradtx": contender(gradtx, sparse="words"),
        "gradtx, XLA": contender(gradtx, sparse="words", fused=False),
    }
    times = race(contenders, encoder.batches())
    report("Muon on a three-layer MiniLM, 8 x 32 tokens", times, *_relative_to("optax"))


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
    sparse = adam, variants, rowwise, rows, tables, ids, small, sizes
    cases = {x.__name__: x for x in (*sparse, gpt2, leaves, first_steps, eager, muon)}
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
