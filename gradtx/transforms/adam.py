"""Adam's moments."""

from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.leaf.arithmetic import divide, root, row_mean, square
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import Scalar, decay_rate, non_negative, slot_dtype
from gradtx.core.spec.gap import Gap
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step


def debiased(
    rule: Any, mu: Array, grad: Array, count: Array, nesterov: bool = False, ahead: bool = True
) -> Array:
    """The running mean ``mu`` with the decay ``rule.b1``, after bias correction."""
    mean = mu_weight(rule, count, nesterov, ahead) * mu
    return mean + rule.one_minus("b1") / rule.one_minus("b1", count) * grad if nesterov else mean


def mu_weight(rule: Any, count: Array, nesterov: bool, ahead: bool) -> Array:
    """What ``debiased`` multiplies ``mu`` by."""
    if nesterov:
        return rule.b1 / rule.one_minus("b1", count + int(ahead))
    return 1 / rule.one_minus("b1", count)


def scaled(
    mean: Array, power: Array, bias: Any, eps: Any, eps_root: Any = 0.0, eps_hat: bool = False
) -> Array:
    """``mean`` over the root of ``power / bias``."""
    if eps_hat:
        return divide(jnp.sqrt(bias) * mean, root(power + eps_root) + eps)
    return divide(mean, root(power * (1 / bias) + eps_root) + eps)


class scale_by_adam(Rule):
    """Adam's direction (Kingma and Ba, 2015).

    ``mu`` and ``nu`` are running means of the gradient and of its square. With each divided by
    ``1 - b**count``, ``update = mu / (sqrt(nu + eps_root) + eps)``.

    Args:
        b1: The decay of ``mu``, in [0, 1).
        b2: The decay of ``nu``, in [0, 1).
        eps: Added to the root.
        eps_root: Added under the root.
        mu_dtype: How ``mu`` is stored. By default float32 or wider.
        nesterov: Whether ``mu`` looks one step ahead (Dozat, 2016). As in optax, and unlike that
            paper, ``b1`` follows no schedule.
        eps_hat: Whether the epsilons are added before ``nu`` is corrected, as in TensorFlow, Keras
            and BigDL: ``update = mu * sqrt(1 - b2**count) / (sqrt(nu + eps_root) + eps)``, with
            ``mu`` corrected and ``nu`` not.
        debias_ahead: With ``nesterov``, whether ``mu`` is corrected for the next step's count, as
            in optax, or for this one's, as in TensorFlow.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = scale_by_adam()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: Any = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False
    debias_ahead: bool = True
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        known = isinstance(self.b1, float) and isinstance(self.b2, float)
        if self.catch_up and known and self.b1 > 0 and self.b1**2 >= self.b2:
            raise ValueError(
                f"Adam cannot catch up with b1={self.b1} and b2={self.b2}: the steps of a row with "
                "no gradient would not shrink. Keep b1 below sqrt(b2), or do without catch_up."
            )

    def slots(self) -> Slots:
        return {"mu": Slot(dtype=self.mu_dtype), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], self._square(grad))
        mean = debiased(self, mu, grad, step.count, self.nesterov, self.debias_ahead)
        return self._scaled(mean, nu, self.one_minus("b2", step.count)), {"mu": mu, "nu": nu}

    def idle(self, slots: Arrays, gap: Gap) -> Arrays:
        return {
            "mu": self.power_of("b1", gap.steps) * slots["mu"],
            "nu": self.power_of("b2", gap.steps) * slots["nu"],
        }

    def drift(self, slots: Arrays, gap: Gap) -> Array:
        # The steps shrink by b1 / sqrt(b2) if eps is negligible, and by b1 if it dominates. One
        # step with the two sums as its coefficients is right at both ends.
        missed = gap.series(self.log_of("b1") - self.log_of("b2") / 2)
        weight = mu_weight(self, missed.count, self.nesterov, self.debias_ahead)
        root_bias = jnp.sqrt(self.one_minus("b2", missed.count))
        faded = self.power_of("b2", missed.lag / 2)
        without_eps = missed.sum(weight * root_bias)
        eps_alone = missed.sum(weight * faded * (root_bias if self.eps_hat else 1))
        ratio = divide(eps_alone, without_eps)
        return self._scaled(eps_alone * slots["mu"], ratio**2 * slots["nu"], 1.0)

    def _scaled(self, mean: Array, power: Array, bias: Any) -> Array:
        return scaled(mean, power, bias, self.eps, self.eps_root, self.eps_hat)

    def _square(self, grad: Array) -> Array:
        return square(grad)


class scale_by_rowwise_adam(scale_by_adam):
    """``scale_by_adam`` with one ``nu`` for each row, of the mean of that row's squares.

    >>> tx = scale_by_rowwise_adam()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    def slots(self) -> Slots:
        return {**super().slots(), "nu": Slot(real=True, per_row=True)}

    def _square(self, grad: Array) -> Array:
        return row_mean(square(grad))
