"""Stages that scale each array's update by the norm of its gradient or of its weights."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.base import meshes
from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.rule import LeafRule, Rule
from gradtx.rule.arithmetic import clip_norm, divide, norm, normalized, root, square_limit
from gradtx.rule.fields import decay_rate, momentum_rate, non_negative, rate, selector, slot_dtype
from gradtx.rule.slots import Arrays, Slot, Slots
from gradtx.rule.step import Step


class scale_by_trust_ratio(LeafRule):
    """Scales each array's update to the norm of its weights, as LARS and LAMB do.

    Every layer then changes by the same fraction in a step, which steadies training with large
    batches. ``update`` needs ``params``. With L2 norms over the whole array:

        ratio = max(norm(param), min_norm) / (max(norm(grad), min_norm) + eps)
        update = trust_coefficient * ratio * grad

    If either norm is still zero after ``min_norm``, the update passes through unchanged.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: You et al., 2017, https://arxiv.org/abs/1708.03888

    Args:
        min_norm: A lower bound on both norms.
        trust_coefficient: The norm of the update, as a fraction of the norm of the weights.
        eps: Added to the gradient's norm, to avoid dividing by zero.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.
        mask: The parameters to scale: a glob such as ``"*/kernel"``, a list of globs, a pytree of
            booleans, or a function that returns one. By default, all of them.

    Examples:
        The weights have a norm of 5, so the update has a norm of 0.5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.scale_by_trust_ratio(trust_coefficient=0.1), jnp.array([3.0, 4.0])
        >>> updates, _ = tx.update(jnp.array([200.0, 0.0]), tx.init(w), w)
        >>> print(jnp.array_str(updates, precision=2))
        [0.5 0. ]
    """

    min_norm: Scalar = non_negative(default=0.0)
    trust_coefficient: Scalar = non_negative(default=1.0)
    eps: Scalar = non_negative(default=0.0)
    _: KW_ONLY
    mask: Selector = selector(default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        norms = (norm(x, over=step.split_over) for x in (step.param, grad))
        param_norm, grad_norm = (jnp.maximum(x, self.min_norm) for x in norms)
        direction = normalized(grad, None, self.min_norm, self.eps, step.split_over)
        scaled = direction * (self.trust_coefficient * param_norm)
        return jnp.where((param_norm == 0) | (grad_norm == 0), grad, scaled), {}


class scale_by_param_block_rms(LeafRule):
    """Multiplies each array's update by the root mean square of its weights.

    A block is one array of the pytree. Adafactor uses this to make the step size relative to the
    size of the weights. ``update`` needs ``params``.

        update = grad * max(sqrt(mean(param**2)), min_scale)

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Shazeer and Stern, 2018, https://arxiv.org/abs/1804.04235

    Args:
        min_scale: A lower bound on the factor, so that weights initialized to zero can move.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        The weights have a root mean square of 5.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.scale_by_param_block_rms(), jnp.array([1.0, 7.0])
        >>> updates, _ = tx.update(jnp.array([1.0, -1.0]), tx.init(w), w)
        >>> print(jnp.array_str(updates, precision=2))
        [ 5. -5.]
    """

    min_scale: Scalar = non_negative(default=1e-3)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        size = max(grad.size, 1) * meshes.device_count(step.split_over)
        rms = norm(step.param, over=step.split_over) / size**0.5
        return grad * jnp.maximum(rms, self.min_scale), {}


class scale_by_param_block_norm(LeafRule):
    """Multiplies each array's update by the L2 norm of its weights.

    A block is one array of the pytree. Layers with larger weights take larger steps. ``update``
    needs ``params``.

        update = grad * max(norm(param), min_scale)

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Args:
        min_scale: A lower bound on the factor, so that weights initialized to zero can move.
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_param_block_norm(min_scale=0.5)
        >>> params = [jnp.array([3.0, 4.0]), jnp.zeros(2)]
        >>> updates, _ = tx.update([jnp.ones(2), jnp.ones(2)], tx.init(params), params)
        >>> print(jnp.array_str(updates[0], precision=2), updates[1])
        [5. 5.] [0.5 0.5]
    """

    min_scale: Scalar = non_negative(default=1e-3)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad * jnp.maximum(norm(step.param, over=step.split_over), self.min_scale), {}


class fromage_step(Rule):
    """Takes Fromage's step: ``param = (param - lr * grad) / sqrt(1 + lr**2)``.

    The division undoes the growth in norm that a step orthogonal to the weights would cause.
    """

    learning_rate: ScalarOrSchedule = rate()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        lr: Any = self.learning_rate
        growth = jnp.sqrt(1 + lr**2)
        return -(lr * grad + lr**2 / (1 + growth) * step.param) / growth, {}


class scale_by_novograd(LeafRule):
    """Normalizes the gradient by one second moment for each array, and then applies momentum.

    This is NovoGrad without the learning rate. Its state is half the size of Adam's. ``update``
    needs ``params``. With the L2 norm over the whole array:

        nu = b2 * nu + (1 - b2) * norm(grad)**2, or norm(grad)**2 in the first step
        mu = b1 * mu + grad / (sqrt(nu + eps_root) + eps) + weight_decay * param
        update = mu

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Ginsburg et al., 2019, https://arxiv.org/abs/1905.11286

    Args:
        b1: The decay rate of the momentum ``mu``, in [0, 1].
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        weight_decay: The strength of the decay, as a number or a schedule.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store ``mu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Whether the first step is the optimizer's first, and not the first in which the
            parameter has a gradient.

    Examples:
        The first update is the gradient over its norm, and momentum adds to it.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, w = gradtx.scale_by_novograd(), jnp.zeros(2)
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     updates, state = tx.update(jnp.array([30.0, 40.0]), state, w)
        ...     print(jnp.array_str(updates, precision=2))
        [0.6 0.8]
        [1.14 1.52]
    """

    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.25)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)

    def slots(self) -> Slots:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        grad = clip_norm(grad, square_limit(grad.dtype), over=step.split_over)
        squared = norm(grad, over=step.split_over) ** 2
        nu = jnp.where(step.count > 1, self.blend("b2", slots["nu"], squared), squared)
        decay: Any = self.weight_decay
        direction = divide(grad, root(nu + self.eps_root) + self.eps) + decay * step.param
        mu = self.b1 * slots["mu"] + direction
        return mu, {"mu": mu, "nu": nu}
