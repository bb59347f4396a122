"""Any ``(init, update)`` pair as a stage: optax's transformations, or the user's own."""

import dataclasses
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any

import jax
import jax.numpy as jnp

from gradtx import containers, dtypes
from gradtx.aliases import PyTree
from gradtx.core.spec.fields import as_function, checked
from gradtx.core.transformation import GradientTransformationExtraArgs, Transform, pipeline_of
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.stage import Stage
from gradtx.core.tree_rule import TreeRule
from gradtx.masked_node import MaskedNode, is_masked
from gradtx.paths import Leaves, Path, path_of, quote

_FOREIGN = "it goes through a transformation that is not gradtx's own"


class Foreign(Stage, Transform):
    """It sees ``None`` for a leaf that is not trained, and ``MaskedNode`` for one not its own.

    The state that is stored has ``None`` for both, so that it does not depend on optax.
    """

    pair: Any

    _keeps_bare_state = True
    is_foreign = may_set_the_step = takes_examples = True

    @property
    def stage_name(self) -> str:
        return "custom"

    def __repr__(self) -> str:
        return repr(self.pair)

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def init_stage(self, flow: Flow) -> Any:
        masked = _masked(flow)
        return _swapped(self.pair.init(_params(flow, masked)), masked, None)

    @property
    def reads_loss(self) -> bool:
        return _takes_extra_args(self.pair)

    def update_stage(self, flow: Flow, state: Any) -> Any:
        if flow.kernels:
            flow.kernels.prevented([leaf.path for leaf in flow], _FOREIGN)
            if flow.kernels.is_dry_run:  # It may need extra arguments that nobody has given.
                return state
        extra_args = flow.extra_args if _takes_extra_args(self.pair) else {}
        masked = _masked(flow)
        grads, state = _gradients(flow, masked), _swapped(state, masked, MaskedNode())
        updates, state = self.pair.update(grads, state, _params(flow, masked), **extra_args)
        _take(updates, flow)
        return _swapped(state, masked, None)


@dataclasses.dataclass(frozen=True)
class OptaxUpdate:
    """The ``update`` of what ``as_optax`` returns, by which gradtx knows its own optimizer."""

    tx: Transform


class stateless(TreeRule):
    """A stage from a function ``f(updates, params) -> updates`` of whole trees of arrays.

    >>> tx = stateless(lambda updates, params: updates + params)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    3.000
    """

    f: Callable[[PyTree, PyTree], PyTree] = checked(as_function)

    takes_examples = True

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        masked = _masked(flow)
        _take(self._of_trees(_gradients(flow, masked), _params(flow, masked)), flow)
        return {}

    def _of_trees(self, updates: PyTree, params: PyTree) -> PyTree:
        return self.f(updates, params)


class stateless_with_tree_map(stateless):
    """A stage from a function ``f(update, param) -> update`` of one leaf.

    ``param`` is ``None`` if ``update`` got no parameters.

    >>> tx, params = stateless_with_tree_map(lambda update, param: update * param), {"w": 3.0}
    >>> print(tx.update({"w": 2.0}, tx.init(params), params)[0]["w"])
    6.0
    """

    def _of_trees(self, updates: PyTree, params: PyTree) -> PyTree:
        grads, weights = Leaves(updates), Leaves(params)
        given = ((path, grad) for path, grad in grads.items() if grad is not None)
        return grads.rebuild({path: self.f(grad, weights.get(path)) for path, grad in given})


def with_extra_args_support(tx: Any) -> Any:
    """A pair whose ``update`` ignores keyword arguments, or ``tx`` itself if it takes them.

    >>> import gradtx
    >>> plain = gradtx.GradientTransformation(lambda params: (), lambda g, s, params: (-g, s))
    >>> with_extra_args_support(plain).update(2.0, (), value=0.5)
    (-2.0, ())
    """
    as_transform(tx, "with_extra_args_support: tx")
    if _takes_extra_args(tx):
        return tx

    def update(updates: PyTree, state: Any, params: PyTree = None, **ignored: Any) -> Any:
        return tx.update(updates, state, params)

    return GradientTransformationExtraArgs(tx.init, update)


