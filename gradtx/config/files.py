"""Parsing JSON, TOML and YAML as editors and shells save them."""

import json
import re
import tomllib
from collections.abc import Iterable
from pathlib import Path
from typing import Any

import charset_normalizer

from gradtx.config.typed import DECIMAL_COMMA, MAX_BYTES, MAX_DEPTH, too_deep, too_large, unique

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
# tomllib takes quadratic time over a key of many parts.
_LONG_KEY = re.compile(
    rf"""(?<![\w-])(?:(?:[\w-]++|"[^"\n]*+"|'[^'\n]*+')[ \t]*+\.[ \t]*+){{{MAX_DEPTH}}}"""
)


def parse(path: Path) -> Any:
    parsers = {".json": _json, ".toml": _toml, ".yaml": _yaml, ".yml": _yaml}
    # Any suffix counts, since Notepad saves config.json as config.json.txt.
    suffix = next((x.lower() for x in reversed(path.suffixes) if x.lower() in parsers), None)
    with path.open("rb") as file:
        data = file.read(MAX_BYTES + 1)
    if len(data) > MAX_BYTES:
        raise too_large()
    readings = charset_normalizer.from_bytes(
        data, threshold=99, cp_isolation=_ENCODINGS, preemptive_behaviour=False
    )
    # It ranks by how natural the text looks, and would read a short Greek name as Windows-1252.
    is_utf8 = any(each.encoding == "utf_8" for each in readings)
    decoded = min((x for x in readings if not (is_utf8 and x.encoding == "cp1252")), default=None)
    if decoded is None:
        raise ValueError("the file is not text, or is cut short. Save it as UTF-8.")
    text = str(decoded).replace("\r\n", "\n").replace("\r", "\n").lstrip("\ufeff").rstrip("\x1a")
    if not text.strip():
        raise ValueError("the file is empty.")
    if suffix is None and not text.lstrip().startswith("{"):
        raise ValueError(f"its name must end in one of {list(parsers)}, to tell the format.")
    try:
        return parsers[suffix or ".json"](text)
    except RecursionError:
        raise too_deep() from None


def _json(text: str) -> Any:
    try:
        return json.loads(text, object_pairs_hook=unique)
    except json.JSONDecodeError as error:
        raise _syntax_error("JSON", text, error.lineno, error.colno, error.msg) from None


def _toml(text: str) -> Any:
    if _LONG_KEY.search(text):
        raise too_deep()
    try:
        return tomllib.loads(text)
    except tomllib.TOMLDecodeError as error:
        place = re.search(r"line (\d+), column (\d+)", str(error))
        line, column = map(int, place.groups()) if place else (text.rstrip().count("\n") + 1, 1)
        reason = str(error).partition(" (at")[0]
        if re.search("overwrite|twice|[Dd]uplicate", reason):
            reason = "duplicate key. Keep one of them"
        raise _syntax_error("TOML", text, line, column, reason) from None


def _yaml(text: str) -> Any:
    try:
        import yaml
    except ImportError:
        raise ImportError("Reading YAML needs PyYAML: pip install pyyaml.") from None

    base: Any = getattr(yaml, "CSafeLoader", yaml.SafeLoader)

    class Loader(base):
        def flatten_mapping(self, node: Any) -> None:
            # Once for each mapping, before the keys that it merges have joined its own.
            if not vars(node).get("checked"):
                scalars = (key for key, _ in node.value if isinstance(key.value, str))
                unique((_yaml_number(key) if _is_number(key) else key.value, 0) for key in scalars)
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
        raise ValueError(f"it is not valid YAML: {error}") from None


def _is_number(node: Any) -> bool:
    return node.tag in _NUMBER_TAGS


def _yaml_number(node: Any) -> Any:
    """As in YAML 1.2. PyYAML follows 1.1, in which ``010`` is octal and ``1:30`` is in base 60."""
    text = node.value.replace("_", "").lower()
    if ":" in text:
        return node.value
    if node.tag.endswith("float"):
        return float(text.replace(".inf", "inf").replace(".nan", "nan"))
    return int(text, 10 if text.lstrip("+-").isdigit() else 0)


def _check_yaml_size(events: Iterable[Any], yaml: Any) -> None:
    """Measures the document with its aliases expanded, without building it."""
    anchors: dict[str | None, tuple[int, int]] = {}
    open_nodes: list[list[Any]] = [[None, 0, 0]]  # The anchor, the size before it, and its height.
    total = 0
    for event in events:
        height = 0
        if isinstance(event, yaml.CollectionStartEvent):
            open_nodes.append([event.anchor, total, 0])
            anchors[event.anchor] = 0, MAX_DEPTH + 1  # An alias inside it would never end.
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
