"""Finds and replaces the entries of an optimizer's state by name."""

from __future__ import annotations

import dataclasses
from collections.abc import Callable, Hashable, Mapping
from typing import Any, TypeAlias

import jax

from gradtx.base.aliases import PyTree
from gradtx.combinators.inject import InjectHyperparamsState
from gradtx.rule.slots import CLOCK, COUNT, LEAF_COUNTS
from gradtx.tree_utils import stage_states

KeyPath: TypeAlias = tuple[Any, ...]
Filter: TypeAlias = Callable[[KeyPath, Any], bool]


@dataclasses.dataclass(frozen=True)
class NamedTupleKey:
    """A path element for a field of a NamedTuple, or for an entry of a gradtx stage's state.

    It appears in the paths that ``gradtx.tree.get_all_with_path`` returns and that ``filtering``
    functions receive. Use it to tell apart entries with the same name.

    Attributes:
        tuple_name: The NamedTuple's class name. For a gradtx stage, the name of optax's class for
            that stage's state, or else the stage's own name.
        name: The name of the field.

    Examples:
        >>> import gradtx
        >>> state = gradtx.adam(0.1).init(0.0)
        >>> [(path, value)] = gradtx.tree.get_all_with_path(state, "mu")
        >>> path[-1]
        NamedTupleKey(tuple_name='ScaleByAdamState', name='mu')
    """

    tuple_name: str
    name: str

    def __str__(self) -> str:
        return f"{self.tuple_name}.{self.name}"


@dataclasses.dataclass(frozen=True)
class _Match:
    """An entry that a search found.

    ``priority`` is 0, except for a count that optax's stage may not have. Reads prefer the lowest.
    """

    path: KeyPath
    value: Any
    priority: int = 0
    is_slot: bool = False


def tree_get_all_with_path(
    tree: PyTree, key: Hashable, filtering: Filter | None = None
) -> list[tuple[KeyPath, Any]]:
    """Finds every entry with a given name in a pytree, such as an optimizer's state.

    In a gradtx state, moments stored in a 16-bit or 8-bit ``state_dtype`` are decoded. Every gradtx
    stage has a ``count``, but that name matches only the stages that have one in optax too. If
    there are none, it matches one other stage. With ``catch_up=True``, call ``gradtx.flush`` before
    you read a moment. Outside ``jit``, reading one while rows lag is an error.

    Args:
        tree: The pytree to search.
        key: A dict key, a NamedTuple's field, or a NamedTuple's class name. In a gradtx state,
            optax's class names such as ``"ScaleByAdamState"`` find the matching stage, as a
            NamedTuple.
        filtering: A function ``filtering(path, value)`` that returns whether an entry counts. The
            path is a tuple of JAX's keys and ``NamedTupleKey``.

    Returns:
        A list of ``(path, value)`` pairs, outermost first.

    Examples:
        >>> import gradtx
        >>> tx = gradtx.chain(gradtx.scale_by_adam(), gradtx.scale_by_rms())
        >>> for path, value in gradtx.tree.get_all_with_path(tx.init(0.0), "nu"):
        ...     print(path[-1], value)
        ScaleByAdamState.nu 0.0
        ScaleByRmsState.nu 0.0
    """
    found = _find(tree, key, filtering)
    if any(match.is_slot for match in found):
        stage_states.check_no_lagging_rows(tree, "tree_get")
    return [(match.path, match.value) for match in found]


def _find(tree: PyTree, key: Hashable, filtering: Filter | None) -> list[_Match]:
    found: list[_Match] = []

    def collect(match: _Match, name: Hashable) -> Any:
        found.append(match)
        return match.value

    _Editor({key}, filtering, collect).tree(tree)
    best = min((match.priority for match in found), default=0)
    found = [match for match in found if match.priority == best][: 1 if best else None]
    # As in optax, the outer entries come first.
    return sorted(found, key=lambda match: len(match.path))


