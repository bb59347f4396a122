"""Stages that follow the gradient's sign. The sign of a complex ``z`` is ``z / abs(z)``."""

import math
from dataclasses import KW_ONLY
from typing import Literal

import jax.numpy as jnp
from jax import Array

from gradtx.base.aliases import DType, Scalar
from gradtx.core.rule import Rule
from gradtx.rule.fields import (
    decay_rate,
    hyperparameter,
    momentum_rate,
    non_negative,
    one_of,
    slot_dtype,
    starting_value,
)
from gradtx.rule.idle import CannotCatchUp, Idle
from gradtx.rule.slots import Arrays, Slot, Slots
from gradtx.rule.step import Step


class scale_by_sign(Rule):
    """Replaces each element of the gradient with its sign, as signSGD does.

    Every weight with a nonzero gradient then moves by the same amount. The sign of a complex number
    is ``grad / abs(grad)``.

    Sparse gradients: the step is sparse. After momentum, weight decay or Adam, it prevents
    catch-up.

    Paper: Bernstein et al., 2018, https://arxiv.org/abs/1802.04434

    Args:
        state_dtype: Has no effect, since this stage stores nothing per parameter.
        global_step: Has no effect on this stage.

    Examples:
        >>> import jax.numpy as jnp, gradtx
        >>> tx, grads = gradtx.scale_by_sign(), jnp.array([300.0, -0.01, 0.0])
        >>> print(tx.update(grads, tx.init(grads))[0])
        [ 1. -1.  0.]
    """

    when_idle = Idle.RESTS

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        return jnp.sign(grad), {}


class scale_by_lion(Rule):
    """Takes the sign of a blend of the momentum and the gradient, as Lion does.

    This is ``lion`` without the weight decay and the learning rate. Its state is half the size of
    Adam's.

        update = sign(b1 * mu + (1 - b1) * grad)
        mu = b2 * mu + (1 - b2) * grad

    Sparse gradients: the step is dense, under ``TrainState`` and with ``catch_up`` too, unless it
    is inside ``lazy``. It cannot catch up after momentum or weight decay.

    Paper: Chen et al., 2023, https://arxiv.org/abs/2302.06675

    Args:
        b1: The weight of ``mu`` in the blend, in [0, 1].
        b2: The decay rate of the momentum ``mu``, in [0, 1).
        mu_dtype: The dtype in which to store ``mu``. It overrides ``state_dtype``.
        state_dtype: How to store ``mu``: a float dtype such as ``"bfloat16"``, or ``"int8"``. By
            default float32, or float64 for float64 parameters.
        global_step: Has no effect on this stage.
        mode: The function of the blend ``x``: ``"hard"`` is ``sign(x)``, ``"smooth"`` is
            ``tanh(smooth_beta * x)``, and ``"refined"`` is ``clip(x, -1, 1)``. Only ``"hard"``
            supports ``catch_up``.
        smooth_beta: The steepness of the ``"smooth"`` mode.
        catch_up: Whether the state can hold rows that lag. The steps are dense all the same, since
            the signs would magnify the small errors of catch-up.

    Examples:
        The momentum outweighs a small opposite gradient, but not a large one.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_lion()
        >>> _, state = tx.update(jnp.array([100.0, 100.0]), tx.init(jnp.zeros(2)))
        >>> print(tx.update(jnp.array([-1.0, -50.0]), state)[0])
        [ 1. -1.]
    """

    b1: Scalar = momentum_rate(default=0.9)
    b2: Scalar = decay_rate(default=0.99)
    mu_dtype: DType | None = slot_dtype(default=None)
    _: KW_ONLY
    mode: Literal["hard", "smooth", "refined"] = one_of("hard", "smooth", "refined", default="hard")
    smooth_beta: Scalar = non_negative(default=1.0)
    catch_up: bool = False

    when_idle = Idle.COASTS

    def __post_init__(self) -> None:
        super().__post_init__()
        if self.catch_up and self.mode != "hard":
            raise CannotCatchUp(
                f"the steps of Lion with mode={self.mode!r} have no closed form",
                "Use mode='hard', or do without catch_up",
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

    def _catch_up_obstacle(self) -> str:
        return "Lion's signs would magnify the small errors of catch-up"


class scale_by_rprop(Rule):
    """Gives each weight a step size that adapts to the sign of its gradient, as Rprop does.

    Use it only with full batches, since noise flips the signs. For each weight:

        if grad has the sign of the previous step:
            size = clip(size * eta_plus, min_step_size, max_step_size)
        if grad has the opposite sign:
            size = clip(size * eta_minus, min_step_size, max_step_size)
        step = 0 if grad has the opposite sign else size * sign(grad)

    As in optax, and unlike the paper, the update is the step that was chosen one call earlier, or 0
    if the sign has flipped since. The first update is therefore 0. ``lags=False`` removes the
    delay.

    Sparse gradients: the step is dense, unless it is inside ``lazy``.

    Paper: Riedmiller and Braun, 1993, https://ieeexplore.ieee.org/document/298623

    Args:
        learning_rate: The initial step size. A number, not a schedule.
        eta_minus: The factor for the step size when the sign flips, in [0, 1].
        eta_plus: The factor for the step size when the sign stays the same. At least 1.
        min_step_size: The smallest step size allowed.
        max_step_size: The largest step size allowed.
        state_dtype: How to store the step sizes and the previous steps: a float dtype such as
            ``"bfloat16"``, or ``"int8"``. By default float32, or float64 for float64 parameters.
        global_step: Has no effect on this stage.
        lags: Whether each update is the previous call's step, as in optax. Otherwise it is this
            call's step, as in the paper and PyTorch.

    Examples:
        The step grows while the sign holds. After a flip, it pauses once and resumes at half size.

        >>> import jax.numpy as jnp, gradtx
        >>> tx = gradtx.scale_by_rprop(1.0, lags=False)
        >>> state, updates = tx.init(jnp.zeros(())), []
        >>> for grad in 5.0, 3.0, -2.0, -2.0:
        ...     update, state = tx.update(grad, state)
        ...     updates.append(f"{update:.1f}")
        >>> print(*updates)
        1.0 1.2 0.0 -0.6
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
