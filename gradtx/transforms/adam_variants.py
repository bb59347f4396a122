"""Variants of Adam, which change its second moment or its momentum.

A row is idle in a step in which a sparse gradient leaves it out.
"""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base.aliases import ArrayLike, DType, OptState, Scalar, ScalarOrSchedule
from gradtx.core.rule import Rule
from gradtx.rule.arithmetic import divide, root, square
from gradtx.rule.fields import (
    decay_rate,
    hyperparameter,
    non_negative,
    scheduled_decay,
    slot_dtype,
    starting_value,
)
from gradtx.rule.idle import Idle
from gradtx.rule.slots import COUNT, Arrays, HalfSlot, Slot, Slots, momentum_slot
from gradtx.rule.step import Step
from gradtx.transforms.adam import (
    IDLE_START,
    corrected_mean,
    decayed_factors,
    divide_by_rms,
    idle_parts,
    idle_terms,
    idle_total,
    mu_weight,
    shrinks_fast,
)


class scale_by_amsgrad(Rule):
    """Rescales the gradient as Adam does, but by the largest second moment so far (AMSGrad).

    The denominator never shrinks, which restores convergence on problems where Adam forgets rare
    large gradients. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        nu_max = max(nu_max, nu / (1 - b2**t))
        update = (mu / (1 - b1**t)) / (sqrt(nu_max + eps_root) + eps)

    As in optax, and unlike the paper and PyTorch, the maximum is over bias-corrected values.

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, and otherwise
    dense. It cannot catch up after momentum or weight decay.

    Paper: Reddi et al., 2018, https://openreview.net/forum?id=ryQu7f-RZ

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        bias_correction_mu: Whether to divide ``mu`` by ``1 - b1**t``.
        bias_correction_nu: Whether to divide ``nu`` by ``1 - b2**t``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        max_first: Whether to take the maximum of the raw ``nu`` and correct its bias afterward, as
            PyTorch and Keras do.
        eps_hat: Whether to add ``eps`` before the bias correction, as TensorFlow and Keras do. It
            needs ``max_first=True``.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse. See
            ``flush``.

    Examples:
        One large gradient keeps the later updates small, though ``nu`` has forgotten it.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_amsgrad(b1=0.0, b2=0.0)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 10.0, 1.0, 1.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        1.00
        0.10
        0.10
    """

    b1: ScalarOrSchedule = scheduled_decay(default=0.9)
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
                "scale_by_amsgrad: eps_hat needs nu before its bias correction. Add max_first=True."
            )

    def slots(self) -> Slots:
        return {
            "mu": momentum_slot(self.b1, self.mu_dtype),
            "nu": Slot(real=True),
            "nu_max": Slot(real=True),
        }

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu, nu = self.blend("b1", slots["mu"], grad), self.blend("b2", slots["nu"], square(grad))
        mean = corrected_mean(self, mu, grad, step.count) if self.bias_correction_mu else mu
        bias = self.one_minus("b2", step.count) if self.bias_correction_nu else 1.0
        before, after = (1.0, bias) if self.max_first else (bias, 1.0)
        nu_max = jnp.maximum(slots["nu_max"], nu / before)
        update = divide_by_rms(mean, nu_max, after, self.eps, self.eps_root, self.eps_hat)
        return update, {"mu": mu, "nu": nu, "nu_max": nu_max}

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        # Without a gradient, nu only falls, with or without bias correction, so nu_max is constant.
        b1: Any = self.b1  # Inside a step, a schedule has become its value.
        factors = {**factors, "mu": b1 * factors["mu"], "nu": self.b2 * factors["nu"]}
        weight = 1 / self.one_minus("b1", step.count) if self.bias_correction_mu else 1.0
        corrects_late = self.bias_correction_nu and self.max_first
        bias = self.one_minus("b2", step.count) if corrects_late else 1.0
        return idle_terms({**factors, "ratio": factors["mu"]}, weight, bias, self.eps_hat), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        total = idle_total(slots["mu"], slots["nu_max"], sums, self.eps, self.eps_root)
        return total, {name: factors[name] * slot for name, slot in slots.items()}


