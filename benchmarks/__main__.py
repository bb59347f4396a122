"""Times gradtx beside each installed peer, on the same work."""

import argparse
import functools
import gc
import itertools
import os
import tempfile
import time
from collections.abc import Callable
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
from benchmarks.bags import bags, bags_adamw, single_ids
from benchmarks.jax_steps import (
    MANY_TABLES,
    gpt2_gradients,
    minimizing,
    stepping,
    training,
    update,
    update_step,
    updating,
    zipf_batches,
)
from benchmarks.timing import Contender, machine, race, report
from gradtx.train_state.step import step_for
from gradtx.training.step import Options

MILLION, IDS = [10**6], 4096
ADAMW = gradtx.adamw(1e-3)


def _both(
    tx: Any, tables: list[int], name: str = "gradtx", how: Any = None
) -> dict[str, Contender]:
    """The default step, which on the CPU has native kernels, and the XLA back end's."""
    return {name: training(tx, tables, how), f"{name}, XLA": training(tx, tables, how, fused=False)}


def _against(peer: str) -> list[tuple[str, str]]:
    return [(peer, "gradtx"), (peer, "gradtx, XLA")]


def _relative_to(peer: str) -> list[tuple[str, str]]:
    return [pair[::-1] for pair in _against(peer)]


def _against_sparse_adam(title: str, tables: list[int], ids: int, **others: Contender) -> None:
    contenders = {
        **others,
        "SparseAdam": torch_steps.sparse_adam(tables),
        **_both(ADAMW, tables),
        **_both(gradtx.lazy(ADAMW), tables, "lazy", stepping),
    }
    ratios = ("SparseAdam", "lazy"), ("gradtx", "lazy"), ("gradtx, XLA", "lazy, XLA")
    times = race(contenders, zipf_batches(tables, ids))
    report(title, times, *_against("optax"), *_against("SparseAdam"), *ratios)


def adam() -> None:
    dense = training(optax.adamw(1e-3), MILLION)
    _against_sparse_adam("AdamW, 1M x 64, 4,096 ids", MILLION, IDS, optax=dense)


def variants() -> None:
    contenders: dict[str, Contender] = {}
    for dtype in "float32", "bfloat16", "int8":
        contenders |= _both(gradtx.adamw(1e-3, state_dtype=dtype), MILLION, f"{dtype} state")
    report("AdamW, the same", race(contenders, zipf_batches(MILLION, IDS)))


def rowwise() -> None:
    contenders = {
        "FBGEMM": torch_steps.fbgemm_rowwise_adagrad(MILLION, IDS),
        **_both(gradtx.rowwise_adagrad(0.1), MILLION),
    }
    times = race(contenders, zipf_batches(MILLION, IDS))
    report("Row-wise Adagrad, the same", times, *_against("FBGEMM"))


def rows() -> None:
    for fused, suffix in (None, ""), (False, ", XLA"):
        names = [f"{n}M rows{suffix}" for n in (10, 1)]
        steps = (training(ADAMW, [n * 10**6], fused=fused) for n in (10, 1))
        times = race(dict(zip(names, steps, strict=True)), zipf_batches([10**7], IDS))
        report("AdamW by rows", times, (names[0], names[1]))
        gc.collect()


def tables() -> None:
    _against_sparse_adam("26 tables of 100 to 1M rows under two dense layers", MANY_TABLES, IDS)


def ids() -> None:
    for count in 16_384, 65_536:
        _against_sparse_adam(f"AdamW, 1M x 64, {count:,} ids", MILLION, count)


def small() -> None:
    for size in 1000, 4000, 16_000:
        contenders = {
            **_both(ADAMW, [size], "sparse"),
            "dense": training(ADAMW, [size], sparse=False),
        }
        times = race(contenders, zipf_batches([size], IDS))
        report(f"AdamW, {size:,} rows, 4,096 ids", times, ("sparse", "dense"))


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


def narrow_weights() -> None:
    """Steps on bfloat16 weights, beside the same arithmetic rounded to the nearest value."""
    grads = [x.astype(jnp.bfloat16) for x in gpt2_gradients()]
    for tx in ADAMW, gradtx.sgd(1e-3):

        def nearest(params: Any, state: Any, grads: Any, tx: Any = tx) -> Any:
            wide = jax.tree.map(lambda x: x.astype(jnp.float32), params)
            updates, state = tx.update(grads, state, wide)
            return optax.apply_updates(params, updates), state

        steps = {
            "nearest, XLA": jax.jit(nearest, donate_argnums=(0, 1)),
            "gradtx": update_step(tx, None),
            "gradtx, XLA": update_step(tx, False),
        }
        times = race({name: updating(tx, grads, step) for name, step in steps.items()})
        ratios = ((name, "nearest, XLA") for name in list(steps)[1:])
        report(f"{type(tx).__name__} on 82M bfloat16 parameters", times, *ratios)


def _from_empty_caches(run: Callable[[], Any]) -> tuple[Any, float]:
    """The result, and the milliseconds that it took. They include building the kernels."""
    jax.clear_caches()
    gc.collect()
    with (
        tempfile.TemporaryDirectory() as cache,
        mock.patch.dict(os.environ, GRADTX_CACHE_DIR=cache),
    ):
        start = time.perf_counter()
        return run(), 1e3 * (time.perf_counter() - start)


