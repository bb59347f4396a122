"""What the evaluator knows about each variable."""

import dataclasses
import functools
import operator
from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax.numpy as jnp
from jax import Array
from jax.extend.core import JaxprEqn

from gradtx import meshes
from gradtx.jaxprs import bind

Term: TypeAlias = Callable[[], tuple[Array, Array]]
"""Computes a vector of clean ids and their rows."""


@dataclasses.dataclass(frozen=True)
class Lookup:
    """A gather or a slice, which can be run on any array of its table's shape."""

    eqn: JaxprEqn
    where: Sequence[Any]
    changes: Mapping[str, Any] = dataclasses.field(default_factory=dict)

    def __call__(self, array: Array) -> Array:
        return bind(self.eqn, array, *self.where, **self.changes)


@dataclasses.dataclass
class Dense:
    """An ordinary array.

    Attributes:
        cause: The equation to blame, should this become a table's gradient.
        read: For a parameter, or a cast or multiple of one: gives the result of a lookup without
            the array, by looking up first and casting or scaling afterwards.
    """

    array: Any
    cause: JaxprEqn | None = None
    read: Callable[[Lookup], Array] | None = None


@dataclasses.dataclass
class Accumulator:
    """What a ``scan`` carries into an iteration, assumed to be only ever added to."""

    misused: bool = False


@dataclasses.dataclass
class Rows:
    """Zeros, plus some rows, plus perhaps a ``scan``'s accumulator.

    Both forms are lazy: an activation that is indexed looks just like a table until it is used.

    Attributes:
        terms: The rows.
        summands: The same value as JAX would have computed it, in whole arrays.
    """

    aval: Any
    terms: tuple[Term, ...]
    summands: tuple[Callable[[], Array], ...]
    accumulators: tuple[Accumulator, ...] = ()

    @functools.cached_property
    def array(self) -> Array:
        for accumulator in self.accumulators:
            accumulator.misused = True
        return functools.reduce(operator.add, (summand() for summand in self.summands))

    @functools.cached_property
    def rows(self) -> tuple[Array, Array]:
        if not self.terms:
            return jnp.zeros(0, jnp.int32), jnp.zeros((0, *self.aval.shape[1:]), self.aval.dtype)
        ids, values = zip(*(term() for term in self.terms), strict=True)
        return jnp.concatenate(ids), jnp.concatenate(values)

    @property
    def is_zero(self) -> bool:
        return not self.terms and not self.accumulators


Value: TypeAlias = Dense | Rows


def bind_rows(eqn: JaxprEqn, *arrays: Any, **changes: Any) -> Any:
    """Runs an equation on some rows in place of its table. Every device has all of them."""
    axes = frozenset().union(*map(meshes.varying_axes, arrays))
    if eqn.params.get("out_sharding") is not None:
        changes["out_sharding"] = None
    return bind(eqn, *(meshes.varying(meshes.replicated(x), axes) for x in arrays), **changes)


def replay(eqn: JaxprEqn, inputs: Sequence[Value]) -> Any:
    """Runs an equation on whole arrays."""
    return bind(eqn, *(value.array for value in inputs))