class scale_by_adamax(Rule):
    """Rescales the gradient's running mean by the largest recent gradient, as Adamax does.

    Adamax replaces Adam's root mean square with a decaying maximum, which needs no bias correction.
    At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = max(b2 * nu, abs(grad) + eps)
        update = (mu / (1 - b1**t)) / nu

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**24``. Otherwise it is dense. It cannot catch up after momentum or weight decay.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the maximum ``nu``, in [0, 1).
        eps: Added to the gradient's magnitude, to avoid dividing by zero.
        state_dtype: How to store ``mu`` and ``nu``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        eps_in_max: Whether ``eps`` goes inside the maximum, as in optax and PyTorch. Otherwise it
            is added to the denominator, as in Keras.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse if
            ``b1 <= b2**24``. See ``flush``.

    Examples:
        Without momentum, the update is the gradient over a maximum that halves in each step.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_adamax(b1=0.0, b2=0.5)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 8.0, 1.0, 1.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        1.00
        0.25
        0.50
    """

    b1: ScalarOrSchedule = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    _: KW_ONLY
    eps_in_max: bool = True
    catch_up: bool = False

    when_idle = Idle.COASTS

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        inside, outside = (self.eps, 0.0) if self.eps_in_max else (0.0, self.eps)
        mu = self.blend("b1", slots["mu"], grad)
        nu = jnp.maximum(self.b2 * slots["nu"], jnp.abs(grad) + inside)
        return divide(corrected_mean(self, mu, grad, step.count), nu + outside), {
            "mu": mu,
            "nu": nu,
        }

    def idle_start(self) -> Mapping[str, float]:
        return IDLE_START

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        factors = {**decayed_factors(self, factors, self.b2**2), "nu": self.b2 * factors["nu"]}
        return idle_terms(factors, 1 / self.one_minus("b1", step.count), 1.0, False), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        inside, outside = (self.eps, 0.0) if self.eps_in_max else (0.0, self.eps)
        parts = (
            divide(a * slots["mu"], jnp.maximum(c * slots["nu"], inside) + outside)
            for a, c in idle_parts(sums)
        )
        total = functools.reduce(jnp.add, parts)
        nu = jnp.maximum(factors["nu"] * slots["nu"], inside)
        return total, {"mu": factors["mu"] * slots["mu"], "nu": nu}

    def _catches_up_closely(self) -> bool | Array:
        return shrinks_fast(self, self.b2**6)  # The maximum has a kink, which needs a wide margin.


