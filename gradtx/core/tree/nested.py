"""Reading and replacing an entry deep in a state, whose levels are dicts and NamedTuples."""

from collections.abc import Iterator, Mapping
from typing import Any, TypeAlias

Keys: TypeAlias = tuple[str, ...]


def entries(node: Any) -> Mapping[str, Any]:
    """A level of the state as a mapping. A checkpoint restored with no template has only dicts."""
    if isinstance(node, Mapping):
        return node
    return node._asdict() if hasattr(node, "_asdict") else {}


def get(state: Any, keys: Keys) -> Any:
    for key in keys:
        state = entries(state)[key]
    return state


def put(state: Any, keys: Keys, value: Any) -> Any:
    """A new state. The old one is not changed."""
    if not keys:
        return value
    change = {keys[0]: put(get(state, keys[:1]), keys[1:], value)}
    return {**state, **change} if isinstance(state, Mapping) else state._replace(**change)


def holding(state: Any, keys: set[str]) -> Iterator[Any]:
    """The outermost levels that have all these keys, also within optax's tuples."""
    if keys <= entries(state).keys():
        yield state
    else:
        for inner in state if type(state) in (list, tuple) else entries(state).values():
            yield from holding(inner, keys)
