"""Turns a call with NNX objects among its arguments into a pure function of their variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax import nnx

from gradtx.base.aliases import PyTree
from gradtx.interop import mutation
from gradtx.interop.frameworks import Static

Flat: TypeAlias = dict[tuple[Any, ...], Any]
"""Variables by path. A path starts with the index of the NNX object that holds the variable."""


def is_object(node: object) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class _Placeholder(Static):
    """Replaces an NNX object in the arguments, and holds that object's index."""


jax.tree_util.register_static(_Placeholder)


class Call:
    """A call's arguments, with their NNX objects split into a graph and variables.

    All the objects are split together, so variables that they share stay shared.

    Args:
        arguments: Any pytree.
        trained: The objects in ``arguments`` that have trainable variables, each paired with the
            NNX filter that selects those variables.

    Attributes:
        arguments: The pytree, with placeholders in place of the objects.
        params: The trainable variables of each trained object.
        rest: All the other variables, by path.
    """

    def __init__(
        self, arguments: PyTree, trained: Sequence[tuple[Any, nnx.filterlib.Filter]]
    ) -> None:
        self._objects = objects = [each for each, _ in trained]

        def placeholder(node: Any) -> Any:
            if not is_object(node):
                return node
            objects.append(node)
            return _Placeholder(len(objects) - 1)

        self.arguments = jax.tree.map(placeholder, arguments, is_leaf=is_object)
        filters = [nnx.filterlib.to_predicate(each) for _, each in trained]

        def is_param(path: tuple[Any, ...], variable: Any) -> bool:
            return path[0] < len(filters) and filters[path[0]](path[1:], variable)

        self._is_param = is_param
        parts: Any = nnx.split(objects, is_param, ...)
        self._graph, params, self.rest = parts[0], parts[1], _flat(parts[2])
        self.params = [params.get(n, nnx.State({})) for n in range(len(trained))]

    def run(
        self, fn: Callable[[Any], Any], params: Sequence[Any], rest: Flat, arguments: PyTree
    ) -> tuple[Any, Flat, Flat]:
        """Calls ``fn(arguments)`` on copies of the objects, filled with ``params`` and ``rest``.

        Returns the result, the entries of ``rest`` that ``fn`` changed, and the parameters that it
        overwrote. Unchanged variables are left out, because XLA would copy a frozen table to return
        it.
        """
        given = nnx.State({n: own for n, own in enumerate(params) if not _is_empty(own)})
        variables = _flat(given) | rest
        structures: Any = {path: jax.tree.structure(x) for path, x in variables.items()}

        def call(arrays: Mapping[Any, Any]) -> tuple[Any, Flat, Flat]:
            own = {
                path: jax.tree.unflatten(x, [arrays[path, n] for n in range(x.num_leaves)])
                for path, x in structures.items()
            }
            copies = nnx.merge(self._graph, nnx.from_flat_state(own), copy=True)
            filled = jax.tree.map(
                lambda x: copies[x.value] if isinstance(x, _Placeholder) else x,
                arguments,
                is_leaf=lambda x: isinstance(x, _Placeholder),
            )
            result = fn(filled)
            new_params, new_rest = nnx.state(copies, self._is_param, ...)
            return result, _flat(new_rest), _flat(new_params)

        def again(arrays: Mapping[Any, Any]) -> dict[Any, Any]:
            _, new_rest, new_params = call(arrays)
            return _arrays(new_rest | new_params)

        before = _arrays(variables)
        result, new_rest, new_params = call(before)
        changed = {
            key for key, x in _arrays(new_rest | new_params).items() if before.get(key) is not x
        }
        if any(path in new_params for path, _ in changed):
            changed -= mutation.passed_through(again, before)
        paths = {path for path, _ in changed}
        rest, written = ({k: x[k] for k in x if k in paths} for x in (new_rest, new_params))
        return result, rest, written

    def update(self, *changes: Flat) -> None:
        """Writes changed variables back to the original objects, in place."""
        for each in changes:
            for number, own in nnx.from_flat_state(each).items():
                nnx.update(self._objects[number], own)


def _flat(state: Any) -> Flat:
    return dict(nnx.to_flat_state(state))


def _arrays(variables: Flat) -> dict[Any, Any]:
    return {(k, n): leaf for k, x in variables.items() for n, leaf in enumerate(jax.tree.leaves(x))}


def _is_empty(state: object) -> bool:
    return isinstance(state, nnx.State) and not state
