"""Running code that works on whole pytrees as a stage: optax's transformations, or a user's."""

import dataclasses
import functools
from collections.abc import Callable, Collection, Mapping, Sequence
from typing import Any, TypeGuard, TypeVar

import jax
import jax.numpy as jnp
from typing_extensions import TypeAliasType

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, Params, TransformationLike, Updates
from gradtx.base.paths import Leaves, Path, path_of, quote
from gradtx.core.transformation import GradientTransformationExtraArgs, Transform, pipeline_of
from gradtx.core.tree_rule import TreeRule
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.engine.rule_stage import RuleStage
from gradtx.engine.stage import Stage
from gradtx.interop import containers
from gradtx.interop.adapters import adapter_of
from gradtx.interop.frameworks import is_masked
from gradtx.interop.masked_node import MaskedNode
from gradtx.rule.fields import as_function, checked
from gradtx.rule.shards import check_no_local_reduction
from gradtx.rule.slots import StageState

_NOT_OUR_OWN = "it goes through a transformation that is not gradtx's own"
NEEDS_WHOLE_ARRAY = "a transformation that is not gradtx's own needs the whole array"

StatelessFn = TypeAliasType("StatelessFn", Callable[[Updates, Params], Updates])
"""A function from the updates and the parameters to new updates."""

Tx = TypeVar("Tx", bound=TransformationLike)


class Foreign(Stage, Transform):
    """Runs any ``(init, update)`` pair as a stage.

    The pair sees ``None`` for a leaf that is not trained, and ``MaskedNode`` for a leaf that
    belongs to another optimizer. The stored state has ``None`` for both, so that it does not depend
    on optax.
    """

    pair: TransformationLike

    _keeps_bare_state = True
    is_foreign = may_apply_a_rate = takes_examples = True

    @property
    def stage_name(self) -> str:
        return "custom"

    def __repr__(self) -> str:
        return repr(self.pair)

    @property
    def applies_a_rate(self) -> bool:
        # Each of optax's optimizers is a chain.
        return getattr(self.pair.update, "__module__", None) == "optax.transforms._combining"

    @property
    def freezes(self) -> bool:
        update = self.pair.update
        is_optax = getattr(update, "__module__", "").startswith("optax.")
        return is_optax and getattr(update, "__qualname__", "").startswith("set_to_zero.")

    def frozen_by(self, flow: Flow) -> set[Path]:
        return set(flow.leaves) if self.freezes else set()

    def _stages(self) -> Sequence[Stage]:
        return [self]

    def init_stage(self, flow: Flow) -> OptState:
        masked = _masked_nodes(flow)
        return _with_placeholder(self.pair.init(_params(flow, masked)), masked, None)

    @property
    def reads_loss(self) -> bool:
        return _takes_extra_args(self.pair)

    def update_stage(self, flow: Flow, state: OptState) -> OptState:
        flow.backend.bypassed([leaf.path for leaf in flow], _NOT_OUR_OWN)
        if flow.is_dry_run:
            return state
        extra_args = flow.extra_args if _takes_extra_args(self.pair) else {}
        masked = _masked_nodes(flow)
        grads, state = _gradients(flow, masked), _with_placeholder(state, masked, MaskedNode())
        update = functools.partial(self.pair.update, grads, state, _params(flow, masked))
        updates, new = _on_shards(functools.partial(update, **extra_args), flow)
        _write_updates(updates, flow)
        if type(new).__name__ == "MultiStepsState":
            has_stepped = new.gradient_step != state.gradient_step
            for leaf in flow:
                leaf.enable_only_if(has_stepped)
        return _with_placeholder(new, masked, None)


@dataclasses.dataclass(frozen=True)
class OptaxUpdate:
    """The base of the ``update`` from ``as_optax``, from which gradtx recovers the optimizer."""

    tx: Transform


