"""What the evaluator knows about each variable."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import Array

from gradtx import dtypes
from gradtx.jax_internals import JaxprEqn, bind
from gradtx.sparse.indexing import is_more

RowReader: TypeAlias = Callable[[Array, int], Array | None]
"""From a vector of clean ids and their depth to a table's rows, or ``None`` to read the array."""


class Lazy:
    """``compute(*inputs)``, run at most once, when it is asked for. Long chains do not recurse."""

    def __init__(self, compute: Callable[..., Any], *inputs: "Lazy") -> None:
        self._compute: Callable[..., Any] | None = compute
        self._inputs = inputs
        self._result: Any = None

    @classmethod
    def of(cls, result: Any) -> "Lazy":
        lazy = cls(lambda: result)
        lazy.get()
        return lazy

    def get(self) -> Any:
        stack = [self]
        while stack:
            top = stack[-1]
            if waiting := [each for each in top._inputs if each._compute]:
                stack += waiting
                continue
            if top._compute:
                top._result = top._compute(*(each._result for each in top._inputs))
                top._compute, top._inputs = None, ()
            stack.pop()
        return self._result


class Origin(NamedTuple):
    """The equation that computed a value, which can be run again on some rows.

    Attributes:
        result: Which of its results the value is.
        height: The length of the longest chain of such equations behind it.
        size: How many there are, counting each once for each use.
    """

    eqn: JaxprEqn
    inputs: Sequence["Value"]
    result: int
    height: int
    size: int


class Deferred(NamedTuple):
    """An array that is computed only if something needs all of it."""

    shape: tuple[int, ...]
    whole: Lazy


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """An ordinary array.

    Attributes:
        given: The array, or a ``Deferred`` one.
        cause: The equation to blame, should this become a table's gradient.
        is_cotangent: Whether it depends on the cotangent of the loss.
        is_table: Whether it is a parameter, or has an ``origin`` that leads to the rows of one.
        read_rows: For a parameter, the fast way to look it up.
        is_computed: For a parameter, whether its whole array costs a pass over the table.
    """

    given: Any
    cause: JaxprEqn | None = None
    is_cotangent: bool = False
    is_table: bool = False
    origin: Origin | None = None
    read_rows: RowReader | None = None
    is_computed: bool = False

    @property
    def shape(self) -> tuple[int, ...]:
        return dtypes.shape_of(self.given)

    @property
    def whole(self) -> Lazy:
        return self.given.whole if isinstance(self.given, Deferred) else Lazy.of(self.given)

    @property
    def array(self) -> Any:
        return self.whole.get() if isinstance(self.given, Deferred) else self.given

    @property
    def is_derived(self) -> bool:
        """Whether computing only the rows that are looked up saves work."""
        return self.is_computed or self.origin is not None


class Term(NamedTuple):
    """Some rows of an array that is taken as ``num_rows`` rows, in row-major order.

    Attributes:
        ids: A vector of ``size`` clean ids, which may repeat.
        values: One row for each, in any shape that starts with ``size``. Padding holds anything.
        is_widened: Whether the loss read only part of each row, and the rest is zeros.
    """

    ids: Lazy
    values: Lazy
    size: int
    num_rows: int
    is_widened: bool = False


@dataclasses.dataclass(eq=False)
class Accumulator:
    """What a ``scan`` carries into an iteration, assumed to be only ever added to."""

    misused: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """Zeros, or a cotangent that is the sum of some rows and perhaps a ``scan``'s accumulator.

    Both forms are lazy: an activation that is indexed looks just like a table until it is used.

    Attributes:
        whole: The same value as JAX would have computed it.
    """

    aval: Any
    whole: Lazy
    terms: tuple[Term, ...] = ()
    accumulators: tuple[Accumulator, ...] = ()

    @property
    def shape(self) -> tuple[int, ...]:
        return self.aval.shape

    @property
    def array(self) -> Array:
        return self.whole.get()

    @property
    def is_cotangent(self) -> bool:
        return bool(self.terms or self.accumulators)


Value: TypeAlias = Dense | Rows


def is_zero(value: Value) -> bool:
    return isinstance(value, Rows) and not value.is_cotangent


def is_table(value: Value) -> bool:
    return isinstance(value, Dense) and value.is_table


def depth_for(shape: Sequence[int], num_rows: int) -> int:
    """How many leading axes make that many rows, or 0 if none do."""
    depths = range(1, len(shape) + 1)
    return next((depth for depth in depths if math.prod(shape[:depth]) == num_rows), 0)


def has_elements(shape: Sequence[int]) -> bool:
    return not any(is_more(1, size) for size in shape)


def out_shape(eqn: JaxprEqn, result: int = 0) -> tuple[int, ...]:
    return dtypes.shape_of(eqn.outvars[result].aval)


def in_shape(eqn: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return dtypes.shape_of(eqn.invars[operand].aval)


def replay(eqn: JaxprEqn, *arrays: Any) -> Sequence[Any]:
    """An equation's results, on whole arrays."""
    results = bind(eqn, *arrays)
    return results if eqn.primitive.multiple_results else [results]


def later(eqn: JaxprEqn, compute: Callable[..., Any], *inputs: Lazy) -> Lazy:
    """Work in place of an equation, which runs on that equation's mesh."""

    def in_context(*arrays: Any) -> Any:
        with eqn.ctx.manager:
            return compute(*arrays)

    return Lazy(in_context, *inputs)


def for_inner_trace(value: Value) -> Dense:
    """The value with nothing left to compute, since an inner trace's arrays must not outlive it."""
    if isinstance(value, Dense):
        value.whole.get()
        return value
    return Dense(value.array, None, value.is_cotangent)
