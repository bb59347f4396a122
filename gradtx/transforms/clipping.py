"""Stages that clip the update, or limit the norm of the updated rows."""

from collections.abc import Sequence
from dataclasses import KW_ONLY

import jax
import jax.numpy as jnp
from jax import Array, lax
from typing_extensions import TypeAliasType

from gradtx.base import dtypes, meshes
from gradtx.base.aliases import DType, OptState, Scalar, Selector, Updates
from gradtx.base.paths import quote
from gradtx.core.rule import LeafRule, Rule
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.norm import joint_norm
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.arithmetic import clip_norm, norm
from gradtx.rule.fields import (
    as_axes,
    as_state_dtype,
    checked,
    limit,
    non_negative,
    optional,
    selector,
)
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays, Shape
from gradtx.rule.step import Step
from gradtx.sparse.indexing import guess_depth

Axes = TypeAliasType("Axes", int | Sequence[int])


class clip(Rule):
    """Clips each element of the update to ``[-max_delta, max_delta]``.

    This is also called clipping by value. Unlike clipping by norm, it can change the update's
    direction. The real and imaginary parts of a complex number are clipped separately.

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up. Duplicate rows are summed before they are clipped.

    Args:
        max_delta: The largest magnitude allowed. Infinity turns clipping off.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.clip(1.0), jnp.array([0.5, 30.0, -2.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [ 0.5  1.  -1. ]
    """

    max_delta: Scalar = limit()

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        real, imag = (jnp.clip(x, -self.max_delta, self.max_delta) for x in (grad.real, grad.imag))
        return lax.complex(real, imag) if jnp.iscomplexobj(grad) else real, {}


class clip_by_global_norm(TreeRule):
    """Scales all updates by one factor, so that their joint L2 norm is at most ``max_norm``.

    This is the usual guard against exploding gradients, and goes first in a chain. It keeps the
    gradient's direction. The norm is correct even where its square would overflow.

        update = grad * min(1, max_norm / global_norm(grads))

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up. Duplicate rows are summed before the norm is taken.

    Paper: Pascanu et al., 2013, https://arxiv.org/abs/1211.5063

    Args:
        max_norm: The largest norm allowed. Infinity turns clipping off.

    Examples:
        The two gradients have a joint norm of 5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.clip_by_global_norm(1.0), {"b": jnp.array(3.0), "w": jnp.array(-4.0)}
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(f"{updates['b']:.1f} {updates['w']:.1f}")
        0.6 -0.8
    """

    max_norm: Scalar = limit()

    when_idle = Idle.RESTS
    reads_only_the_norm = True

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        dtype = flow.real_dtype
        max_norm = stage.in_force(state, dtype).max_norm
        unit, size = joint_norm(flow)
        fits = size <= max_norm * unit
        # The factor max_norm * unit / size is applied in two parts, since it may underflow.
        first = jnp.where(fits, 1, unit)
        second = jnp.where(fits, 1, max_norm) / jnp.where(fits, 1, size)
        flow.scale(first, second)
        return {}


def global_norm(updates: Updates) -> Array:
    """Computes the L2 norm of all the arrays in a pytree together.

    The norm is correct even where its square would overflow or underflow. A ``SparseRows`` counts
    as the dense array that it stands for, so duplicate rows are summed first. Inside ``shard_map``,
    an array that varies across devices counts as one that is split over them.

    Args:
        updates: A pytree of arrays and ``SparseRows``. ``None`` leaves are skipped.

    Returns:
        A scalar, in float32 or wider.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> rows = gradtx.SparseRows([7, 7], [1.0, 3.0], num_rows=100)
        >>> print(f"{gradtx.global_norm({'bias': jnp.array([3.0]), 'table': rows}):.1f}")
        5.0
        >>> print(f"{gradtx.global_norm(jnp.array([3e20, 4e20])):.1e}")
        5.0e+20
    """
    with jax.numpy_dtype_promotion("standard"):
        unit, size = joint_norm(Flow.of_grads(updates))
        return size / unit


class clip_by_block_rms(LeafRule):
    """Scales each array's update so that its root mean square is at most ``threshold``.

    A block is one array of the pytree. Adafactor clips its updates this way, since the limit does
    not depend on the array's size:

        update = grad * min(1, threshold / sqrt(mean(grad**2)))

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235

    Args:
        threshold: The largest root mean square allowed. Infinity turns clipping off.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        The first array has a root mean square of 5. The second is within the limit.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.clip_by_block_rms(1.0)
        >>> grads = [jnp.array([1.0, 7.0]), jnp.array([0.5, 0.5])]
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(jnp.array_str(updates[0], precision=2), updates[1])
        [0.2 1.4] [0.5 0.5]
    """

    threshold: Scalar = limit()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        size = grad.size * meshes.device_count(step.split_over)
        return clip_norm(grad, self.threshold * size**0.5, over=step.split_over), {}