class scale_by_belief(Rule):
    """Rescales the gradient's running mean by its deviation from that mean, as AdaBelief does.

    Steps are large where the gradient is predictable, and small where it is noisy. At step ``t``,
    counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * (grad - mu)**2 + eps_root
        update = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t)) + eps)

    Sparse gradients: the step is dense, under ``TrainState`` and with ``catch_up`` too, unless it
    is inside ``lazy``. It cannot catch up after momentum or weight decay.

    Paper: Zhuang et al., 2020, https://arxiv.org/abs/2010.07468

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: The decay rate of the variance ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added to ``nu`` in every step, so it accumulates.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        nesterov: Whether to use Nesterov momentum.
        catch_up: Whether the state can hold rows that lag. The steps are dense all the same, since
            catch-up could be 1% away from the dense run.

    Examples:
        Under a constant gradient the updates grow, where Adam's would stay at 1.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_belief()
        >>> state = tx.init(jnp.zeros(()))
        >>> for _ in range(3):
        ...     update, state = tx.update(1.0, state)
        ...     print(f"{update:.2f}")
        1.11
        1.17
        1.23
    """

    b1: Scalar = decay_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-16)
    eps_root: Scalar = non_negative(default=1e-16)
    _: KW_ONLY
    nesterov: bool = False
    catch_up: bool = False

    when_idle = Idle.COASTS

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], square(grad - mu)) + self.eps_root
        denominator = root(nu / self.one_minus("b2", step.count)) + self.eps
        mean = corrected_mean(self, mu, grad, step.count, self.nesterov)
        return divide(mean, denominator), {"mu": mu, "nu": nu}

    def idle_start(self) -> Mapping[str, float]:
        # An idle row's nu is factors["nu"] * (nu + factors["surprise"] * mu**2) + factors["floor"].
        return {**IDLE_START, "surprise": 0.0, "floor": 0.0}

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        new = decayed_factors(self, factors, self.b2)
        new["surprise"] = factors["surprise"] + self.one_minus("b2") * new["ratio"] ** 2
        new["floor"] = self.b2 * factors["floor"] + self.eps_root
        bias = self.one_minus("b2", step.count)
        terms = idle_terms(new, mu_weight(self, step.count, self.nesterov, True), bias, False)
        terms["surprise"] = terms["without_eps"] * new["surprise"]
        terms["floor"] = terms["eps_alone"] * new["floor"] / bias
        return terms, new

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        # nu also gains terms while a row is idle. Using their mean is correct to first order.
        mu, nu = slots["mu"], slots["nu"]
        effective_nu = nu + divide(sums["surprise"], sums["without_eps"]) * square(mu)
        total = idle_total(
            mu, effective_nu, sums, self.eps, divide(sums["floor"], sums["eps_alone"])
        )
        nu = factors["nu"] * (nu + factors["surprise"] * square(mu)) + factors["floor"]
        return total, {"mu": factors["mu"] * mu, "nu": nu}

    def _catch_up_obstacle(self) -> str:
        return "AdaBelief's catch-up can be 1% away from the dense run"