def as_transform(candidate: Any, what: str) -> Transform:
    if isinstance(candidate := containers.plain(candidate), Transform):
        return candidate
    update = getattr(candidate, "update", None)
    if isinstance(update, OptaxUpdate) and candidate.init == update.tx.init:
        return update.tx
    if isinstance(candidate, type):
        advice = f" Call it: {candidate.__name__}(...)."
    elif all(callable(getattr(candidate, name, None)) for name in ("init", "update")):
        return Foreign(candidate)
    elif isinstance(candidate, list | tuple):
        advice = " To join several, write chain(*transforms)."
    else:
        advice = ""
    raise TypeError(
        f"{what} must be a transformation with init and update, got {candidate!r}.{advice}"
    )


def owner_of(tx: Any, state: Any, caller: str) -> Transform:
    """``tx`` as a transform, once the state is known to be its own."""
    transform = as_transform(tx, f"{caller}: tx")
    for _ in pipeline_of(transform).walk_with_state(state):
        pass
    return transform


def sparse_rows_error(path: Path) -> TypeError:
    return TypeError(
        f"{quote(path)} has a SparseRows gradient, but it would reach a transformation that is not "
        "gradtx's own, which would treat the row ids as data.\n"
        "  Give that leaf another optimizer with partition(), or put densify() first in a chain."
    )


def _masked(flow: Flow) -> dict[Path, Any]:
    """A ``MaskedNode`` for each trained leaf that belongs to another optimizer."""
    trained = (path for path, leaf in flow.reference.items() if dtypes.is_trainable(leaf))
    return {path: MaskedNode() for path in trained if not _is_in(flow, path)}


def _swapped(state: Any, masked: Collection[Path], placeholder: Any) -> Any:
    """The state with this placeholder in each of its trees, for the leaves in ``masked``."""

    def is_empty(node: Any) -> bool:
        return node is None or is_masked(node)

    def swap(keys: Any, node: Any) -> Any:
        path = path_of(keys)
        is_ours = is_empty(node) and any(path[start:] in masked for start in range(len(path)))
        return placeholder if is_ours else node

    return jax.tree.map_with_path(swap, state, is_leaf=is_empty) if masked else state


def _gradients(flow: Flow, masked: Mapping[Path, Any]) -> PyTree:
    given = dict(masked)
    for leaf in flow:
        if leaf.is_sparse:
            raise sparse_rows_error(leaf.path)
        # Earlier stages widen the update, which would change the dtype of this one's state.
        like = flow.grads[leaf.path] if leaf.param is None else leaf.param
        dtype = dtypes.dtype_of(like) if dtypes.is_trainable(like) else leaf.update.dtype
        given[leaf.path] = leaf.update.astype(dtype)
    return flow.grads.rebuild(given)


def _take(tree: PyTree, flow: Flow) -> None:
    updates = Leaves(tree)
    words = "the updates from a custom stage do not match its gradients"
    matching.check_paths(updates, [leaf.path for leaf in flow], flow.grads, words)
    for leaf in flow:
        update = updates.get(leaf.path)
        if update is None:
            leaf.update = None
        else:
            what = f"a custom stage's update of {quote(leaf.path)}"
            # It may add or reduce leading axes. The stage that needs them gone checks that.
            own, shape = leaf.update.shape, dtypes.shape_of(update)
            if leaf.param is None:
                fits = matching.has_leading_axes(leaf.update, shape)
            else:
                wanted = dtypes.shape_of(leaf.param)
                fits = shape == wanted or matching.has_leading_axes(update, wanted)
            if not fits:
                matching.check_shape(update, own, what, "its gradient")
            leaf.values = jnp.asarray(update)


def _params(flow: Flow, masked: Mapping[Path, Any]) -> PyTree:
    if flow.params is None:
        return None
    own = (path for path in flow.params if _is_in(flow, path))
    params = {path: flow.params[path] for path in own if dtypes.is_trainable(flow.params[path])}
    # A wrapper may have put other weights in their place.
    params.update({path: flow.leaves[path].param for path in params if path in flow.leaves})
    return flow.params.rebuild({**masked, **params})


def _is_in(flow: Flow, path: Path) -> bool:
    return flow.grads.covering(path) in flow.leaves


def _takes_extra_args(pair: Any) -> bool:
    # By name, since optax is never imported.
    return any(base.__name__ == "GradientTransformationExtraArgs" for base in type(pair).__mro__)
