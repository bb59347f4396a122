"""Finding and replacing the entries of a state by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from gradtx.combinators.inject import InjectHyperparamsState
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.slots import COUNT
from gradtx.paths import PyTree
from gradtx.tree_utils import stage_states

KeyPath: TypeAlias = tuple[Any, ...]
Filter: TypeAlias = Callable[[KeyPath, Any], bool] | None


@dataclasses.dataclass(frozen=True)
class NamedTupleKey:
    """A field in a path. For an entry of a gradtx stage, ``tuple_name`` is optax's class for it."""

    tuple_name: str
    name: str

    def __str__(self) -> str:
        return f"{self.tuple_name}.{self.name}"


@dataclasses.dataclass(frozen=True)
class _Match:
    """``priority`` is above 0 for a count that optax's stage may not have."""

    path: KeyPath
    value: Any
    priority: int = 0


def tree_get_all_with_path(
    tree: PyTree, key: Any, filtering: Filter = None
) -> list[tuple[Any, Any]]:
    """Each entry of this name, with its path, for which ``filtering(path, value)`` holds.

    The name is a dict's key, a NamedTuple's field, or the class of a NamedTuple. In a gradtx state,
    optax's class names find the stages, narrow slots are decoded, and ``count`` finds the counts
    that optax keeps, or else one of the others.
    """
    found: list[_Match] = []
    _edited(tree, (), {key}, filtering, lambda match, name: found.append(match) or match.value)
    best = min((match.priority for match in found), default=0)
    found = [match for match in found if match.priority == best][: 1 if best else None]
    return [(match.path, match.value) for match in found]


def tree_get(tree: PyTree, key: Any, default: Any = None, filtering: Filter = None) -> Any:
    """The one entry of this name, or ``default``. See ``tree_get_all_with_path``.

    As in optax, ``learning_rate`` is in the state only under ``inject_hyperparams`` or a line
    search. ``gradtx.hyperparams`` reads it for any optimizer.

    >>> import gradtx
    >>> tx = gradtx.chain(gradtx.clip(5.0), gradtx.adam(0.1, b1=0.5))
    >>> _, state = tx.update(3.0, tx.init(0.0))
    >>> print(gradtx.tree.get(state, "count"), gradtx.tree.get(state, "mu"))
    1 1.5
    """
    found = tree_get_all_with_path(tree, key, filtering)
    if len(found) > 1:
        places = ", ".join("".join(map(_shown, path)) for path, _ in found)
        raise KeyError(f"Found multiple values for {key!r}, at {places}. Pick one with filtering=.")
    return found[0][1] if found else default


def tree_set(tree: PyTree, filtering: Filter = None, /, **kwargs: Any) -> PyTree:
    """The tree with these values in every entry of their names. See ``tree_get_all_with_path``.

    In a gradtx state, ``count`` reaches every schedule and every leaf's bias correction.

    >>> import gradtx
    >>> tx = gradtx.sgd(gradtx.linear_schedule(1.0, 0.0, 10))
    >>> print(tx.update(2.0, gradtx.tree.set(tx.init(0.0), count=5))[0])
    -1.0
    """
    unused = set(kwargs)
    tree = _edited(
        tree, (), set(kwargs), filtering, lambda _, name: unused.discard(name) or kwargs[name]
    )
    for name in sorted(unused):
        raise KeyError(
            f"Found no values matching {name!r}{' that pass the filter' * bool(filtering)}. To "
            "change a hyperparameter, use gradtx.set_hyperparams(tx, state, ...)."
        )
    return tree


def _edited(
    node: Any, path: KeyPath, names: set[Any], filtering: Filter, edit: Callable[[_Match, Any], Any]
) -> Any:
    """The node with ``edit(match, name)`` in place of each match."""

    def visit(name: Any, match: _Match) -> Any:
        passes = name in names and (filtering is None or filtering(match.path, match.value))
        new = edit(match, name) if passes else match.value
        return _edited(new, match.path, names, filtering, edit) if new is match.value else new

    own_name = str(getattr(path[-1], "key", "")) if path else ""
    is_stage = stage_states.is_stage_state(node, own_name)
    kind = stage_states.optax_name(own_name) if is_stage else type(node).__name__
    if (is_stage or _is_named_tuple(node)) and kind in names and kind != own_name:
        if filtering is None or filtering(path, node):
            if (new := edit(_Match(path, node), kind)) is not node:
                return new
    if is_stage:
        for key in stage_states.visible_keys(node):
            value = stage_states.decoded(node, own_name, key) if key in names else node[key]
            priority = stage_states.count_priority(own_name) if key == COUNT else 0
            new = visit(key, _Match((*path, NamedTupleKey(kind, key)), value, priority))
            if new is not value:
                node = (
                    stage_states.with_entry(node, own_name, key, new)
                    if key in names
                    else {**node, key: new}
                )
        return node
    if _is_named_tuple(node):
        hidden = "hyperparams_states" if isinstance(node, InjectHyperparamsState) else None
        fields = {k: x for k, x in node._asdict().items() if k != hidden}
        new = {k: visit(k, _Match((*path, NamedTupleKey(kind, k)), x)) for k, x in fields.items()}
        return node if all(new[k] is x for k, x in fields.items()) else node._replace(**new)
    children, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
    if jax.tree_util.treedef_is_leaf(structure) or (own_name == CLOCK and "last_step" in node):
        return node
    is_map = isinstance(node, Mapping)
    edited = [
        visit(getattr(keys[0], "key", None) if is_map else _NO_NAME, _Match((*path, *keys), child))
        for keys, child in children
    ]
    is_same = all(new is old for new, (_, old) in zip(edited, children, strict=True))
    return node if is_same else structure.unflatten(edited)


_NO_NAME = object()


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _shown(key: Any) -> str:
    return f".{key.name}" if isinstance(key, NamedTupleKey) else str(key)