class scale_by_yogi(Rule):
    """Rescales the gradient as Adam does, but with an additive second moment (Yogi).

    ``nu`` moves toward ``grad**2`` by an amount that does not depend on ``nu``, so the step size
    grows only slowly when gradients become small. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = nu + (1 - b2) * sign(grad**2 - nu) * grad**2
        update = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    As in optax, and unlike the paper, both moments are bias-corrected.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Zaheer et al., 2018,
    https://proceedings.neurips.cc/paper/2018/file/90365351ccc7437a1309dc64e4db32a3-Paper.pdf

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1).
        b2: Sets how fast the second moment ``nu`` changes, in [0, 1). Higher is slower.
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        initial_accumulator_value: The initial value of ``nu``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.

    Examples:
        A zero gradient leaves ``nu`` as it is, where Adam's would halve.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_yogi(b2=0.5)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 4.0, 0.0, 1.0:
        ...     _, state = tx.update(grad, state)
        ...     print(f"{state['scale_by_yogi']['nu']:.1f}")
        8.0
        8.0
        7.5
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
        mu, squared = self.blend("b1", slots["mu"], grad), square(grad)
        nu = slots["nu"] + self.one_minus("b2") * jnp.sign(squared - slots["nu"]) * squared
        mean = corrected_mean(self, mu, grad, step.count)
        update = divide_by_rms(mean, nu, self.one_minus("b2", step.count), self.eps, self.eps_root)
        return update, {"mu": mu, "nu": nu}


class scale_by_radam(Rule):
    """Rescales the gradient as Rectified Adam does, which replaces a learning rate warmup.

    Early in training, the second moment rests on too few samples to be trusted. ``rho`` is the
    effective number of those samples. The update is plain momentum until ``rho`` reaches
    ``threshold``, and then Adam's, times a factor that rises to 1. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        rho_max = 2 / (1 - b2) - 1
        rho = rho_max - 2 * t * b2**t / (1 - b2**t)
        update = mu / (1 - b1**t)
        if rho >= threshold:
            r = sqrt((rho - 4) * (rho - 2) * rho_max / ((rho_max - 4) * (rho_max - 2) * rho))
            update *= r / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Liu et al., 2020, https://arxiv.org/abs/1908.03265

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        threshold: The value of ``rho`` from which the second moment is used. At least 4.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether ``t`` counts all the optimizer's steps, as Keras does, including those
            in which a parameter's gradient was ``None``.
        nesterov: Whether to use Nesterov momentum.
        eps_hat: Whether to add ``eps`` before the bias correction, as PyTorch's ``RAdam`` does.

    Examples:
        The first five updates are the mean gradient. Then Adam's update starts, scaled down.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_radam(b2=0.9)
        >>> state, updates = tx.init(jnp.zeros(())), []
        >>> for _ in range(6):
        ...     update, state = tx.update(2.0, state)
        ...     updates.append(f"{update:.1f}")
        >>> print(*updates)
        2.0 2.0 2.0 2.0 2.0 0.3
    """

    b1: ScalarOrSchedule = scheduled_decay(default=0.9)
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
        mean = corrected_mean(self, mu, grad, step.count, self.nesterov)
        rho_max = 2 / self.one_minus("b2") - 1
        rho = self._rho(step.count, rho_max)
        now, limit = _rectification(rho), _rectification(rho_max)
        bias = self.one_minus("b2", step.count)
        adaptive = divide_by_rms(mean, nu, bias, self.eps, self.eps_root, self.eps_hat)
        update = jnp.where(rho >= self.threshold, root(divide(now, limit)) * adaptive, mean)
        return update, {"mu": mu, "nu": nu}

    def _rho(self, count: Array, rho_max: Array) -> Array:
        # In float32, the paper's formula is 1% off at b2=0.999, and meaningless much closer to 1.
        # It is kept below 0.9995 to match optax. PyTorch, which eps_hat matches, uses float64.
        remaining, rate = self.b2**count, -self.log_of("b2")
        as_in_paper = rho_max - divide(2 * count * remaining, 1 - remaining)
        accurate = 1 + 2 * (count * _mean_age(count * rate) - _mean_age(rate))
        return accurate if self.eps_hat else jnp.where(self.b2 < 0.9995, as_in_paper, accurate)


def _mean_age(x: Array) -> Array:
    """Computes ``1 / x - 1 / expm1(x)``, with a series near 0, where the two terms cancel."""
    far = jnp.maximum(x, 0.05)
    series = 1 / 2 - x / 12 * (1 - x**2 / 60 * (1 - x**2 / 42))
    return jnp.where(x < 0.05, series, 1 / far + jnp.exp(-far) / jnp.expm1(-far))


def _rectification(rho: Array) -> Array:
    rho = jnp.maximum(rho, 4)
    return (rho - 4) * (1 - 2 / rho)


class scale_by_nadam(Rule):
    """Rescales the gradient as NAdam does in PyTorch and Keras, with a momentum schedule.

    Use it to reproduce those frameworks. optax's ``nadam`` and gradtx's have no such schedule, and
    use ``scale_by_adam(nesterov=True)``. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        m(t) = b1 * (1 - 0.96**(t * momentum_decay) / 2)
        P(t) = m(1) * m(2) * ... * m(t)
        mean = m(t + 1) * mu / (1 - P(t + 1)) + (1 - m(t)) * grad / (1 - P(t))
        update = mean / (sqrt(nu / (1 - b2**t)) + eps)

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Dozat, 2016, https://openreview.net/pdf?id=OM0jvwB8jIp57ZJjtNEZ

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        momentum_decay: How fast the momentum ``m(t)`` rises from ``b1 / 2`` to ``b1``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether ``t`` counts all the optimizer's steps, as Keras does, including those
            in which a parameter's gradient was ``None``.

    Examples:
        The schedule makes the first update smaller than that of optax's NAdam.

        >>> import jax.numpy as jnp, gradtx
        >>> for tx in gradtx.scale_by_nadam(), gradtx.scale_by_adam(nesterov=True):
        ...     update, _ = tx.update(2.0, tx.init(jnp.zeros(())))
        ...     print(f"{update:.2f}")
        1.06
        1.47
    """

    b1: ScalarOrSchedule = scheduled_decay(default=0.9)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    momentum_decay: Scalar = non_negative(default=0.004)

    def slots(self) -> Slots:
        own = {} if self.global_step else {"product": Slot(1.0, real=True, axes=())}
        return {"mu": momentum_slot(self.b1), "nu": Slot(real=True), **own}

    def shared(self) -> dict[str, ArrayLike]:
        return {"product": np.float32(1)} if self.global_step else {}

    def next_shared(self, state: OptState) -> Arrays:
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
        update = divide_by_rms(mean, nu, self.one_minus("b2", step.count), self.eps)
        return update, {"mu": mu, "nu": nu, **own}

    def _momentum(self, count: Array) -> Array:
        b1: Any = self.b1  # Inside a step, a schedule has become its value.
        return b1 * (1 - 0.96 ** (count * self.momentum_decay) / 2)


class scale_by_adan(Rule):
    """Rescales the gradient as Adan does, with momentum on the gradient and on its change.

    The change since the last step stands in for Nesterov's look-ahead. The state holds four arrays
    for each parameter. At step ``t``, counted from 1:

        change = grad - previous grad, or 0 in the first step
        m = b1 * m + (1 - b1) * grad
        v = b2 * v + (1 - b2) * change
        n = b3 * n + (1 - b3) * (grad + (1 - b2) * change)**2
        mean = m / (1 - b1**t) + (1 - b2) * v / (1 - b2**t)
        update = mean / (sqrt(n / (1 - b3**t) + eps_root) + eps)

    As in optax, ``change`` and ``v`` are weighted by ``1 - b2``, where the authors' code has
    ``b2``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Xie et al., 2022, https://arxiv.org/abs/2208.06677

    Args:
        b1: The decay rate of the first moment ``m``, in [0, 1).
        b2: The decay rate of ``v``, the running mean of the gradient's change, in [0, 1).
        b3: The decay rate of the second moment ``n``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        state_dtype: How to store the moments and the previous gradient: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.

    Examples:
        With no averaging, the update has the sign of the extrapolated gradient. A gradient that
        falls from 3 to 1 is heading for -1.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_adan(b1=0.0, b2=0.0, b3=0.0)
        >>> state = tx.init(jnp.zeros(()))
        >>> for grad in 3.0, 1.0:
        ...     update, state = tx.update(grad, state)
        ...     print(f"{update:.2f}")
        1.00
        -1.00
    """

    b1: Scalar = decay_rate(default=0.98)
    b2: Scalar = decay_rate(default=0.92)
    b3: Scalar = decay_rate(default=0.99)
    eps: Scalar = non_negative(default=1e-8)
    eps_root: Scalar = non_negative(default=0.0)

    def slots(self) -> Slots:
        return {"m": momentum_slot(self.b1), "v": Slot(), "n": Slot(real=True), "g": Slot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        change, weight = jnp.where(step.count > 1, grad - slots["g"], 0), self.one_minus("b2")
        m = self.blend("b1", slots["m"], grad)
        v = self.blend("b2", slots["v"], change)
        n = self.blend("b3", slots["n"], square(grad + weight * change))
        mean = m / self.one_minus("b1", step.count) + weight / self.one_minus("b2", step.count) * v
        denominator = root(n / self.one_minus("b3", step.count) + self.eps_root) + self.eps
        # The count is never 0. A GPU overwrites a slot in place only if the new value reads it.
        last = jnp.where(step.count > 0, grad, slots["g"])
        return divide(mean, denominator), {"m": m, "v": v, "n": n, "g": last}
