"""Tracing a rule once for all the leaves of one shape.

XLA compiles a kernel once for all operations that are alike. Each leaf has its own step count, so
they are alike only if the leaf's place is an operand and not a constant. What depends on the count
alone, such as a bias correction, is computed for all leaves at once, as a vector.
"""

import math
from collections.abc import Callable, Sequence
from typing import Any

import jax
import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.extend.core import ClosedJaxpr, JaxprEqn, Literal

from gradtx.sparse.fence import fence
from gradtx.sparse.tracing.values import bind


def template(fn: Callable[..., Any], places: int, like: Any) -> Callable[[Array, Any], Any]:
    """``fn(place, arrays)``, for a place below ``places`` and arrays of the types of ``like``."""
    closed, shapes = jax.make_jaxpr(fn, return_shape=True)(np.uint32(0), like)
    jaxpr, constants = closed.jaxpr, dict(zip(closed.jaxpr.constvars, closed.consts, strict=True))
    first, *inputs = jaxpr.invars
    early, late, known, varies = [], [], {first, *constants}, {first}
    for eqn in jaxpr.eqns:
        reads = set(_variables(eqn.invars))
        if reads <= known and not eqn.effects and all(map(_is_one_number, eqn.outvars)):
            early.append(eqn)
            known.update(eqn.outvars)
            varies.update(eqn.outvars if reads & varies else ())
        else:
            late.append(eqn)
    used = dict.fromkeys(_variables([*(x for eqn in late for x in eqn.invars), *jaxpr.outvars]))
    each, common = ([var for var in used if var in kind] for kind in (varies, known - varies))

    def numbers(value: Array) -> tuple[list[Any], list[Any]]:
        env = _run(early, {**constants, first: value})
        return [jnp.reshape(env[var], ()) for var in each], [env[var] for var in common]

    vectors, scalars = fence(
        jax.vmap(numbers, out_axes=(0, None))(jnp.arange(places, dtype=jnp.uint32))
    )

    @jax.jit(inline=True)
    def run(place: Array, arrays: Any) -> Any:
        own = (
            lax.dynamic_slice(x, [place], [1]).reshape(var.aval.shape)
            for var, x in zip(each, vectors, strict=True)
        )
        values = [*own, *scalars, *jax.tree.leaves(arrays)]
        env = _run(late, dict(zip([*each, *common, *inputs], values, strict=True)))
        return jax.tree.unflatten(jax.tree.structure(shapes), _read(jaxpr.outvars, env))

    return run


def _run(eqns: Sequence[JaxprEqn], env: dict[Any, Any]) -> dict[Any, Any]:
    for eqn in eqns:
        operands = _read(eqn.invars, env)
        if eqn.primitive.name == "jit":  # XLA would inline the call again for each leaf.
            results = _call(eqn.params["jaxpr"], operands)
        else:
            results = bind(eqn, *operands)
        env.update(
            zip(eqn.outvars, results if eqn.primitive.multiple_results else [results], strict=True)
        )
    return env


def _call(closed: ClosedJaxpr, operands: list[Any]) -> list[Any]:
    jaxpr = closed.jaxpr
    given = zip([*jaxpr.constvars, *jaxpr.invars], [*closed.consts, *operands], strict=True)
    return _read(jaxpr.outvars, _run(jaxpr.eqns, dict(given)))


def _read(atoms: Sequence[Any], env: dict[Any, Any]) -> list[Any]:
    return [atom.val if isinstance(atom, Literal) else env[atom] for atom in atoms]


def _variables(atoms: Sequence[Any]) -> list[Any]:
    return [atom for atom in atoms if not isinstance(atom, Literal)]


def _is_one_number(var: Any) -> bool:
    return math.prod(var.aval.shape) == 1
