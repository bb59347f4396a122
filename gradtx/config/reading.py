"""Building an optimizer from a config in gradtx's own format.

``location`` is the position in the config, such as ``chain.transforms[1] > adam.b1``, and is used
only in error messages.
"""

import contextlib
import dataclasses
import inspect
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx.base.selectors import freeze_selector
from gradtx.combinators.chain import chain, named_chain
from gradtx.combinators.inject import inject_hyperparams
from gradtx.config import registry
from gradtx.config.validation import (
    check_keys,
    error_location,
    parse_flag,
    parse_scalar,
    unique_dict,
)
from gradtx.rule.fields import as_count

VERSION_KEY = "format_version"
VERSION = 1
_UNKNOWN_CLASS_ADVICE = (
    "Pass your own classes to gradtx.register. For another framework's config, set dialect=."
)


def read(config: Mapping[str, Any]) -> Any:
    version = as_count(parse_scalar(config.get(VERSION_KEY, VERSION), VERSION_KEY), VERSION_KEY)
    if version > VERSION:
        raise ValueError(
            f"this config has format version {version}, which is newer than this gradtx reads "
            f"({VERSION}). Upgrade gradtx."
        )
    return _build_object({key: x for key, x in config.items() if key != VERSION_KEY}, "")


def _build_object(node: object, location: str) -> Any:
    name, given = _name_and_arguments(node, location)
    kind, location = registry.known()[name], f"{location} > {name}"
    if kind is inject_hyperparams:
        check_keys(given, ["optimizer", "static_args", "hyperparam_dtype"], location, ["optimizer"])
        inner, arguments = _name_and_arguments(given.pop("optimizer"), location)
        factory = registry.known()[inner]
        arguments = _decode_arguments(factory, arguments, f"{location} > {inner}")
        with error_location(location):
            return inject_hyperparams(factory, **given)(**arguments)
    if not isinstance(kind, type):
        raise ValueError(f'{name!r} is a function, not a class. Write {{"function": "{name}"}}.')
    arguments = _decode_arguments(kind, given, location)
    with error_location(location):
        if kind not in (chain, named_chain):
            return kind(**arguments)
        if not isinstance(arguments["transforms"], tuple):
            raise TypeError(f"transforms must be a list, got {given['transforms']!r}.")
        return kind(*arguments["transforms"])


def with_key(node: Any, key: object) -> Any:
    """Returns a config in which each private stage has this key."""
    if isinstance(node, list | tuple):
        return type(node)(with_key(each, key) for each in node)
    if not isinstance(node, Mapping):
        return node
    node = {name: with_key(each, key) for name, each in node.items()}
    with contextlib.suppress(KeyError, TypeError, ValueError):  # Reading reports any mistake.
        kind = registry.known()[registry.look_up(node["class_name"], registry.known(), "")]
        if secrets := [x.name for x in dataclasses.fields(kind) if x.metadata.get("secret")]:
            others = {name: x for name, x in dict(node["config"]).items() if name not in secrets}
            node["config"] = {**others, secrets[0]: key}
    return node


def _name_and_arguments(node: object, location: str) -> tuple[str, dict[str, Any]]:
    with error_location(location):
        if not (isinstance(node, Mapping) and "class_name" in node):
            raise ValueError(
                'a config must be {"class_name": ..., "config": {...}}, got '
                f"{list(node) if isinstance(node, Mapping) else repr(node)}. "
                + _UNKNOWN_CLASS_ADVICE
            )
        name = registry.look_up(
            node["class_name"], registry.known(), "unknown class", _UNKNOWN_CLASS_ADVICE
        )
        given = {} if node.get("config") is None else node["config"]
        if not isinstance(given, Mapping):
            raise TypeError(f"the config of {name} must be a dict, got {given!r}.")
    check_keys(node, ["class_name", "config"], location, advice=" Arguments go inside 'config'.")
    return name, dict(given)


def _decode_arguments(kind: Any, given: Mapping[str, Any], location: str) -> dict[str, Any]:
    declared = {x.name: x for x in dataclasses.fields(kind)} if isinstance(kind, type) else {}
    if kind in (chain, named_chain):
        check_keys(given, declared, location, declared)
    else:
        parameters = inspect.signature(kind).parameters
        required = [name for name, x in parameters.items() if x.default is x.empty]
        check_keys(given, parameters, location, required)
    arguments = {}
    for name, value in given.items():
        field = declared.get(name)
        metadata = field.metadata if field else {}
        value = parse_flag(value) if field and field.type in (bool, "bool") else value
        keep_strings = kind is named_chain or (field and field.type in (str, "str"))
        keep_strings = keep_strings or metadata.get("selects") or metadata.get("text")
        arguments[name] = _decode(value, f"{location}.{name}", bool(keep_strings))
        if metadata.get("numeric") and isinstance(value, Mapping) and list(value) == ["array"]:
            with error_location(f"{location}.{name}"):
                arguments[name] = np.array(arguments[name]["array"], float)
        if metadata.get("numeric_keys") and isinstance(arguments[name], dict):
            with error_location(f"{location}.{name}"):
                arguments[name] = unique_dict(
                    (parse_scalar(k, ""), x) for k, x in arguments[name].items()
                )
    return arguments


def _decode(node: object, location: str, keep_strings: bool) -> Any:
    """Converts JSON data to the value of an argument.

    With ``keep_strings``, strings are globs or labels, and stay strings even if they look like
    numbers.
    """
    if isinstance(node, list | tuple):
        return tuple(_decode(each, f"{location}[{n}]", keep_strings) for n, each in enumerate(node))
    if not isinstance(node, Mapping):
        return node if keep_strings else parse_scalar(node, location)
    if isinstance(node.get("class_name"), str):
        return _build_object(node, location)
    if list(node) == ["function"] and isinstance(node["function"], str):
        with error_location(location):
            advice = "Register it with gradtx.register first."
            name = registry.look_up(node["function"], registry.known(), "unknown function", advice)
        return registry.known()[name]
    pairs: Any = node.items()
    if list(node) == ["pairs"] and isinstance(node["pairs"], list | tuple):
        pairs = node["pairs"]
    entries = {}
    for pair in pairs:
        with error_location(location):
            if not (isinstance(pair, list | tuple) and len(pair) == 2):
                raise ValueError(f"each of the pairs must be [key, value], got {pair!r}.")
            key = _decode(pair[0], location, True)
            key = freeze_selector(key, "a key") if isinstance(key, dict | tuple) else key
            if key in entries:
                raise ValueError(f"duplicate key {key!r}. Keep one of them.")
        entries[key] = _decode(pair[1], f"{location}[{key!r}]", keep_strings)
    return entries
