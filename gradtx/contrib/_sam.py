"""Sharpness-aware minimization."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.combinators.wrapper import Wrapper, restarted_if, update_if
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.arithmetic import divide
from gradtx.core.leaf.codec import Codec
from gradtx.core.spec.fields import checked, whole_number
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Slot
from gradtx.core.transformation import pipeline_of
from gradtx.core.tree import matching
from gradtx.core.tree.flow import Flow
from gradtx.core.tree.layout import Entry, Layout, Role
from gradtx.core.tree.nested import Keys
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule
from gradtx.paths import Leaves, Path
from gradtx.sparse.collective import all_reduce
from gradtx.sparse.rows import SparseRows
from gradtx.transforms.global_scale import joint_norm, scale_all

_CACHE = Codec("cache", Slot(jnp.asarray))


class normalize(TreeRule):
    """Scales the updates to a joint L2 norm of 1, as ``sam`` needs. Zeros stay zeros.

    >>> tx = normalize()
    >>> print(tx.update(jnp.array([3.0, 4.0]), tx.init(jnp.zeros(2)))[0])
    [0.6 0.8]
    """

    when_idle = Idle.RESTS

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        unit, size = joint_norm(flow)
        return scale_all(flow, unit, divide(1.0, size))


class sam(Wrapper):
    """Sharpness-aware minimization (Foret et al., 2021).

    ``adv_optimizer`` first climbs the loss for ``sync_period - 1`` steps. ``optimizer`` then steps
    from where the climb began, with the gradient from where it ended. It needs ``params`` and dense
    gradients. The paper's climb is ``chain(contrib.normalize(), sgd(rho))``.

    Args:
        optimizer: The optimizer that descends.
        adv_optimizer: An ordinary optimizer, whose updates are negated.
        sync_period: The number of gradients for each step of ``optimizer``.
        reset_state: Whether ``adv_optimizer`` starts afresh for each climb.
        opaque_mode: If set, each ``update`` does a whole climb and descent, and needs
            ``grad_fn(params, climb_step)``, which ``train_step`` passes. If not, each does one
            step, and the parameters are fit to evaluate only after every ``sync_period`` calls.
        batch_axis_name: An axis of ``pmap`` to average the results of ``grad_fn`` over.

    >>> import gradtx
    >>> climb = gradtx.chain(gradtx.contrib.normalize(), gradtx.sgd(0.5))
    >>> tx, x = sam(gradtx.sgd(0.25), climb, opaque_mode=True), jnp.ones(())
    >>> print(gradtx.train_step(lambda x: x**2, tx)(x, tx.init(x))[0])
    0.25
    """

    optimizer: Any = checked(as_transform)
    adv_optimizer: Any = checked(as_transform)
    sync_period: int = whole_number(at_least=1, default=2)
    reset_state: bool = True
    opaque_mode: bool = False
    batch_axis_name: Any = checked(lambda name, what: name, default=None, text=True)

    inner_field = "optimizer"
    inner_at = ("opt_state",)
    hands_examples_on = False

    def __post_init__(self) -> None:
        super().__post_init__()
        if any(stage.catches_up for inner in self.inners().values() for stage in inner.walk()):
            raise ValueError("sam takes only dense gradients. Do without catch_up in there.")

    @property
    def comes_last(self) -> bool:  # type: ignore[override]
        return not self.opaque_mode

    @property
    def reads_objective(self) -> bool:
        return self.opaque_mode

    def inner_fields(self) -> Mapping[str, Keys]:
        return {"optimizer": ("opt_state",), "adv_optimizer": ("adv_state",)}

    def layout(self) -> Layout:
        return {"steps_since_sync": Entry(Role.SHARED), "cache": Entry(Role.SLOT, _CACHE)}

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, ("adv_state", "cache", "opt_state", "steps_since_sync"), "'sam'")

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        cached = () if self.opaque_mode else flow
        return {
            "adv_state": pipeline_of(self.adv_optimizer).init(flow),
            "cache": flow.reference.rebuild(
                {x.path: _CACHE.create(x.param)["cache"] for x in cached}
            ),
            "opt_state": super().init_stage(flow),
            "steps_since_sync": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        flow.refuse_rows("sam needs the whole array")
        weights = {leaf.path: leaf.weights("sam") for leaf in flow}
        step = self._whole_round if self.opaque_mode else self._one_step
        return {**state, **step(flow, weights, state)}

    def _one_step(self, flow: Flow, weights: dict[Path, Array], state: Any) -> dict[str, Any]:
        climber, stored = pipeline_of(self.adv_optimizer), Leaves(state["cache"])
        steps = state["steps_since_sync"]
        descends = steps >= self.sync_period - 1
        origins = {path: jnp.where(steps == 0, x, stored[path]) for path, x in weights.items()}
        climb, descent = flow.copy(), _at(flow, origins)
        adv_state, _ = update_if(~descends, climber, climb, state["adv_state"])
        opt_state, _ = update_if(descends, self.pipeline, descent, state["opt_state"])
        for leaf in flow:
            up, down = (each.leaves[leaf.path].update for each in (climb, descent))
            back = origins[leaf.path] - weights[leaf.path]
            leaf.values = jnp.where(descends, back + down, -up).astype(leaf.dtype)
        if self.reset_state:
            adv_state = restarted_if(descends, climber, flow, adv_state)
        cache = {path: x.astype(stored[path].dtype) for path, x in origins.items()}
        return {
            "adv_state": adv_state,
            "cache": stored.rebuild({**stored, **cache}),
            "opt_state": opt_state,
            "steps_since_sync": jnp.where(descends, 0, steps + 1),
        }

    def _whole_round(self, flow: Flow, weights: dict[Path, Array], state: Any) -> dict[str, Any]:
        climber, adv_state = pipeline_of(self.adv_optimizer), state["adv_state"]
        is_dry_run = flow.kernels and flow.kernels.is_dry_run
        for number in range(0 if is_dry_run else self.sync_period - 1):
            climb = _at(flow, weights)
            adv_state = climber.update(climb, adv_state)
            for leaf in climb:
                leaf.settle()
                weights = {**weights, leaf.path: weights[leaf.path] - leaf.values}
            self._take_gradients(flow, weights, number)
        if self.reset_state:
            adv_state = restarted_if(jnp.array(True), climber, flow, adv_state)
        return {"adv_state": adv_state, "opt_state": self.pipeline.update(flow, state["opt_state"])}

    def _take_gradients(self, flow: Flow, weights: dict[Path, Array], number: int) -> None:
        if flow.extra_args.get("grad_fn") is None or (params := flow.params) is None:
            raise ValueError(
                "sam with opaque_mode=True needs the gradient at other parameters. Call "
                "update(grads, state, params, grad_fn=lambda params, step: ...), or use train_step."
            )
        moved = {path: x.astype(dtypes.dtype_of(params[path])) for path, x in weights.items()}
        tree = flow.extra_args["grad_fn"](params.rebuild({**params, **moved}), number)
        if self.batch_axis_name is not None:
            tree = all_reduce(tree, self.batch_axis_name)
        grads = Leaves(tree)
        matching.check_against_params(grads, params, "gradient")
        for leaf in flow:
            grad = grads[leaf.path]
            leaf.values = grad.to_dense() if isinstance(grad, SparseRows) else jnp.asarray(grad)


def _at(flow: Flow, weights: Mapping[Path, Array]) -> Flow:
    """A copy of the flow, with these in place of its parameters."""
    moved = flow.copy()
    for leaf in moved:
        leaf.param = weights[leaf.path].astype(dtypes.dtype_of(leaf.param))
    return dataclasses.replace(moved, is_final=False)
