"""A jaxpr as a graph of values: evaluating parts of it, and finding their source lines."""

import dataclasses
import itertools
import linecache
import os
import re
from collections.abc import Callable, Container, Iterable, Mapping, Sequence
from typing import Any, TypeAlias

import jax

from gradtx.base import jax_internals
from gradtx.base.jax_internals import JaxprEqn, Literal, bind

CALLS = jax_internals.JIT
"""Maps each primitive that only calls another jaxpr to the parameter that holds that jaxpr."""

CALLS_WITH_DERIVATIVES = CALLS | jax_internals.CUSTOM_DERIVATIVES | jax_internals.CHECKPOINT
"""``CALLS``, plus the calls that may be inlined only if the result is never differentiated."""

BRANCHES = {"cond": "branches"}
"""For a graph that is only inspected: a result of ``cond`` then has each branch's as an operand."""
_PACKAGE = os.path.dirname(os.path.dirname(__file__)) + os.sep
_FRAME = re.compile(r"(?P<file>.+?):(?P<line>\d+)(:\d+)? \(.*\)")
_LIBRARY = re.compile(r"[/\\](site|dist)-packages[/\\]")
_serial = itertools.count()


@dataclasses.dataclass(eq=False, repr=False)
class Node:
    """One value in a jaxpr: an input, a constant, or a result of an equation.

    Attributes:
        aval: The value's abstract type.
        eqn: The equation that computes the value, or ``None`` for an input or a constant.
        operands: The inputs of ``eqn``.
        constant: The value itself, if it is a constant.
        results: All the results of ``eqn``, including this node.
        site: The outermost call that ``eqn`` was inlined from, or else ``eqn``. Its source line is
            in the user's code.
        serial: The order of creation. Sorting by it puts operands before their results.
    """

    aval: Any
    eqn: JaxprEqn | None = None
    operands: Sequence["Node"] = ()
    constant: Any = None
    results: Sequence["Node"] = ()
    site: JaxprEqn | None = None
    serial: int = dataclasses.field(default_factory=_serial.__next__)

    @property
    def operation(self) -> str | None:
        return self.eqn.primitive.name if self.eqn else None

    @property
    def is_input(self) -> bool:
        return self.eqn is None and self.constant is None


Replace: TypeAlias = Callable[[Node, Any], Any]
"""Takes a node and its newly computed value, and returns the value that its consumers get."""


def graph(
    program: Any,
    inputs: Sequence[Node],
    calls: Mapping[str, str] = CALLS,
    site: JaxprEqn | None = None,
) -> list[Node]:
    """Builds the graph of a jaxpr, with ``calls`` inlined, and returns its output nodes.

    For an open jaxpr, ``inputs`` must start with the constants.
    """
    jaxpr, constants = jax_internals.open_jaxpr(program)
    variables = [*jaxpr.constvars, *jaxpr.invars]
    if len(inputs) < len(variables):
        inputs = [*(Node(jax.typeof(x), constant=x) for x in constants), *inputs]
    nodes = dict(zip(variables, inputs, strict=True))

    def read(atom: Any) -> Node:
        return Node(atom.aval, constant=atom.val) if isinstance(atom, Literal) else nodes[atom]

    for eqn in jaxpr.eqns:
        operands = [read(atom) for atom in eqn.invars]
        if eqn.primitive.name in BRANCHES.keys() & calls.keys():
            branches = (graph(x, operands[1:], calls, site) for x in eqn.params["branches"])
            choices = zip(eqn.outvars, *branches, strict=True)
            results = [Node(var.aval, eqn, each, site=site or eqn) for var, *each in choices]
        elif eqn.primitive.name in calls:
            results = graph(eqn.params[calls[eqn.primitive.name]], operands, calls, site or eqn)
        else:
            results = []
            results += [
                Node(var.aval, eqn, operands, None, results, site or eqn) for var in eqn.outvars
            ]
        nodes.update(zip(eqn.outvars, results, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def needed(targets: Iterable[Node], known: Container[Node] = ()) -> list[Node]:
    """Returns ``targets`` and the nodes that they depend on, in topological order.

    A node in ``known`` is included, but its operands are not followed.
    """
    found, waiting = set(), list(targets)
    while waiting:
        if (node := waiting.pop()) not in found:
            found.add(node)
            waiting.extend(() if node in known else node.operands)
    return sorted(found, key=lambda node: node.serial)


def downstream(nodes: Sequence[Node], sources: Iterable[Node]) -> set[Node]:
    """Returns ``sources`` and their dependents among ``nodes``, which are in topological order."""
    found = set(sources)
    for node in nodes:
        if not found.isdisjoint(node.operands):
            found.add(node)
    return found


def evaluate(
    targets: Sequence[Node],
    values: dict[Node, Any],
    replace: Replace = lambda node, value: value,
) -> list[Any]:
    """Computes ``targets``. Each new value goes through ``replace`` and into ``values``."""
    for node in needed(targets, values):
        if node in values:
            continue
        if node.eqn is None:
            assert not node.is_input, "an input has no value"
            values[node] = node.constant
            continue
        result = bind(node.eqn, *(values[operand] for operand in node.operands))
        results = result if node.eqn.primitive.multiple_results else [result]
        for each, value in zip(node.results, results, strict=True):
            values[each] = replace(each, value)
    return [values[node] for node in targets]


def source_line(eqn: JaxprEqn) -> str:
    """Describes where ``eqn`` was traced: the innermost line of user code, or else of a library."""
    lines = jax_internals.frames_of(eqn)
    frames = [frame for line in reversed(lines) if (frame := _FRAME.fullmatch(line))]
    frames = [frame for frame in frames if not frame["file"].startswith(_PACKAGE)]
    frames.sort(key=lambda frame: bool(_LIBRARY.search(frame["file"])))
    if not frames:
        return ""
    file, line = frames[0]["file"], int(frames[0]["line"])
    code = linecache.getline(file, line).strip()
    return f"{file}:{line}" + (f", `{code}`" if code else "")