class stateless(TreeRule):
    """Makes a stage with no state of its own from a function of the updates and the parameters.

    Use it for a quick change to the updates that needs the whole tree:

        updates = f(updates, params)

    To keep state or to keep a step sparse, write a ``Rule``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Args:
        f: A function ``f(updates, params) -> updates`` of whole pytrees. ``params`` is ``None`` if
            ``update`` was called without it.

    Examples:
        Add weight decay to one parameter.

        >>> import gradtx
        >>> def decay_w(updates, params):
        ...     return {**updates, "w": updates["w"] + 0.5 * params["w"]}
        >>> tx, params = gradtx.stateless(decay_w), {"w": 4.0, "b": 4.0}
        >>> updates, state = tx.update({"w": 1.0, "b": 1.0}, tx.init(params), params)
        >>> print(updates["w"], updates["b"])
        3.0 1.0
    """

    f: StatelessFn = checked(as_function)

    takes_examples = True

    def transform(self, flow: Flow, state: StageState, stage: RuleStage) -> dict[str, Any]:
        masked = _masked_nodes(flow)
        trees = _gradients(flow, masked), _params(flow, masked)
        _write_updates(_on_shards(functools.partial(self._apply_to_trees, *trees), flow), flow)
        return {}

    def _apply_to_trees(self, updates: Updates, params: Params) -> Updates:
        return self.f(updates, params)


class stateless_with_tree_map(stateless):
    """Makes a stage with no state of its own from a function of one leaf.

    For each leaf that has a gradient:

        update = f(update, param)

    To keep state or to keep a step sparse, write a ``Rule``.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Args:
        f: A function ``f(update, param) -> update`` of arrays. ``param`` is ``None`` if the stage's
            ``update`` was called without the parameters.

    Examples:
        Give no update to weights that have been pruned to zero.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.stateless_with_tree_map(lambda u, w: jnp.where(w == 0, 0, u))
        >>> params, grads = {"w": jnp.array([3.0, 0.0])}, {"w": jnp.array([2.0, 2.0])}
        >>> updates, state = tx.update(grads, tx.init(params), params)
        >>> print(updates["w"])
        [2. 0.]
    """

    def _apply_to_trees(self, updates: Updates, params: Params) -> Updates:
        grads, weights = Leaves(updates), Leaves(params)
        given = ((path, grad) for path, grad in grads.items() if grad is not None)
        return grads.rebuild({path: self.f(grad, weights.get(path)) for path, grad in given})


def with_extra_args_support(tx: Tx) -> "Tx | GradientTransformationExtraArgs":
    """Makes a transformation accept keyword arguments in ``update``, and ignore them.

    Use it where your code passes arguments such as ``value=loss`` to any optimizer that it is
    given. gradtx's own transformations already accept them.

    Args:
        tx: Any object with ``init`` and ``update``.

    Returns:
        ``tx`` itself if it is gradtx's or optax's ``GradientTransformationExtraArgs``. Otherwise a
        new pair, whose ``update`` drops the keyword arguments.

    Examples:
        >>> import gradtx
        >>> def negate(updates, state, params=None):
        ...     return -updates, state
        >>> plain = gradtx.GradientTransformation(gradtx.init_empty_state, negate)
        >>> tx = gradtx.with_extra_args_support(plain)
        >>> tx.update(2.0, tx.init(0.0), value=0.5)
        (-2.0, EmptyState())
    """
    as_transform(tx, "with_extra_args_support: tx")
    if _takes_extra_args(tx):
        return tx

    def update(
        updates: Updates, state: OptState, params: Params = None, **ignored: object
    ) -> tuple[Updates, OptState]:
        return tx.update(updates, state, params)

    return GradientTransformationExtraArgs(tx.init, update)


def as_transform(candidate: object, what: str) -> Transform:
    """Returns any ``(init, update)`` pair as a ``Transform``. ``what`` names it in errors."""
    if isinstance(candidate := containers.plain(candidate), Transform):
        return candidate
    update = getattr(candidate, "update", None)
    if isinstance(update, OptaxUpdate) and getattr(candidate, "init", None) == update.tx.init:
        return update.tx
    if isinstance(candidate, type):
        advice = f" Call it: {candidate.__name__}(...)."
    elif _has_init_and_update(candidate):
        return Foreign(candidate)
    elif isinstance(candidate, list | tuple):
        advice = " To join several, write chain(*transforms)."
    else:
        advice = ""
    raise TypeError(
        f"{what} must be a transformation with init and update, got {candidate!r}.{advice}"
    )


def as_member(candidate: object, what: str) -> Transform:
    """As ``as_transform``, where the state is gradtx's to shape, so that no adapter is needed."""
    adapter = adapter_of(candidate)
    return adapter.transform if adapter else as_transform(candidate, what)


def is_own_update(tx: Transform) -> bool:
    """Returns whether ``tx.update`` is the engine's, and not overridden or another library's."""
    return not isinstance(tx, Foreign) and type(tx).update is Transform.update


def _has_init_and_update(candidate: object) -> TypeGuard[TransformationLike]:
    return all(callable(getattr(candidate, name, None)) for name in ("init", "update"))


