"""Parsing JSON, TOML and YAML files, in the encodings that editors and shells write."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from types import ModuleType
from typing import Any

from gradtx.config.validation import (
    DECIMAL_COMMA,
    MAX_BYTES,
    MAX_DEPTH,
    too_deep,
    too_large,
    unique_dict,
)

_ENCODINGS = [
    "utf_8",
    "utf_16",
    "utf_16_le",
    "utf_16_be",
    "utf_32",
    "utf_32_le",
    "utf_32_be",
    "cp1252",
]
_NUMBER_TAGS = "tag:yaml.org,2002:int", "tag:yaml.org,2002:float"
# tomllib's time is quadratic in the number of parts of a dotted key.
_LONG_KEY = re.compile(
    rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}"""
)


def parse(path: Path) -> object:
    parsers = {
        ".json": _parse_json,
        ".toml": _parse_toml,
        ".yaml": _parse_yaml,
        ".yml": _parse_yaml,
    }
    # Any suffix counts, since Notepad saves config.json as config.json.txt.
    suffix = next((x.lower() for x in reversed(path.suffixes) if x.lower() in parsers), None)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large()
    import charset_normalizer  # Not at the top, so that `make check-device` runs without it.

    decodings = charset_normalizer.from_bytes(
        data, threshold=99, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # charset_normalizer ranks encodings by how natural the text looks, and would read a short
    # Greek name in UTF-8 as Windows-1252.
    is_utf8 = any(each.encoding == "utf_8" for each in decodings)
    decoded = min((x for x in decodings if not (is_utf8 and x.encoding == "cp1252")), default=None)
    if decoded is None:
        raise ValueError("the file is not text, or is cut short. Save it as UTF-8.")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
    if not text.strip():
        raise ValueError("the file is empty.")
    if suffix is None and not text.lstrip().startswith("{"):
        raise ValueError(f"the file name must end in one of {list(parsers)}.")
    try:
        return parsers[suffix or ".json"](text)
    except RecursionError:
        raise too_deep() from None


def _parse_json(text: str) -> object:
    try:
        return json.loads(text, object_pairs_hook=unique_dict)
    except json.JSONDecodeError as error:
        raise _syntax_error("JSON", text, error.lineno, error.colno, error.msg) from None


def _parse_toml(text: str) -> object:
    if _LONG_KEY.search(text):
        raise too_deep()
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        position = re.search(r"line (\d+), column (\d+)", str(error))
        line, column = (
            map(int, position.groups()) if position else (text.rstrip().count("\n") + 1, 1)
        )
        reason = str(error).partition(" (at")[0]
        if re.search("overwrite|twice|[Dd]uplicate", reason):
            reason = "duplicate key. Keep one of them"
        raise _syntax_error("TOML", text, line, column, reason) from None


def _parse_yaml(text: str) -> object:
    try:
        import yaml
    except ImportError:
        raise ImportError("Reading YAML needs PyYAML: pip install pyyaml.") from None

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):
        def flatten_mapping(self, node: Any) -> None:
            # Check each mapping for duplicate keys once, before `<<` merges other keys into it.
            if not vars(node).get("checked"):
                scalars = (key for key, _ in node.value if isinstance(key.value, str))
                unique_dict(
                    (_yaml_number(key) if _is_number(key) else key.value, 0) for key in scalars
                )
                node.checked = True
            super().flatten_mapping(node)

    for tag in _NUMBER_TAGS:
        Loader.add_constructor(tag, lambda _, node: _yaml_number(node))
    Loader.add_implicit_resolver(_NUMBER_TAGS[0], re.compile("^0o[0-7]+$"), ["0"])
    Loader.add_constructor("tag:yaml.org,2002:python/tuple", Loader.construct_sequence)

    try:
        _check_yaml_size(yaml.parse(text, base), yaml)
        return yaml.load(text, Loader)
    except yaml.MarkedYAMLError as error:
        if "depth" in str(error.problem):  # The parser has a limit of its own.
            raise too_deep() from None
        mark = error.problem_mark
        line, column = (mark.line + 1, mark.column + 1) if mark else (1, 1)
        raise _syntax_error("YAML", text, line, column, str(error.problem)) from None
    except yaml.YAMLError as error:
        raise ValueError(f"the file is not valid YAML: {error}") from None


def _is_number(node: Any) -> bool:
    return node.tag in _NUMBER_TAGS


def _yaml_number(node: Any) -> int | float | str:
    """Parses a number by the rules of YAML 1.2.

    PyYAML follows YAML 1.1, in which ``010`` is octal and ``1:30`` is in base 60.
    """
    text = node.value.replace("_", "").lower()
    if ":" in text:
        return node.value
    if node.tag.endswith("float"):
        return float(text.replace(".inf", "inf").replace(".nan", "nan"))
    return int(text, 10 if text.lstrip("+-").isdigit() else 0)


def _check_yaml_size(events: Iterable[Any], yaml: ModuleType) -> None:
    """Refuses a document that is too large or deep with aliases expanded, without building it."""
    # The size and the nesting depth of the node that each anchor names.
    anchors: dict[str | None, tuple[int, int]] = {}
    # For each unfinished collection: its anchor, the total size before it, and its depth so far.
    open_nodes: list[list[Any]] = [[None, 0, 0]]
    total = 0
    for event in events:
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, total, 0])
            anchors[event.anchor] = 0, MAX_DEPTH + 1  # An alias to an open node is a cycle.
            total += 1
        elif isinstance(event, yaml.CollectionEndEvent):
            anchor, before, below = open_nodes.pop()
            anchors[anchor] = total - before, (height := below + 1)
        elif isinstance(event, yaml.AliasEvent):
            size, height = anchors.get(event.anchor, (0, 0))
            total += size
        elif isinstance(event, yaml.ScalarEvent):
            anchors[event.anchor] = len(event.value) + 1, 0
            total += len(event.value) + 1
        open_nodes[-1][2] = max(open_nodes[-1][2], height)
        if len(open_nodes) - 1 + height > MAX_DEPTH:
            raise too_deep()
        if total > MAX_BYTES:
            raise too_large()


def _syntax_error(language: str, text: str, line: int, column: int, reason: str) -> ValueError:
    lines = text.split("\n")
    content = lines[min(line, len(lines)) - 1]
    near = content[max(column - 40, 0) : column + 20].strip()
    if re.search(r"\d,\d", content[max(column - 5, 0) : column + 2]):
        return ValueError(f"line {line}, at {near!r}, {DECIMAL_COMMA}")
    if re.search("[\u201c\u201d\u2018\u2019\u00a0]", near):
        reason += ". It has curly quotes or a non-breaking space: type plain ones"
    return ValueError(f"line {line}, at {near!r}, is not valid {language}: {reason}.")
