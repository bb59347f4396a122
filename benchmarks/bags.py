"""Many tables of pooled bags beside FBGEMM, with a squared loss on the pooled rows."""

from collections.abc import Callable
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

import gradtx
from benchmarks import torch_steps
from benchmarks.jax_steps import make_params, minimizing, zipf_batches
from benchmarks.timing import Contender, race, report

TABLES = [200_000] * 26
ROWWISE = gradtx.rowwise_adagrad(0.1)


def _loss(pool: Callable[[jax.Array, jax.Array], jax.Array]) -> Callable[..., jax.Array]:
    def loss(tables: list[jax.Array], ids: jax.Array) -> jax.Array:
        pooled = [pool(table, own) for table, own in zip(tables, ids, strict=True)]
        return sum(jnp.mean((x - 1) ** 2) for x in pooled) / len(tables)

    return loss


INDEXED = _loss(lambda table, ids: table[ids].sum(-2))
LOOKED_UP = _loss(lambda table, ids: gradtx.lookup(table, ids, combine="sum"))
SINGLE = _loss(lambda table, ids: table[ids[:, 0]])


def _training(loss: Any, tx: Any, **options: Any) -> Contender:
    return minimizing(loss, tx, make_params(TABLES)["tables"], **options)


def _against_fbgemm(count: int, size: int, contenders: dict[str, Contender]) -> None:
    draw = zipf_batches(TABLES, count * size)
    peer = torch_steps.fbgemm_rowwise_adagrad(TABLES, count, size)
    times = race({"FBGEMM": peer, **contenders}, lambda: draw().reshape(-1, count, size))
    title = f"26 tables of 200,000 x 64, {count:,} bags of {size}, against row-wise Adagrad"
    report(title, times, *(("FBGEMM", name) for name in contenders))


def bags() -> None:
    forms = {
        "table[ids].sum(-2)": _training(INDEXED, ROWWISE),
        "lookup": _training(LOOKED_UP, ROWWISE),
        "XLA": _training(INDEXED, ROWWISE, fused=False),
    }
    _against_fbgemm(512, 20, forms)
    tables = jax.eval_shape(lambda: make_params(TABLES)["tables"])
    arguments = tables, jax.eval_shape(ROWWISE.init, tables), np.zeros((26, 512, 20), np.int32)
    for name, loss in ("table[ids].sum(-2)", INDEXED), ("lookup", LOOKED_UP):
        compiled = gradtx.train_step(loss, ROWWISE, sparse=True).lower(*arguments).compile()
        print(f"  scratch, {name}: {compiled.memory_analysis().temp_size_in_bytes / 1e6:.1f} MB")


def bags_adamw() -> None:
    _against_fbgemm(512, 20, {"AdamW": _training(INDEXED, gradtx.adamw(1e-3))})


def single_ids() -> None:
    forms = {"gradtx": _training(SINGLE, ROWWISE), "XLA": _training(SINGLE, ROWWISE, fused=False)}
    _against_fbgemm(4096, 1, forms)
