"""Rules that scale a leaf by its own norm, or by its weights'."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import DType, Scalar, ScalarOrSchedule, Selector
from gradtx.core.leaf.arithmetic import divide, norm, normalized, root, shortened
from gradtx.core.leaf.squares import square_limit
from gradtx.core.rule import LeafRule, Rule
from gradtx.core.spec.fields import (
    decay_rate,
    momentum_rate,
    non_negative,
    rate,
    selector,
    slot_dtype,
)
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step


class scale_by_trust_ratio(LeafRule):
    """``update = grad * trust_coefficient * |param| / (|grad| + eps)`` (You et al., 2017).

    A leaf for which either norm is zero passes unchanged. It needs ``params``.

    Args:
        min_norm: The least that each norm is taken to be.
        trust_coefficient: The update's norm, as a share of the weights'.
        eps: Added to the gradient's norm.
        mask: A selector of the leaves to scale. By default all.

    >>> tx = scale_by_trust_ratio()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    min_norm: Scalar = non_negative(default=0.0)
    trust_coefficient: Scalar = non_negative(default=1.0)
    eps: Scalar = non_negative(default=0.0)
    _: KW_ONLY
    mask: Selector = selector(default=None)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        weight, size = (jnp.maximum(norm(x), self.min_norm) for x in (step.param, grad))
        scaled = normalized(grad, None, self.min_norm, self.eps) * (self.trust_coefficient * weight)
        return jnp.where((weight == 0) | (size == 0), grad, scaled), {}


class scale_by_param_block_rms(LeafRule):
    """``update = grad * max(sqrt(mean(param**2)), min_scale)``. It needs ``params``.

    >>> tx = scale_by_param_block_rms()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    min_scale: Scalar = non_negative(default=1e-3)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad * jnp.maximum(norm(step.param) / max(grad.size, 1) ** 0.5, self.min_scale), {}


class scale_by_param_block_norm(LeafRule):
    """``update = grad * max(|param|, min_scale)``, with the leaf's L2 norm. It needs ``params``.

    >>> tx = scale_by_param_block_norm()
    >>> print(f"{tx.update(2.0, tx.init(3.0), 3.0)[0]:.3f}")
    6.000
    """

    min_scale: Scalar = non_negative(default=1e-3)

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad * jnp.maximum(norm(step.param), self.min_scale), {}


class fromage_step(Rule):
    """Descends, and shrinks the weights by as much as a step at right angles would grow them."""

    learning_rate: ScalarOrSchedule = rate()

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        lr: Any = self.learning_rate
        growth = jnp.sqrt(1 + lr**2)
        return -(lr * grad + lr**2 / (1 + growth) * step.param) / growth, {}


class scale_by_novograd(LeafRule):
    """NovoGrad's direction (Ginsburg et al., 2019). It needs ``params``.

    ``nu`` is one number for each leaf: the running mean of ``|grad|**2``, with the decay ``b2``,
    from its first value. The update is ``mu``, where
    ``mu = b1 * mu + grad / (sqrt(nu + eps_root) + eps) + weight_decay * param``.

    >>> tx = scale_by_novograd()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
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
        grad = shortened(grad, square_limit(grad.dtype))
        power = norm(grad) ** 2
        nu = jnp.where(step.count > 1, self.blend("b2", slots["nu"], power), power)
        decay: Any = self.weight_decay
        direction = divide(grad, root(nu + self.eps_root) + self.eps) + decay * step.param
        mu = self.b1 * slots["mu"] + direction
        return mu, {"mu": mu, "nu": nu}
