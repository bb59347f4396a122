"""Wrappers for training with 16-bit weights or gradients."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx import dtypes
from gradtx.aliases import Scalar
from gradtx.combinators.guard import all_finite
from gradtx.combinators.wrapper import Wrapper, update_if
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.codec import Codec
from gradtx.core.spec.fields import checked, hyperparameter, whole_number
from gradtx.core.spec.slots import Slot, incremented
from gradtx.core.transformation import pipeline_of
from gradtx.core.tree import matching
from gradtx.core.tree.arrears import Action
from gradtx.core.tree.flow import Flow, Leaf
from gradtx.core.tree.freezing import frozen_leaves
from gradtx.core.tree.layout import Entry, Layout, Role
from gradtx.paths import Leaves, Path, quote
from gradtx.sparse.fence import fence

_LARGEST_SCALE = 2.0**64


class master_weights(Wrapper):
    """Keeps a float32 copy of each narrower parameter, and lets ``inner`` train the copy.

    Each update sets the parameter to its copy, rounded, so small steps are not lost. It needs
    ``params``. If you load other weights, call ``init`` or ``reset``, or the copy brings the old
    ones back. Leaves that ``inner`` freezes get no copy.

    >>> import gradtx
    >>> tx, weight = master_weights(gradtx.sgd(1e-3)), jnp.ones((), jnp.bfloat16)
    >>> state = tx.init(weight)
    >>> for _ in range(4):
    ...     update, state = tx.update(1.0, state, weight)
    ...     weight = gradtx.apply_updates(weight, update)
    >>> print(weight)
    0.996094
    """

    inner: Any = checked(as_transform)

    inner_at = ("inner_state",)

    def layout(self) -> Layout:
        return {"master": Entry(Role.SLOT, Codec("master", Slot()))}

    def check_stage_state(self, state: Any) -> None:
        matching.check_keys(state, ("inner_state", "master"), repr(self.stage_name))

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        frozen = frozen_leaves(self.pipeline, flow)
        narrow = (leaf for leaf in flow if dtypes.dtype_of(leaf.param) != leaf.dtype)
        masters = {x.path: jnp.asarray(x.param, x.dtype) for x in narrow if x.path not in frozen}
        inner = flow.copy()
        for path, master in masters.items():
            inner.leaves[path].param = inner.leaves[path].update = master
        return {"inner_state": super().init_stage(inner), "master": flow.reference.rebuild(masters)}

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        stored, masters, inner = self._swapped(flow, state)
        inner_state = self.pipeline.update(inner, state["inner_state"])
        for path, leaf in flow.leaves.items():
            trained = inner.leaves[path]
            trained.settle()
            leaf.update = trained.update
            if path in masters and leaf.update is not None:
                new = trained.read(masters[path]) + trained.values.astype(jnp.float32)
                change = new - leaf.weights(self.stage_name)
                new, leaf.values = fence((new, change)) if leaf.is_sparse else (new, change)
                masters[path] = leaf.write(masters[path], new)
        return {"inner_state": inner_state, "master": stored.rebuild(masters)}

    def with_inner_arrears(self, flow: Flow, state: Any, action: Action) -> dict[str, Any]:
        stored, masters, inner = self._swapped(flow, state)
        for leaf in inner:
            leaf.rounded = flow.leaves[leaf.path].param if leaf.path in masters else leaf.rounded
        inner_state = self.pipeline.with_arrears(inner, state["inner_state"], action)
        for leaf in flow:
            trained = inner.leaves[leaf.path]
            if leaf.path in masters:
                masters[leaf.path], leaf.param = trained.param, trained.rounded
            else:
                leaf.param, leaf.rounded = trained.param, trained.rounded
        return {"inner_state": inner_state, "master": stored.rebuild(masters)}

    def _swapped(self, flow: Flow, state: Any) -> tuple[Leaves, dict[Path, Array], Flow]:
        stored, inner = Leaves(state["master"]), flow.copy()
        masters = {path: jnp.asarray(x) for path, x in stored.items() if x is not None}
        for leaf in inner:
            if leaf.path in masters:
                _check_master(leaf, masters[leaf.path])
                leaf.param = masters[leaf.path]
        return stored, masters, inner


def _check_master(leaf: Leaf, master: Array) -> None:
    what = f"the gradient of {quote(leaf.path)}"
    matching.check_shape(leaf.update, master.shape, what, "its master copy")


class dynamic_loss_scale(Wrapper):
    """Keeps float16 gradients in range, by scaling the loss (Micikevicius et al., 2018).

    ``train_step`` scales the loss for it. A step of your own must differentiate
    ``scale_loss(tx, state, loss)``. The wrapper divides the gradients by the scale, in float32. If
    one is not finite it skips the step and lowers the scale. It must be the outermost wrapper.

    Args:
        inner: The optimizer.
        initial_scale: The first scale.
        growth_interval: After this many finite steps in a row, the scale rises.
        factor: By how much it rises or falls.
        min_scale: The least scale.

    >>> import gradtx
    >>> tx = dynamic_loss_scale(gradtx.sgd(0.5))
    >>> print(tx.update(2.0 * 2**15, tx.init(1.0))[0])
    -1.0
    """

    inner: Any = checked(as_transform)
    _: KW_ONLY
    initial_scale: Scalar = hyperparameter(2.0**15, above=0, at_most=_LARGEST_SCALE)
    growth_interval: int = whole_number(at_least=1, default=2000)
    factor: Scalar = hyperparameter(2.0, at_least=1)
    min_scale: Scalar = hyperparameter(1.0, above=0)

    comes_first = True
    reads_updates = False
    inner_at = ("inner_state",)

    def check_stage_state(self, state: Any) -> None:
        keys = "scale", "finite_steps", "total_notfinite", "inner_state"
        matching.check_keys(state, keys, repr(self.stage_name))

    def init_stage(self, flow: Flow) -> dict[str, Any]:
        return {
            "finite_steps": jnp.zeros((), jnp.int32),
            "inner_state": super().init_stage(flow),
            "scale": jnp.array(self.initial_scale, jnp.float32),
            "total_notfinite": jnp.zeros((), jnp.int32),
        }

    def update_stage(self, flow: Flow, state: Any) -> dict[str, Any]:
        scale = jnp.asarray(state["scale"])
        for leaf in flow:
            leaf.values = leaf.values.astype(leaf.dtype) / scale
        finite = all_finite(leaf.values for leaf in flow)
        steps = jnp.where(finite, incremented(state["finite_steps"]), 0)
        grows = steps >= self.growth_interval
        factor = jnp.where(grows, self.factor, jnp.where(finite, 1, 1 / self.factor))
        return {
            "finite_steps": jnp.where(grows, 0, steps),
            "inner_state": update_if(finite, self.pipeline, flow, state["inner_state"])[0],
            "scale": jnp.clip(scale * factor, self.min_scale, _LARGEST_SCALE).astype(scale.dtype),
            "total_notfinite": incremented(state["total_notfinite"], ~finite),
        }


def scale_loss(tx: Any, state: Any, loss: Any) -> Any:
    """The loss to differentiate: in float32 or wider, times the scale of ``dynamic_loss_scale``.

    For an optimizer without that wrapper, the loss as it is.
    """
    pipeline = pipeline_of(as_transform(tx, "scale_loss: tx"))
    name, first = next(iter(pipeline.stages.items()))
    if not isinstance(first, dynamic_loss_scale):
        return loss
    dtype = dtypes.wide(dtypes.dtype_of(loss))
    return jnp.asarray(loss, dtype) * jnp.asarray(pipeline.unpack(state)[name]["scale"], dtype)
