"""Detects which arrays a function changes in the Flax NNX objects that it is given.

A new array in a variable does not prove a change: ``nnx.jit``, ``nnx.remat`` and ``nnx.scan`` write
back every variable that they were given. Tracing the function shows which variables only passed
through.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from gradtx.base import jax_internals
from gradtx.base.aliases import PyTree
from gradtx.interop import frameworks

T = TypeVar("T")

_IDENTITY_PRIMITIVES = "copy", "name", "pvary", "reshard", "sharding_constraint"


def passed_through(run: Callable[[Any], Mapping[Any, Any]], arrays: Mapping[Any, Any]) -> set[Any]:
    """Returns the keys of ``arrays`` whose values ``run`` returns unchanged."""
    keys = [key for key, x in arrays.items() if frameworks.is_array(x)]
    returned: list[Any] = []

    def flat(*given: Any) -> list[Any]:
        after = run({**arrays, **dict(zip(keys, given, strict=True))})
        returned.extend(key for key in keys if frameworks.is_array(after.get(key)))
        return [after[key] for key in returned]

    try:
        program = jax.make_jaxpr(flat)(*(arrays[key] for key in keys))
    except TypeError:  # A function that is called outside jit may need concrete values.
        return set()
    sources = zip(returned, _forwarded_inputs(program), strict=True)
    return {key for key, source in sources if source is not None and keys[source] == key}


def _forwarded_inputs(program: Any) -> list[int | None]:
    """Returns, for each output of a jaxpr, the index of the input that it equals, or ``None``."""
    jaxpr, _ = jax_internals.open_jaxpr(program)
    known = {id(var): n for n, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if any(id(var) in known for var in eqn.invars):
            for out, position in zip(eqn.outvars, _forwarded_operands(eqn), strict=False):
                given = None if position is None else eqn.invars[position]
                if given is not None and id(given) in known and given.aval.shape == out.aval.shape:
                    known[id(out)] = known[id(given)]
    return [known.get(id(var)) for var in jaxpr.outvars]


def _forwarded_operands(eqn: jax_internals.JaxprEqn) -> list[int | None]:
    """Returns, for each result of ``eqn``, the index of the operand that it equals, or ``None``.

    For a call or a loop the indices are negative. They count from the end, because extra operands,
    such as a ``cond``'s branch index, come first.
    """
    name, inners = eqn.primitive.name, jax_internals.inner_jaxprs(eqn)
    if name in _IDENTITY_PRIMITIVES:
        return [0]
    found, carried, after_carry = [], 0, 0
    if name == "while":
        inners, carried = [eqn.params["body_jaxpr"]], len(eqn.outvars)
    elif name == "scan":
        constants, carried = jax_internals.scan_arity(eqn)
        after_carry = len(eqn.invars) - constants - carried
    for inner in inners:
        count = len(jax_internals.open_jaxpr(inner)[0].invars)
        found.append([None if n is None else n - count for n in _forwarded_inputs(inner)])
    agreed = [each[0] if len(set(each)) == 1 else None for each in zip(*found, strict=False)]
    # A loop leaves a carry unchanged only if the body returns it in the same position.
    return [
        None if n < carried and x != n - carried - after_carry else x for n, x in enumerate(agreed)
    ]


def without_changes(fn: Callable[[Any], T], copy: PyTree, caller: str, instead: str) -> T:
    """Calls ``fn(copy)``, and raises ``TypeError`` if the call changes an NNX object in ``copy``.

    The change would never reach the user's own objects. The error names ``caller``, and recommends
    ``gradtx.nnx.<instead>``.
    """
    kinds = frameworks.loaded("flax.nnx", "Pytree")

    def variables(tree: PyTree) -> dict[Hashable, Any]:
        nodes = jax.tree.leaves_with_path(tree, lambda x: isinstance(x, kinds)) if kinds else []
        objects = (pair for pair in nodes if isinstance(pair[1], kinds))
        return {(at, k): x for at, node in objects for k, x in jax.tree.leaves_with_path(node)}

    if not (before := variables(copy)):
        return fn(copy)
    leaves, structure = jax.tree.flatten_with_path(copy)
    result = fn(copy)

    def again(arrays: Mapping[Any, Any]) -> dict[Hashable, Any]:
        new = {(*at, *keys): x for (at, keys), x in arrays.items()}
        fn(tree := jax.tree.unflatten(structure, [new.get(*pair) for pair in leaves]))
        return variables(tree)

    changed: list[Any] = [key for key, x in variables(copy).items() if before.get(key) is not x]
    same = passed_through(again, before) if changed else set()
    for _, keys in (key for key in changed if key not in same):
        path = jax.tree_util.keystr(keys, simple=True, separator="/").removesuffix("/value")
        raise TypeError(
            f"{caller}: the function changes {path!r} in a Flax NNX object, as BatchNorm and "
            f"dropout do, and that change would be lost.\n  Use gradtx.nnx.{instead}."
        )
    return result
