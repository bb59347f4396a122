"""Rules that keep Adam's running mean, and measure the gradient's size in another way."""

from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.aliases import DType, Scalar
from gradtx.core.leaf.arithmetic import divide, root, square
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    scheduled_decay,
    slot_dtype,
    starting_value,
)
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import COUNT, Arrays, HalfSlot, Slot, Slots, momentum_slot
from gradtx.core.spec.step import Step
from gradtx.transforms.adam import (
    IDLE_START,
    check_steps_shrink,
    debiased,
    faded,
    idle_terms,
    idle_total,
    mu_weight,
    scaled,
)


class scale_by_amsgrad(Rule):
    """AMSGrad's direction (Reddi et al., 2018): Adam's, with the largest ``nu`` so far.

    As in optax, and unlike the paper and PyTorch, it is the largest of the corrected values.

    Args:
        bias_correction_mu: Whether ``mu`` is divided by ``1 - b1**count``.
        bias_correction_nu: Whether ``nu`` is divided by ``1 - b2**count``.
        max_first: Whether the largest is taken before that, as in PyTorch and Keras.
        eps_hat: With ``max_first``, as in ``scale_by_adam``. So are the other arguments.

    >>> tx = scale_by_amsgrad()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    b1: Any = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    mu_dtype: DType | None = slot_dtype(default=None)
    bias_correction_mu: bool = True
    bias_correction_nu: bool = True
    _: KW_ONLY
    max_first: bool = False
    eps_hat: bool = False
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.eps_hat and not self.max_first:
            raise ValueError(
                "scale_by_amsgrad: eps_hat needs the uncorrected nu. Add max_first=True."
            )

    def slots(self) -> Slots:
        return {
            "mu": momentum_slot(self.b1, self.mu_dtype),
            "nu": Slot(real=True),
            "nu_max": Slot(real=True),
        }

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        mean = debiased(self, mu, grad, step.count) if self.bias_correction_mu else mu
        bias = self.one_minus("b2", step.count) if self.bias_correction_nu else 1.0
        before, after = (1.0, bias) if self.max_first else (bias, 1.0)
        nu_max = jnp.maximum(slots["nu_max"], nu / before)
        update = scaled(mean, nu_max, after, self.eps, self.eps_root, self.eps_hat)
        return update, {"mu": mu, "nu": nu, "nu_max": nu_max}

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        # Without a gradient nu only falls, corrected or not, so its maximum stays.
        factors = {**factors, "mu": self.b1 * factors["mu"], "nu": self.b2 * factors["nu"]}
        weight = 1 / self.one_minus("b1", step.count) if self.bias_correction_mu else 1.0
        corrects_late = self.bias_correction_nu and self.max_first
        bias = self.one_minus("b2", step.count) if corrects_late else 1.0
        return idle_terms({**factors, "ratio": factors["mu"]}, weight, bias, self.eps_hat), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        total = idle_total(slots["mu"], slots["nu_max"], sums, self.eps, self.eps_root)
        return total, {name: factors[name] * slot for name, slot in slots.items()}


class scale_by_adamax(Rule):
    """Adamax's direction (Kingma and Ba, 2015).

    ``nu = max(b2 * nu, |grad| + eps)``, and ``update = mu / nu`` with ``mu`` debiased. With
    ``eps_in_max=False``, as in Keras, ``eps`` is added to the denominator instead.

    >>> tx = scale_by_adamax()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    b1: Any = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    _: KW_ONLY
    eps_in_max: bool = True
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_steps_shrink(self, "Adamax", 1)

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        inside, outside = (self.eps, 0.0) if self.eps_in_max else (0.0, self.eps)
        mu = self.blend("b1", slots["mu"], grad)
        nu = jnp.maximum(self.b2 * slots["nu"], jnp.abs(grad) + inside)
        return divide(debiased(self, mu, grad, step.count), nu + outside), {"mu": mu, "nu": nu}

    def idle_start(self) -> Mapping[str, float]:
        return IDLE_START

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        factors = {**faded(self, factors, self.b2**2), "nu": self.b2 * factors["nu"]}
        return idle_terms(factors, 1 / self.one_minus("b1", step.count), 1.0, False), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        inside, outside = (self.eps, 0.0) if self.eps_in_max else (0.0, self.eps)
        size = divide(sums["eps_alone"], sums["without_eps"]) * slots["nu"]
        total = divide(sums["eps_alone"] * slots["mu"], jnp.maximum(size, inside) + outside)
        nu = jnp.maximum(factors["nu"] * slots["nu"], inside)
        return total, {"mu": factors["mu"] * slots["mu"], "nu": nu}


