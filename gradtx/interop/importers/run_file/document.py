"""Reading and changing the nodes of a parsed file.

A location is the tuple of keys and list indices that leads from the top of the file to a node.
"""

import re
from collections.abc import Mapping
from typing import Any

from gradtx.base.paths import Path, join
from gradtx.config.validation import MAX_DEPTH
from gradtx.interop import containers

_REFERENCE = re.compile(r"\$\{(\.*)([\w.-]+)\}")


def children(node: object) -> dict[str, object]:
    if isinstance(node, Mapping):
        return {str(key): value for key, value in node.items()}
    return {str(n): x for n, x in enumerate(node)} if isinstance(node, list | tuple) else {}


def has(node: object, location: Path) -> bool:
    return not location or (
        location[0] in (below := children(node)) and has(below[location[0]], location[1:])
    )


def get(node: object, location: Path) -> Any:
    """Returns the node at a location, or ``None`` if there is none."""
    return get(children(node).get(location[0]), location[1:]) if location else node


def as_location(text: object, what: str) -> Path:
    if not isinstance(text, str):
        raise TypeError(
            f"{what} must be a slash-joined path, such as 'model/optimizer', got {text!r}."
        )
    return tuple(key for key in text.split("/") if key)


def overridden(document: object, overrides: object) -> object:
    """Returns the document with a new value at each path. ``None`` removes a key."""
    if not isinstance(overrides, Mapping):
        raise TypeError(f"overrides must be a dict from paths to values, got {overrides!r}.")
    for text, value in overrides.items():
        location = as_location(text, "a key of overrides")
        if value is ...:
            raise ValueError(f"overrides has ... for {text!r}. Write the run's value in its place.")
        if not location or (value is None and not has(document, location)):
            raise ValueError(f"overrides has {text!r}, and the file has nothing there.")
        document = _with_value(document, location, containers.plain(value))
    return document


def new_branches(document: object, overrides: Mapping[str, Any]) -> list[Path]:
    """Returns the overrides' locations whose parents the file lacks, which may be misspelt."""
    locations = (as_location(text, "a key of overrides") for text in overrides)
    return [x for x in locations if not has(document, x[:-1])]


def _with_value(node: Any, location: Path, value: object) -> object:
    key, rest = location[0], location[1:]
    new = _with_value(children(node).get(key) or {}, rest, value) if rest else value
    if not isinstance(node, Mapping) and key not in children(node):
        raise ValueError(
            f"overrides has a path that leads to {key!r} in {node!r:.80}, which has none."
        )
    if not isinstance(node, Mapping):  # A list keeps its length, so that other paths stay valid.
        return [new if n == key else x for n, x in children(node).items()]
    others = {name: x for name, x in node.items() if str(name) != key}
    return others if new is None else {**others, key: new}


def resolved(document: object, location: Path, used: set[Path]) -> Any:
    """Returns a node with OmegaConf's simple references, such as ``${train.lr}``, replaced.

    The locations that they refer to are added to ``used``.
    """

    def resolve(node: object, location: Path, depth: int) -> object:
        if isinstance(node, Mapping):
            return {key: resolve(x, (*location, str(key)), depth) for key, x in node.items()}
        if isinstance(node, list):
            return [resolve(x, (*location, str(n)), depth) for n, x in enumerate(node)]
        if not (isinstance(node, str) and (node == "???" or node.startswith("${"))):
            return node
        if (match := _REFERENCE.fullmatch(node)) and depth < MAX_DEPTH:
            target = (*(location[: -len(match[1])] if match[1] else ()), *match[2].split("."))
            if has(document, target):
                used.add(target)
                value = get(document, target)
                # Follow only string-to-string references, so that the result stays bounded.
                return resolve(value, target, depth + 1) if isinstance(value, str) else value
        raise ValueError(
            f"{join(location)} is {node!r}, which gradtx does not resolve. Give its value with "
            f"overrides={{{join(location)!r}: ...}}."
        )

    return resolve(get(document, location), location, 0)
