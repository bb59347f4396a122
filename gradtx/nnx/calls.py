"""A call with NNX objects among its arguments, as a pure function of their variables."""

from collections.abc import Callable, Mapping, Sequence
from typing import Any, TypeAlias

import jax
from flax import nnx

from gradtx import mutation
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
        """Changes the objects themselves."""
        for each in changes:
            for number, own in nnx.from_flat_state(each).items():
                nnx.update(self._objects[number], own)


def _flat(state: Any) -> Flat:
    return dict(nnx.to_flat_state(state))


def _arrays(variables: Flat) -> dict[Any, Any]:
    return {(k, n): leaf for k, x in variables.items() for n, leaf in enumerate(jax.tree.leaves(x))}


def _is_empty(state: Any) -> bool:
    return isinstance(state, nnx.State) and not state