class scale_by_belief(Rule):
    """AdaBelief's direction (Zhuang et al., 2020): Adam's, with ``nu`` of ``(grad - mu)**2``.

    ``eps_root`` is added to ``nu`` in every step. The other arguments are as in ``scale_by_adam``.

    >>> tx = scale_by_belief()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.111
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-16)
    eps_root: Scalar = non_negative(default=1e-16)
    _: KW_ONLY
    nesterov: bool = False
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        check_steps_shrink(self, "AdaBelief", 0.5)

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], square(grad - mu)) + self.eps_root
        spread = root(nu / self.one_minus("b2", step.count)) + self.eps
        mean = debiased(self, mu, grad, step.count, self.nesterov)
        return divide(mean, spread), {"mu": mu, "nu": nu}

    def idle_start(self) -> Mapping[str, float]:
        # An idle row's nu is factors["nu"] * (nu + factors["surprise"] * mu**2) + factors["floor"].
        return {**IDLE_START, "surprise": 0.0, "floor": 0.0}

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        new = faded(self, factors, self.b2)
        new["surprise"] = factors["surprise"] + self.one_minus("b2") * new["ratio"] ** 2
        new["floor"] = self.b2 * factors["floor"] + self.eps_root
        bias = self.one_minus("b2", step.count)
        terms = idle_terms(new, mu_weight(self, step.count, self.nesterov, True), bias, False)
        terms["surprise"] = terms["without_eps"] * new["surprise"]
        terms["floor"] = terms["eps_alone"] * new["floor"] / bias
        return terms, new

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        # What joins nu during the gap counts with its mean, which is right to the first order.
        mu, nu = slots["mu"], slots["nu"]
        usual = nu + divide(sums["surprise"], sums["without_eps"]) * square(mu)
        total = idle_total(mu, usual, sums, self.eps, divide(sums["floor"], sums["eps_alone"]))
        nu = factors["nu"] * (nu + factors["surprise"] * square(mu)) + factors["floor"]
        return total, {"mu": factors["mu"] * mu, "nu": nu}


class scale_by_yogi(Rule):
    """Yogi's direction (Zaheer et al., 2018): ``nu += (1 - b2) * sign(grad**2 - nu) * grad**2``.

    ``nu`` starts from ``initial_accumulator_value``. As in optax, and unlike the paper, both means
    are debiased. The other arguments are as in ``scale_by_adam``.

    >>> tx = scale_by_yogi()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.999
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-3)
    eps_root: Scalar = non_negative(default=0.0)
    initial_accumulator_value: Scalar = starting_value(default=1e-6)

    def slots(self) -> Slots:
        return {
            "mu": momentum_slot(self.b1),
            "nu": HalfSlot(self.initial_accumulator_value, real=True),
        }

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, power = self.blend("b1", slots["mu"], grad), square(grad)
        nu = slots["nu"] + self.one_minus("b2") * jnp.sign(power - slots["nu"]) * power
        mean = debiased(self, mu, grad, step.count)
        update = scaled(mean, nu, self.one_minus("b2", step.count), self.eps, self.eps_root)
        return update, {"mu": mu, "nu": nu}


class scale_by_radam(Rule):
    """Rectified Adam's direction (Liu et al., 2020).

    ``rho`` is the length of the plain mean that ``nu`` is worth so far. Until it reaches
    ``threshold`` the update is the debiased ``mu``. From then on it is Adam's, times
    ``sqrt(f(rho) / f(rho at infinity))`` with ``f(x) = (x - 4) * (x - 2) / x``. The other arguments
    are as in ``scale_by_adam``.

    >>> tx = scale_by_radam()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    2.000
    """

    b1: Any = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)
    threshold: Scalar = hyperparameter(5.0, at_least=4)
    _: KW_ONLY
    nesterov: bool = False
    eps_hat: bool = False

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        mean = debiased(self, mu, grad, step.count, self.nesterov)
        longest = 2 / self.one_minus("b2") - 1
        rho = self._rho(step.count, longest)
        now, last = _trust(rho), _trust(longest)
        bias = self.one_minus("b2", step.count)
        adaptive = scaled(mean, nu, bias, self.eps, self.eps_root, self.eps_hat)
        update = jnp.where(rho >= self.threshold, root(divide(now, last)) * adaptive, mean)
        return update, {"mu": mu, "nu": nu}

    def _rho(self, count: Array, longest: Array) -> Array:
        # In float32 the paper's form is 1% off at b2=0.999, which optax's numbers include, and is
        # meaningless much beyond. PyTorch, whose form has eps_hat, computes it in float64.
        left, fall = self.b2**count, -self.log_of("b2")
        written = longest - divide(2 * count * left, 1 - left)
        accurate = 1 + 2 * (count * _mean_age(count * fall) - _mean_age(fall))
        return accurate if self.eps_hat else jnp.where(self.b2 < 0.9995, written, accurate)


