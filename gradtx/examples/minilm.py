"""A BERT encoder in plain JAX, for the weights of sentence-transformers/all-MiniLM-L6-v2.

That model is by the Sentence Transformers project, after MiniLM (Wang et al., 2020).
"""

import json
from collections.abc import Sequence
from pathlib import Path
from typing import Any, NamedTuple

import jax
import jax.numpy as jnp
import numpy as np

import gradtx

NAME = "sentence-transformers/all-MiniLM-L6-v2"
FILES = "config.json", "model.safetensors", "tokenizer.json"
PADDING = 0

Weights = dict[str, Any]
"""Arrays in nested dicts, keyed by the parts of their names, as in ``encoder/layer/0/output``."""


class Pretrained(NamedTuple):
    """A model's weights, its number of attention heads, and the folder with its tokenizer."""

    weights: Weights
    heads: int
    folder: Path

    def tokenize(self, texts: Sequence[str], length: int) -> np.ndarray:
        from tokenizers import Padding, Tokenizer, Truncation

        tokenizer = Tokenizer.from_file(str(self.folder / "tokenizer.json")).compile()
        to_length: Any = {
            "padding": Padding(length=length),
            "truncation": Truncation(max_length=length),
        }
        return np.array([x.ids for x in tokenizer.encode_batch(list(texts), **to_length)], np.int32)


def load(name: str = NAME) -> Pretrained:
    """Loads the model from a local folder, or else from the Hugging Face Hub."""
    from huggingface_hub import snapshot_download
    from safetensors.numpy import load_file

    folder = Path(name if Path(name).is_dir() else snapshot_download(name, allow_patterns=[*FILES]))
    weights: Weights = {}
    for key, array in load_file(folder / "model.safetensors").items():
        *parents, last = key.split(".")
        if parents[0] != "pooler" and last in ("weight", "bias"):
            node = weights
            for parent in parents:
                node = node.setdefault(parent, {})
            node[last] = array
    heads = json.loads((folder / "config.json").read_bytes())["num_attention_heads"]
    return Pretrained(weights, heads, folder)


def encode(weights: Weights, heads: int, ids: jax.Array) -> jax.Array:
    """Returns an embedding of each text: the mean of its tokens' final hidden states."""
    tables, is_token = weights["embeddings"], ids != PADDING
    x = gradtx.lookup(tables["word_embeddings"]["weight"], ids, padding_id=PADDING)
    x += tables["position_embeddings"]["weight"][: ids.shape[1]]
    x = _layer_norm(tables["LayerNorm"], x + tables["token_type_embeddings"]["weight"][0])
    layers = weights["encoder"]["layer"]
    for layer in (layers[str(n)] for n in range(len(layers))):
        projections = (layer["attention"]["self"][name] for name in ("query", "key", "value"))
        query, key, value = (_dense(each, x).reshape(*ids.shape, heads, -1) for each in projections)
        attended = jax.nn.dot_product_attention(query, key, value, mask=is_token[:, None, None])
        x = _add_and_norm(layer["attention"]["output"], x, attended.reshape(x.shape))
        hidden = jax.nn.gelu(_dense(layer["intermediate"]["dense"], x), approximate=False)
        x = _add_and_norm(layer["output"], x, hidden)
    return jnp.mean(x, 1, where=is_token[..., None])


def _dense(weights: Weights, x: jax.Array) -> jax.Array:
    return x @ weights["weight"].T + weights["bias"]


def _layer_norm(weights: Weights, x: jax.Array) -> jax.Array:
    return jax.nn.standardize(x, epsilon=1e-12) * weights["weight"] + weights["bias"]


def _add_and_norm(weights: Weights, residual: jax.Array, x: jax.Array) -> jax.Array:
    return _layer_norm(weights["LayerNorm"], residual + _dense(weights["dense"], x))
