"""How far sparse training ends from optax's dense run, as a share of that run's movement."""

import warnings
from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
import optax

import gradtx

ROWS, COLUMNS, IDS, STEPS = 600, 8, 32, 600
COSINE = optax.warmup_cosine_decay_schedule(0.0, 0.01, 60, STEPS)
DROPS = optax.piecewise_constant_schedule(0.5, {200: 0.1, 400: 0.1})
RESTARTS = optax.join_schedules(
    [optax.cosine_decay_schedule(0.05, 100)] * 6, range(100, STEPS, 100)
)

CASES: dict[str, Callable[..., Any]] = {
    "Momentum SGD": lambda m, **up: m.sgd(0.5, 0.9, **up),
    "Momentum 0.99, warm restarts": lambda m, **up: m.sgd(RESTARTS, 0.99, **up),
    "Weight decay into momentum, two drops": lambda m, **up: m.chain(
        m.add_decayed_weights(1e-3, **up), m.sgd(DROPS, 0.9, **up)
    ),
    "RMSProp with momentum": lambda m, **up: m.rmsprop(1e-3, momentum=0.9, **up),
    "Adam": lambda m, **up: m.adam(0.01, **up),
    "AdamW, cosine": lambda m, **up: m.adamw(COSINE, weight_decay=0.1, **up),
    "AdamW, cosine, eps=1e-4": lambda m, **up: m.adamw(COSINE, eps=1e-4, weight_decay=0.1, **up),
    "Adam, b1=b2=0.95, eps=1e-4": lambda m, **up: m.adam(0.01, 0.95, 0.95, 1e-4, **up),
    "AMSGrad": lambda m, **up: m.amsgrad(COSINE, **up),
    "Adamax": lambda m, **up: m.adamax(COSINE, **up),
    "AdaBelief": lambda m, **up: m.adabelief(COSINE, **up),
    "Adadelta": lambda m, **up: m.adadelta(1.0, **up),
    "Lion": lambda m, **up: m.lion(1e-4, weight_decay=0.1, **up),
}
AVERAGED: dict[str, Callable[..., Any]] = {
    "params_ema(0.99) after AdamW": lambda tx: tx,
    "The same, with AdamW inside partition": lambda tx: gradtx.partition({"all": tx}, "all"),
}


def problem() -> tuple[Any, Any]:
    """Two tables and a dense head, and batches of Zipf ids with labels that can be learned."""
    rng = np.random.default_rng(0)
    truth, start = rng.normal(size=(2, 2, ROWS, COLUMNS)).astype(np.float32)
    users, items = rng.zipf(1.1, (2, STEPS, IDS)) % ROWS
    labels = np.sum(truth[0][users] * truth[1][items], -1) > 0
    params = {
        "users": 0.3 * start[0],
        "items": 0.3 * start[1],
        "head": np.ones(COLUMNS, np.float32),
    }
    return params, [users.astype(np.int32), items.astype(np.int32), labels.astype(np.float32)]


def loss(params: Any, batch: Any) -> jax.Array:
    users, items, labels = batch
    logits = (params["users"][users] * params["items"][items]) @ params["head"]
    return jnp.mean(jax.nn.softplus(logits) - labels * logits)


def run(step: Any, tx: Any, params: Any, batches: Any, state: Any = None) -> tuple[Any, Any]:
    start = params, state or tx.init(params)
    return jax.lax.scan(lambda carry, x: (step(*carry, x)[:2], None), start, batches)[0]


def trained(tx: Any, params: Any, batches: Any, **options: Any) -> Any:
    """``options`` are those of ``train_step``."""
    return gradtx.flush(tx, *run(gradtx.train_step(loss, tx, **options), tx, params, batches))[0]


def trained_on_stale_rows(tx: Any, params: Any, batches: Any) -> Any:
    """With a step that forgets ``up_to_date``."""

    def step(params: Any, state: Any, batch: Any) -> Any:
        return gradtx.apply_gradients(tx, params, gradtx.grad(loss)(params, batch), state)

    return gradtx.flush(tx, *run(step, tx, params, batches))[0]


def average(wrap: Any, params: Any, batches: Any, *, sparse: bool) -> Any:
    adamw = gradtx.adamw(0.01, weight_decay=0.1, catch_up=sparse)
    tx = gradtx.chain(wrap(adamw), gradtx.params_ema(0.99, catch_up=sparse))
    params, state = run(gradtx.train_step(loss, tx, sparse=sparse), tx, params, batches)
    return gradtx.averaged_params(tx, state, params)


def with_a_new_eps(params: Any, batches: Any, *, sparse: bool) -> Any:
    """Half way, with no flush."""
    state = None
    for eps, part in (1e-8, slice(STEPS // 2)), (1e-4, slice(STEPS // 2, None)):
        tx = gradtx.adam(0.01, eps=eps, catch_up=sparse)
        step = gradtx.train_step(loss, tx, sparse=sparse)
        params, state = run(step, tx, params, [x[part] for x in batches], state)
    return gradtx.flush(tx, params, state)[0]


def distance(got: Any, want: Any, start: Any) -> float:
    """Over the two tables."""
    got, want, start = (np.stack([x["users"], x["items"]]) for x in (got, want, start))
    return float(np.linalg.norm(got - want) / np.linalg.norm(want - start))


def main() -> None:
    warnings.simplefilter("ignore")  # Some cases measure what a warning is about.
    start, batches = problem()
    print(f"{'':40} {'frozen':>8} {'stale':>8} {'caught up':>10}")
    for name, build in CASES.items():
        want = trained(build(optax), start, batches)
        frozen, caught_up = (
            distance(trained(build(gradtx, catch_up=x), start, batches, sparse=True), want, start)
            for x in (False, True)
        )
        stale = trained_on_stale_rows(build(gradtx, catch_up=True), start, batches)
        print(f"{name:40} {frozen:8.0%} {distance(stale, want, start):8.0%} {caught_up:10.4%}")
    for name, wrap in AVERAGED.items():
        want, got = (average(wrap, start, batches, sparse=x) for x in (False, True))
        print(f"{name:58} {distance(got, want, start):10.4%}")
    want, got = (with_a_new_eps(start, batches, sparse=x) for x in (False, True))
    print(f"{'Adam, eps from 1e-8 to 1e-4 with no flush':58} {distance(got, want, start):10.4%}")


if __name__ == "__main__":
    main()
