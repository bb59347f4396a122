"""Adam's moments."""

import warnings
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import DType, Scalar
from gradtx.core.leaf.arithmetic import divide, root, row_mean, square
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import decay_rate, non_negative, scheduled_decay, slot_dtype
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots, momentum_slot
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


IDLE_START = {"mu": 1.0, "nu": 1.0, "ratio": 1.0}
"""What idle steps multiply the two moments by, and ``mu`` over the root of ``nu``."""


def check_steps_shrink(rule: Any, name: str, power: float) -> None:
    """Without a gradient, each step is ``b1 / b2**power`` times the one before.

    If they shrink more slowly than their denominator does, many are left when that reaches ``eps``,
    where ``idle_total`` only interpolates.
    """
    known = isinstance(rule.b1, float) and isinstance(rule.b2, float)
    if not (rule.catch_up and known and rule.b1 > rule.b2 ** (2 * power)):
        return
    given = f"with b1={rule.b1} and b2={rule.b2}: the steps of a row with no gradient"
    advice = f"Keep b1 at most {'b2**2' if power == 1 else 'b2'}, or do without catch_up."
    if rule.b1 >= rule.b2**power:
        raise ValueError(f"{name} cannot catch up {given} would not shrink. {advice}")
    warnings.warn(f"{name} catches up poorly {given} hardly shrink. {advice}", stacklevel=2)


def faded(rule: Any, factors: Arrays, b2: Any) -> Arrays:
    """``IDLE_START`` one step on. The ratio is kept apart, since both moments may underflow."""
    rates = {"mu": rule.b1, "nu": b2, "ratio": divide(rule.b1, root(b2))}
    return {name: rate * factors[name] for name, rate in rates.items()}


def idle_terms(factors: Arrays, weight: Any, bias: Any, eps_hat: bool) -> Arrays:
    """A step's share of ``mu / sqrt(nu)`` where ``eps`` is negligible, and of ``mu / eps``."""
    return {
        "without_eps": weight * root(bias) * factors["ratio"],
        "eps_alone": weight * (root(bias) if eps_hat else 1) * factors["mu"],
    }


def idle_total(mu: Array, nu: Array, sums: Arrays, eps: Any, eps_root: Any) -> Array:
    """One step with the sums of ``idle_terms`` as its coefficients, which is right at both ends."""
    ratio = divide(sums["eps_alone"], sums["without_eps"])
    return scaled(sums["eps_alone"] * mu, ratio**2 * nu, 1.0, eps, eps_root)


class scale_by_adam(Rule):
    """Adam's direction (Kingma and Ba, 2015).

    ``mu`` and ``nu`` are running means of the gradient and of its square. With each divided by
    ``1 - b**count``, ``update = mu / (sqrt(nu + eps_root) + eps)``.

    Args:
        b1: The decay of ``mu``, in [0, 1), or a schedule of it.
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

    b1: Any = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False
    debias_ahead: bool = True
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_steps_shrink(self, "Adam", 0.5)

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1, self.mu_dtype), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], self._square(grad))
        mean = debiased(self, mu, grad, step.count, self.nesterov, self.debias_ahead)
        return self._scaled(mean, nu, self.one_minus("b2", step.count)), {"mu": mu, "nu": nu}

    def idle_start(self) -> Mapping[str, float]:
        return IDLE_START

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        factors = faded(self, factors, self.b2)
        weight = mu_weight(self, step.count, self.nesterov, self.debias_ahead)
        return idle_terms(factors, weight, self.one_minus("b2", step.count), self.eps_hat), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        total = idle_total(slots["mu"], slots["nu"], sums, self.eps, self.eps_root)
        return total, {name: factors[name] * slot for name, slot in slots.items()}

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
