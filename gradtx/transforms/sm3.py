"""SM3, which keeps one accumulator for each index of each axis."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.leaf.arithmetic import divide, root, square
from gradtx.core.leaf.squares import saturated
from gradtx.core.rule import LeafRule
from gradtx.core.spec.fields import decay_rate, momentum_rate, non_negative
from gradtx.core.spec.slots import Arrays, ShapedSlot, Slot, Slots
from gradtx.core.spec.step import Step


class scale_by_sm3(LeafRule):
    """SM3's direction (Anil et al., 2019): Adagrad's, with memory for the axes alone.

    An element's sum of squares is the least of its row's and its column's, plus ``grad**2``. Those
    then become the largest sums in the row and in the column. ``mu`` holds them, axis after axis.

    Args:
        b1: The decay of ``nu``, the update: a running mean of ``grad / sqrt(sum + eps)``.
        b2: Below 1, the sums become running means with this decay.
        eps: Added under the root.

    >>> tx = scale_by_sm3(b1=0.0)
    >>> print(f"{tx.update(2.0, tx.init(1.0))[0]:.3f}")
    1.000
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = momentum_rate(default=1.0)
    eps: Scalar = non_negative(default=1e-8)

    def slots(self) -> Slots:
        return {"mu": ShapedSlot(real=True, shape=lambda shape: (sum(shape or [1]),)), "nu": Slot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        shape = grad.shape or (1,)
        others = [tuple(x for x in range(len(shape)) if x != axis) for axis in range(len(shape))]
        parts = jnp.split(slots["mu"], np.cumsum(shape)[:-1])
        bound = functools.reduce(jnp.minimum, map(jnp.expand_dims, parts, others))
        share = jnp.where(self.one_minus("b2") == 0, 1, self.one_minus("b2"))
        total = saturated(self.b2 * bound + share * square(grad).reshape(shape))
        mu = jnp.concatenate([total.max(axes, initial=0) for axes in others])
        direction = divide(grad, root(total.reshape(grad.shape) + self.eps))
        nu = self.blend("b1", slots["nu"], direction)
        return nu, {"mu": mu, "nu": nu}
