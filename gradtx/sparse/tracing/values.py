"""The evaluator's values: each variable of a jaxpr is either ``Dense`` or ``Rows``."""

import dataclasses
import math
from collections.abc import Callable, Sequence
from typing import Any, NamedTuple, TypeAlias

from jax import Array

from gradtx.base import dtypes
from gradtx.base.jax_internals import JaxprEqn, bind
from gradtx.sparse.bags import Bags
from gradtx.sparse.indexing import is_known_greater

RowReader: TypeAlias = Callable[[Array, int], Array | None]
"""Maps clean ids and their depth to a table's rows. ``None`` means to read the array instead."""

RowPooler: TypeAlias = Callable[[Array, int, Bags], Array | None]
"""As ``RowReader``, but it returns the weighted sum of each bag's rows. Padding adds nothing."""


class Lazy:
    """``compute(*inputs)``, evaluated on first use and then cached.

    ``get`` uses an explicit stack, so a long chain of inputs cannot exceed the recursion limit.
    """

    def __init__(self, compute: Callable[..., Any], *inputs: "Lazy") -> None:
        self._compute: Callable[..., Any] | None = compute
        self._inputs = inputs
        self._result: Any = None

    @classmethod
    def of(cls, result: Any) -> "Lazy":
        """Wraps a result that is already computed."""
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


class Spread(Lazy):
    """The values of a term, where they are known to equal ``bags.get().spread()``.

    Whatever derives other values from these gets a plain ``Lazy``, and so forgets the bags.
    """

    def __init__(self, bags: Lazy, values: Lazy) -> None:
        super().__init__(lambda array: array, values)
        self.bags = bags


class Origin(NamedTuple):
    """The equation that computed a value, kept so that it can be rerun on only some rows.

    Attributes:
        eqn: The equation.
        inputs: The equation's operands.
        result: The value's position among the equation's results.
        height: The length of the longest chain of origins that ends here.
        size: The number of origins behind the value, where a shared one counts once for each use.
    """

    eqn: JaxprEqn
    inputs: Sequence["Value"]
    result: int
    height: int
    size: int


class Deferred(NamedTuple):
    """An array that is computed only if an operation needs the whole of it."""

    shape: tuple[int, ...]
    whole: Lazy


@dataclasses.dataclass(frozen=True, eq=False)
class Dense:
    """An ordinary array.

    Attributes:
        data: The array, or a ``Deferred`` array.
        cause: The equation to report to the user if this value becomes a table's dense gradient.
        is_cotangent: Whether the value depends on the cotangent of the loss.
        is_table: Whether the value is a parameter, or its rows are computed from a parameter's
            rows.
        origin: How to recompute some rows of the value, if that is possible.
        read_rows: For a parameter, a function to use for lookups instead of a gather.
        is_computed: For a parameter, whether producing the whole array takes a pass over the table,
            as it does under catch-up.
        pool_rows: For a parameter, a function that looks rows up and sums them in one pass.
        made_by: The equation that computed the value and its operands, if it may be part of a bag.
    """

    data: Any
    cause: JaxprEqn | None = None
    is_cotangent: bool = False
    is_table: bool = False
    origin: Origin | None = None
    read_rows: RowReader | None = None
    is_computed: bool = False
    pool_rows: RowPooler | None = None
    made_by: tuple[JaxprEqn, Sequence["Value"]] | None = None

    @property
    def shape(self) -> tuple[int, ...]:
        return dtypes.shape_of(self.data)

    @property
    def whole(self) -> Lazy:
        return self.data.whole if isinstance(self.data, Deferred) else Lazy.of(self.data)

    @property
    def array(self) -> Any:
        return self.whole.get() if isinstance(self.data, Deferred) else self.data

    @property
    def is_derived(self) -> bool:
        """Whether computing only the looked-up rows is cheaper than computing the whole array."""
        return self.is_computed or self.origin is not None


class Term(NamedTuple):
    """Some rows of an array, as ids and values. A sparse cotangent is a sum of terms.

    Attributes:
        ids: A vector of clean ids, which may repeat.
        values: One row for each id, in any shape whose first axis is ``size``. Padding may hold any
            values.
        size: The number of ids.
        num_rows: The number of rows that the array is viewed as having, in row-major order.
        is_widened: Whether the loss read only part of each row, and zeros fill the rest.
    """

    ids: Lazy
    values: Lazy
    size: int
    num_rows: int
    is_widened: bool = False


@dataclasses.dataclass(eq=False)
class Accumulator:
    """A placeholder for the gradient that a ``scan`` carries into an iteration.

    Attributes:
        misused: Whether the loop's body did anything with the carry other than add rows to it.
    """

    misused: bool = False


@dataclasses.dataclass(frozen=True, eq=False)
class Rows:
    """A sparse cotangent: a sum of terms, and perhaps of a ``scan``'s carry. With neither, zeros.

    The sparse and the dense form are both lazy. The cotangent of an indexed activation looks just
    like a table's, and only later operations show which form is needed.

    Attributes:
        aval: The abstract value of the whole array.
        whole: The dense array, as JAX would have computed it.
        terms: The rows to sum.
        accumulators: The ``scan`` carries that are also part of the sum.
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
    """Returns the number of leading axes whose sizes multiply to ``num_rows``, or 0 if none do."""
    depths = range(1, len(shape) + 1)
    return next((depth for depth in depths if math.prod(shape[:depth]) == num_rows), 0)


def has_elements(shape: Sequence[int]) -> bool:
    return not any(is_known_greater(1, size) for size in shape)


def out_shape(eqn: JaxprEqn, result: int = 0) -> tuple[int, ...]:
    return dtypes.shape_of(eqn.outvars[result].aval)


def in_shape(eqn: JaxprEqn, operand: int = 0) -> tuple[int, ...]:
    return dtypes.shape_of(eqn.invars[operand].aval)


def replay(eqn: JaxprEqn, *arrays: Any) -> Sequence[Any]:
    """Runs an equation on whole arrays, and returns a sequence of its results."""
    results = bind(eqn, *arrays)
    return results if eqn.primitive.multiple_results else [results]


def lazy_on_mesh(eqn: JaxprEqn, compute: Callable[..., Any], *inputs: Lazy) -> Lazy:
    """Returns a ``Lazy`` that runs in the equation's context, which includes its mesh."""

    def in_context(*arrays: Any) -> Any:
        with eqn.ctx.manager:
            return compute(*arrays)

    return Lazy(in_context, *inputs)


def for_inner_trace(value: Value) -> Dense:
    """Computes a lazy value now, before a nested trace uses it.

    If the value were first computed inside that trace, it would cache tracers that must not escape.
    """
    if isinstance(value, Dense):
        value.whole.get()
        return dataclasses.replace(value, made_by=None) if value.made_by else value
    return Dense(value.array, None, value.is_cotangent)
