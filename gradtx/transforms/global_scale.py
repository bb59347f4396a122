"""Stages that scale all the updates by one factor, which depends on their joint norm."""

import math
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.leaf.arithmetic import divide
from gradtx.core.spec.fields import finite, hyperparameter, non_negative, one_of
from gradtx.core.spec.idle import Idle
from gradtx.core.tree.flow import Flow, Pending
from gradtx.core.tree.norm import scaled_norm
from gradtx.core.tree.runner import Runner
from gradtx.core.tree_rule import TreeRule


def joint_norm(flow: Flow) -> tuple[Array, Array]:
    return scaled_norm([leaf.values for leaf in flow], jnp.zeros((), flow.real_dtype))


def scale_all(flow: Flow, *factors: Array) -> dict[str, Any]:
    pending = Pending(factors)
    for leaf in flow:
        leaf.pending = pending
    return {}


class normalize_by_update_norm(TreeRule):
    """``update = scale_factor * grad / (norm + eps)``, with the L2 norm of the whole tree.

    >>> tx = normalize_by_update_norm()
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    1.000
    """

    scale_factor: Scalar = finite(default=1.0)
    eps: Scalar = non_negative(default=1e-6)

    when_idle = Idle.RESTS

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        now, (unit, size) = runner.in_force(state, flow.real_dtype), joint_norm(flow)
        return scale_all(flow, unit, divide(now.scale_factor, size + now.eps * unit))


class scale_by_polyak(TreeRule):
    """Scales by Polyak's step size, ``min((value - f_min) / (norm**2 + eps), max_learning_rate)``.

    It needs ``update(grads, state, params, value=loss)``. ``train_step`` passes the loss.

    Args:
        f_min: The least that the loss can be.
        max_learning_rate: The largest step size.
        eps: Added to the squared norm of the whole tree.
        variant: With ``"sps+"``, a loss below ``f_min`` gives no step. With ``"sps"`` it gives a
            step uphill.

    >>> tx = scale_by_polyak()
    >>> print(tx.update(4.0, tx.init(1.0), value=2.0)[0])
    0.5
    """

    f_min: Scalar = finite(default=0.0)
    max_learning_rate: Scalar = hyperparameter(1.0, at_least=0, at_most=math.inf)
    eps: Scalar = non_negative(default=0.0)
    variant: str = one_of("sps", "sps+", default="sps")

    when_idle = Idle.RESTS
    reads_loss = needs_same_batch = True

    def transform(self, flow: Flow, state: Any, runner: Runner) -> dict[str, Any]:
        now, (unit, size) = runner.in_force(state, flow.real_dtype), joint_norm(flow)
        gap = flow.loss(runner.user_facing_name).astype(size.dtype) - now.f_min
        gap = jnp.maximum(gap, 0) if self.variant == "sps+" else gap
        # In two factors, since the square of the norm may overflow.
        first = jnp.minimum(unit, 1)
        squared = (size * (first / unit)) ** 2 + now.eps * first**2
        second = jnp.minimum(divide(gap, squared) * first, now.max_learning_rate / first)
        return scale_all(flow, first, jnp.where(squared <= jnp.finfo(size.dtype).eps, 0, second))
