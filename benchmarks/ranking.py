"""Trains a small transformer with five optimizers, each at three rates, and ranks them."""

import argparse
import time
from pathlib import Path
from typing import Any, NamedTuple

import jax
import numpy as np

import gradtx
from benchmarks import language_model as model
from benchmarks.timing import machine

HIDDEN = "*/kernels/*"
DECAYED = gradtx.min_rank(2)
OPTIMIZERS = {
    "AdamW": (0.003, lambda lr: gradtx.adamw(lr, b2=0.95, weight_decay=0.01, mask=DECAYED)),
    "Lion": (0.003, lambda lr: gradtx.lion(lr, weight_decay=0.1, mask=DECAYED)),
    "Muon": (
        0.03,
        lambda lr: gradtx.contrib.muon(
            lr, weight_decay=0.01, adam_b2=0.95, consistent_rms=0.2, matrices=HIDDEN
        ),
    ),
    "SOAP": (
        0.01,
        lambda lr: gradtx.contrib.soap(lr, weight_decay=0.01, mask=DECAYED, matrices=HIDDEN),
    ),
    "Shampoo": (
        0.01,
        lambda lr: gradtx.contrib.shampoo(lr, weight_decay=0.01, mask=DECAYED, matrices=HIDDEN),
    ),
}
"""The middle one of each optimizer's three rates, and how it is built."""


class Run(NamedTuple):
    """At each evaluation: the steps so far, the seconds that they took, and the held-out loss."""

    rate: float
    steps: list[int]
    seconds: list[float]
    losses: list[float]


@jax.jit
def held_out_loss(params: Any, batches: jax.Array) -> jax.Array:
    return jax.lax.map(lambda batch: model.loss(params, batch), batches).mean()


def train(build: Any, rate: float, steps: int, seed: int) -> Run:
    """The time leaves out compiling and evaluating."""
    schedule = gradtx.warmup_cosine_decay_schedule(0.0, rate, steps // 10, steps)
    tx = gradtx.chain(gradtx.clip_by_global_norm(1.0), build(schedule))
    step, (text, held_out) = gradtx.train_step(model.loss, tx), model.texts()
    batches, checks = model.batches(text, steps, seed), model.batches(held_out, 16, 0)
    params = model.make_params(seed)
    jax.block_until_ready(step(model.make_params(seed), tx.init(params), batches[0]))
    state, run, seconds = tx.init(params), Run(rate, [], [], []), 0.0
    for part in np.array_split(np.arange(steps), 10):
        start = time.perf_counter()
        for number in part:
            params, state, _ = step(params, state, batches[number])
        jax.block_until_ready(params)
        seconds += time.perf_counter() - start
        run.steps.append(part[-1] + 1)
        run.seconds.append(seconds)
        run.losses.append(float(held_out_loss(params, checks)))
    return run


def plot(best: dict[str, Run], picture: Path) -> None:
    from matplotlib.figure import Figure

    figure = Figure(figsize=(8, 3.4), layout="constrained")
    by_steps, by_time = figure.subplots(1, 2, sharey=True)
    for (name, run), marker in zip(best.items(), "os^Dv", strict=False):
        by_steps.plot(run.steps, run.losses, marker=marker, markersize=4, label=name)
        by_time.plot(run.seconds, run.losses, marker=marker, markersize=4)
    by_steps.set(xlabel="steps", ylabel="held-out loss, nats per byte")
    by_time.set(xlabel="seconds")
    by_steps.legend()
    figure.savefig(picture, dpi=110)


def main() -> None:
    parser = argparse.ArgumentParser("python -m benchmarks.ranking", description=__doc__)
    parser.add_argument("--steps", type=int, default=400)
    parser.add_argument("--seed", type=int, default=0)
    parser.add_argument("--plot", type=Path, metavar="FILE", help="draw the best runs")
    args = parser.parse_args()
    sizes = gradtx.tree.size(model.make_params(0)), len(model.texts()[0])
    print(f"{machine()}\n{sizes[0]:,} parameters, {sizes[1]:,} bytes of training text")
    best = {}
    for name, (middle, build) in OPTIMIZERS.items():
        runs = [train(build, middle * x, args.steps, args.seed) for x in (1 / 3, 1, 3)]
        best[name] = min(runs, key=lambda run: np.nan_to_num(run.losses[-1], nan=np.inf))
        ends = ", ".join(f"{run.losses[-1]:.3f} at {run.rate:.2g}" for run in runs)
        times = ", ".join(f"{1e3 * run.seconds[-1] / args.steps:.0f}" for run in runs)
        print(f"{name}: {ends}. Milliseconds for a step: {times}", flush=True)
    if args.plot:
        plot(best, args.plot)


if __name__ == "__main__":
    main()
