"""The evaluator's main loop, and its handling of nested jaxprs."""

import dataclasses
from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array, lax
from jax.ad_checkpoint import checkpoint_name

from gradtx.base import dtypes, jax_internals
from gradtx.base.jax_internals import JaxprEqn, Literal
from gradtx.sparse.tracing import backward, cond, forward, pooling
from gradtx.sparse.tracing.blame import blame
from gradtx.sparse.tracing.scan import Scan
from gradtx.sparse.tracing.values import Dense, Lazy, Rows, Value, for_inner_trace, is_table, replay

_CALLS = jax_internals.JIT | jax_internals.CHECKPOINT | jax_internals.PLAIN_CALLS
_COTANGENT = "gradtx_cotangent"


def cotangent_of(loss: Array) -> Array:
    """Returns the 1 that starts the backward pass, tagged so that the evaluator can find it.

    Only values that depend on this cotangent may become sparse.
    """
    return checkpoint_name(jnp.ones_like(loss), _COTANGENT)


def evaluate(program: Any, inputs: Sequence[Value]) -> list[Value]:
    """Evaluates an open or closed jaxpr."""
    jaxpr, constants = jax_internals.open_jaxpr(program)
    known: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, map(Dense, constants), strict=True))

    def read(atom: Any) -> Value:
        return _literal(atom) if isinstance(atom, Literal) else known[atom]

    # Outside jit the arrays take memory, so each is dropped after its last use.
    steps = [*(eqn.invars for eqn in jaxpr.eqns), jaxpr.outvars]
    last_use = {x: n for n, atoms in enumerate(steps) for x in atoms if not isinstance(x, Literal)}
    for n, eqn in enumerate(jaxpr.eqns):
        outputs = _evaluate_equation(eqn, [read(atom) for atom in eqn.invars])
        known.update(zip(eqn.outvars, outputs, strict=True))
        for atom in (x for x in eqn.invars if not isinstance(x, Literal) and last_use[x] == n):
            known.pop(atom, None)
    return [read(atom) for atom in jaxpr.outvars]


def _literal(atom: Literal) -> Value:
    is_number = dtypes.is_trainable(atom.aval) and not dtypes.shape_of(atom.aval)
    if is_number and atom.val == 0 and not np.signbit(np.real(np.asarray(atom.val, complex))):
        return Rows(atom.aval, Lazy.of(atom.val))
    return Dense(atom.val)


def _evaluate_equation(eqn: JaxprEqn, inputs: list[Value]) -> Sequence[Value]:
    name = eqn.primitive.name
    if name == "name" and eqn.params["name"] == _COTANGENT:
        return [Dense(inputs[0].array, is_cotangent=True)]
    if name in _CALLS and _worth_entering(eqn, inputs):
        with eqn.ctx.manager:
            if jax_internals.will_recompute(eqn) and not any(x.is_cotangent for x in inputs):
                return _checkpointed(eqn, inputs)
            return evaluate(eqn.params[_CALLS[name]], _guard_recomputation(eqn, inputs))
    if name == "scan" and _worth_entering(eqn, inputs):
        return Scan(eqn, inputs, lambda values: evaluate(eqn.params["jaxpr"], values)).run()
    is_cond = name == "cond" and not jax_internals.chooses_a_platform(eqn)
    if is_cond and _worth_entering(eqn, inputs):
        return cond.run(eqn, inputs, evaluate)
    return backward.results_of(eqn, inputs) or _evaluate_dense(eqn, inputs)


def _evaluate_dense(eqn: JaxprEqn, inputs: list[Value]) -> list[Dense]:
    rows = forward.looked_up(eqn, inputs)
    rows = pooling.pooled(eqn, inputs) if rows is None else rows
    arrays = replay(eqn, *(value.array for value in inputs)) if rows is None else [rows]
    cause = blame(eqn, inputs)
    made_by = (eqn, inputs) if eqn.primitive.name in pooling.LINKS else None
    if any(value.is_cotangent for value in inputs):
        return [Dense(array, cause, is_cotangent=True, made_by=made_by) for array in arrays]
    if not jax_internals.is_traced(arrays):  # They are computed already, and need no inputs.
        return [Dense(array, cause) for array in arrays]
    origins = (forward.origin_of(eqn, inputs, n) for n in range(len(arrays)))
    return [
        Dense(array, cause, is_table=table, origin=origin, made_by=made_by)
        for array, (origin, table) in zip(arrays, origins, strict=True)
    ]


def _worth_entering(eqn: JaxprEqn, inputs: Sequence[Value]) -> bool:
    """Returns whether a call, loop or branch may contain a lookup or a sparse cotangent."""
    if any(isinstance(value, Rows) and value.is_cotangent for value in inputs):
        return True
    names = {each.primitive.name for each in jax_internals.inner_equations(eqn)}
    if pooling.MATRIX_PRODUCT in names and any(x.is_cotangent or is_table(x) for x in inputs):
        return True
    if any(value.is_cotangent for value in inputs) and names & backward.SOURCES:
        return True
    # Jitted helpers such as jnp.where and jnp.linalg.norm can derive one table from another.
    derives = eqn.primitive.name in jax_internals.JIT and names <= {*forward.DERIVATIONS, *_CALLS}
    return any(map(is_table, inputs)) and (derives or bool(names & forward.LOOKUPS))


def _checkpointed(eqn: JaxprEqn, inputs: list[Value]) -> list[Dense]:
    """Evaluates a ``jax.checkpoint`` that is not yet differentiated, and keeps it a checkpoint."""
    operands = list(map(for_inner_trace, inputs))

    def run() -> list[Array]:
        return [value.array for value in evaluate(eqn.params[_CALLS[eqn.primitive.name]], operands)]

    return [Dense(array, eqn) for array in jax_internals.checkpointed_like(eqn, run)()]


def _guard_recomputation(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Adds the barrier of ``jax.checkpoint``, which stops XLA from reusing forward values."""
    if not jax_internals.recomputes(eqn):
        return inputs
    guarded = lax.optimization_barrier(
        {
            position: value.array
            for position, (atom, value) in enumerate(zip(eqn.invars, inputs, strict=True))
            if isinstance(value, Dense) and not value.is_table and not isinstance(atom, Literal)
        }
    )
    return [
        dataclasses.replace(value, data=guarded[position], origin=None, made_by=None)
        if isinstance(value, Dense) and position in guarded
        else value
        for position, value in enumerate(inputs)
    ]
