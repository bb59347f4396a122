"""Generating the C++ loops of a kernel.

Each value is treated as flat, in row-major order. A value that is smaller than the leaf has one
element for each row, or for each block of a row, and is computed in the loop at that depth. So a
reshape needs no code, and a broadcast is a use in an inner loop. A reduction is an inner loop of
its own, which recomputes its operand from the row while the row is in the processor's cache.
Anything that does not fit this pattern is refused, including every operation that mixes rows.
"""

import dataclasses
import itertools
import math
import textwrap
from collections.abc import Sequence

import jax.numpy as jnp
import numpy as np

from gradtx.backends.native import operations
from gradtx.backends.native.availability import Unavailable
from gradtx.backends.native.operations import literal, stored_type, value_type
from gradtx.backends.native.split import LAYOUT_OPERATIONS, Kind, Split
from gradtx.backends.program import size_of
from gradtx.base.aliases import ArrayLike
from gradtx.base.jaxprs import Node

_NUMBERS = Kind.NUMBER, Kind.NUMBER_OF_LEAF
_PREPARED = Kind.SCALAR, Kind.COALESCED, Kind.HISTORY
_ARRAYS = Kind.GRAD, Kind.TABLE
_REDUCTIONS = {
    "reduce_sum": "sum",
    "reduce_prod": "product",
    "reduce_or": "any",
    "reduce_and": "all",
    "reduce_max": "maximum",
    "reduce_min": "minimum",
}


@dataclasses.dataclass(frozen=True)
class Kernel:
    """A kernel's source, and the operands that a call passes to it.

    Attributes:
        numbers: The operands that all leaves share.
        prepared: Each leaf's first operands, which XLA computes.
        arrays: Each leaf's other operands: the gradient, the parameter and the slots.
        rows: The number of iterations of the outermost loop, for a dense leaf.
        widths: For each loop depth, the number of values in one iteration of the outermost loop.
    """

    source: str
    numbers: list[Node]
    prepared: list[Node]
    arrays: list[Node]
    rows: int
    widths: list[int]

    def operand_index(self, array: Node) -> int:
        """Returns the position of ``array`` among one leaf's operands."""
        return len(self.prepared) + self.arrays.index(array)


def emit(split: Split, *, sparse: bool) -> Kernel:
    try:
        return _Writer(split, sparse).kernel()
    except RecursionError:
        raise Unavailable("its rule is too long to translate") from None


@dataclasses.dataclass
class _Scope:
    """The body of a loop. Depth 0 is the loop over rows, and depth -1 is the function's body."""

    depth: int
    parent: "_Scope | None" = None
    lines: list[str] = dataclasses.field(default_factory=list)
    names: dict[Node, str] = dataclasses.field(default_factory=dict)
    has_loops: bool = False

    def at(self, depth: int) -> "_Scope":
        return self.parent.at(depth) if self.parent and self.depth > depth else self

    def down_to(self, depth: int) -> "_Scope":
        return self if self.depth >= depth else _Scope(self.depth + 1, self).down_to(depth)


