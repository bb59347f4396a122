"""A small transformer that predicts the next byte of Python's language reference."""

import pydoc_data.topics
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np

LAYERS, WIDTH, HEADS, LENGTH, BATCH = 3, 96, 4, 64, 12


def texts() -> tuple[np.ndarray, np.ndarray]:
    """For training and for validation, which has every tenth distinct paragraph.

    The text ships with Python, and is by the Python Software Foundation.
    """
    whole = "\n\n".join(pydoc_data.topics.topics.values())
    paragraphs = list(dict.fromkeys(" ".join(x.split()) for x in whole.split("\n\n")))
    parts = [x for n, x in enumerate(paragraphs) if n % 10], paragraphs[::10]
    train, held_out = (np.frombuffer("\n".join(x).encode(), np.uint8) for x in parts)
    return train, held_out


def batches(text: np.ndarray, count: int, seed: int) -> np.ndarray:
    starts = np.random.default_rng(seed).integers(len(text) - LENGTH, size=(count, BATCH, 1))
    return text[starts + np.arange(LENGTH + 1)].astype(np.int32)


def make_params(seed: int) -> dict[str, Any]:
    rng = np.random.default_rng(seed)

    def matrix(rows: int, columns: int, size: float = 1.0) -> jax.Array:
        return jnp.asarray(rng.normal(0, size * rows**-0.5, (rows, columns)), jnp.float32)

    def layer() -> dict[str, Any]:
        kernels = {name: matrix(WIDTH, WIDTH) for name in ("query", "key", "value", "out")}
        kernels |= {"up": matrix(WIDTH, 4 * WIDTH), "down": matrix(4 * WIDTH, WIDTH)}
        return {"kernels": kernels, "gains": [jnp.ones(WIDTH), jnp.ones(WIDTH)]}

    tables = {"bytes": matrix(256, WIDTH, 8), "positions": matrix(LENGTH, WIDTH, 4)}
    return {**tables, "layers": [layer() for _ in range(LAYERS)], "head": matrix(WIDTH, 256, 0.1)}


def loss(params: Any, batch: jax.Array) -> jax.Array:
    """In nats for each byte."""
    x = params["bytes"][batch[:, :-1]] + params["positions"]
    for layer in params["layers"]:
        own, inputs = layer["kernels"], layer["gains"][0] * jax.nn.standardize(x)
        heads = (
            (inputs @ own[k]).reshape(BATCH, LENGTH, HEADS, -1) for k in ("query", "key", "value")
        )
        x += jax.nn.dot_product_attention(*heads, is_causal=True).reshape(x.shape) @ own["out"]
        x += jax.nn.gelu(layer["gains"][1] * jax.nn.standardize(x) @ own["up"]) @ own["down"]
    scores = jax.nn.log_softmax(jax.nn.standardize(x) @ params["head"])
    return -jnp.take_along_axis(scores, batch[:, 1:, None], -1).mean()
