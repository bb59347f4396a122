"""Adam's moments, and the closed form of the updates that an idle row misses.

A row is idle in a step in which a sparse gradient leaves it out.
"""

import functools
from collections.abc import Mapping
from dataclasses import KW_ONLY
from typing import Any, Protocol

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import DType, Scalar, ScalarOrSchedule
from gradtx.core.rule import Rule
from gradtx.rule.arithmetic import divide, root, row_mean, square
from gradtx.rule.fields import decay_rate, non_negative, scheduled_decay, slot_dtype
from gradtx.rule.idle import FINER_TERMS, Idle
from gradtx.rule.slots import Arrays, Slot, Slots, momentum_slot
from gradtx.rule.step import Step


class _HasFirstMoment(Protocol):
    """A rule with a decay rate ``b1``. Inside a step that is an array, even if it is scheduled."""

    @property
    def b1(self) -> Any: ...

    def one_minus(self, name: str, power: Array | None = None) -> Array: ...


def corrected_mean(
    rule: _HasFirstMoment,
    mu: Array,
    grad: Array,
    count: Array,
    nesterov: bool = False,
    ahead: bool = True,
) -> Array:
    """Applies bias correction, and optionally Nesterov momentum, to the first moment ``mu``."""
    mean = mu_weight(rule, count, nesterov, ahead) * mu
    return mean + rule.one_minus("b1") / rule.one_minus("b1", count) * grad if nesterov else mean


def mu_weight(rule: _HasFirstMoment, count: Array, nesterov: bool, ahead: bool) -> Array:
    """Returns the coefficient of ``mu`` in ``corrected_mean``."""
    if nesterov:
        return rule.b1 / rule.one_minus("b1", count + int(ahead))
    return 1 / rule.one_minus("b1", count)


def divide_by_rms(
    mean: Array, nu: Array, bias: Scalar, eps: Scalar, eps_root: Scalar = 0.0, eps_hat: bool = False
) -> Array:
    """Divides ``mean`` by the root of the bias-corrected second moment, ``nu / bias``."""
    if eps_hat:
        return divide(jnp.sqrt(bias) * mean, root(nu + eps_root) + eps)
    return divide(mean, root(nu * (1 / bias) + eps_root) + eps)


IDLE_START = {"mu": 1.0, "nu": 1.0, "ratio": 1.0}
"""The factors by which idle steps have decayed ``mu``, ``nu`` and ``mu / sqrt(nu)``: none yet."""


def decayed_factors(rule: _HasFirstMoment, factors: Arrays, b2: Scalar) -> Arrays:
    """Advances the factors of ``IDLE_START`` by one idle step.

    The ratio has a factor of its own, since those of both moments may underflow.
    """
    rates = {"mu": rule.b1, "nu": b2, "ratio": divide(rule.b1, root(b2))}
    return {name: rate * factors[name] for name, rate in rates.items()}


def shrinks_fast(rule: _HasFirstMoment, rms_rate: Scalar) -> bool | Array:
    """Returns whether ``mu`` fades fast enough for ``idle_parts`` to be close.

    ``rms_rate`` is the factor by which an idle step shrinks the denominator. A schedule for ``b1``
    is judged step by step, once it has become a value.
    """
    return callable(rule.b1) or rule.b1 <= rms_rate**4


def idle_terms(factors: Arrays, weight: Scalar, bias: Scalar, eps_hat: bool) -> Arrays:
    """Returns the terms of one idle update, which is ``a * mu / (c * sqrt(nu) + eps)``.

    The terms are ``a`` times the powers of ``c`` from -1 to 2. The first two are the update's
    coefficients where ``eps`` is negligible, and where it is the whole denominator.
    """
    without_eps = weight * root(bias) * factors["ratio"]
    eps_alone = weight * (root(bias) if eps_hat else 1) * factors["mu"]
    shrunk = divide(eps_alone, without_eps)
    finer = eps_alone * shrunk, eps_alone * shrunk**2
    return {
        "without_eps": without_eps,
        "eps_alone": eps_alone,
        **dict(zip(FINER_TERMS, finer, strict=True)),
    }


def idle_parts(sums: Arrays) -> list[tuple[Array, Array]]:
    """Returns one or two pairs ``(a, c)``, whose updates add up to all the missed updates.

    They are the points of Gauss's quadrature, which have the same sums of ``idle_terms`` as the
    missed steps. One point is exact where ``eps`` is far below or far above ``sqrt(nu)``. With the
    finer terms there are two, which are also close in between.
    """
    total, mean = sums["eps_alone"], divide(sums["eps_alone"], sums["without_eps"])
    if FINER_TERMS[0] not in sums:
        return [(total, mean)]
    second, third = (divide(sums[x], total * mean**n) for n, x in enumerate(FINER_TERMS, start=1))
    variance = jnp.maximum(second - 1, 0)
    # Where the variance is rounding noise, so is the skew. The bounds keep both points above 0.
    skew = jnp.clip(divide(third - 3 * second + 2, 2 * variance), (variance - 0.98) / 2, 100)
    spread = root(skew**2 + variance)
    share = divide(spread - skew, 2 * spread)
    points = (share, 1 + skew + spread), (1 - share, 1 + skew - spread)
    return [(total * weight * point, mean * point) for weight, point in points]


def idle_total(mu: Array, nu: Array, sums: Arrays, eps: Scalar, eps_root: Scalar) -> Array:
    """Returns the sum of a row's missed updates, from the sums of ``idle_terms``."""
    parts = (divide_by_rms(a * mu, c**2 * nu, 1.0, eps, eps_root) for a, c in idle_parts(sums))
    return functools.reduce(jnp.add, parts)