class _Writer:
    def __init__(self, split: Split, sparse: bool) -> None:
        self.split, self.sparse, self.reads = split, sparse, split.reads
        self.numbers = [node for node, kind in self.reads.items() if kind in _NUMBERS]
        self.prepared = [node for node, kind in self.reads.items() if kind in _PREPARED]
        self.arrays = [node for node, kind in self.reads.items() if kind in _ARRAYS]
        self.arrays += [x.over for x in split.outputs if x.over and x.over not in self.arrays]
        self.uniform = self._uniform()
        varying = [x for x in (*self.reads, *split.computed) if x not in self.uniform]
        varying = [x for x in varying if self.reads.get(x) is not Kind.HISTORY]
        sizes = {size_of(x) for x in (*varying, *(output.value for output in split.outputs))}
        self.sizes = sorted(sizes | ({split.rows} if sparse else set()))
        if any(large % small for small, large in itertools.pairwise([split.rows, *self.sizes])):
            raise _unsupported_axes()
        self.top = _Scope(-1)
        self.serial = itertools.count()

    def kernel(self) -> Kernel:
        widths = [size // self.sizes[0] for size in self.sizes]
        for n, width in list(enumerate(widths))[1:]:
            # A sparse kernel has its widths compiled in. A model has few distinct embedding widths,
            # and a short loop is much faster if its length is a constant.
            known = width if self.sparse else f"leaf.widths[{n}]"
            self.top.lines.append(f"const int64_t width{n} = {known};")
            self.top.lines += [f"const int64_t size{n} = width{n} / width{n - 1};"] * (n > 1)
        self._declare_arrays()
        deepest = self.top.down_to(max(self._depth(x.value) for x in self.split.outputs))
        stores = [self._store(n, deepest) for n in range(len(self.split.outputs))]
        # Each depth stores after its inner loops, so an in-place write follows every read.
        scope = deepest
        while scope.parent:
            scope.lines += [line for depth, line in stores if depth == scope.depth]
            scope = self._close(scope)
        coalesced = sum(output.over is None for output in self.split.outputs)
        inputs = len(self.prepared) + len(self.arrays)
        counts = len(self.numbers), inputs, len(self.split.outputs), coalesced
        kind = "READS_ROWS" if self.split.only_reads else "SPARSE" if self.sparse else "DENSE"
        source = (
            '#include "kernel.h"\n\n'
            "static void run(const Leaf& leaf, int64_t begin, int64_t end) {\n"
            f"{_indented(self.top.lines)}\n}}\n\n"
            "// The counts of shared numbers, inputs, outputs, and outputs that are new arrays.\n"
            f"HANDLER(run, {kind}, {', '.join(map(str, counts))})\n"
        )
        return Kernel(source, self.numbers, self.prepared, self.arrays, self.sizes[0], widths)

    def _uniform(self) -> set[Node]:
        """Finds the nodes whose value is the same for every element, whatever their shape."""
        found = {x for x, kind in self.reads.items() if kind in (*_NUMBERS, Kind.SCALAR, Kind.TRUE)}
        for node in self.split.computed:
            found.update(x for x in node.operands if x.constant is not None)
            if node.operation not in _REDUCTIONS and found.issuperset(node.operands):
                found.add(node)
        return found | {x.value for x in self.split.outputs if x.value.constant is not None}

    def _depth(self, node: Node) -> int:
        return self.sizes.index(size_of(node))

    def _array(self, node: Node) -> str:
        """Names an array by its role, so that no text from the user enters the source."""
        inputs = self.split.program.inputs
        if node in (inputs.update, inputs.param):
            return "grad" if node is inputs.update else "param"
        return f"slot{self.arrays.index(node)}"

    def _source(self, node: Node) -> str:
        return f"given{self.prepared.index(node)}" if node in self.prepared else self._array(node)

    def _target(self, n: int) -> str:
        over = self.split.outputs[n].over
        return f"new_{self._array(over)}" if over else f"update{n}"

    def _declare_arrays(self) -> None:
        for n, node in enumerate([*self.prepared, *self.arrays]):
            if n < len(self.prepared) or self.reads.get(node) in _ARRAYS:
                kind, name = stored_type(node.aval.dtype), self._source(node)
                name = "values" if self.sparse and name == "grad" else name
                self.top.lines.append(f"const {kind}* {name} = (const {kind}*)leaf.in[{n}];")
        for n, output in enumerate(self.split.outputs):
            kind = stored_type(output.value.aval.dtype)
            self.top.lines.append(f"{kind}* {self._target(n)} = ({kind}*)leaf.out[{n}];")

    def _element(self, kind: Kind, depth: int) -> str:
        """Returns C++ for the index of the current element, in an array of this kind."""
        if self.sparse and kind is Kind.GRAD:
            return f"j{depth}" if depth else "0"
        row = "position" if self.sparse and kind is Kind.COALESCED else "row"
        return f"{row} * width{depth} + j{depth}" if depth else row

    def _store(self, n: int, scope: _Scope) -> tuple[int, str]:
        output = self.split.outputs[n]
        node, depth = output.value, self._depth(output.value)
        if output.over and (output.over.aval.shape, output.over.aval.dtype) != (
            node.aval.shape,
            node.aval.dtype,
        ):
            raise Unavailable("its state does not have the shapes that init gives")
        at = self._element(Kind.TABLE if output.over else Kind.COALESCED, depth)
        if node.operation == "bitcast_convert_type" and node.aval.dtype == np.float16:
            node = node.operands[0]  # The compiler would not cancel decoding and encoding the bits.
        value = operations.stored(self._value(node, scope), node.aval.dtype)
        return depth, f"{self._target(n)}[{at}] = {value};"

    def _value(self, node: Node, scope: _Scope) -> str:
        """Returns the C++ name of the node's value, defined in the outermost loop possible."""
        if node.constant is not None:
            return literal(node.constant, node.aval.dtype)
        scope = scope.at(-1 if node in self.uniform else self._depth(node))
        if node in scope.names:
            return scope.names[node]
        if node in self.reads:
            name = self._define(node, scope, self._read(node, scope.depth))
        elif node.operation == "gather" and self.reads.get(node.operands[0]) is Kind.HISTORY:
            history, index = node.operands  # Catch-up masks the index, so it is inside the array.
            name = self._define(
                node, scope, f"{self._source(history)}[{self._value(index, scope)}]"
            )
        elif node.operation in _REDUCTIONS:
            name = self._reduced(node, scope)
        elif node.operation in LAYOUT_OPERATIONS:
            self._check_order(node)
            name = self._value(node.operands[0], scope)
        else:
            operations.expression(node, ["x"] * len(node.operands))  # Raises if it is unsupported.
            for operand in node.operands:
                self._check_broadcast(operand, operand.aval.shape, node)
            operands = [self._value(operand, scope) for operand in node.operands]
            name = self._define(node, scope, operations.expression(node, operands))
        scope.names[node] = name
        return name

    def _define(self, node: Node, scope: _Scope, expression: str) -> str:
        name = f"{'c' if scope.depth < 0 else 'v'}{next(self.serial)}"
        scope.lines.append(f"const {value_type(node.aval.dtype)} {name} = {expression};")
        return name

    def _read(self, node: Node, depth: int) -> str:
        kind, dtype = self.reads[node], node.aval.dtype
        if kind is Kind.TRUE:
            return "true"
        if kind is Kind.INDEX:
            return f"uint32_t({self._element(Kind.TABLE, depth)})"
        if kind in _NUMBERS:
            array = f"((const {stored_type(dtype)}*)leaf.numbers[{self.numbers.index(node)}])"
            at = "0" if kind is Kind.NUMBER else "leaf.index"
        else:
            array, at = (
                self._source(node),
                "0" if kind is Kind.SCALAR else self._element(kind, depth),
            )
        return operations.loaded(f"{array}[{at}]", dtype)

    def _reduced(self, node: Node, scope: _Scope) -> str:
        assert node.eqn
        assert node.operation
        (operand,), dtype = node.operands, node.aval.dtype
        shape = operand.aval.shape
        kept = [1 if axis in node.eqn.params["axes"] else n for axis, n in enumerate(shape)]
        if not _is_prefix(kept, shape) or size_of(operand) not in self.sizes:
            raise _unsupported_axes()
        if size_of(operand) == size_of(node):
            return self._value(operand, scope)
        if dtype.name in ("bfloat16", "float16"):
            raise operations.no_translation(node)
        kind, combine = value_type(dtype), _REDUCTIONS[node.operation]
        name, inner = f"v{next(self.serial)}", scope.down_to(self._depth(operand))
        j, value = f"j{inner.depth}", self._value(operand, inner)
        scope.lines.append(f"{kind} {name} = {literal(_identity(combine, dtype), dtype)};")
        first, end = self._bounds(inner.depth)
        span = [
            f"const int64_t stop = minimum(start + SPAN, {end});",
            f"{kind} terms[SPAN];",
            *_loop(j, "start", "stop", [*inner.lines, f"terms[{j} - start] = {value};"], simd=True),
            f"{name} = folded<{kind}, {combine}>({name}, terms, stop - start);",
        ]
        around = inner.at(inner.depth - 1)
        around.lines += _loop("start", first, end, span, step=" += SPAN")
        around.has_loops = True
        while around is not scope:
            around = self._close(around)
        return name

    def _close(self, scope: _Scope) -> _Scope:
        """Adds the finished loop to the enclosing scope, and returns that scope."""
        around, simd = scope.at(scope.depth - 1), not scope.has_loops
        if scope.depth:
            around.lines += _loop(f"j{scope.depth}", *self._bounds(scope.depth), scope.lines, simd)
        elif self.sparse:
            around.lines += _loop("r", "begin - AHEAD", "end", self._start_of_row() + scope.lines)
        else:
            around.lines += _loop("row", "begin", "end", scope.lines, simd)
        around.has_loops = True
        return around

    def _bounds(self, depth: int) -> tuple[str, str]:
        """Returns the range of ``j``, which counts this depth's values from the row's start."""
        if depth == 1:
            return "0", "width1"
        return f"j{depth - 1} * size{depth}", f"(j{depth - 1} + 1) * size{depth}"

    def _start_of_row(self) -> list[str]:
        """Returns the start of the sparse loop's body, which prefetches and sums repeated ids."""

        def width(node: Node) -> str:
            return f"width{depth}" if (depth := self._depth(node)) else "1"

        ahead, grad = [], []
        for node, kind in self.reads.items():
            if kind is Kind.TABLE:
                ahead.append(
                    f"prefetch({self._array(node)} + next * {width(node)}, {width(node)});"
                )
            if kind is Kind.GRAD:
                first = "leaf.rows.sources[leaf.rows.starts[r + AHEAD]]"
                ahead.append(f"prefetch(values + {first} * {width(node)}, {width(node)});")
                kind_name = stored_type(node.aval.dtype)
                grad = [f"const {kind_name}* grad = summed(leaf.rows, values, r, {width(node)});"]
        return [
            "if (r + AHEAD < end) {",
            _indented(["const int64_t next = leaf.rows.ids[r + AHEAD];", *ahead]),
            "}",
            "if (r < begin) continue;",
            "const int64_t row = leaf.rows.ids[r], position = position_of(leaf.rows, r);",
            *grad,
        ]

    def _check_order(self, node: Node) -> None:
        assert node.eqn
        operand, params = node.operands[0], node.eqn.params
        if node.operation == "broadcast_in_dim":
            axes = params["broadcast_dimensions"]
            sizes = dict(zip(axes, operand.aval.shape, strict=True))
            self._check_broadcast(operand, [sizes.get(x, 1) for x in range(node.aval.ndim)], node)
            if list(axes) != sorted(axes) and operand not in self.uniform:
                raise _unsupported_axes()
        if params.get("dimensions") is not None and node.operation == "reshape":
            raise operations.no_translation(node)

    def _check_broadcast(self, operand: Node, shape: Sequence[int], user: Node) -> None:
        if operand not in self.uniform and shape and not _is_prefix(shape, user.aval.shape):
            raise _unsupported_axes()


def _is_prefix(small: Sequence[int], large: Sequence[int]) -> bool:
    """Tells whether ``small`` is some leading sizes of ``large``, followed by ones."""
    same = next(
        (n for n, (a, b) in enumerate(zip(small, large, strict=False)) if a != b), len(small)
    )
    return len(small) == len(large) and all(size == 1 for size in small[same:])


def _identity(combine: str, dtype: np.dtype) -> ArrayLike:
    """Returns the value that a reduction starts from."""
    if combine not in ("maximum", "minimum"):
        return np.array({"product": 1, "all": -1}.get(combine, 0)).astype(dtype)
    if dtype == jnp.bool_:
        return combine == "minimum"
    if jnp.issubdtype(dtype, jnp.floating):
        return -math.inf if combine == "maximum" else math.inf
    return jnp.iinfo(dtype).min if combine == "maximum" else jnp.iinfo(dtype).max


def _loop(
    index: str, first: str, end: str, body: list[str], simd: bool = False, step: str = "++"
) -> list[str]:
    head = f"for (int64_t {index} = {first}; {index} < {end}; {index}{step}) {{"
    return [*["#pragma omp simd"] * simd, head, _indented(body), "}"]


def _unsupported_axes() -> Unavailable:
    return Unavailable("its rule reduces or broadcasts along axes other than a row's trailing axes")


def _indented(lines: list[str]) -> str:
    return textwrap.indent("\n".join(lines), "  ")
