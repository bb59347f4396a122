"""Stages that divide the gradient by the root of its past squares."""

from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import Scalar
from gradtx.core.leaf.arithmetic import divide, root, row_mean, square
from gradtx.core.leaf.squares import saturated
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import decay_rate, non_negative, starting_value
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, HalfSlot, Slot, Slots, WideSlot
from gradtx.core.spec.step import Step


class scale_by_rms(Rule):
    """RMSProp's scaling (Tieleman and Hinton, 2012).

    ``nu = decay * nu + (1 - decay) * grad**2``, and ``update = grad / sqrt(nu + eps)``.

    Args:
        decay: In [0, 1).
        eps: Keeps the denominator from zero.
        initial_scale: What ``nu`` starts from.
        eps_in_sqrt: If false, the denominator is ``sqrt(nu) + eps``.
        bias_correction: Whether the running means are divided by ``1 - decay**count``.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = scale_by_rms()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    3.162
    """

    decay: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-8)
    initial_scale: Scalar = starting_value(default=0.0)
    eps_in_sqrt: bool = True
    bias_correction: bool = False
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        return {"nu": Slot(self.initial_scale, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        nu = self.blend("decay", slots["nu"], square(grad))
        return _scaled(self, grad, self._corrected(nu, step)), {"nu": nu}

    def _corrected(self, mean: Array, step: Step) -> Array:
        return mean / self.one_minus("decay", step.count) if self.bias_correction else mean


class scale_by_stddev(scale_by_rms):
    """Centered RMSProp's scaling (Graves, 2013): ``update = grad / sqrt(nu - mu**2 + eps)``.

    ``mu`` is the running mean of the gradient. The arguments are those of ``scale_by_rms``.

    >>> tx = scale_by_stddev()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    3.333
    """

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        # Under a steady gradient, the variance is a small difference of the two.
        return {"mu": WideSlot(), "nu": WideSlot(self.initial_scale, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("decay", slots["mu"], grad)
        nu = self.blend("decay", slots["nu"], square(grad))
        variance = self._corrected(nu, step) - square(self._corrected(mu, step))
        # Rounding takes it below zero under a steady gradient.
        return _scaled(self, grad, jnp.maximum(variance, 0)), {"mu": mu, "nu": nu}


class scale_by_rss(Rule):
    """Adagrad's scaling (Duchi et al., 2011).

    ``sum_of_squares += grad**2``, and ``update = grad / sqrt(sum_of_squares + eps)``. As in optax,
    ``eps`` is under the root. A zero gradient changes nothing, so sparse and dense runs agree.

    Args:
        initial_accumulator_value: What the sum starts from.
        eps: Keeps the denominator from zero.
        eps_in_sqrt: If false, it is added to the root, as in PyTorch and TensorFlow's kernels.

    >>> tx = scale_by_rss()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.988
    """

    initial_accumulator_value: Scalar = starting_value(default=0.1)
    eps: Scalar = non_negative(default=1e-7)
    _: KW_ONLY
    eps_in_sqrt: bool = True

    when_idle = Idle.RESTS

    def slots(self) -> Slots:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        total = saturated(slots["sum_of_squares"] + self._square(grad))
        return _scaled(self, grad, total), {"sum_of_squares": total}

    def _square(self, grad: Array) -> Array:
        return square(grad)


class scale_by_rowwise_rss(scale_by_rss):
    """``scale_by_rss`` with one sum for each row, of the mean of that row's squares.

    >>> tx = scale_by_rowwise_rss()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.988
    """

    def slots(self) -> Slots:
        return {"sum_of_squares": Slot(self.initial_accumulator_value, real=True, per_row=True)}

    def _square(self, grad: Array) -> Array:
        return row_mean(square(grad))


class scale_by_adadelta(Rule):
    """Adadelta's scaling (Zeiler, 2012): ``update = grad * sqrt(e_x + eps) / sqrt(e_g + eps)``.

    ``e_g`` and ``e_x`` are running means of the squared gradient and of the past squared updates.

    Args:
        rho: Their decay, in [0, 1).
        eps: Sets the size of the first steps.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = scale_by_adadelta()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.003
    """

    rho: Scalar = decay_rate(default=0.9)
    eps: Scalar = non_negative(default=1e-6)
    _: KW_ONLY
    catch_up: bool = False

    when_idle = Idle.FADES

    def slots(self) -> Slots:
        return {"e_g": HalfSlot(real=True), "e_x": HalfSlot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        e_g = self.blend("rho", slots["e_g"], square(grad))
        update = root(slots["e_x"] + self.eps) * divide(grad, root(e_g + self.eps))
        e_x = self.blend("rho", slots["e_x"], square(update))
        return update, {"e_g": e_g, "e_x": e_x}


def _scaled(rule: scale_by_rms | scale_by_rss, grad: Array, power: Array) -> Array:
    return divide(grad, root(power + rule.eps) if rule.eps_in_sqrt else root(power) + rule.eps)
