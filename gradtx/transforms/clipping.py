"""Stages that bound the update, or the rows that it leads to."""

from typing import Any

import jax
import jax.numpy as jnp
from jax import Array, lax

from gradtx.aliases import PyTree, Scalar, Selector
from gradtx.core.leaf.arithmetic import norm, shortened
from gradtx.core.rule import LeafRule, Rule
from gradtx.core.spec.fields import as_axes, checked, limit, non_negative, optional, selector
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays
from gradtx.core.spec.step import Step
from gradtx.core.tree.flow import Flow, Pending
from gradtx.core.tree.norm import scaled_norm
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule
from gradtx.paths import quote


class clip(Rule):
    """Clips each element to ``[-max_delta, max_delta]``; each part of it, if it is complex.

    >>> tx = clip(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    max_delta: Scalar = limit()

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        real, imag = (jnp.clip(x, -self.max_delta, self.max_delta) for x in (grad.real, grad.imag))
        return lax.complex(real, imag) if jnp.iscomplexobj(grad) else real, {}


class clip_by_global_norm(TreeRule):
    """Scales all updates by one factor, so that their joint L2 norm is at most ``max_norm``.

    From Pascanu et al., 2013. Duplicate rows are summed first, so the norm is the dense one.

    >>> tx = clip_by_global_norm(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    max_norm: Scalar = limit()

    when_idle = Idle.RESTS
    _clips_jointly = True

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        dtype = flow.real_dtype
        max_norm = runner.in_force(state, dtype).max_norm
        unit, size = scaled_norm([leaf.values for leaf in flow], jnp.zeros((), dtype))
        fits = size <= max_norm * unit
        first = jnp.where(fits, 1, unit)
        second = jnp.where(fits, 1, max_norm) / jnp.where(fits, 1, size)
        pending = Pending((first, second))
        for leaf in flow:
            leaf.pending = pending
        return {}


def global_norm(updates: PyTree) -> Array:
    """The L2 norm of a whole tree, ``SparseRows`` included, in float32 or wider.

    >>> print(global_norm({"a": 3e20, "b": jnp.array([4e20])}))
    5e+20
    """
    with jax.numpy_dtype_promotion("standard"):
        flow = Flow.of_grads(updates, None, {})
        unit, size = scaled_norm([leaf.values for leaf in flow], jnp.zeros((), flow.real_dtype))
        return size / unit


class clip_by_block_rms(LeafRule):
    """Scales each leaf so that the root of its mean square is at most ``threshold``.

    >>> tx = clip_by_block_rms(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    threshold: Scalar = limit()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return shortened(grad, self.threshold * grad.size**0.5), {}


class clip_by_block_norm(LeafRule):
    """Scales each leaf so that its L2 norm is at most ``max_norm``, as Keras's ``clipnorm``.

    >>> tx = clip_by_block_norm(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    max_norm: Scalar = limit()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return shortened(grad, self.max_norm), {}


class adaptive_grad_clip(LeafRule):
    """Holds each unit's gradient norm to ``clipping * max(its weights' norm, eps)``.

    From Brock et al., 2021. It needs ``params``.

    Args:
        clipping: The largest ratio of the two norms.
        eps: Lets units whose weights are zero move.
        axis: The axes to take norms over. By default all of a vector, the first of two or three,
            and all but the last of four or five.

    >>> tx = adaptive_grad_clip(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.100
    """

    clipping: Scalar = limit()
    eps: Scalar = non_negative(default=1e-3)
    axis: Any = checked(optional(as_axes), default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        axes = self._axes(grad.shape, step)
        most = self.clipping * jnp.maximum(norm(step.param, axes), self.eps)
        return shortened(grad, most, axes), {}

    def _axes(self, shape: tuple[int, ...], step: Step) -> Any:
        rank = len(shape)
        if self.axis is None and sum(size != 1 for size in shape) <= 1:
            return None
        if self.axis is None and rank <= 5:
            return (0,) if rank <= 3 else tuple(range(rank - 1))
        if self.axis is None or not all(-rank <= axis < rank for axis in self.axis):
            raise ValueError(
                f"adaptive_grad_clip: axis={self.axis} does not suit {quote(step.path)}, of shape "
                f"{shape}. Name its axes, and use masked() if other leaves need others."
            )
        return self.axis


class cap_row_norms(Rule):
    """Shortens each touched row of the weights to an L2 norm of ``max_norm``, after its update.

    It goes after the learning rate. Each element of a vector is a row.

    Args:
        max_norm: The longest that a row may be.
        mask: A selector of the leaves to cap. By default all.

    >>> tx = cap_row_norms(1.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    max_norm: Scalar = limit()
    mask: Selector = selector(default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        rows = step.param + grad
        axes = tuple(range(1, rows.ndim))
        capped = shortened(rows, self.max_norm, axes)
        return jnp.where(norm(rows, axes) > self.max_norm, capped - step.param, grad), {}