class scale_by_adam(Rule):
    """Rescales the gradient by running estimates of its first and second moments, as Adam does.

    This is ``adam`` without the learning rate, for use in a chain of your own. At step ``t``,
    counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * grad**2
        update = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense. It cannot catch up after momentum or weight decay.

    Paper: Kingma and Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does. As in optax, and unlike
            Dozat's paper, this adds no momentum schedule.
        eps_hat: Whether to add ``eps`` before the bias correction, as TensorFlow, Keras and BigDL
            do. The denominator is then ``(sqrt(nu + eps_root) + eps) / sqrt(1 - b2**t)``.
        debias_ahead: With ``nesterov``, whether the bias correction of ``mu`` uses ``t + 1``, as
            optax does. Otherwise it uses ``t``, as TensorFlow does.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse if
            ``b1 <= b2**2``. See ``flush``.

    Examples:
        Gradients of very different sizes give updates of the same size. A gradient that changes
        sign gives a small update.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_adam()
        >>> updates, state = tx.update(jnp.array([100.0, 0.01]), tx.init(jnp.zeros(2)))
        >>> print(jnp.array_str(updates, precision=2))
        [1. 1.]
        >>> updates, state = tx.update(jnp.array([100.0, -0.01]), state)
        >>> print(jnp.array_str(updates, precision=2))
        [ 1.   -0.05]
    """

    b1: ScalarOrSchedule = scheduled_decay(default=0.9)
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

    def slots(self) -> Slots:
        return {"mu": momentum_slot(self.b1, self.mu_dtype), "nu": Slot(real=True)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mu = self.blend("b1", slots["mu"], grad)
        nu = self.blend("b2", slots["nu"], self._square(grad))
        mean = corrected_mean(self, mu, grad, step.count, self.nesterov, self.debias_ahead)
        bias = self.one_minus("b2", step.count)
        return divide_by_rms(mean, nu, bias, self.eps, self.eps_root, self.eps_hat), {
            "mu": mu,
            "nu": nu,
        }

    def idle_start(self) -> Mapping[str, float]:
        return IDLE_START

    def idle_step(self, factors: Arrays, step: Step) -> tuple[Arrays, Arrays]:
        factors = decayed_factors(self, factors, self.b2)
        weight = mu_weight(self, step.count, self.nesterov, self.debias_ahead)
        return idle_terms(factors, weight, self.one_minus("b2", step.count), self.eps_hat), factors

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        total = idle_total(slots["mu"], slots["nu"], sums, self.eps, self.eps_root)
        return total, {name: factors[name] * slot for name, slot in slots.items()}

    def _catches_up_closely(self) -> bool | Array:
        return shrinks_fast(self, self.b2**0.5)

    def _square(self, grad: Array) -> Array:
        return square(grad)


class scale_by_rowwise_adam(scale_by_adam):
    """Rescales the gradient as Adam does, but with one second moment for each row.

    This nearly halves Adam's state for an embedding table. Each element of a vector counts as a
    row. At step ``t``, counted from 1:

        mu = b1 * mu + (1 - b1) * grad
        nu = b2 * nu + (1 - b2) * mean(grad**2 over the row)
        update = (mu / (1 - b1**t)) / (sqrt(nu / (1 - b2**t) + eps_root) + eps)

    Sparse gradients: the step is sparse under ``TrainState`` or with ``catch_up``, if
    ``b1 <= b2**2``. Otherwise it is dense. It cannot catch up after momentum or weight decay.

    Paper: none for this variant, which FBGEMM calls partial row-wise Adam. Adam is from Kingma and
    Ba, 2015, https://arxiv.org/abs/1412.6980

    Args:
        b1: The decay rate of the first moment ``mu``, in [0, 1), as a number or a schedule.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        eps_root: Added inside the square root. Use it when differentiating through the optimizer.
        mu_dtype: The dtype in which to store ``mu`` alone. It overrides ``state_dtype``.
        state_dtype: How to store the moments: a float dtype such as ``"bfloat16"``, or ``"int8"``.
            By default float32, or float64 for float64 parameters.
        global_step: Whether the bias correction counts all the optimizer's steps, as Keras does,
            including those in which a parameter's gradient was ``None``.
        nesterov: Whether to use Nesterov momentum, as ``nadam`` does. As in optax, and unlike
            Dozat's paper, this adds no momentum schedule.
        eps_hat: Whether to add ``eps`` before the bias correction, as TensorFlow, Keras and BigDL
            do. The denominator is then ``(sqrt(nu + eps_root) + eps) / sqrt(1 - b2**t)``.
        debias_ahead: With ``nesterov``, whether the bias correction of ``mu`` uses ``t + 1``, as
            optax does. Otherwise it uses ``t``, as TensorFlow does.
        catch_up: Whether skipped rows make up their steps later, which keeps the step sparse if
            ``b1 <= b2**2``. See ``flush``.

    Examples:
        Update one row of a table. The row keeps the gradient's direction, and ``nu`` has one number
        for each row.

        >>> import jax.numpy as jnp, gradtx
        >>> tx, table = gradtx.scale_by_rowwise_adam(), jnp.zeros((3, 2))
        >>> grads = gradtx.SparseRows([1], [[1.0, 7.0]], num_rows=3)
        >>> updates, state = tx.update(grads, tx.init(table))
        >>> print(jnp.array_str(updates[1], precision=2))
        [0.2 1.4]
        >>> print(state["scale_by_rowwise_adam"]["nu"].shape)
        (3,)
    """

    def slots(self) -> Slots:
        return {**super().slots(), "nu": Slot(real=True, per_row=True)}

    def _square(self, grad: Array) -> Array:
        return row_mean(square(grad))
