"""Finding and replacing the entries of a state by name."""

import dataclasses
from collections.abc import Callable, Mapping
from typing import Any, TypeAlias

import jax

from gradtx.aliases import PyTree
from gradtx.combinators.inject import InjectHyperparamsState
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.core.spec.slots import COUNT, LEAF_COUNTS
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
    is_slot: bool = False


def tree_get_all_with_path(
    tree: PyTree, key: Any, filtering: Filter = None
) -> list[tuple[Any, Any]]:
    """Each entry of this name, with its path, for which ``filtering(path, value)`` holds.

    The name is a dict's key, a NamedTuple's field, or the class of a NamedTuple. In a gradtx state,
    optax's class names find the stages as NamedTuples, narrow slots are decoded, and ``count``
    finds the counts that optax keeps, or else one of the others. If the optimizer catches up,
    ``flush`` before you read or write a slot. Outside ``jit`` there is a warning.
    """
    found: list[_Match] = []

    def note(match: _Match, name: Any) -> Any:
        found.append(match)
        return match.value

    _Editor({key}, filtering, note).tree(tree)
    best = min((match.priority for match in found), default=0)
    found = [match for match in found if match.priority == best][: 1 if best else None]
    if any(match.is_slot for match in found):
        stage_states.warn_of_lagging_rows(tree, "tree_get")
    # As in optax, the outer entries come first.
    return [(x.path, x.value) for x in sorted(found, key=lambda match: len(match.path))]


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
    unused, slots = set(kwargs), []

    def replace(match: _Match, name: str) -> Any:
        unused.discard(name)
        slots.append(match.is_slot)
        return kwargs[name]

    tree = _Editor(set(kwargs), filtering, replace).tree(tree)
    for name in sorted(unused):
        raise KeyError(
            f"Found no values matching {name!r}{' that pass the filter' * bool(filtering)}. To "
            "change a hyperparameter, use gradtx.set_hyperparams(tx, state, ...). For the names of "
            "a gradtx state's entries, print it."
        )
    if any(slots):
        stage_states.warn_of_lagging_rows(tree, "tree_set")
    return tree


@dataclasses.dataclass(frozen=True)
class _Editor:
    """Puts ``edit(match, name)`` in place of each match. Unchanged nodes keep their identity."""

    names: set[Any]
    filtering: Filter
    edit: Callable[[_Match, Any], Any]

    def entry(self, name: Any, match: _Match) -> Any:
        new = self._replaced(name, match)
        return self.tree(new, match.path) if new is match.value else new

    def tree(self, node: Any, path: KeyPath = ()) -> Any:
        name = stage_states.name_at(path)
        is_stage = stage_states.is_stage_state(node, name)
        if not (is_stage or _is_named_tuple(node)):
            is_clock = name == CLOCK and isinstance(node, Mapping)
            return node if is_clock else self._container(node, path)
        kind = stage_states.optax_name(name) if is_stage else type(node).__name__
        if kind != name and kind in self.names:
            old = stage_states.as_named_tuple(node, name) if is_stage else node
            match = _Match(path, old, is_slot=is_stage and LEAF_COUNTS in node)
            if (new := self._replaced(kind, match)) is not old:
                return _with_fields(node, name, new) if is_stage else new
        return self._stage(node, path, kind) if is_stage else self._named_tuple(node, path, kind)

    def _replaced(self, name: Any, match: _Match) -> Any:
        is_wanted = name in self.names
        if is_wanted and (self.filtering is None or self.filtering(match.path, match.value)):
            return self.edit(match, name)
        return match.value

    def _stage(self, stage: Any, path: KeyPath, kind: str) -> Any:
        """The keys inside a slot are the model's names, and are not searched."""
        name = stage_states.name_at(path)
        for key in stage_states.visible_keys(stage):
            at = (*path, NamedTupleKey(kind, key))
            if key in self.names:
                old = stage_states.decoded(stage, name, key)
                priority = stage_states.count_priority(name) if key == COUNT else 0
                is_slot = LEAF_COUNTS in stage and key not in (COUNT, LEAF_COUNTS)
                if (new := self._replaced(key, _Match(at, old, priority, is_slot))) is not old:
                    stage = stage_states.with_entry(stage, name, key, new)
            elif key == "info" and (new := self.tree(stage[key], at)) is not stage[key]:
                stage = {**stage, key: new}
        return stage

    def _named_tuple(self, node: Any, path: KeyPath, kind: str) -> Any:
        hidden = "hyperparams_states" if isinstance(node, InjectHyperparamsState) else None
        old = {key: x for key, x in node._asdict().items() if key != hidden}
        new = {k: self.entry(k, _Match((*path, NamedTupleKey(kind, k)), x)) for k, x in old.items()}
        return node if all(new[key] is x for key, x in old.items()) else node._replace(**new)

    def _container(self, node: Any, path: KeyPath) -> Any:
        structure: Any
        children, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return node

        def one(key: Any, child: Any) -> Any:
            # The slot `trace` is in the stage `trace`, and is the one that is meant.
            if isinstance(node, Mapping) and not (
                stage_states.is_stage_state(child, str(key.key)) and key.key in child
            ):
                return self.entry(key.key, _Match((*path, key), child))
            return self.tree(child, (*path, key))

        new = [one(keys[0], child) for keys, child in children]
        is_same = all(x is old for x, (_, old) in zip(new, children, strict=True))
        return node if is_same else structure.unflatten(new)


def _with_fields(stage: Any, name: str, given: Any) -> Any:
    """The stage's state with the fields of a NamedTuple, which may be optax's own."""
    if not (_is_named_tuple(given) and set(given._fields) <= set(stage)):
        raise TypeError(
            f"tree_set: {name} takes a NamedTuple with fields among "
            f"{stage_states.visible_keys(stage)}, as tree_get returns it. Got {given!r:.80}."
        )
    for key, value in given._asdict().items():
        stage = stage_states.with_entry(stage, name, key, value)
    return stage


def _is_named_tuple(node: Any) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _shown(key: Any) -> str:
    return f".{key.name}" if isinstance(key, NamedTupleKey) else str(key)
