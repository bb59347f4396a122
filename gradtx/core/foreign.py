"""Any ``(init, update)`` pair as a stage: optax's transformations, or the user's own."""

from collections.abc import Callable, Sequence
from typing import Any

import jax.numpy as jnp

from gradtx import containers, dtypes
from gradtx.core.spec.fields import as_function, checked
from gradtx.core.transformation import Transform, pipeline_of
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.runner import Runner
from gradtx.core.tree.stage import Stage
from gradtx.core.tree_rule import TreeRule
from gradtx.paths import Leaves, Path, PyTree, quote

_FOREIGN = "it goes through a transformation that is not gradtx's own"


class Foreign(Stage, Transform):
    """It sees ``None`` for each leaf that is not trained or is not its own."""

    pair: Any

    _keeps_bare_state = True
    is_foreign = may_set_the_step = True

    @property
    def stage_name(self) -> str:
        return "custom"

    def __repr__(self) -> str:
        return repr(self.pair)

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def init_stage(self, flow: Flow) -> Any:
        return self.pair.init(_params(flow))

    @property
    def reads_loss(self) -> bool:
        return _takes_extra_args(self.pair)

    def update_stage(self, flow: Flow, state: Any) -> Any:
        if flow.kernels:
            flow.kernels.prevented([leaf.path for leaf in flow], _FOREIGN)
            if flow.kernels.is_dry_run:  # It may need extra arguments that nobody has given.
                return state
        extra_args = flow.extra_args if _takes_extra_args(self.pair) else {}
        updates, state = self.pair.update(_gradients(flow), state, _params(flow), **extra_args)
        _take(updates, flow)
        return state


class stateless(TreeRule):
    """A stage from a function ``f(updates, params) -> updates`` of whole trees of arrays.

    >>> tx = stateless(lambda updates, params: updates + params)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    3.000
    """

    f: Callable[[PyTree, PyTree], PyTree] = checked(as_function)

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        _take(self.f(_gradients(flow), _params(flow)), flow)
        return {}


def as_transform(candidate: Any, what: str) -> Transform:
    if isinstance(candidate := containers.plain(candidate), Transform):
        return candidate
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


def _gradients(flow: Flow) -> PyTree:
    given = {}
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
            matching.check_shape(update, leaf.update.shape, what, "its gradient")
            leaf.values = jnp.asarray(update)


def _params(flow: Flow) -> PyTree:
    if flow.params is None:
        return None
    own = (path for path in flow.params if _is_in(flow, path))
    params = {path: flow.params[path] for path in own if dtypes.is_trainable(flow.params[path])}
    # A wrapper may have put other weights in their place.
    params.update({path: flow.leaves[path].param for path in params if path in flow.leaves})
    return flow.params.rebuild(params)


def _is_in(flow: Flow, path: Path) -> bool:
    return flow.grads.covering(path) in flow.leaves


def _takes_extra_args(pair: Any) -> bool:
    # By name, since optax is never imported.
    return any(base.__name__ == "GradientTransformationExtraArgs" for base in type(pair).__mro__)
