"""Maps over the parts of an optimizer's state that are shaped like the parameters."""

from __future__ import annotations

from collections.abc import Callable, Mapping
from typing import Any, Protocol, TypeAlias

import jax

from gradtx.base.aliases import OptState, Params, PyTree
from gradtx.interop.frameworks import is_masked
from gradtx.rule.slots import CLOCK
from gradtx.tree_utils import stage_states


class _HasInit(Protocol):
    @property
    def init(self) -> Callable[..., OptState]: ...


Initable: TypeAlias = _HasInit | Callable[[Params], OptState]


@jax.tree_util.register_pytree_node_class
class _ParamsPlaceholder:
    """An empty pytree. Passed to ``init``, it marks the state's parameter-shaped trees."""

    def tree_flatten(self) -> tuple[tuple[()], None]:
        return (), None

    @classmethod
    def tree_unflatten(cls, *_: Any) -> _ParamsPlaceholder:
        return cls()


def tree_map_params(
    initable: Initable,
    f: Callable[..., Any],
    state: OptState,
    /,
    *rest: PyTree,
    transform_non_params: Callable[[Any], Any] | None = None,
    is_leaf: Callable[[Any], bool] | None = None,
) -> OptState:
    """Applies ``f`` to each array of an optimizer's state that belongs to a parameter.

    Use it to edit or annotate the moments, such as Adam's ``mu`` and ``nu``, and leave the step
    counts alone. Parameters that a mask or a partition excludes are skipped. If ``f`` returns
    arrays, moments stored in a 16-bit or 8-bit ``state_dtype`` are decoded for it and encoded
    again. With ``catch_up=True``, call ``gradtx.flush`` first.

    To get shardings, prefer ``gradtx.state_shardings``, which also handles row-wise and factored
    moments, whose shapes differ from their parameters'.

    Args:
        initable: The optimizer, or its ``init`` function.
        f: A function ``f(leaf, *leaves_of_rest)`` that returns the new leaf.
        state: The optimizer's state.
        *rest: Further pytrees with the structure of the parameters.
        transform_non_params: A function to apply to all the other leaves, such as step counts. By
            default they are unchanged.
        is_leaf: A function that returns ``True`` for a subtree to pass to ``f`` whole.

    Returns:
        The new state.

    Examples:
        Scale each parameter's momentum by a factor of its own.

        >>> import gradtx
        >>> tx = gradtx.sgd(0.1, momentum=0.9)
        >>> _, state = tx.update({"w": 4.0, "b": 4.0}, tx.init({"w": 0.0, "b": 0.0}))
        >>> state = gradtx.tree.map_params(tx, lambda x, k: k * x, state, {"w": 0.5, "b": 0.0})
        >>> momentum = gradtx.tree.get(state, "trace")
        >>> print(momentum["w"], momentum["b"], gradtx.tree.get(state, "count"))
        2.0 0.0 1
    """

    def is_left_out(node: Any) -> bool:
        return node is None or (is_masked(node) and not (is_leaf and is_leaf(node)))

    def map_like_params(tree: PyTree) -> PyTree:
        return jax.tree.map(
            lambda x, *others: x if is_left_out(x) else f(x, *others),
            tree,
            *rest,
            is_leaf=lambda x: is_left_out(x) or bool(is_leaf and is_leaf(x)),
        )

    def map_non_param(leaf: Any) -> Any:
        return transform_non_params(leaf) if transform_non_params else leaf

    def map_stage(name: str, marks: Mapping[str, Any], stage: Mapping[str, Any]) -> Any:
        new: dict[str, Any] = {}
        keys = stage_states.visible_keys(stage)
        for key in (x for x in keys if stage_states.is_like_params(name, x)):
            if stage_states.is_narrow(stage, key) and _holds_arrays(stage[key]):
                numbers = map_like_params(stage_states.decoded(stage, name, key))
                if _holds_arrays(numbers):
                    encoded = stage_states.with_entry(stage, name, key, numbers)
                    new |= {k: x for k, x in encoded.items() if x is not stage[k]}
                    continue
            new[key] = mapped(marks[key], stage[key])
        return {
            key: new[key] if key in new else jax.tree.map(map_non_param, x)
            for key, x in stage.items()
        }

    def mapped(marks: Any, state: Any) -> Any:
        def stops_descent(keys: Any, mark: Any) -> bool:
            name = stage_states.name_at(keys)
            is_clock = name == CLOCK and isinstance(mark, Mapping)
            return (
                isinstance(mark, _ParamsPlaceholder)
                or is_clock
                or stage_states.is_stage_state(mark, name)
            )

        def one(keys: Any, mark: Any, own: Any) -> Any:
            if isinstance(mark, _ParamsPlaceholder):
                return map_like_params(own)
            if not isinstance(mark, Mapping):
                return map_non_param(own)
            return (
                jax.tree.map(map_non_param, own)
                if stage_states.name_at(keys) == CLOCK
                else map_stage(stage_states.name_at(keys), mark, own)
            )

        return jax.tree.map_with_path(
            one, marks, state, is_leaf=stops_descent, is_leaf_takes_path=True
        )

    init: Any = getattr(initable, "init", initable)
    result = mapped(init(_ParamsPlaceholder()), state)
    if _holds_arrays(result):
        stage_states.check_no_lagging_rows(state, "tree_map_params")
    return result


def _holds_arrays(tree: PyTree) -> bool:
    return all(isinstance(leaf, jax.Array) for leaf in jax.tree.leaves(tree))
