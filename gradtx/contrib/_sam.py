"""Sharpness-aware minimization."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import OptState, TransformationLike
from gradtx.base.paths import Leaves, Path
from gradtx.combinators.wrapper import Wrapper, restarted_if, update_if
from gradtx.core.foreign import as_member
from gradtx.core.tree_rule import TreeRule
from gradtx.engine import matching
from gradtx.engine.flow import Flow
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.engine.leaf_step import Goal
from gradtx.engine.nested import Keys
from gradtx.engine.norm import joint_norm
from gradtx.engine.pipeline import Pipeline
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.arithmetic import divide
from gradtx.rule.fields import checked, whole_number
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Slot
from gradtx.sparse.collective import AxisName, reduced
from gradtx.sparse.rows import SparseRows
from gradtx.storage.codec import Codec

_CACHE = Codec("cache", Slot(jnp.asarray))


class normalize(TreeRule):
    """Scales the updates to a global L2 norm of 1.

    It gives the ascent of ``sam`` a fixed length. The norm is taken over all the leaves together,
    and updates that are all zero stay zero:

        update = grad / global_norm(grads)

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Examples:
        >>> import gradtx
        >>> tx, grads = gradtx.contrib.normalize(), {"a": 30.0, "b": -40.0}
        >>> updates, state = tx.update(grads, tx.init(grads))
        >>> print(f"{updates['a']:.1f} {updates['b']:.1f}")
        0.6 -0.8
    """

    when_idle = Idle.RESTS

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> dict[str, Any]:
        unit, size = joint_norm(flow)
        flow.scale(unit, divide(1.0, size))
        return {}


class sam(Wrapper):
    """Sharpness-aware minimization (SAM): descends with the gradient from a nearby, worse point.

    SAM favors flat minima, which tend to generalize better, and costs ``sync_period`` gradients for
    each step. ``adv_optimizer`` first ascends the loss for ``sync_period - 1`` steps. ``optimizer``
    then steps from where the ascent began, with the gradient from where it ended. The paper's
    method is ``adv_optimizer=chain(contrib.normalize(), sgd(rho))``, which around SGD gives:

        nearby = param + rho * grad(param) / norm(grad(param))
        param -= learning_rate * grad(nearby)

    ``update`` needs ``params``. Without ``opaque_mode``, only ``params_ema`` may follow this
    wrapper in a chain.

    Sparse gradients: the step is dense. ``lazy`` refuses it, and nothing inside it may have
    ``catch_up``.

    Paper: Foret et al., 2021, https://arxiv.org/abs/2010.01412

    Args:
        optimizer: The optimizer that descends.
        adv_optimizer: The optimizer that ascends. Give an ordinary optimizer: SAM negates its
            updates.
        sync_period: The number of gradients for each step of ``optimizer``.
        reset_state: Whether to reset the state of ``adv_optimizer`` after each ascent.
        opaque_mode: Whether each ``update`` does a whole ascent and descent. It then needs the
            keyword ``grad_fn(params, ascent_step)``, which ``train_step`` passes. Otherwise each
            ``update`` takes one step of either kind, and the parameters are fit to evaluate only
            after every ``sync_period`` calls.
        batch_axis_name: In ``opaque_mode``, a ``pmap`` axis over which to average the results of
            ``grad_fn``.

    Examples:
        On ``x**2``, ascend from 1 to 1.5. The gradient there is 3, so descend to ``1 - 0.25 * 3``.

        >>> import gradtx
        >>> ascent = gradtx.chain(gradtx.contrib.normalize(), gradtx.sgd(0.5))
        >>> tx, x = gradtx.contrib.sam(gradtx.sgd(0.25), ascent), 1.0
        >>> state = tx.init(x)
        >>> for _ in range(2):
        ...     update, state = tx.update(2 * x, state, x)
        ...     x = gradtx.apply_updates(x, update)
        ...     print(f"{x:.2f}")
        1.50
        0.25
    """

    optimizer: TransformationLike = checked(as_member)
    adv_optimizer: TransformationLike = checked(as_member)
    sync_period: int = whole_number(at_least=1, default=2)
    reset_state: bool = True
    opaque_mode: bool = False
    batch_axis_name: AxisName | None = checked(lambda name, what: name, default=None, text=True)

    inner_field = "optimizer"
    inner_state_keys = ("opt_state",)
    hands_examples_on = False
    why_dense = "sam needs the whole array"

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(stage.catches_up for inner in self.inners().values() for stage in inner.walk()):
            raise ValueError(
                "sam takes only dense gradients. Turn off catch_up in optimizer and adv_optimizer."
            )

    @property
    def comes_last(self) -> bool:  # type: ignore[override]
        return not self.opaque_mode

    @property
    def reads_objective(self) -> bool:
        return self.opaque_mode

    @property
    def _adv_pipeline(self) -> Pipeline:
        return self.inners()["adv_state",]

    def inner_fields(self) -> Mapping[str, Keys]:
        return {"optimizer": ("opt_state",), "adv_optimizer": ("adv_state",)}

    def frozen_by(self, flow: Flow) -> set[Path]:
        return self.pipeline.frozen_leaves(flow)  # A leaf that only the ascent freezes is trained.

    def layout(self) -> Layout:
        return {"steps_since_sync": Entry(Role.SHARED), "cache": Entry(Role.SLOT, _CACHE)}

    def check_stage_state(self, state: OptState) -> None:
        matching.check_keys(state, ("adv_state", "cache", "opt_state", "steps_since_sync"), "'sam'")

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        cached = () if self.opaque_mode else flow
        return {
            "adv_state": self._adv_pipeline.init(flow),
            "cache": flow.reference.rebuild(
                {x.path: _CACHE.create(x.param)["cache"] for x in cached}
            ),
            "opt_state": super().init_stage(flow),
            "steps_since_sync": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: OptState) -> dict[str, Any]:
        weights = {leaf.path: leaf.weights("sam") for leaf in flow}
        step = self._ascent_and_descent if self.opaque_mode else self._ascent_or_descent
        return {**state, **step(flow, weights, state)}

    def _ascent_or_descent(
        self, flow: Flow, weights: dict[Path, Array], state: OptState
    ) -> dict[str, Any]:
        adv_pipeline, stored = self._adv_pipeline, Leaves(state["cache"])
        steps = state["steps_since_sync"]
        descends = steps >= self.sync_period - 1
        origins = {path: jnp.where(steps == 0, x, stored[path]) for path, x in weights.items()}
        ascent, descent = flow.copy(), _with_params(flow, origins)
        adv_state, _ = update_if(~descends, adv_pipeline, ascent, state["adv_state"])
        opt_state, _ = update_if(descends, self.pipeline, descent, state["opt_state"])
        for leaf in flow:
            up, down = (each.leaves[leaf.path].update for each in (ascent, descent))
            back = origins[leaf.path] - weights[leaf.path]
            leaf.values = jnp.where(descends, back + down, -up).astype(leaf.dtype)
        if self.reset_state:
            adv_state = restarted_if(descends, adv_pipeline, flow, adv_state)
        cache = {path: x.astype(stored[path].dtype) for path, x in origins.items()}
        return {
            "adv_state": adv_state,
            "cache": stored.rebuild({**stored, **cache}),
            "opt_state": opt_state,
            "steps_since_sync": jnp.where(descends, 0, steps + 1),
        }

    def _ascent_and_descent(
        self, flow: Flow, weights: dict[Path, Array], state: OptState
    ) -> dict[str, Any]:
        adv_pipeline, adv_state = self._adv_pipeline, state["adv_state"]
        for ascent_step in range(0 if flow.is_dry_run else self.sync_period - 1):
            ascent = _with_params(flow, weights)
            adv_state = adv_pipeline.update(ascent, adv_state)
            for leaf in ascent:
                leaf.settle()
                weights = {**weights, leaf.path: weights[leaf.path] - leaf.values}
            self._recompute_gradients(flow, weights, ascent_step)
        if self.reset_state:
            adv_state = restarted_if(jnp.array(True), adv_pipeline, flow, adv_state)
        return {"adv_state": adv_state, "opt_state": self.pipeline.update(flow, state["opt_state"])}

    def _recompute_gradients(
        self, flow: Flow, weights: dict[Path, Array], ascent_step: int
    ) -> None:
        if flow.extra_args.get("grad_fn") is None or (params := flow.params) is None:
            raise ValueError(
                "sam with opaque_mode=True needs the gradient at other parameters. Call "
                "update(grads, state, params, grad_fn=lambda params, step: ...), or use train_step."
            )
        moved = {path: x.astype(dtypes.dtype_of(params[path])) for path, x in weights.items()}
        tree = flow.extra_args["grad_fn"](params.rebuild({**params, **moved}), ascent_step)
        if self.batch_axis_name is not None:
            tree = reduced(tree, self.batch_axis_name)
        grads = Leaves(tree)
        matching.check_against_params(grads, params, "gradient")
        for leaf in flow:
            grad = grads[leaf.path]
            leaf.values = grad.to_dense() if isinstance(grad, SparseRows) else jnp.asarray(grad)


def _with_params(flow: Flow, weights: Mapping[Path, Array]) -> Flow:
    """Copies the flow, with ``weights`` in place of its parameters."""
    moved = flow.copy()
    for leaf in moved:
        leaf.param = weights[leaf.path].astype(dtypes.dtype_of(leaf.param))
    return dataclasses.replace(moved, goal=Goal.NEXT_STAGE)
