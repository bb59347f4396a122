"""Converts the containers of OmegaConf (which Hydra uses) and ml_collections to plain values."""

import dataclasses
import sys
from typing import Any

from gradtx.interop.frameworks import loaded


def plain(value: Any) -> Any:
    """Turns each config container in ``value`` into a dict or a list, with references resolved."""
    map_types = loaded("omegaconf", "DictConfig") + loaded("ml_collections", "ConfigDict")
    if not map_types:
        return value
    if type(value) in (list, tuple):
        return type(value)(map(plain, value))
    if isinstance(value, loaded("omegaconf", "ListConfig", "TupleConfig")):
        return list(map(plain, value))
    if isinstance(value, loaded("omegaconf", "DictConfig")) and _is_gradtx_class(_type_of(value)):
        return _rebuild_dataclass(value)
    # ConfigDict.items() would sort the keys. Order matters: the first selector to match wins.
    is_map = type(value) is dict or isinstance(value, map_types)
    return {key: plain(value[key]) for key in value} if is_map else value


def _type_of(node: object) -> type:
    return sys.modules["omegaconf"].OmegaConf.get_type(node)


def _is_gradtx_class(kind: type) -> bool:
    return any(base.__module__.startswith("gradtx.") for base in kind.__mro__)


def _rebuild_dataclass(node: Any) -> Any:
    """Restores a gradtx object, which OmegaConf converts to a node as it does any dataclass."""
    value: Any = object.__new__(_type_of(node))
    for field in dataclasses.fields(value):
        own = node[field.name]
        is_class = field.metadata.get("is_class") and not callable(own)
        object.__setattr__(
            value, field.name, _type_of(own) if is_class else _lists_to_tuples(plain(own))
        )
    getattr(value, "__post_init__", lambda: None)()
    return value


def _lists_to_tuples(value: Any) -> Any:
    return tuple(map(_lists_to_tuples, value)) if isinstance(value, list) else value