def _mean_age(x: Array) -> Array:
    """``1 / x - 1 / expm1(x)``."""
    far = jnp.maximum(x, 0.05)
    series = 1 / 2 - x / 12 * (1 - x**2 / 60 * (1 - x**2 / 42))
    return jnp.where(x < 0.05, series, 1 / far + jnp.exp(-far) / jnp.expm1(-far))


def _trust(rho: Array) -> Array:
    rho = jnp.maximum(rho, 4)
    return (rho - 4) * (1 - 2 / rho)


class scale_by_nadam(Rule):
    """NAdam's direction with its momentum schedule (Dozat, 2016), as in PyTorch and Keras.

    With ``m(t) = b1 * (1 - 0.96**(t * momentum_decay) / 2)`` and ``P(t)`` the product of those so
    far, the numerator is ``m(t + 1) * mu / (1 - P(t + 1)) + (1 - m(t)) * grad / (1 - P(t))``.
    optax's ``nadam`` has no such schedule: it is ``scale_by_adam(nesterov=True)``.

    >>> tx = scale_by_nadam()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.056
    """

    b1: Any = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    momentum_decay: Scalar = non_negative(default=0.004)

    def slots(self) -> Slots:
        own = {} if self.global_step else {"product": Slot(1.0, real=True, axes=())}
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True), **own}

    def shared(self) -> dict[str, Any]:
        return {"product": np.float32(1)} if self.global_step else {}

    def next_shared(self, state: Any) -> Arrays:
        if not self.global_step:
            return {}
        product = jnp.asarray(state["product"])
        count = jnp.asarray(state[COUNT], product.dtype) + 1
        return {"product": product * self.in_force(state, product.dtype)._momentum(count)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        now, ahead = self._momentum(step.count), self._momentum(step.count + 1)
        own = {} if self.global_step else {"product": slots["product"] * now}
        product = (own or step.shared)["product"]
        mean = ahead / (1 - product * ahead) * mu + (1 - now) / (1 - product) * grad
        update = scaled(mean, nu, self.one_minus("b2", step.count), self.eps)
        return update, {"mu": mu, "nu": nu, **own}

    def _momentum(self, count: Array) -> Array:
        return self.b1 * (1 - 0.96 ** (count * self.momentum_decay) / 2)


class scale_by_adan(Rule):
    """Adan's direction (Xie et al., 2022).

    With ``d`` the gradient's change since the last step, ``m``, ``v`` and ``n`` are debiased
    running means of ``grad``, ``d`` and ``(grad + (1 - b2) * d)**2``, with the decays ``b1``,
    ``b2`` and ``b3``. ``update = (m + (1 - b2) * v) / (sqrt(n + eps_root) + eps)``. As in optax,
    ``1 - b2`` stands where the authors' code has ``b2``.

    >>> tx = scale_by_adan()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    b1: Scalar = decay_rate(default=0.98)
    b2: Scalar = decay_rate(default=0.92)
    b3: Scalar = decay_rate(default=0.99)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)

    def slots(self) -> Slots:
        return {"m": momentum_slot(self.b1), "v": Slot(), "n": Slot(real=True), "g": Slot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        change, share = jnp.where(step.count > 1, grad - slots["g"], 0), self.one_minus("b2")
        m = self.blend("b1", slots["m"], grad)
        v = self.blend("b2", slots["v"], change)
        n = self.blend("b3", slots["n"], square(grad + share * change))
        mean = m / self.one_minus("b1", step.count) + share / self.one_minus("b2", step.count) * v
        spread = root(n / self.one_minus("b3", step.count) + self.eps_root) + self.eps
        return divide(mean, spread), {"m": m, "v": v, "n": n, "g": grad}
