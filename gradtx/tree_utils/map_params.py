"""Mapping over the parts of a state that are shaped like the parameters."""

from collections.abc import Callable, Mapping
from typing import Any

import jax

from gradtx.aliases import PyTree
from gradtx.core.leaf.catch_up import CLOCK
from gradtx.masked_node import is_masked
from gradtx.tree_utils import stage_states


@jax.tree_util.register_pytree_node_class
class _Parameters:
    """A tree with no leaves. ``init`` puts it wherever it would put a tree like the parameters."""

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> "_Parameters":
        return cls()


def tree_map_params(
    initable: Any,
    f: Callable[..., Any],
    state: Any,
    /,
    *rest: PyTree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> Any:
    """The state with ``f(leaf, *leaves_of_rest)`` in each of its trees like the parameters.

    Leaves that a mask or a partition leaves out are passed by. If ``f`` returns arrays, it gets the
    numbers of a narrow slot and not their codes. For shardings, ``gradtx.state_shardings`` also
    knows the slots that have other shapes than their parameters.

    Args:
        initable: The optimizer, or its ``init``.
        f: The function of each leaf.
        state: The optimizer's state.
        rest: Trees like the parameters.
        transform_non_params: A function for all the other leaves, such as counts.
        is_leaf: As in ``jax.tree.map``.

    >>> import gradtx
    >>> tx = gradtx.masked(gradtx.trace(0.9), "w")
    >>> state = tx.init({"w": 0.0, "b": 0.0})
    >>> gradtx.tree.map_params(tx, lambda _, name: name, state, {"w": "W", "b": "B"})["masked"][
    ...     "trace"
    ... ]["trace"]
    {'b': None, 'w': 'W'}
    """

    def is_left_out(node: Any) -> bool:
        return node is None or (is_masked(node) and not (is_leaf and is_leaf(node)))

    def like_params(tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, *others: x if is_left_out(x) else f(x, *others),
            tree,
            *rest,
            is_leaf=lambda x: is_left_out(x) or bool(is_leaf and is_leaf(x)),
        )

    def other(leaf: Any) -> Any:
        return transform_non_params(leaf) if transform_non_params else leaf

    def of_stage(name: str, marks: Mapping[str, Any], stage: Mapping[str, Any]) -> Any:
        new: dict[str, Any] = {}
        keys = stage_states.visible_keys(stage)
        for key in (x for x in keys if stage_states.is_like_params(name, x)):
            if stage_states.is_narrow(stage, key) and _holds_arrays(stage[key]):
                numbers = like_params(stage_states.decoded(stage, name, key))
                if _holds_arrays(numbers):
                    encoded = stage_states.with_entry(stage, name, key, numbers)
                    new |= {k: x for k, x in encoded.items() if x is not stage[k]}
                    continue
            new[key] = mapped(marks[key], stage[key])
        return {key: new[key] if key in new else jax.tree.map(other, x) for key, x in stage.items()}

    def mapped(marks: Any, state: Any) -> Any:
        def is_whole(keys: Any, mark: Any) -> bool:
            name = stage_states.name_at(keys)
            is_clock = name == CLOCK and isinstance(mark, Mapping)
            return (
                isinstance(mark, _Parameters) or is_clock or stage_states.is_stage_state(mark, name)
            )

        def one(keys: Any, mark: Any, own: Any) -> Any:
            if isinstance(mark, _Parameters):
                return like_params(own)
            if not isinstance(mark, Mapping):
                return other(own)
            return (
                jax.tree.map(other, own)
                if stage_states.name_at(keys) == CLOCK
                else of_stage(stage_states.name_at(keys), mark, own)
            )

        return jax.tree.map_with_path(one, marks, state, is_leaf=is_whole, is_leaf_takes_path=True)

    result = mapped(getattr(initable, "init", initable)(_Parameters()), state)
    if _holds_arrays(result):
        stage_states.warn_of_lagging_rows(state, "tree_map_params")
    return result


def _holds_arrays(tree: PyTree) -> bool:
    return all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
