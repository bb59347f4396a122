"""Wrappers for training with 16-bit weights or gradients."""

from dataclasses import KW_ONLY
from typing import Any, TypeVar

import jax.numpy as jnp
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import ArrayLike, OptState, Scalar, TransformationLike
from gradtx.base.paths import Leaves, Path, quote
from gradtx.combinators.guard import all_finite
from gradtx.combinators.scaled_loss import if_in_gradients
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_member, as_transform
from gradtx.core.transformation import pipeline_of
from gradtx.engine import matching
from gradtx.engine.flow import Flow, Leaf
from gradtx.engine.layout import Entry, Layout, Role
from gradtx.engine.leaf_step import missing_params_error
from gradtx.engine.seam import Action
from gradtx.rule.fields import checked, hyperparameter, whole_number
from gradtx.rule.idle import INERT, Idle
from gradtx.rule.slots import Slot, incremented
from gradtx.sparse.fence import fence
from gradtx.storage.codec import Codec
from gradtx.storage.rounding import nearest

Loss = TypeVar("Loss", bound=ArrayLike)

_LARGEST_SCALE = 2.0**64


class master_weights(Wrapper):
    """Trains a float32 master copy of each 16-bit parameter, so that small updates are not lost.

    A bfloat16 weight near 1 cannot change by less than about 0.004. By default smaller updates are
    rounded stochastically, which is right on average but adds noise. This wrapper adds none: it
    lets ``inner`` update a float32 copy, and returns the update that sets the parameter to its
    copy, rounded to the nearest value:

        master += inner_update
        update = round(master) - param

    The copies cost 4 bytes for each element. Parameters that are already float32 or wider, or that
    ``inner`` freezes, get no copy. ``update`` needs ``params``. Wherever you load or edit a weight,
    its copy takes the new value. In a chain, only ``params_ema`` may follow this wrapper.

    Sparse gradients: the step is as sparse as that of ``inner``. To catch up, put the whole chain
    inside this wrapper.

    Paper: Micikevicius et al., 2018, https://arxiv.org/abs/1710.03740

    Args:
        inner: The optimizer that trains the copies.

    Examples:
        Ten updates of -0.001 add up, though each is below the resolution of the weight.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.master_weights(gradtx.sgd(1e-3)), jnp.ones((), jnp.bfloat16)
        >>> state = tx.init(w)
        >>> for _ in range(10):
        ...     update, state = tx.update(1.0, state, w)
        ...     w = gradtx.apply_updates(w, update)
        >>> print(w.dtype, f"{float(w):.2f}")
        bfloat16 0.99
    """

    inner: TransformationLike = checked(as_member)

    inner_state_keys = ("inner_state",)
    keeps_master_copy = hands_idle_rows_on = True

    def layout(self) -> Layout:
        return {"master": Entry(Role.SLOT, Codec("master", Slot()))}

    def check_stage_state(self, state: OptState) -> None:
        matching.check_keys(state, ("inner_state", "master"), repr(self.stage_name))

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        frozen = self._without_copies(flow)
        narrow = (leaf for leaf in flow if dtypes.dtype_of(leaf.param) != leaf.dtype)
        masters = {x.path: jnp.asarray(x.param, x.dtype) for x in narrow if x.path not in frozen}
        inner = flow.copy()
        for path, master in masters.items():
            inner.leaves[path].param = inner.leaves[path].update = master
        return {"inner_state": super().init_stage(inner), "master": flow.reference.rebuild(masters)}

    def update_stage(self, flow: Flow, state: OptState) -> dict[str, Any]:
        stored, masters, inner = self._with_masters(flow, state)
        for leaf in (x for x in inner if not x.is_sparse):
            leaf.follow_edits()
        inner_state = self.pipeline.update(inner, state["inner_state"])
        for path, leaf in flow.leaves.items():
            trained = inner.leaves[path]
            trained.settle()
            leaf.update, leaf.enabled = trained.update, trained.enabled
            if path in masters and leaf.update is not None:
                new = trained.weights(self.stage_name) + trained.values
                new = new.astype(jnp.float32)
                change = nearest(new, dtypes.dtype_of(leaf.param)) - leaf.weights(self.stage_name)
                new, leaf.values = fence((new, change)) if leaf.is_sparse else (new, change)
                masters[path] = leaf.write(masters[path], new)
        return {"inner_state": inner_state, "master": stored.rebuild(masters)}

    def visit_inner_lagging_rows(
        self, flow: Flow, state: OptState, action: Action
    ) -> dict[str, Any]:
        stored, masters, inner = self._with_masters(flow, state)
        inner_state = self.pipeline.visit_lagging_rows(inner, state["inner_state"], action)
        for leaf in flow:
            trained = inner.leaves[leaf.path]
            if leaf.path in masters:
                masters[leaf.path], leaf.param = trained.param, trained.rounded
            else:
                leaf.param, leaf.rounded = trained.param, trained.rounded
        return {"inner_state": inner_state, "master": stored.rebuild(masters)}

    def _without_copies(self, flow: Flow) -> set[Path]:
        """Returns the frozen leaves that have no copy in the state's format.

        Those are the ones that no later stage would move if they were not frozen.
        """
        frozen: set[Path] = set()
        for stage, own in self.pipeline.in_order(flow):
            if stage.freezes and not stage.is_foreign:
                frozen |= stage.frozen_by(own)
            elif not (stage.inners() or stage.when_idle in (*INERT, Idle._WATCHES)):
                frozen -= stage.acts_on(own).leaves.keys()
        return frozen

    def _with_masters(self, flow: Flow, state: OptState) -> tuple[Leaves, dict[Path, Array], Flow]:
        """Returns the stored tree, the master copies by path, and a flow that trains them."""
        stored, inner = Leaves(state["master"]), flow.copy()
        masters = {path: jnp.asarray(x) for path, x in stored.items() if x is not None}
        for leaf in inner:
            if leaf.path in masters:
                _check_master(leaf, masters[leaf.path])
                if leaf.param is None:
                    raise missing_params_error(self.stage_name, leaf.path)
                leaf.param, leaf.rounded = masters[leaf.path], leaf.param
        return stored, masters, inner


