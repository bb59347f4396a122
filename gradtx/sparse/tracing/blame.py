"""Telling the user which operation made a gradient dense, and where they wrote it."""

import linecache
import os
import re

from jax.extend import source_info_util
from jax.extend.core import JaxprEqn

from gradtx.sparse.tracing.values import Dense, Value

_PACKAGE = os.path.dirname(os.path.dirname(os.path.dirname(__file__))) + os.sep
_FRAME = re.compile(r"(?P<file>.+?):(?P<line>\d+)(:\d+)? \(.*\)")
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")


def why_dense(gradient: Value) -> str:
    if not isinstance(gradient, Dense):
        return "the loss does not depend on it"
    if gradient.cause is None:
        return "it is not read by a row lookup"
    return f"it is used whole: its gradient comes from {_operation(gradient.cause)}"


def _operation(eqn: JaxprEqn) -> str:
    name = eqn.params.get("name") if eqn.primitive.name == "jit" else None
    place = _place(eqn)
    return f"`{name or eqn.primitive.name}`" + (f" at {place}" if place else "")


def _place(eqn: JaxprEqn) -> str:
    """The innermost line that is the user's own, or else the innermost in a library."""
    lines = source_info_util.summarize(eqn.source_info, num_frames=64).splitlines()
    frames = [frame for line in reversed(lines) if (frame := _FRAME.fullmatch(line))]
    frames = [frame for frame in frames if not frame["file"].startswith(_PACKAGE)]
    frames.sort(key=lambda frame: bool(_LIBRARY.search(frame["file"])))
    if not frames:
        return ""
    file, line = frames[0]["file"], int(frames[0]["line"])
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f", `{code}`" if code else "")
