"""From gradtx's own config to an optimizer."""

import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.inject import inject_hyperparams
from gradtx.config import registry
from gradtx.config.typed import as_typed, check_keys, located, unique
from gradtx.core.spec.fields import as_count
from gradtx.selectors import freeze_selector

VERSION_KEY = "format_version"
VERSION = 1
_ELSEWHERE = "A class of your own needs gradtx.register, and another framework's config dialect=."


def read(config: Mapping[str, Any]) -> Any:
    version = as_count(as_typed(config.get(VERSION_KEY, VERSION), VERSION_KEY), VERSION_KEY)
    if version > VERSION:
        raise ValueError(
            f"this config has format version {version}, which is newer than this gradtx reads "
            f"({VERSION}). Upgrade gradtx."
        )
    return _object({key: x for key, x in config.items() if key != VERSION_KEY}, "")


def _object(node: Any, place: str) -> Any:
    name, given = _named(node, place)
    kind, place = registry.known()[name], f"{place} > {name}"
    if kind is inject_hyperparams:
        check_keys(given, ["optimizer", "static_args", "hyperparam_dtype"], place, ["optimizer"])
        inner, arguments = _named(given.pop("optimizer"), place)
        factory = registry.known()[inner]
        arguments = _arguments(factory, arguments, f"{place} > {inner}")
        with located(place):
            return inject_hyperparams(factory, **given)(**arguments)
    if not isinstance(kind, type):
        raise ValueError(f'{name!r} is a function, not a class. Write {{"function": "{name}"}}.')
    arguments = _arguments(kind, given, place)
    with located(place):
        if kind not in (chain, named_chain):
            return kind(**arguments)
        if not isinstance(arguments["transforms"], tuple):
            raise TypeError(f"transforms must be a list, got {given['transforms']!r}.")
        return kind(*arguments["transforms"])


def _named(node: Any, place: str) -> tuple[str, dict[str, Any]]:
    with located(place):
        if not (isinstance(node, Mapping) and "class_name" in node):
            raise ValueError(
                'a config must be {"class_name": ..., "config": {...}}, got '
                f"{list(node) if isinstance(node, Mapping) else repr(node)}. {_ELSEWHERE}"
            )
        name = registry.look_up(node["class_name"], registry.known(), "unknown class", _ELSEWHERE)
        given = {} if node.get("config") is None else node["config"]
        if not isinstance(given, Mapping):
            raise TypeError(f"the config of {name} must hold its arguments by name, got {given!r}.")
    check_keys(node, ["class_name", "config"], place, advice=" Arguments go inside 'config'.")
    return name, dict(given)


def _arguments(kind: Any, given: Mapping[str, Any], place: str) -> dict[str, Any]:
    declared = {x.name: x for x in dataclasses.fields(kind)} if isinstance(kind, type) else {}
    if kind in (chain, named_chain):
        check_keys(given, declared, place, declared)
    else:
        parameters = inspect.signature(kind).parameters
        required = [name for name, x in parameters.items() if x.default is x.empty]
        check_keys(given, parameters, place, required)
    arguments = {}
    for name, value in given.items():
        field = declared.get(name)
        metadata = field.metadata if field else {}
        text = kind is named_chain or (field and field.type in (str, "str"))
        text = text or metadata.get("selects") or metadata.get("text")
        arguments[name] = _decoded(value, f"{place}.{name}", bool(text))
        if metadata.get("numeric") and isinstance(value, Mapping) and list(value) == ["array"]:
            with located(f"{place}.{name}"):
                arguments[name] = np.array(arguments[name]["array"], float)
        if metadata.get("numeric_keys") and isinstance(arguments[name], dict):
            with located(f"{place}.{name}"):
                arguments[name] = unique((as_typed(k, ""), x) for k, x in arguments[name].items())
    return arguments


def _decoded(node: Any, place: str, text: bool) -> Any:
    """``text`` says that strings are globs or labels, even where they look like numbers."""
    if isinstance(node, list | tuple):
        return tuple(_decoded(each, f"{place}[{n}]", text) for n, each in enumerate(node))
    if not isinstance(node, Mapping):
        return node if text else as_typed(node, place)
    if isinstance(node.get("class_name"), str):
        return _object(node, place)
    if list(node) == ["function"] and isinstance(node["function"], str):
        with located(place):
            advice = "Register it with gradtx.register first."
            name = registry.look_up(node["function"], registry.known(), "unknown function", advice)
        return registry.known()[name]
    pairs: Any = node.items()
    if list(node) == ["pairs"] and isinstance(node["pairs"], list | tuple):
        pairs = node["pairs"]
    entries = {}
    for pair in pairs:
        with located(place):
            if not (isinstance(pair, list | tuple) and len(pair) == 2):
                raise ValueError(f"each of the pairs must be [key, value], got {pair!r}.")
            key = _decoded(pair[0], place, True)
            key = freeze_selector(key, "a key") if isinstance(key, dict | tuple) else key
            if key in entries:
                raise ValueError(f"duplicate key {key!r}. Keep one of them.")
        entries[key] = _decoded(pair[1], f"{place}[{key!r}]", text)
    return entries
