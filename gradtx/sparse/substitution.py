"""Calling a function with other values in its tables, at the cost of the rows that it looks up."""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx import dtypes, jax_internals, meshes
from gradtx.aliases import PyTree
from gradtx.paths import Leaves, Path
from gradtx.sparse import indexing
from gradtx.sparse.tracing.evaluate import evaluate
from gradtx.sparse.tracing.values import Deferred, Dense, Lazy

_MARK = "gradtx.substitute"


class Substitute(Protocol):
    """The value to read in place of a leaf's."""

    def rows(self, ids: Array, depth: int) -> Array | None: ...

    def whole(self) -> Array: ...


def call_with(
    fn: Callable[[PyTree], Any], params: PyTree, substitutes: Mapping[Path, Substitute]
) -> Any:
    """``fn(params)`` with those values, whose derivatives are the parameters' own."""
    leaves, results = Leaves(params), []

    def of_tables(*tables: Array) -> list[Any]:
        given = dict(zip(substitutes, tables, strict=True))
        results.append(jax.tree.flatten(fn(leaves.rebuild({**leaves, **given}))))
        # A result may hold strings and the like, which cannot leave through a jaxpr.
        return [x for x in results[0][0] if isinstance(x, jax.core.Tracer)]

    inputs = {path: _as_input(leaves[path], each) for path, each in substitutes.items()}
    try:
        program = jax.make_jaxpr(of_tables)(*(leaves[path] for path in inputs))
    except jax.errors.JAXTypeError:  # Outside jit, it may branch on values or pass them to NumPy.
        return fn(leaves.rebuild({**leaves, **{path: x.array for path, x in inputs.items()}}))
    computed = (value.array for value in evaluate(program, list(inputs.values())))
    found, structure = results[0]
    filled = (next(computed) if isinstance(x, jax.core.Tracer) else x for x in found)
    return jax.tree.unflatten(structure, filled)


def is_in(program: Any) -> bool:
    """Whether a jaxpr reads any substitute."""
    names = (x for x in jax_internals.equations(program) if x.primitive.name == "name")
    return any(eqn.params["name"] == _MARK for eqn in names)


def _as_input(table: Any, substitute: Substitute) -> Dense:
    def read_rows(ids: Array, depth: int) -> Array | None:
        rows = substitute.rows(ids, depth)
        return None if rows is None else _in_place_of(indexing.gather(table, ids, depth), rows)

    whole = Lazy(lambda: _in_place_of(jnp.asarray(table), substitute.whole()))
    deferred = Deferred(dtypes.shape_of(table), whole)
    return Dense(deferred, is_table=True, read_rows=read_rows, is_computed=True)


def _in_place_of(old: Array, new: Array) -> Array:
    return _second(*meshes.varying_alike(old, new))


@jax.custom_jvp
def _second(old: Array, new: Array) -> Array:
    return checkpoint_name(new, _MARK)


_second.defjvp(lambda primals, tangents: (_second(*primals), tangents[0]))