def _check_master(leaf: Leaf, master: Array) -> None:
    what = f"the gradient of {quote(leaf.path)}"
    matching.check_shape(leaf.update, master.shape, what, "its master copy")


class dynamic_loss_scale(Wrapper):
    """Keeps float16 gradients in range by scaling the loss, and adapts the scale as training runs.

    Small float16 gradients underflow to zero unless the loss is first multiplied by a large number.
    ``train_step`` does that multiplication for you. In a step of your own, differentiate
    ``scale_loss(tx, state, loss)``. Forgetting to is an error if the gradient and the update are in
    one jitted function.

    The wrapper divides the gradients by the scale, in float32 or wider, and runs ``inner``. If any
    gradient is not finite, it skips the step and lowers the scale. Wrap the whole optimizer in
    it, so that no stage sees scaled gradients.

    Sparse gradients: the step is as sparse as that of ``inner``. To catch up, put the whole chain
    inside this wrapper.

    Paper: Micikevicius et al., 2018, https://arxiv.org/abs/1710.03740

    Args:
        inner: The optimizer, which gets the unscaled gradients.
        initial_scale: The scale of the first step. The scale never exceeds ``2**64``.
        growth_interval: The number of consecutive finite steps after which the scale rises.
        factor: The scale is multiplied by this number when it rises, and divided when it falls.
        min_scale: The lower bound of the scale.

    Examples:
        An overflow skips the step and halves the scale. The next gradient is divided by 512.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.dynamic_loss_scale(gradtx.sgd(1.0), initial_scale=1024.0)
        >>> state = tx.init(0.0)
        >>> for scaled_grad in (jnp.inf, 256.0):
        ...     update, state = tx.update(scaled_grad, state)
        ...     print(update, state["dynamic_loss_scale"]["scale"])
        0.0 512.0
        -0.5 512.0
    """

    inner: TransformationLike = checked(as_member)
    _: KW_ONLY
    initial_scale: Scalar = hyperparameter(2.0**15, above=0, at_most=_LARGEST_SCALE)
    growth_interval: int = whole_number(at_least=1, default=2000)
    factor: Scalar = hyperparameter(2.0, at_least=1)
    min_scale: Scalar = hyperparameter(1.0, above=0)

    comes_first = skips_steps = hands_idle_rows_on = True
    reads_updates = False
    inner_state_keys = ("inner_state",)

    def check_stage_state(self, state: OptState) -> None:
        keys = "scale", "finite_steps", "total_notfinite", "inner_state"
        matching.check_keys(state, keys, repr(self.stage_name))

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        return {
            "finite_steps": jnp.zeros((), jnp.int32),
            "inner_state": super().init_stage(flow),
            "scale": jnp.array(self.initial_scale, jnp.float32),
            "total_notfinite": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: OptState) -> dict[str, Any]:
        scale = if_in_gradients(jnp.asarray(state["scale"]), [leaf.values for leaf in flow])
        for leaf in flow:
            leaf.values = leaf.values.astype(leaf.dtype) / scale
        finite = all_finite(flow)
        steps = jnp.where(finite, incremented(state["finite_steps"]), 0)
        grows = steps >= self.growth_interval
        factor = jnp.where(grows, self.factor, jnp.where(finite, 1, 1 / self.factor))
        return {
            "finite_steps": jnp.where(grows, 0, steps),
            "inner_state": update_if(finite, self.pipeline, flow, state["inner_state"])[0],
            "scale": jnp.clip(scale * factor, self.min_scale, _LARGEST_SCALE).astype(scale.dtype),
            "total_notfinite": incremented(state["total_notfinite"], ~finite),
        }


def scale_loss(tx: TransformationLike, state: OptState, loss: Loss) -> Loss | Array:
    """Multiplies a loss by the current scale of ``dynamic_loss_scale``.

    Call it inside the function that you differentiate, in a training step of your own.
    ``train_step`` calls it for you.

    Args:
        tx: The optimizer.
        state: The optimizer's state, which holds the scale.
        loss: The unscaled loss.

    Returns:
        The scaled loss, in float32 or wider. If ``tx`` has no ``dynamic_loss_scale``, the loss
        unchanged, so that one training step can serve both cases.

    Examples:
        The gradient comes out 1024 times too large, and the wrapper divides that out.

        >>> import jax, gradtx
        >>> tx, w = gradtx.dynamic_loss_scale(gradtx.sgd(0.5), initial_scale=1024.0), 3.0
        >>> state = tx.init(w)
        >>> grad = jax.grad(lambda w: gradtx.scale_loss(tx, state, w**2))(w)
        >>> print(grad, tx.update(grad, state)[0])
        6144.0 -3.0
    """
    pipeline = pipeline_of(as_transform(tx, "scale_loss: tx"))
    name, first = next(iter(pipeline.stages.items()))
    if not isinstance(first, dynamic_loss_scale):
        return loss
    dtype = dtypes.wide(dtypes.dtype_of(loss))
    return jnp.asarray(loss, dtype) * jnp.asarray(pipeline.unpack(state)[name]["scale"], dtype)
