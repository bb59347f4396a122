"""Converting an optimizer to a config in gradtx's own format."""

import dataclasses
import math
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx.base.jax_internals import Tracer
from gradtx.base.selectors import FrozenMap, FrozenTree
from gradtx.combinators.chain import named_chain
from gradtx.combinators.inject import Injected
from gradtx.config import registry
from gradtx.core.foreign import Foreign
from gradtx.rule.frozen_array import FrozenArray
from gradtx.rule.secret import Secret
from gradtx.rule.value import Value, arguments_of, is_default


def encode(value: object, location: str) -> Any:
    """Converts a value to plain JSON data. ``location`` names the value in error messages."""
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
        return encode(value.thaw(), location)
    if isinstance(value, Mapping):
        return _encode_map(value, location)
    if isinstance(value, list | tuple):
        return [encode(each, f"{location}[{n}]") for n, each in enumerate(value)]
    if isinstance(value, Injected):
        return _encode_injection(value, location)
    if name := registry.name_of(value):
        return {"function": name}
    if name := registry.name_of(type(value)):
        return {"class_name": name, "config": _encode_fields(value, f"{location} > {name}")}
    raise TypeError(
        f"to_config cannot save {location.removeprefix(' > ') or 'this'}: {_why_not_saved(value)}"
    )


def _encode_fields(value: object, location: str) -> dict[str, object]:
    if isinstance(value, named_chain):
        transforms = value.transforms.items()
        return {
            "transforms": [[name, encode(tx, f"{location}[{name!r}]")] for name, tx in transforms]
        }
    config = {}
    for field in arguments_of(value):
        argument = getattr(value, field.name)
        # Floats are written even at their defaults, since those are what people edit.
        omit = (
            isinstance(value, Value)
            and is_default(field, argument)
            and not isinstance(argument, float)
        )
        if field.init and not (omit or isinstance(argument, Secret)):
            config[field.name] = encode(argument, f"{location}.{field.name}")
    return config


def _encode_map(entries: Mapping[Any, object], location: str) -> dict[str, object]:
    pairs = [
        [encode(k, f"a key of {location}"), encode(x, f"{location}[{k!r}]")]
        for k, x in entries.items()
    ]
    # Tools that rewrite JSON reorder keys, which would change which selector matches first.
    ordered = isinstance(entries, FrozenMap) and entries.ordered
    plain = not ordered and all(type(key) is str for key in entries)
    return dict(pairs) if plain else {"pairs": pairs}


def _encode_injection(tx: Injected, location: str) -> dict[str, object]:
    location = f"{location} > inject_hyperparams"
    name = encode(tx.inner_factory, f"{location}.inner_factory")["function"]
    arguments = {
        key: encode(x, f"{location}.{key}")
        for key, x in tx.non_default_arguments().items()
        if not isinstance(x, Secret)
    }
    options = {"static_args": tx.static_args, "hyperparam_dtype": tx.hyperparam_dtype}
    config = {key: encode(x, location) for key, x in options.items() if x not in (None, ())}
    config["optimizer"] = {"class_name": name, "config": arguments}
    return {"class_name": "inject_hyperparams", "config": config}


def _why_not_saved(value: object) -> str:
    if isinstance(value, Foreign):
        return "it is not gradtx's own transformation. Use gradtx's equivalent, or write a Rule."
    if isinstance(value, Tracer):
        return "it is traced. Call to_config outside jit."
    if dataclasses.is_dataclass(value):
        kind = value if isinstance(value, type) else type(value)
        return f"{kind.__name__} is not registered. Put @gradtx.register on the class."
    if callable(value):
        name = getattr(value, "__name__", type(value).__name__)
        description = "a lambda" if name == "<lambda>" else f"the function {name!r}"
        return (
            f"it is {description}, and a config holds no code. Use one of gradtx's schedules or a "
            "glob, or give the function a name with gradtx.register."
        )
    return f"JSON has no {type(value).__name__}, got {value!r}."