def tree_get(
    tree: PyTree, key: Hashable, default: object = None, filtering: Filter | None = None
) -> Any:
    """Returns the one entry with a given name in a pytree, such as Adam's ``mu`` in a state.

    In a gradtx state, moments stored in a 16-bit or 8-bit ``state_dtype`` are decoded. Every gradtx
    stage has a ``count``, but that name matches only the stages that have one in optax too. If
    there are none, it matches one other stage. With ``catch_up=True``, call ``gradtx.flush`` before
    you read a moment. Outside ``jit``, reading one while rows lag is an error.

    As in optax, ``learning_rate`` is in the state only under ``inject_hyperparams`` or a line
    search. ``gradtx.hyperparams`` reads it for any optimizer.

    Args:
        tree: The pytree to search.
        key: A dict key, a NamedTuple's field, or a NamedTuple's class name. In a gradtx state,
            optax's class names such as ``"ScaleByAdamState"`` find the matching stage, as a
            NamedTuple.
        default: The result if nothing matches.
        filtering: A function ``filtering(path, value)`` that returns whether an entry counts. The
            path is a tuple of JAX's keys and ``NamedTupleKey``.

    Raises:
        KeyError: If several entries match. Pick one with ``filtering``.

    Examples:
        >>> import gradtx
        >>> tx = gradtx.chain(gradtx.clip(5.0), gradtx.adam(0.1, b1=0.5))
        >>> _, state = tx.update(3.0, tx.init(0.0))
        >>> print(gradtx.tree.get(state, "count"), gradtx.tree.get(state, "mu"))
        1 1.5
    """
    matches = _find(tree, key, filtering)
    if any(match.is_slot for match in matches):
        stage_states.check_no_lagging_rows(tree, "tree_get")
    found = [(match.path, match.value) for match in matches]
    if len(found) > 1:
        paths = ", ".join("".join(map(_shown, path)) for path, _ in found)
        raise KeyError(f"Found multiple values for {key!r}, at {paths}. Pick one with filtering=.")
    return found[0][1] if found else default


