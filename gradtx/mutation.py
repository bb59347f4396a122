"""Telling which arrays a function really changes in the Flax NNX objects that it is given.

A new array in a variable is no proof: ``nnx.jit``, ``nnx.remat`` and ``nnx.scan`` write back all
the variables that they were given. A trace shows which of those only passed through.
"""

from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeVar

import jax

from gradtx import frameworks, jax_internals

T = TypeVar("T")

_SAME_VALUE = "copy", "name", "pvary", "reshard", "sharding_constraint"


def passed_through(run: Callable[[Any], Mapping[Any, Any]], arrays: Mapping[Any, Any]) -> set[Any]:
    """The keys at which ``run`` gives back the array that it got."""
    keys = [key for key, x in arrays.items() if frameworks.is_array(x)]
    returned: list[Any] = []

    def flat(*given: Any) -> list[Any]:
        after = run({**arrays, **dict(zip(keys, given, strict=True))})
        returned.extend(key for key in keys if frameworks.is_array(after.get(key)))
        return [after[key] for key in returned]

    try:
        program = jax.make_jaxpr(flat)(*(arrays[key] for key in keys))
    except TypeError:  # Outside jit, it may need the values.
        return set()
    sources = zip(returned, _sources(program), strict=True)
    return {key for key, source in sources if source is not None and keys[source] == key}


def _sources(program: Any) -> list[int | None]:
    """For each output, the position of the input that it is."""
    jaxpr, _ = jax_internals.opened(program)
    known = {id(var): n for n, var in enumerate(jaxpr.invars)}
    for eqn in jaxpr.eqns:
        if any(id(var) in known for var in eqn.invars):
            for out, position in zip(eqn.outvars, _operands(eqn), strict=False):
                given = None if position is None else eqn.invars[position]
                if given is not None and id(given) in known and given.aval.shape == out.aval.shape:
                    known[id(out)] = known[id(given)]
    return [known.get(id(var)) for var in jaxpr.outvars]


def _operands(eqn: Any) -> list[int | None]:
    """The same for an equation. Positions count from the end, since an index may come first."""
    name, inners = eqn.primitive.name, jax_internals.inner_jaxprs(eqn)
    if name in _SAME_VALUE:
        return [0]
    found, carried, after_carry = [], 0, 0
    if name == "while":
        inners, carried = [eqn.params["body_jaxpr"]], len(eqn.outvars)
    elif name == "scan":
        constants, carried = jax_internals.scan_arity(eqn)
        after_carry = len(eqn.invars) - constants - carried
    for inner in inners:
        count = len(jax_internals.opened(inner)[0].invars)
        found.append([None if n is None else n - count for n in _sources(inner)])
    agreed = [each[0] if len(set(each)) == 1 else None for each in zip(*found, strict=False)]
    # A loop's carry is the same only if it stays in its place.
    return [
        None if n < carried and x != n - carried - after_carry else x for n, x in enumerate(agreed)
    ]


def without_changes(fn: Callable[[Any], T], copy: Any, caller: str, instead: str) -> T:
    """``fn(copy)``. It is an error to change an NNX object in it, which the user would not see."""
    kinds = frameworks.loaded("flax.nnx", "Pytree")

    def variables(tree: Any) -> dict[Hashable, Any]:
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