def checked_transform(tx: TransformationLike, state: OptState, caller: str) -> Transform:
    """Returns ``tx`` as a ``Transform``, after checking that ``state`` is its state."""
    transform = as_transform(tx, f"{caller}: tx")
    for _ in pipeline_of(transform).walk_with_state(state):
        pass
    return transform


def _on_shards(fn: Callable[[], Any], flow: Flow) -> Any:
    """Calls a custom stage, unless it would take the shard of a leaf for the whole."""
    if leaf := next(filter(flow.split_of, flow), None):
        over = tuple(dict.fromkeys(axis for each in flow for axis in flow.split_of(each)))
        check_no_local_reduction(fn, "a custom stage", leaf.path, over)
    return fn()


def _masked_nodes(flow: Flow) -> dict[Path, object]:
    """Returns a ``MaskedNode`` for each trained leaf that belongs to another optimizer."""
    trained = (path for path, leaf in flow.reference.items() if dtypes.is_trainable(leaf))
    return {path: MaskedNode() for path in trained if not _is_in(flow, path)}


def _with_placeholder(state: OptState, masked: Collection[Path], placeholder: object) -> OptState:
    """Puts ``placeholder`` at the ``masked`` leaves of each parameter-shaped tree of the state."""

    def is_empty(node: object) -> bool:
        return node is None or is_masked(node)

    def swap(keys: jax.tree_util.KeyPath, node: object) -> object:
        path = path_of(keys)
        is_masked_leaf = is_empty(node) and any(
            path[start:] in masked for start in range(len(path))
        )
        return placeholder if is_masked_leaf else node

    return jax.tree.map_with_path(swap, state, is_leaf=is_empty) if masked else state


def _gradients(flow: Flow, masked: Mapping[Path, object]) -> Updates:
    """Returns the flow's updates as a pytree of arrays, in the parameters' dtypes."""
    given = dict(masked)
    flow.densify(NEEDS_WHOLE_ARRAY)
    for leaf in flow:
        # Earlier stages widen the update to float32, which would change the dtype of this state.
        like = flow.grads[leaf.path] if leaf.param is None else leaf.param
        dtype = dtypes.dtype_of(like) if dtypes.is_trainable(like) else leaf.update.dtype
        given[leaf.path] = leaf.update.astype(dtype)
    # None would change the structure of this state. The updates of these zeros are dropped.
    known = (x for x in flow if x.param is not None)
    batch = next((x.update.shape[: x.update.ndim - jnp.ndim(x.param)] for x in known), ())
    for path in flow.frozen.intersection(flow.leaves):
        like = flow.reference[path]
        given[path] = jnp.zeros((*batch, *dtypes.shape_of(like)), dtypes.dtype_of(like))
    return flow.grads.rebuild(given)


def _write_updates(tree: Updates, flow: Flow) -> None:
    """Checks the updates that a custom stage returned, and writes them into the flow."""
    updates = Leaves(tree)
    words = "the updates from a custom stage do not match its gradients"
    matching.check_paths(updates, [leaf.path for leaf in flow], flow.grads, words)
    for leaf in flow:
        update = updates.get(leaf.path)
        if update is None:
            leaf.update = None
        else:
            what = f"a custom stage's update of {quote(leaf.path)}"
            # A custom stage may add or reduce per-example axes. Later stages check for those.
            own, shape = leaf.update.shape, dtypes.shape_of(update)
            if leaf.param is None:
                fits = matching.has_leading_axes(leaf.update, shape)
            else:
                wanted = dtypes.shape_of(leaf.param)
                fits = shape == wanted or matching.has_leading_axes(update, wanted)
            if not fits:
                matching.check_shape(update, own, what, "its gradient")
            leaf.values = jnp.asarray(update)


def _params(flow: Flow, masked: Mapping[Path, object]) -> Params:
    if flow.params is None:
        return None
    own = (path for path in flow.params if _is_in(flow, path))
    params = {path: flow.params[path] for path in own if dtypes.is_trainable(flow.params[path])}
    # A wrapper, such as master_weights, may have replaced the parameters.
    params.update({path: flow.leaves[path].param for path in params if path in flow.leaves})
    return flow.params.rebuild({**masked, **params})


def _is_in(flow: Flow, path: Path) -> bool:
    return flow.grads.covering(path) in flow.leaves


def _takes_extra_args(pair: TransformationLike) -> bool:
    # Compares class names, since optax is never imported.
    return any(base.__name__ == "GradientTransformationExtraArgs" for base in type(pair).__mro__)
