"""From an optimizer to gradtx's own config."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import jax
import numpy as np

from gradtx.combinators.chain import named_chain
from gradtx.combinators.inject import Injected
from gradtx.config import registry
from gradtx.core.foreign import Foreign
from gradtx.core.spec.frozen_array import FrozenArray
from gradtx.core.spec.value import Value, arguments_of, is_default
from gradtx.selectors import FrozenMap, FrozenTree


def encode(value: Any, place: str) -> Any:
    """Plain JSON data. ``place`` says where the value is, for errors."""
    if isinstance(value, np.generic):
        value = value.item()
    if isinstance(value, float) and not math.isfinite(value):
        return str(value)  # Strict JSON has no infinity.
    if value is None or type(value) in (bool, int, float, str):
        return value
    if isinstance(value, np.dtype):
        return value.name
    if isinstance(value, FrozenArray):
        return {"array": np.asarray(value).tolist()}
    if isinstance(value, FrozenTree):
        return encode(value.thaw(), place)
    if isinstance(value, Mapping):
        return _encoded_map(value, place)
    if isinstance(value, list | tuple):
        return [encode(each, f"{place}[{n}]") for n, each in enumerate(value)]
    if isinstance(value, Injected):
        return _encoded_injection(value, place)
    if name := registry.name_of(value):
        return {"function": name}
    if name := registry.name_of(type(value)):
        return {"class_name": name, "config": _encoded_fields(value, f"{place} > {name}")}
    raise TypeError(f"to_config cannot save {place.removeprefix(' > ') or 'this'}: {_why(value)}")


def _encoded_fields(value: Any, place: str) -> dict[str, Any]:
    if isinstance(value, named_chain):
        links = value.transforms.items()
        return {"transforms": [[name, encode(tx, f"{place}[{name!r}]")] for name, tx in links]}
    config = {}
    for field in arguments_of(value):
        own = getattr(value, field.name)
        # Numbers are written even at their defaults, since people come to edit those.
        idle = isinstance(value, Value) and is_default(field, own) and not isinstance(own, float)
        if field.init and not idle:
            config[field.name] = encode(own, f"{place}.{field.name}")
    return config


def _encoded_map(entries: Mapping[Any, Any], place: str) -> Any:
    pairs = [
        [encode(k, f"a key of {place}"), encode(x, f"{place}[{k!r}]")] for k, x in entries.items()
    ]
    # Tools that rewrite JSON reorder keys, which would change which selector matches first.
    ordered = isinstance(entries, FrozenMap) and entries.ordered
    plain = not ordered and all(type(key) is str for key in entries)
    return dict(pairs) if plain else {"pairs": pairs}


def _encoded_injection(tx: Injected, place: str) -> Any:
    place = f"{place} > inject_hyperparams"
    name = encode(tx.inner_factory, f"{place}.inner_factory")["function"]
    arguments = {key: encode(x, f"{place}.{key}") for key, x in tx.typed_arguments().items()}
    options = {"static_args": tx.static_args, "hyperparam_dtype": tx.hyperparam_dtype}
    config = {key: encode(x, place) for key, x in options.items() if x not in (None, ())}
    config["optimizer"] = {"class_name": name, "config": arguments}
    return {"class_name": "inject_hyperparams", "config": config}


def _why(value: Any) -> str:
    if isinstance(value, Foreign):
        return "it is not gradtx's own, but a pair of functions. Use gradtx's stage, or a Rule."
    if isinstance(value, jax.core.Tracer):
        return "it is traced. Call to_config outside jit."
    if dataclasses.is_dataclass(value):
        kind = value if isinstance(value, type) else type(value)
        return f"{kind.__name__} is not registered. Put @gradtx.register on the class."
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        kind_of = "a lambda" if name == "<lambda>" else f"the function {name!r}"
        return (
            f"it is {kind_of}, and a config holds no code. Use one of gradtx's schedules or a "
            "glob, or give the function a name with gradtx.register."
        )
    return f"JSON has no {type(value).__name__}, got {value!r}."
