"""Calling a function with substitutes for its tables, computing only the rows that it looks up.

``up_to_date`` uses this to give a loss caught-up rows without a pass over the whole table.
"""

from collections.abc import Callable, Mapping
from typing import Any, Protocol

import jax
import jax.numpy as jnp
from jax import Array
from jax.ad_checkpoint import checkpoint_name

from gradtx.base import dtypes, jax_internals, meshes
from gradtx.base.aliases import Params
from gradtx.base.jax_internals import Tracer
from gradtx.base.paths import Leaves, Path
from gradtx.sparse import indexing
from gradtx.sparse.tracing.evaluate import evaluate
from gradtx.sparse.tracing.values import Deferred, Dense, Lazy

_MARK = "gradtx.substitute"


class Substitute(Protocol):
    """The value that a function reads instead of a stored parameter."""

    def rows(self, ids: Array, depth: int) -> Array | None:
        """Returns the rows at clean ids, or ``None`` if they must be read from ``whole()``."""

    def whole(self) -> Array:
        """Returns the whole array."""


def call_with(
    fn: Callable[[Params], Any], params: Params, substitutes: Mapping[Path, Substitute]
) -> Any:
    """Calls ``fn(params)`` with the leaves at some paths replaced by substitutes.

    The gradient with respect to a substitute passes straight through to the stored parameter.
    """
    leaves, results = Leaves(params), []

    def of_tables(*tables: Array) -> list[Any]:
        given = dict(zip(substitutes, tables, strict=True))
        results.append(jax.tree.flatten(fn(leaves.rebuild({**leaves, **given}))))
        # A result may hold strings or other objects, which a jaxpr cannot return.
        return [x for x in results[0][0] if isinstance(x, Tracer)]

    inputs = {path: _as_input(leaves[path], each) for path, each in substitutes.items()}
    try:
        program = jax.make_jaxpr(of_tables)(*(leaves[path] for path in inputs))
    except jax.errors.JAXTypeError:  # Outside jit, fn may branch on values or pass them to NumPy.
        return fn(leaves.rebuild({**leaves, **{path: x.array for path, x in inputs.items()}}))
    computed = (value.array for value in evaluate(program, list(inputs.values())))
    found, structure = results[0]
    filled = (next(computed) if isinstance(x, Tracer) else x for x in found)
    return jax.tree.unflatten(structure, filled)


def reads_a_substitute(program: Any) -> bool:
    """Returns whether a jaxpr reads any substitute."""
    names = (x for x in jax_internals.equations(program) if x.primitive.name == "name")
    return any(eqn.params["name"] == _MARK for eqn in names)


def _as_input(table: indexing.AnyArray, substitute: Substitute) -> Dense:
    def read_rows(ids: Array, depth: int) -> Array | None:
        rows = substitute.rows(ids, depth)
        return None if rows is None else with_tangent_of(indexing.gather(table, ids, depth), rows)

    whole = Lazy(lambda: with_tangent_of(jnp.asarray(table), substitute.whole()))
    deferred = Deferred(dtypes.shape_of(table), whole)
    return Dense(deferred, is_table=True, read_rows=read_rows, is_computed=True)


def with_tangent_of(old: Array, new: Array) -> Array:
    """Returns ``new``, whose derivative is taken to be that of ``old``."""
    return _new_with_old_tangent(*meshes.varying_alike(old, new))


@jax.custom_jvp
def _new_with_old_tangent(old: Array, new: Array) -> Array:
    return checkpoint_name(new, _MARK)


_new_with_old_tangent.defjvp(
    lambda primals, tangents: (_new_with_old_tangent(*primals), tangents[0])
)
