"""Rules that follow the gradient's sign. That of a complex number is its direction."""

import math
from dataclasses import KW_ONLY

import jax.numpy as jnp
from jax import Array

from gradtx.aliases import DType, Scalar
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import (
    decay_rate,
    hyperparameter,
    momentum_rate,
    non_negative,
    one_of,
    slot_dtype,
    starting_value,
)
from gradtx.core.spec.idle import Idle
from gradtx.core.spec.slots import Arrays, Slot, Slots
from gradtx.core.spec.step import Step


class scale_by_sign(Rule):
    """``update = sign(grad)`` (Bernstein et al., 2018).

    >>> tx = scale_by_sign()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.sign(grad), {}


class scale_by_lion(Rule):
    """Lion's direction (Chen et al., 2023): ``update = sign(b1 * mu + (1 - b1) * grad)``.

    Args:
        b1: In [0, 1].
        b2: The decay of ``mu``, the running mean of the earlier gradients.
        mu_dtype: How ``mu`` is stored. By default float32 or wider.
        mode: ``"hard"`` is the sign, ``"smooth"`` is ``tanh(smooth_beta * x)``, and ``"refined"``
            clips to a size of 1.
        smooth_beta: How steep the smooth sign is.
        catch_up: Whether rows make up for the steps that did not touch them.

    >>> tx = scale_by_lion()
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    1.000
    """

    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.99)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    mode: str = one_of("hard", "smooth", "refined", default="hard")
    smooth_beta: Scalar = non_negative(default=1.0)
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.catch_up and self.mode != "hard":
            raise ValueError(
                f"Lion cannot catch up with mode={self.mode!r}, whose steps have no closed form. "
                "Use mode='hard', or put densify() first and do without catch_up."
            )

    def slots(self) -> Slots:
        return {"mu": Slot(dtype=self.mu_dtype)}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        mean = self.blend("b1", slots["mu"], grad)
        update = jnp.sign(mean)
        if self.mode == "smooth":
            update *= jnp.tanh(self.smooth_beta * jnp.abs(mean))
        elif self.mode == "refined":
            update *= jnp.minimum(jnp.abs(mean), 1)
        return update, {"mu": self.blend("b2", slots["mu"], grad)}

    def idle_end(self, slots: Arrays, factors: Arrays, sums: Arrays) -> tuple[Array, Arrays]:
        return sums["update"] * jnp.sign(slots["mu"]), {"mu": factors["mu"] * slots["mu"]}


class scale_by_rprop(Rule):
    """Rprop's steps (Riedmiller and Braun, 1993), for full batches.

    Each weight's step size grows while its gradient keeps its sign. When the sign flips, the size
    shrinks and the weight rests. As in optax, and unlike the paper, each update is the step that
    was chosen one call earlier, so the first is zero.

    Args:
        learning_rate: What the step sizes start from. A number, not a schedule.
        eta_minus: The factor after a flip.
        eta_plus: The factor otherwise.
        min_step_size: The least step size.
        max_step_size: The greatest.
        lags: If false, each update is the step chosen in this call, as in the paper and PyTorch.

    >>> tx = scale_by_rprop(0.1)
    >>> _, state = tx.update(2.0, tx.init(1.0))
    >>> print(f"{tx.update(2.0, state)[0]:.3f}")
    0.100
    """

    learning_rate: Scalar = starting_value()
    eta_minus: Scalar = momentum_rate(default=0.5)
    eta_plus: Scalar = hyperparameter(1.2, at_least=1)
    min_step_size: Scalar = non_negative(default=1e-6)
    max_step_size: Scalar = hyperparameter(50.0, at_least=0, at_most=math.inf)
    _: KW_ONLY
    lags: bool = True

    def slots(self) -> Slots:
        return {"step_sizes": Slot(self.learning_rate, real=True), "prev_updates": Slot()}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        size, last = slots["step_sizes"], slots["prev_updates"]
        agreement = (jnp.sign(grad) * jnp.sign(last).conj()).real
        changed = size * jnp.where(agreement > 0, self.eta_plus, self.eta_minus)
        changed = jnp.clip(changed, self.min_step_size, self.max_step_size)
        size = jnp.where(agreement == 0, size, changed)
        chosen, update = (jnp.where(agreement < 0, 0, x) for x in (size * jnp.sign(grad), last))
        return update if self.lags else chosen, {"step_sizes": size, "prev_updates": chosen}
