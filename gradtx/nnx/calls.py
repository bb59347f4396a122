"""A call with NNX objects among its arguments, as a pure function of their variables."""

from collections.abc import Callable, Sequence
from typing import Any, TypeAlias

import jax
from flax import nnx

from gradtx.frameworks import Static

Flat: TypeAlias = dict[tuple[Any, ...], Any]
"""Variables by path. A path starts with the number of its object."""


def is_object(node: Any) -> bool:
    return isinstance(node, nnx.Pytree | nnx.Variable)


class _Placeholder(Static):
    """Stands for the object with this number."""


jax.tree_util.register_static(_Placeholder)


class Call:
    """Some arguments, with their NNX objects taken apart together, so that sharing is kept.

    Args:
        arguments: Any tree.
        trained: The objects in it whose variables are parameters, each with a filter for those.

    Attributes:
        arguments: That tree, with placeholders for the objects.
        params: The parameters of each trained object.
        rest: All the other variables, by their paths.
    """

    def __init__(self, arguments: Any, trained: Sequence[tuple[Any, Any]]) -> None:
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
        self, fn: Callable[[Any], Any], params: Sequence[Any], rest: Flat, arguments: Any
    ) -> tuple[Any, Flat, Flat]:
        """``fn(arguments)`` on copies of the objects that hold these variables.

        Returns its result, what it has changed of ``rest``, and the same of the parameters. Only
        the changes leave the call, since XLA would copy a frozen table on its way out.
        """
        given = nnx.State({n: own for n, own in enumerate(params) if not _is_empty(own)})
        copies = nnx.merge(self._graph, given, nnx.from_flat_state(rest), copy=True)

        def filled(node: Any) -> Any:
            return copies[node.value] if isinstance(node, _Placeholder) else node

        before = {path: jax.tree.leaves(x) for path, x in (_flat(given) | rest).items()}
        result = fn(jax.tree.map(filled, arguments, is_leaf=lambda x: isinstance(x, _Placeholder)))

        def changes(state: Any) -> Flat:
            return {k: x for k, x in _flat(state).items() if not _holds(x, before.get(k))}

        new_params, new_rest = nnx.state(copies, self._is_param, ...)
        return result, changes(new_rest), changes(new_params)

    def update(self, *changes: Flat) -> None:
        """Changes the objects themselves."""
        for each in changes:
            for number, own in nnx.from_flat_state(each).items():
                nnx.update(self._objects[number], own)


def _flat(state: Any) -> Flat:
    return dict(nnx.to_flat_state(state))


def _holds(variable: Any, arrays: list[Any] | None) -> bool:
    return arrays is not None and list(map(id, jax.tree.leaves(variable))) == list(map(id, arrays))


def _is_empty(state: Any) -> bool:
    return isinstance(state, nnx.State) and not state