class clip_by_block_norm(TreeRule):
    """Scales each array's update so that its L2 norm is at most ``max_norm``.

    A block is one array of the pytree. This is Keras's ``clipnorm``. Unlike with
    ``clip_by_global_norm``, a spike in one layer does not shrink the updates of the others:

        update = grad * min(1, max_norm / norm(grad))

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up. Duplicate rows are summed before the norm is taken.

    Args:
        max_norm: The largest norm allowed. Infinity turns clipping off.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.clip_by_block_norm(1.0)
        >>> grads = [jnp.array([3.0, 4.0]), jnp.array([0.3, 0.4])]
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(jnp.array_str(updates[0], precision=2), updates[1])
        [0.6 0.8] [0.3 0.4]
    """

    max_norm: Scalar = limit()
    _: KW_ONLY
    state_dtype: DType | None = checked(as_state_dtype, default=None)
    global_step: bool = False

    when_idle = Idle.RESTS

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        for leaf in flow:
            max_norm = stage.in_force(state, dtypes.real(leaf.dtype)).max_norm
            grad = leaf.values.astype(leaf.dtype)
            leaf.values = clip_norm(grad, max_norm, over=flow.split_of(leaf))
        return {}


class adaptive_grad_clip(LeafRule):
    """Clips each unit's gradient relative to the norm of that unit's weights.

    A unit is one output neuron or channel. Adaptive gradient clipping was introduced to train
    ResNets without batch normalization. ``update`` needs ``params``. For each unit:

        limit = clipping * max(norm(param), eps)
        update = grad * min(1, limit / norm(grad))

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Brock et al., 2021, https://arxiv.org/abs/2102.06171

    Args:
        clipping: The largest allowed ratio of the gradient's norm to the weights' norm.
        eps: A lower bound on the weights' norm, so that units initialized to zero can move.
        axis: The axis or axes to take norms over. By default, the whole array if at most one axis
            is longer than 1, axis 0 for rank 2 or 3, and all but the last axis for rank 4 or 5.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        Each column is a unit. Only the one with small weights is clipped.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, kernel = gradtx.adaptive_grad_clip(0.1), jnp.array([[3.0, 30.0], [4.0, 40.0]])
        >>> grads = jnp.array([[3.0, 3.0], [0.0, 0.0]])
        >>> updates, _ = tx.update(grads, tx.init(kernel), kernel)
        >>> print(jnp.array_str(updates, precision=2))
        [[0.5 3. ]
         [0.  0. ]]
    """

    clipping: Scalar = limit()
    eps: Scalar = non_negative(default=1e-3)
    axis: Axes | None = checked(optional(as_axes), default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        axes, over = self._axes(grad.shape, step), step.split_over if grad.ndim == 1 else ()
        max_norm = self.clipping * jnp.maximum(norm(step.param, axes, over), self.eps)
        return clip_norm(grad, max_norm, axes, over), {}

    def _axes(self, shape: tuple[int, ...], step: Step) -> tuple[int, ...] | None:
        rank = len(shape)
        if self.axis is None and sum(size != 1 for size in shape) <= 1:
            return None
        if self.axis is None and rank <= 5:
            return (0,) if rank <= 3 else tuple(range(rank - 1))
        if not isinstance(self.axis, tuple) or not all(-rank <= axis < rank for axis in self.axis):
            raise ValueError(
                f"adaptive_grad_clip: axis={self.axis} does not suit {quote(step.path)}, of shape "
                f"{shape}. Pass axes that this array has, and use masked() if other parameters "
                "need different ones."
            )
        return self.axis


class cap_row_norms(Rule):
    """Changes the update so that no row of the new weights has an L2 norm above ``max_norm``.

    This is the max-norm constraint for embedding tables. It goes after the learning rate, and
    ``update`` needs ``params``. Each element of a vector counts as a row. For each row:

        new = param + update
        update = new * min(1, max_norm / norm(new)) - param

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Args:
        max_norm: The largest norm that a row may have.
        mask: The parameters to cap: a glob such as ``"*/embedding"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        The step would take row 1 to ``[3, 4]``, which has a norm of 5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.chain(gradtx.sgd(1.0), gradtx.cap_row_norms(1.0)), jnp.zeros((3, 2))
        >>> grads = gradtx.SparseRows([1], [[-3.0, -4.0]], num_rows=3)
        >>> updates, _ = tx.update(grads, tx.init(table), table)
        >>> print(jnp.array_str(gradtx.apply_updates(table, updates)[1], precision=2))
        [0.6 0.8]
    """

    max_norm: Scalar = limit()
    mask: Selector = selector(default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        rows = step.param + grad
        axes = tuple(range(1, rows.ndim))
        capped = clip_norm(rows, self.max_norm, axes)
        return jnp.where(norm(rows, axes) <= self.max_norm, grad, capped - step.param), {}

    def _row_depth(self, shape: Shape) -> int:
        return guess_depth(shape)