def _compiled(step: Any, *arguments: Any) -> tuple[Any, float]:
    return _from_empty_caches(lambda: step.lower(*arguments).compile())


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


def in_flax() -> None:
    """Compiling the step of Flax's ``TrainState``, which calls ``update`` and adds the result."""
    from flax.training.train_state import TrainState

    trees = {
        "the GPT-2 tree": jax.eval_shape(gpt2_gradients),
        "a three-layer MiniLM": jax.eval_shape(lambda: encoder.make_params(3)),
        "a three-layer MLP": [jnp.ones(x) for x in ((784, 256), 256, (256, 64), 64, (64, 10), 10)],
    }
    for (title, tree), is_clipped in itertools.product(trees.items(), (False, True)):
        times: dict[str, list[float]] = {"optax": [], "gradtx": []}
        for _, library in itertools.product(range(5), (optax, gradtx)):
            tx, grads = library.adamw(1e-3), {"params": tree}
            tx = library.chain(library.clip_by_global_norm(1.0), tx) if is_clipped else tx
            create = functools.partial(TrainState.create, apply_fn=None, tx=tx)
            step = jax.jit(
                lambda state, grads: state.apply_gradients(grads=grads), donate_argnums=0
            )
            state = jax.eval_shape(create, params=grads)
            times[library.__name__].append(_compiled(step, state, grads)[1])
        report(f"Compile {'a clip and ' * is_clipped}AdamW for {title}", times, ("gradtx", "optax"))


def first_steps() -> None:
    def lookups(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        return sum(jnp.sum(table[ids[n]] ** 2) for n, table in enumerate(tables))

    def first_step(model: Any, name: str, fused: bool | None) -> float:
        loss, params, ids = model
        how, tx = (stepping, gradtx.lazy(ADAMW)) if name == "lazy" else (minimizing, ADAMW)
        params = jax.tree.map(jnp.copy, params)
        step = how(functools.partial(loss), tx, params, sparse=True, fused=fused)
        return _from_empty_caches(step(ids))[1]

    models = {
        "a three-layer MiniLM": (encoder.loss, encoder.make_params(3), encoder.batches()()),
        "100 tables": (lookups, [jnp.ones((10_000, 16))] * 100, jnp.zeros((100, 64), int)),
    }
    for title, model in models.items():
        times: dict[str, list[float]] = {}
        for _, (fused, suffix) in itertools.product(range(3), [(None, ""), (False, ", XLA")]):
            for name in "lazy", "TrainState":
                times.setdefault(name + suffix, []).append(first_step(model, name, fused))
        ratios = ("TrainState", "lazy"), ("TrainState, XLA", "lazy, XLA")
        report(f"The first AdamW step of {title}", times, *ratios)


def no_tables() -> None:
    """``TrainState`` against ``train_step`` on a transformer whose input is already embedded."""
    params = {"layers": encoder.make_params(3)["layers"]}
    x = np.random.default_rng(0).normal(size=(encoder.BATCH, encoder.LENGTH, encoder.WIDTH))
    x, forms = x.astype(np.float32), {"TrainState": minimizing, "train_step": stepping}
    ratio, compiling = ("TrainState", "train_step"), {name: [] for name in forms}
    steps: dict[str, list[float]] = {name: [] for name in forms}
    for _ in range(5):
        contenders = {}
        for name, how in forms.items():
            loss = functools.partial(encoder.loss_of_embedded)  # A new function compiles anew.
            contenders[name] = how(loss, ADAMW, jax.tree.map(jnp.copy, params))
            compiling[name].append(_from_empty_caches(contenders[name](x))[1])
        for name, each in race(contenders, lambda: x, rounds=8).items():
            steps[name].extend(each)
    report("The first AdamW step of a three-layer MiniLM with no tables", compiling, ratio)
    report("Later steps", steps, ratio)
    state = gradtx.TrainState.create(params=params, tx=ADAMW)
    arguments = state._stored, state.step, (step := _step_of(state)).batch((x,), {}), None
    programs = [
        step._jit(False, True).default.lower(*arguments),
        gradtx.train_step(encoder.loss_of_embedded, ADAMW).lower(params, ADAMW.init(params), x),
    ]
    ours, theirs = (_bytes_held(each.compile()) for each in programs)
    print(f"  memory: {ours / 1e6:.2f} MB / {theirs / 1e6:.2f} MB = {ours / theirs:.4f}")


def _step_of(state: gradtx.TrainState) -> Any:
    """The step that ``minimize`` runs, whose compiled program the public class does not show."""
    return step_for(state._plan, encoder.loss_of_embedded, Options(), ())


def _bytes_held(compiled: Any) -> int:
    memory = compiled.memory_analysis()
    results = memory.output_size_in_bytes - memory.alias_size_in_bytes
    return memory.argument_size_in_bytes + memory.temp_size_in_bytes + results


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
        how = minimizing if library is gradtx else stepping
        return how(encoder.loss, tx, encoder.make_params(3), **options)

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
            "gradtx AdamW": training(ADAMW, [count]),
            "gradtx lazy AdamW": training(gradtx.lazy(ADAMW), [count], stepping),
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
    sparse = adam, variants, rowwise, bags, bags_adamw, single_ids, rows, tables, ids, small, sizes
    dense = gpt2, narrow_weights, leaves, in_flax, first_steps, no_tables, eager, muon
    cases = {x.__name__: x for x in (*sparse, *dense)}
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
