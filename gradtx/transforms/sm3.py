"""SM3, which keeps one accumulator for each index of each axis."""

import functools

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base.aliases import Scalar
from gradtx.core.rule import LeafRule
from gradtx.rule.arithmetic import divide, root, saturated, square
from gradtx.rule.fields import decay_rate, momentum_rate, non_negative
from gradtx.rule.slots import Arrays, ShapedSlot, Slot, Slots
from gradtx.rule.step import Step


class scale_by_sm3(LeafRule):
    """Rescales the gradient as Adagrad does, with accumulators only for rows and columns (SM3).

    Each accumulator is an upper bound on the sums of squared gradients in its row or column. For a
    matrix, and likewise for each axis at other ranks:

        total[i, j] = min(row[i], column[j]) + grad[i, j]**2
        row[i] = max(total[i, :])
        column[j] = max(total[:, j])
        nu = b1 * nu + (1 - b1) * grad / sqrt(total + eps)
        update = nu

    The state's ``mu`` holds the accumulators of all the axes in one vector. As in optax, the
    momentum is called ``nu``, and has the shape of the parameter.

    Sparse gradients: the step is dense. ``lazy`` refuses it.

    Paper: Anil et al., 2019, https://arxiv.org/abs/1901.11150

    Args:
        b1: The decay rate of the momentum ``nu``, in [0, 1).
        b2: The decay rate of the accumulators, in [0, 1]. With 1 they are sums. Below 1 they are
            running means: ``total = b2 * min(row, column) + (1 - b2) * grad**2``.
        eps: Added inside the square root, to avoid dividing by zero.
        state_dtype: How to store the momentum ``nu``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters.
        global_step: Has no effect on this stage.

    Examples:
        The accumulators hold the largest squared gradient of two rows, and then of three columns.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.scale_by_sm3(), jnp.array([[1.0, 2.0, 3.0], [4.0, 1.0, 1.0]])
        >>> _, state = tx.update(grads, tx.init(grads))
        >>> print(state["scale_by_sm3"]["mu"])
        [ 9. 16. 16.  4.  9.]
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = momentum_rate(default=1.0)
    eps: Scalar = non_negative(default=1e-8)

    def slots(self) -> Slots:
        return {"mu": ShapedSlot(real=True, shape=lambda shape: (sum(shape or [1]),)), "nu": Slot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        shape = grad.shape or (1,)
        other_axes = [
            tuple(x for x in range(len(shape)) if x != axis) for axis in range(len(shape))
        ]
        parts = jnp.split(slots["mu"], np.cumsum(shape)[:-1])
        bound = functools.reduce(jnp.minimum, map(jnp.expand_dims, parts, other_axes))
        weight = jnp.where(self.one_minus("b2") == 0, 1, self.one_minus("b2"))
        total = saturated(self.b2 * bound + weight * square(grad).reshape(shape))
        mu = jnp.concatenate([total.max(axes, initial=0) for axes in other_axes])
        direction = divide(grad, root(total.reshape(grad.shape) + self.eps))
        nu = self.blend("b1", slots["nu"], direction)
        return nu, {"mu": mu, "nu": nu}
