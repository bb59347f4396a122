"""Plain values from the containers of OmegaConf, which Hydra uses, and of ml_collections."""

import dataclasses
import sys
from typing import Any

from gradtx.frameworks import loaded


def plain(value: Any) -> Any:
    """With each such container as a dict or a list, and its references resolved."""
    maps = loaded("omegaconf", "DictConfig") + loaded("ml_collections", "ConfigDict")
    if not maps:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, loaded("omegaconf", "ListConfig", "TupleConfig")):
        return list(map(plain, value))
    if isinstance(value, loaded("omegaconf", "DictConfig")) and _is_ours(_type_of(value)):
        return _rebuilt(value)
    # ConfigDict.items() would sort the keys, and the first selector to match counts.
    is_map = type(value) is dict or isinstance(value, maps)
    return {key: plain(value[key]) for key in value} if is_map else value


def _type_of(node: Any) -> Any:
    return sys.modules["omegaconf"].OmegaConf.get_type(node)


def _is_ours(kind: type) -> bool:
    return any(base.__module__.startswith("gradtx.") for base in kind.__mro__)


def _rebuilt(node: Any) -> Any:
    """OmegaConf takes any dataclass apart that is put into it, and so our optimizers too."""
    value: Any = object.__new__(_type_of(node))
    for field in dataclasses.fields(value):
        own = node[field.name]
        is_class = field.metadata.get("is_class") and not callable(own)
        object.__setattr__(
            value, field.name, _type_of(own) if is_class else _with_tuples(plain(own))
        )
    getattr(value, "__post_init__", lambda: None)()
    return value


def _with_tuples(value: Any) -> Any:
    return tuple(map(_with_tuples, value)) if isinstance(value, list) else value
