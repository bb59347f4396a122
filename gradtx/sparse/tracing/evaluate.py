"""The evaluator's loop, and how it enters nested jaxprs."""

from collections.abc import Collection, Sequence
from typing import Any

from jax import lax
from jax.extend.core import JaxprEqn, Literal, jaxprs_in_params

from gradtx.sparse.tracing import backward, forward
from gradtx.sparse.tracing.scan import Scan
from gradtx.sparse.tracing.values import Dense, Rows, Value, replay

_CALLS = {"jit": "jaxpr", "closed_call": "call_jaxpr", "remat2": "jaxpr"}

# These only pass a gradient on, so the blame for a dense one goes to the operation before them.
_PASSIVE = frozenset(
    {"add_any", "transpose", "reshape", "convert_element_type", "copy", "reshard", "squeeze"}
)


def evaluate(program: Any, inputs: Sequence[Value]) -> list[Value]:
    """Evaluates a jaxpr, closed or not."""
    jaxpr = getattr(program, "jaxpr", program)
    known: dict[Any, Value] = dict(zip(jaxpr.invars, inputs, strict=True))
    known.update(zip(jaxpr.constvars, map(Dense, getattr(program, "consts", ())), strict=True))

    def read(atom: Any) -> Value:
        return Dense(atom.val) if isinstance(atom, Literal) else known[atom]

    for eqn in jaxpr.eqns:
        outputs = _equation(eqn, [read(atom) for atom in eqn.invars])
        known.update(zip(eqn.outvars, outputs, strict=True))
    return [read(atom) for atom in jaxpr.outvars]


def _equation(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    name = eqn.primitive.name
    for rules in (backward.RULES, forward.RULES):
        if name in rules and (result := rules[name](eqn, inputs)) is not None:
            return [result]
    if name in _CALLS and _worth_entering(eqn, inputs):
        with eqn.ctx.manager:
            return evaluate(eqn.params[_CALLS[name]], _guard_recomputation(eqn, inputs))
    if name == "scan" and _worth_entering(eqn, inputs):
        return Scan(eqn, inputs, lambda values: evaluate(eqn.params["jaxpr"], values)).run()
    results = replay(eqn, inputs)
    cause = _blame(eqn, inputs)
    return [Dense(x, cause) for x in (results if eqn.primitive.multiple_results else [results])]


def _worth_entering(eqn: JaxprEqn, inputs: Sequence[Value]) -> bool:
    if any(isinstance(value, Rows) and not value.is_zero for value in inputs):
        return True
    if any(map(forward.is_table, inputs)) and _contains(eqn, forward.LOOKUPS):
        return True
    return _contains(eqn, backward.SOURCES)


def _contains(eqn: JaxprEqn, names: Collection[str]) -> bool:
    inner = (inner for jaxpr in jaxprs_in_params(eqn.params) for inner in jaxpr.eqns)
    return any(each.primitive.name in names or _contains(each, names) for each in inner)


def _guard_recomputation(eqn: JaxprEqn, inputs: list[Value]) -> list[Value]:
    """Keeps ``jax.checkpoint``'s promise: XLA must not reuse what the forward pass computed."""
    if not (eqn.params.get("differentiated") and eqn.params.get("prevent_cse")):
        return inputs
    guarded = lax.optimization_barrier(
        {
            position: value.array
            for position, (atom, value) in enumerate(zip(eqn.invars, inputs, strict=True))
            if isinstance(value, Dense) and value.read is None and not isinstance(atom, Literal)
        }
    )
    return [
        Dense(guarded[position], value.cause)
        if isinstance(value, Dense) and position in guarded
        else value
        for position, value in enumerate(inputs)
    ]


def _blame(eqn: JaxprEqn, inputs: Sequence[Value]) -> JaxprEqn:
    if eqn.primitive.name == "scatter-add":
        inputs = inputs[:1]
    elif eqn.primitive.name not in _PASSIVE:
        return eqn
    causes = (value.cause for value in inputs if isinstance(value, Dense))
    return next((cause for cause in causes if cause is not None), eqn)
