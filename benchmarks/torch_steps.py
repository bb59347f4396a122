"""The same work for PyTorch and FBGEMM, where they are installed, on the device that JAX uses."""

from collections.abc import Callable, Sequence
from typing import Any

import jax
import numpy as np

from benchmarks.jax_steps import COLUMNS, HIDDEN
from benchmarks.timing import Contender

try:
    import torch
except ImportError:
    torch = None


def _device() -> str | None:
    if torch is None or jax.default_backend() == "cpu":
        return torch and "cpu"
    return "cuda" if jax.default_backend() == "gpu" and torch.cuda.is_available() else None


def _contender(step: Callable[[Any], None], device: str) -> Contender:
    wait = torch.cuda.synchronize if device == "cuda" else lambda: None

    def prepare(batch: np.ndarray | None) -> Callable[[], Any]:
        ids = None if batch is None else torch.from_numpy(batch).long().to(device)
        wait()
        return lambda: (step(ids), wait())

    return prepare


def sparse_adam(tables: Sequence[int]) -> Contender | None:
    if not (device := _device()):
        return None
    weights = [torch.full((rows, COLUMNS), 0.5, device=device).requires_grad_() for rows in tables]
    optimizers, dense = [torch.optim.SparseAdam(weights)], []
    if len(tables) > 1:
        hidden = torch.randn(len(tables) * COLUMNS, HIDDEN, device=device) / HIDDEN
        dense = [x.requires_grad_() for x in (hidden, torch.full((HIDDEN,), 0.01, device=device))]
        optimizers.append(torch.optim.Adam(dense, fused=True))

    def step(ids: Any) -> None:
        pairs = zip(ids, weights, strict=True)
        rows = [torch.nn.functional.embedding(own, table, sparse=True) for own, table in pairs]
        x = torch.relu(torch.cat(rows, 1) @ dense[0]) @ dense[1] if dense else rows[0]
        ((x - 1) ** 2).mean().backward()
        for optimizer in optimizers:
            optimizer.step()
            optimizer.zero_grad()

    return _contender(step, device)


def fused_adamw(grads: Sequence[Any]) -> Contender | None:
    if not (device := _device()):
        return None
    params = [torch.ones(x.shape, device=device).requires_grad_() for x in grads]
    for param, grad in zip(params, grads, strict=True):
        param.grad = torch.from_numpy(np.array(grad)).to(device)
    optimizer = torch.optim.AdamW(params, fused=True)
    return _contender(lambda _: optimizer.step(), device)


def fbgemm_rowwise_adagrad(tables: Sequence[int], bags: int, size: int = 1) -> Contender | None:
    try:
        from fbgemm_gpu import split_table_batched_embeddings_ops_training as tbe
    except ImportError:
        return None
    if not (device := _device()):
        return None
    place = tbe.EmbeddingLocation.HOST, tbe.ComputeDevice.CPU
    if device == "cuda":
        place = tbe.EmbeddingLocation.DEVICE, tbe.ComputeDevice.CUDA
    table = tbe.SplitTableBatchedEmbeddingBagsCodegen(
        [(rows, COLUMNS, *place) for rows in tables],
        optimizer=tbe.OptimType.EXACT_ROWWISE_ADAGRAD,
        learning_rate=0.1,
    )
    offsets = size * torch.arange(len(tables) * bags + 1, device=device)
    return _contender(
        lambda ids: ((table(ids.ravel(), offsets) - 1) ** 2).mean().backward(), device
    )
