"""Stages that zero or centre the update, or keep the weights from turning negative."""

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Selector
from gradtx.core.leaf.arithmetic import row_mean
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import selector
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step


class set_to_zero(Rule):
    """``update = 0``, even for a gradient that is not finite.

    >>> tx = set_to_zero()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    when_idle = Idle.RESTS
    _freezes = True

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.zeros_like(grad), {}


class freeze(set_to_zero):
    """Zeroes the updates of the leaves that the selector ``mask`` picks.

    It is only a stage. Before ``adamw``, the leaves still decay and have slots. After it, they have
    counted in any global norm. ``selective_transform`` has neither trap.

    >>> tx = freeze("*")
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    mask: Selector = selector()


class zero_nans(Rule):
    """Replaces NaN with 0. The slot ``found_nan`` tells whether each leaf's last update had any.

    >>> tx = zero_nans()
    >>> print(f"{tx.update(jnp.nan, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
    """

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"found_nan": Slot(False, dtype=jnp.bool_, real=True, axes=())}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        missing = jnp.isnan(grad)
        return jnp.where(missing, 0, grad), {"found_nan": jnp.any(missing, keepdims=True)}

    def _runs_alone(self) -> bool:
        return True  # Its slot sums up the whole leaf, which the other rules need not wait for.


class centralize(Rule):
    """Takes each row's mean from it (Yong et al., 2020). Vectors pass unchanged.

    >>> tx, weights = centralize(), jnp.ones((1, 2))
    >>> print(tx.update(jnp.array([[3.0, -4.0]]), tx.init(weights), weights)[0].round(2))
    [[ 3.5 -3.5]]
    """

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return grad - row_mean(grad) if grad.ndim > 1 else grad, {}


class keep_params_nonnegative(Rule):
    """Shortens an update that would make a weight negative, to end at 0. It goes last in a chain.

    >>> tx = keep_params_nonnegative()
    >>> print(tx.update(-2.0, tx.init(0.5), 0.5)[0])
    -0.5
    """

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.where((step.param + grad).real < 0, -step.param, grad), {}
