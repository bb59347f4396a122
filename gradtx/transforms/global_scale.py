"""Stages that scale all the updates by one factor, which depends on their joint norm."""

import math
import sys
from typing import Literal

import jax.numpy as jnp

from gradtx.base.aliases import OptState, Scalar
from gradtx.core.tree_rule import TreeRule
from gradtx.engine.flow import Flow
from gradtx.engine.norm import joint_norm
from gradtx.engine.rule_stage import RuleStage
from gradtx.rule.arithmetic import divide
from gradtx.rule.fields import finite, hyperparameter, non_negative, one_of
from gradtx.rule.idle import Idle
from gradtx.rule.slots import Arrays


class normalize_by_update_norm(TreeRule):
    """Scales all updates by one factor, so that their joint L2 norm is ``scale_factor``.

    Use it for normalized gradient descent. Unlike ``clip_by_global_norm``, it also enlarges small
    gradients:

        update = scale_factor * grad / (global_norm(grads) + eps)

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Args:
        scale_factor: The norm of the result. A negative value also reverses the direction.
        eps: Added to the norm, to avoid dividing by zero.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.normalize_by_update_norm(), jnp.array([0.03, -0.04])
        >>> updates, _ = tx.update(grads, tx.init(grads))
        >>> print(jnp.array_str(updates, precision=2))
        [ 0.6 -0.8]
    """

    scale_factor: Scalar = finite(default=1.0)
    eps: Scalar = non_negative(default=1e-6)

    when_idle = Idle.RESTS
    reads_only_the_norm = True

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        now, (unit, size) = stage.in_force(state, flow.real_dtype), joint_norm(flow)
        flow.scale(unit, divide(now.scale_factor, size + now.eps * unit))
        return {}


class scale_by_polyak(TreeRule):
    """Scales the gradient by Polyak's step size, which it computes from the loss.

    Use it in place of a tuned learning rate when the smallest possible loss is known. It does not
    negate the gradient, so chain it with ``scale(-1.0)``, or use ``polyak_sgd``.

        step_size = min((value - f_min) / (global_norm(grads)**2 + eps), max_learning_rate)
        update = step_size * grad

    As in optax, the step size is 0 if the denominator is at most 2.2e-16. Pass the loss as
    ``update(grads, state, params, value=loss)``. ``train_step`` does so itself.

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Paper: Loizou et al., 2021, https://arxiv.org/abs/2002.10542

    Args:
        f_min: A lower bound on the loss.
        max_learning_rate: The largest step size allowed.
        eps: Added to the squared norm, to avoid dividing by zero.
        variant: What a loss below ``f_min`` gives: a step uphill with ``"sps"``, and no step with
            ``"sps+"``.

    Examples:
        For the loss ``2 * w**2`` at ``w = 1``, the step size is ``2 / 4**2``.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.chain(gradtx.scale_by_polyak(), gradtx.scale(-1.0)), jnp.ones(())
        >>> update, _ = tx.update(4 * w, tx.init(w), w, value=2 * w**2)
        >>> print(f"{update:.2f}")
        -0.50
    """

    f_min: Scalar = finite(default=0.0)
    max_learning_rate: Scalar = hyperparameter(1.0, at_least=0, at_most=math.inf)
    eps: Scalar = non_negative(default=0.0)
    variant: Literal["sps", "sps+"] = one_of("sps", "sps+", default="sps")

    when_idle = Idle.RESTS
    reads_only_the_norm = True
    reads_loss = needs_same_batch = True

    def transform(self, flow: Flow, state: OptState, stage: RuleStage) -> Arrays:
        now, (unit, size) = stage.in_force(state, flow.real_dtype), joint_norm(flow)
        gap = flow.loss(stage.user_facing_name).astype(size.dtype) - now.f_min
        gap = jnp.maximum(gap, 0) if self.variant == "sps+" else gap
        # The step size is applied as two factors, since the square of the norm may overflow.
        first = jnp.minimum(unit, 1)
        squared = (size * (first / unit)) ** 2 + now.eps * first**2
        second = jnp.minimum(divide(gap, squared) * first, now.max_learning_rate / first)
        flow.scale(first, jnp.where(squared <= sys.float_info.epsilon, 0, second))
        return {}
