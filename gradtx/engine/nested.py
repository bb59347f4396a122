"""Reading and replacing an entry deep in a state, whose levels are dicts and NamedTuples."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

from gradtx.base.aliases import OptState, PyTree

Keys: TypeAlias = tuple[str, ...]


def entries(node: object) -> Mapping[str, Any]:
    """Returns one level of the state as a mapping.

    A NamedTuple may have become a dict, if its checkpoint was restored with no template.
    """
    if isinstance(node, Mapping):
        return node
    return node._asdict() if hasattr(node, "_asdict") else {}


def get(state: OptState, keys: Keys) -> PyTree:
    for key in keys:
        state = entries(state)[key]
    return state


def put(state: OptState, keys: Keys, value: PyTree) -> OptState:
    """Returns a copy of the state with ``value`` at ``keys``."""
    if not keys:
        return value
    change = {keys[0]: put(get(state, keys[:1]), keys[1:], value)}
    return {**state, **change} if isinstance(state, Mapping) else state._replace(**change)


def holding(state: OptState, keys: set[str]) -> Iterator[PyTree]:
    """Yields the outermost levels that have all these keys, searching optax's tuples too."""
    if keys <= entries(state).keys():
        yield state
    else:
        for inner in state if type(state) in (list, tuple) else entries(state).values():
            yield from holding(inner, keys)