def tree_set(tree: PyTree, filtering: Filter | None = None, /, **kwargs: Any) -> PyTree:
    """Returns a copy of a pytree in which every entry with a given name has a new value.

    In a gradtx state, ``count`` sets the step of every schedule and every bias correction, and
    moments are encoded in their ``state_dtype``. With ``catch_up=True``, call ``gradtx.flush``
    before you write a moment. To change a hyperparameter, use ``gradtx.set_hyperparams``.

    Args:
        tree: The pytree, such as an optimizer's state.
        filtering: A function ``filtering(path, value)`` that returns whether an entry counts. The
            path is a tuple of JAX's keys and ``NamedTupleKey``.
        **kwargs: The new values. Each name is a dict key, a NamedTuple's field, or a NamedTuple's
            class name. In a gradtx state, optax's class names such as ``ScaleByAdamState`` set the
            matching stage from a NamedTuple.

    Raises:
        KeyError: If a name matches nothing.

    Examples:
        Skip to step 5 of a schedule, where the learning rate is 0.5.

        >>> import gradtx
        >>> tx = gradtx.sgd(gradtx.linear_schedule(1.0, 0.0, 10))
        >>> state = gradtx.tree.set(tx.init(0.0), count=5)
        >>> print(tx.update(2.0, state)[0])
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
        stage_states.check_no_lagging_rows(tree, "tree_set")
    return tree


@dataclasses.dataclass(frozen=True)
class _Editor:
    """Replaces each match by ``edit(match, name)``. Unchanged subtrees keep their identity."""

    names: set[Hashable]
    filtering: Filter | None
    edit: Callable[[_Match, Any], Any]

    def entry(self, name: Hashable, match: _Match) -> Any:
        new = self._replaced(name, match)
        return self.tree(new, match.path) if new is match.value else new

    def tree(self, node: Any, path: KeyPath = ()) -> Any:
        name = stage_states.name_at(path)
        is_stage = stage_states.is_stage_state(node, name)
        if not (is_stage or _is_named_tuple(node)):
            is_clock = name == CLOCK and isinstance(node, Mapping)
            return node if is_clock else self._container(node, path)
        class_name = stage_states.optax_name(name) if is_stage else type(node).__name__
        if class_name != name and class_name in self.names:
            old = stage_states.as_named_tuple(node, name) if is_stage else node
            match = _Match(path, old, is_slot=is_stage and LEAF_COUNTS in node)
            if (new := self._replaced(class_name, match)) is not old:
                return _with_fields(node, name, new) if is_stage else new
        if is_stage:
            return self._stage(node, path, class_name)
        return self._named_tuple(node, path, class_name)

    def _replaced(self, name: Hashable, match: _Match) -> Any:
        is_wanted = name in self.names
        if is_wanted and (self.filtering is None or self.filtering(match.path, match.value)):
            return self.edit(match, name)
        return match.value

    def _stage(self, stage: Any, path: KeyPath, class_name: str) -> Any:
        """Edits a stage's entries. Keys inside a slot name the model's layers, and are skipped."""
        name = stage_states.name_at(path)
        for key in stage_states.visible_keys(stage):
            at = (*path, NamedTupleKey(class_name, key))
            if key in self.names:
                old = stage_states.decoded(stage, name, key)
                priority = stage_states.count_priority(name) if key == COUNT else 0
                is_slot = LEAF_COUNTS in stage and key not in (COUNT, LEAF_COUNTS)
                if (new := self._replaced(key, _Match(at, old, priority, is_slot))) is not old:
                    stage = stage_states.with_entry(stage, name, key, new)
            elif key == "info" and (new := self.tree(stage[key], at)) is not stage[key]:
                stage = {**stage, key: new}
        return stage

    def _named_tuple(self, node: Any, path: KeyPath, class_name: str) -> Any:
        hidden = "hyperparams_states" if isinstance(node, InjectHyperparamsState) else None
        old = {key: x for key, x in node._asdict().items() if key != hidden}
        new = {
            k: self.entry(k, _Match((*path, NamedTupleKey(class_name, k)), x))
            for k, x in old.items()
        }
        return node if all(new[key] is x for key, x in old.items()) else node._replace(**new)

    def _container(self, node: Any, path: KeyPath) -> Any:
        structure: Any
        children, structure = jax.tree.flatten_with_path(node, lambda x: x is not node)
        if jax.tree_util.treedef_is_leaf(structure):
            return node

        def one(key: Any, child: Any) -> Any:
            # The stage `trace` has a slot that is also named `trace`. Match only the slot.
            if isinstance(node, Mapping) and not (
                stage_states.is_stage_state(child, str(key.key)) and key.key in child
            ):
                return self.entry(key.key, _Match((*path, key), child))
            return self.tree(child, (*path, key))

        new = [one(keys[0], child) for keys, child in children]
        is_same = all(x is old for x, (_, old) in zip(new, children, strict=True))
        return node if is_same else structure.unflatten(new)


def _with_fields(stage: Any, name: str, given: Any) -> Any:
    """Writes the fields of a NamedTuple, which may be one of optax's, into a stage's state."""
    if not (_is_named_tuple(given) and set(given._fields) <= set(stage)):
        raise TypeError(
            f"tree_set: {name} takes a NamedTuple with fields among "
            f"{stage_states.visible_keys(stage)}, as tree_get returns it. Got {given!r:.80}."
        )
    for key, value in given._asdict().items():
        stage = stage_states.with_entry(stage, name, key, value)
    return stage


def _is_named_tuple(node: object) -> bool:
    return isinstance(node, tuple) and hasattr(node, "_fields")


def _shown(key: object) -> str:
    return f".{key.name}" if isinstance(key, NamedTupleKey) else str(key)
