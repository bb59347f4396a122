"""Any ``(init, update)`` pair as a stage: optax's transformations, or the user's own."""

from typing import Any

from gradtx import dtypes
from gradtx.core import matching
from gradtx.core.flow import Flow
from gradtx.core.transformation import Stage, Transform
from gradtx.paths import Leaves, Path, PyTree, quote


class Foreign(Stage):
    """It sees ``None`` for each leaf that is not trained or is not its own."""

    pair: Any

    keeps_bare_state = True

    @property
    def stage_name(self) -> str:
        return "custom"

    def __repr__(self) -> str:
        return repr(self.pair)

    def init_stage(self, flow: Flow) -> Any:
        return self.pair.init(_params(flow))

    def update_stage(self, flow: Flow, state: Any) -> Any:
        given = {}
        for leaf in flow:
            if leaf.is_sparse:
                raise sparse_rows_error(leaf.path)
            # Earlier stages widen the update, which would change the dtype of this one's state.
            like = flow.grads[leaf.path] if leaf.param is None else leaf.param
            dtype = dtypes.dtype_of(like) if dtypes.is_trainable(like) else leaf.update.dtype
            given[leaf.path] = leaf.update.astype(dtype)
        extra_args = flow.extra_args if _takes_extra_args(self.pair) else {}
        tree, state = self.pair.update(
            flow.grads.rebuild(given), state, _params(flow), **extra_args
        )
        updates = Leaves(tree)
        words = "the updates from a custom stage do not match its gradients"
        matching.check_paths(updates, given, flow.grads, words)
        for leaf in flow:
            update = updates.get(leaf.path)
            if update is None:
                leaf.update = None
            else:
                what = f"a custom stage's update of {quote(leaf.path)}"
                matching.check_shape(update, leaf.update.shape, what, "its gradient")
                leaf.values = update
        return state


def as_transform(candidate: Any, what: str) -> Transform:
    if isinstance(candidate, Transform):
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


def sparse_rows_error(path: Path) -> TypeError:
    return TypeError(
        f"{quote(path)} has a SparseRows gradient, but it would reach a transformation that is not "
        "gradtx's own, which would treat the row ids as data.\n"
        "  Give that leaf another optimizer with partition(), or put densify() first in a chain."
    )


def _params(flow: Flow) -> PyTree:
    if flow.params is None:
        return None
    own = (path for path in flow.params if _is_in(flow, path))
    return flow.params.rebuild(
        {path: flow.params[path] for path in own if dtypes.is_trainable(flow.params[path])}
    )


def _is_in(flow: Flow, path: Path) -> bool:
    return flow.grads.covering(path) in flow.leaves


def _takes_extra_args(pair: Any) -> bool:
    # By name, since optax is never imported.
    return any(base.__name__ == "GradientTransformationExtraArgs" for base in type(pair).__mro__)
