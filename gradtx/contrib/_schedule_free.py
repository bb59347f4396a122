"""Schedule-free training, which averages the iterates instead of decaying the learning rate."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx.base import dtypes
from gradtx.base.aliases import (
    DType,
    OptState,
    Params,
    Scalar,
    ScalarOrSchedule,
    TransformationLike,
)
from gradtx.base.paths import Leaves
from gradtx.core.foreign import as_member
from gradtx.core.rule import Rule
from gradtx.core.transformation import Transform, stages_of
from gradtx.engine import nested
from gradtx.engine.stage import Stage
from gradtx.optimizers.recipe import stage, stage_if
from gradtx.rule.arithmetic import divide
from gradtx.rule.fields import (
    as_state_dtype,
    checked,
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    whole_number,
)
from gradtx.rule.slots import COUNT, Arrays, Slot, Slots, incremented
from gradtx.rule.step import Step
from gradtx.storage.codec import Codec
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.rms import scale_by_rms

_Z = Slot(jnp.asarray)


class _Averaging(Rule):
    """Turns another optimizer's update into a schedule-free step.

    The iterate ``z`` takes the optimizer's update, ``x`` is a weighted mean of the iterates so far,
    and the parameter is ``b1 * x + (1 - b1) * z``. ``x`` can be recovered from the parameter and
    ``z``, so it is not stored.
    """

    learning_rate: ScalarOrSchedule = rate()
    warmup_steps: int | None = whole_number(at_least=0)
    weight_lr_power: Scalar = non_negative()
    b1: Scalar = hyperparameter(0.9, above=0, at_most=1)

    @property
    def stage_name(self) -> str:
        return "schedule_free"

    def slots(self) -> Slots:
        return {"z": _Z}

    def shared(self) -> dict[str, Any]:
        return {"b1": self.b1, "max_lr": np.float32(0), "weight_sum": np.float32(0)}

    def next_shared(self, state: OptState) -> Arrays:
        # As in optax, a step's weight in the average comes from the next step's learning rate.
        dtype, count = state["max_lr"].dtype, incremented(jnp.asarray(state[COUNT]))
        ahead = self.in_force(state, dtype, count)
        max_lr = jnp.maximum(state["max_lr"], ahead._learning_rate_at(count.astype(dtype)))
        weight_sum = state["weight_sum"] + max_lr**ahead.weight_lr_power
        return {"b1": jnp.asarray(ahead.b1), "max_lr": max_lr, "weight_sum": weight_sum}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        weight = divide(step.shared["max_lr"] ** self.weight_lr_power, step.shared["weight_sum"])
        z_update = self._z_update(grad, step)
        z = jnp.where(step.count == 1, step.param, slots["z"])  # Weights may be loaded after init.
        update = weight * (z - step.param) + (1 - self.b1 * (1 - weight)) * z_update
        return update, {"z": z + z_update}

    def _z_update(self, grad: Array, step: Step) -> Array:
        return grad

    def _learning_rate_at(self, steps: Array) -> Scalar:
        warm = jnp.minimum(steps / self.warmup_steps, 1) if self.warmup_steps else 1.0
        learning_rate: Any = self.learning_rate
        return warm * learning_rate


class _DescentAndAveraging(_Averaging):
    """Like ``_Averaging``, but takes a direction and applies the learning rate itself."""

    def _z_update(self, grad: Array, step: Step) -> Array:
        return -self._learning_rate_at(step.count - 1) * grad


class schedule_free(Transform):
    """Makes any optimizer schedule-free, by averaging its iterates instead of decaying its steps.

    Use it when the length of the run is not known in advance. ``base_optimizer`` moves an iterate
    ``z``, ``x`` is a running average of ``z``, and the gradient is taken between the two:

        z += base_update
        weight = max(the learning rates of steps 2 to t + 1)**weight_lr_power     # at step t
        x += (z - x) * weight / (the sum of the weights so far)
        param = b1 * x + (1 - b1) * z

    Train with ``param``, but evaluate and deploy the average ``x``, which
    ``schedule_free_eval_params`` returns. ``update`` needs ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``. There, an untouched row's
    average stays as it is too.

    Paper: Defazio et al., 2024, https://arxiv.org/abs/2405.15682

    Args:
        base_optimizer: A complete optimizer, with its learning rate and without momentum.
        learning_rate: The number or schedule that ``base_optimizer`` has. Here it only weights the
            average.
        b1: Where between the iterate (near 0) and the average (at 1) to take the gradient, in (0,
            1]. It plays the part of momentum.
        weight_lr_power: The power of the learning rate in each iterate's weight. At 0, all iterates
            count equally.
        state_dtype: How to store the iterate ``z``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic at a constant learning rate, and read the average.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.contrib.schedule_free(gradtx.rmsprop(0.1), 0.1), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(300):
        ...     w, state, value = step(w, state)
        >>> average = gradtx.contrib.schedule_free_eval_params(state, w)
        >>> print(jnp.array_str(average, precision=1))
        [ 1. -2.]
    """

    base_optimizer: TransformationLike = checked(as_member)
    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = hyperparameter(0.9, above=0, at_most=1)
    weight_lr_power: Scalar = non_negative(default=2.0)
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    def _stages(self) -> Sequence[Stage]:
        base = as_member(self.base_optimizer, "schedule_free: base_optimizer")
        return [*stages_of(base), stage(self, _Averaging, {"warmup_steps": 0})]


class schedule_free_sgd(Transform):
    """Schedule-free SGD, which averages its iterates and needs no learning rate decay.

    Use it in place of SGD with momentum when the length of the run is not known in advance. SGD
    moves an iterate ``z``, ``x`` is a running average of ``z``, and the gradient is taken between
    the two:

        z -= learning_rate * (grad + weight_decay * param)
        weight = max(the learning rates of steps 2 to t + 1)**weight_lr_power     # at step t
        x += (z - x) * weight / (the sum of the weights so far)
        param = b1 * x + (1 - b1) * z

    Train with ``param``, but evaluate and deploy the average ``x``, which
    ``schedule_free_eval_params`` returns. ``update`` needs ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``. There, an untouched row's
    average stays as it is too.

    Paper: Defazio et al., 2024, https://arxiv.org/abs/2405.15682

    Args:
        learning_rate: The step size, as a number or a schedule.
        warmup_steps: If given, the learning rate rises linearly from 0 over this many steps, so the
            first step moves nothing.
        b1: Where between the iterate (near 0) and the average (at 1) to take the gradient, in (0,
            1]. It plays the part of momentum.
        weight_decay: The strength of the decay, as a number or a schedule. By default there is no
            decay.
        weight_lr_power: The power of the learning rate in each iterate's weight. At 0, all iterates
            count equally.
        state_dtype: How to store the iterate ``z``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters.

    Examples:
        Minimize a quadratic at a constant learning rate, and read the average.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.contrib.schedule_free_sgd(0.2), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(200):
        ...     w, state, value = step(w, state)
        >>> average = gradtx.contrib.schedule_free_eval_params(state, w)
        >>> print(jnp.array_str(average, precision=1))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate(default=1.0)
    warmup_steps: int | None = whole_number(at_least=0, default=None)
    b1: Scalar = hyperparameter(0.9, above=0, at_most=1)
    weight_decay: ScalarOrSchedule | None = rate(default=None)
    weight_lr_power: Scalar = non_negative(default=2.0)
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    def _stages(self) -> Sequence[Stage]:
        return [
            *stage_if(self, "weight_decay", add_decayed_weights),
            stage(self, _DescentAndAveraging, {"warmup_steps": self.warmup_steps or 0}),
        ]


class schedule_free_adamw(Transform):
    """Schedule-free AdamW, which averages its iterates and needs no learning rate decay.

    Use it in place of AdamW when the length of the run is not known in advance. The state is the
    same size as AdamW's. Adam without momentum moves an iterate ``z``, ``x`` is a running average
    of ``z``, and the gradient is taken between the two. At step ``t``, counted from 1:

        nu = b2 * nu + (1 - b2) * grad**2
        z -= learning_rate * (grad / (sqrt(nu / (1 - b2**t)) + eps) + weight_decay * param)
        weight = max(the learning rates of steps 2 to t + 1)**weight_lr_power     # at step t
        x += (z - x) * weight / (the sum of the weights so far)
        param = b1 * x + (1 - b1) * z

    Train with ``param``, but evaluate and deploy the average ``x``, which
    ``schedule_free_eval_params`` returns. ``update`` needs ``params``.

    Sparse gradients: the step is dense, unless it is inside ``lazy``. There, an untouched row's
    average stays as it is too.

    Paper: Defazio et al., 2024, https://arxiv.org/abs/2405.15682

    Args:
        learning_rate: The step size, as a number or a schedule.
        warmup_steps: If given, the learning rate rises linearly from 0 over this many steps, so the
            first step moves nothing.
        b1: Where between the iterate (near 0) and the average (at 1) to take the gradient, in (0,
            1]. It plays the part of momentum.
        b2: The decay rate of the second moment ``nu``, in [0, 1).
        eps: Added to the denominator, outside the square root, to avoid dividing by zero.
        weight_decay: The strength of the decay, as a number or a schedule.
        weight_lr_power: The power of the learning rate in each iterate's weight. At 0, all iterates
            count equally.
        state_dtype: How to store ``z`` and ``nu``: a float dtype such as ``"bfloat16"``, or
            ``"int8"``. By default float32, or float64 for float64 parameters. In optax it applies
            only to ``z``.

    Examples:
        Minimize a quadratic with no decay of the learning rate, and read the average.

        >>> import jax.numpy as jnp, gradtx
        >>> def loss(w):
        ...     return jnp.sum((w - jnp.array([1.0, -2.0])) ** 2)
        >>> tx, w = gradtx.contrib.schedule_free_adamw(0.2, warmup_steps=10), jnp.zeros(2)
        >>> step, state = gradtx.train_step(loss, tx), tx.init(w)
        >>> for _ in range(300):
        ...     w, state, value = step(w, state)
        >>> average = gradtx.contrib.schedule_free_eval_params(state, w)
        >>> print(jnp.array_str(average, precision=1))
        [ 1. -2.]
    """

    learning_rate: ScalarOrSchedule = rate(default=0.0025)
    warmup_steps: int | None = whole_number(at_least=0, default=None)
    b1: Scalar = hyperparameter(0.9, above=0, at_most=1)
    b2: Scalar = decay_rate(default=0.999)
    eps: Scalar = non_negative(default=1e-8)
    weight_decay: ScalarOrSchedule = rate(default=0.0)
    weight_lr_power: Scalar = non_negative(default=2.0)
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    def _stages(self) -> Sequence[Stage]:
        return [
            stage(self, scale_by_rms, {"eps_in_sqrt": False, "bias_correction": True}, decay="b2"),
            stage(self, add_decayed_weights),
            stage(self, _DescentAndAveraging, {"warmup_steps": self.warmup_steps or 0}),
        ]


def schedule_free_eval_params(state: OptState, params: Params) -> Params:
    """Returns the averaged weights of a schedule-free optimizer, for evaluation and deployment.

    The parameters in training lie between the average ``x`` and the latest iterate ``z``, which is
    in the state. This function recovers the average:

        x = (param - (1 - b1) * z) / b1

    Args:
        state: The state of a schedule-free optimizer, or of any chain or wrapper that holds one.
        params: The parameters in training.

    Returns:
        A pytree like ``params``, in the same dtypes. Parameters that no schedule-free optimizer
        trains are returned as they are.

    Raises:
        ValueError: If ``state`` holds no schedule-free optimizer.

    Examples:
        The iterates are 1 and 2, so their average is 1.5. Training goes on from 1.55.

        >>> import gradtx
        >>> tx, w = gradtx.contrib.schedule_free_sgd(1.0), 0.0
        >>> state = tx.init(w)
        >>> for _ in range(2):
        ...     update, state = tx.update(-1.0, state, w)
        ...     w = gradtx.apply_updates(w, update)
        >>> print(f"{w:.2f} {gradtx.contrib.schedule_free_eval_params(state, w):.2f}")
        1.55 1.50
    """
    found = list(nested.holding(state, {"z", "b1", "weight_sum"}))
    if not found:
        raise ValueError(
            "schedule_free_eval_params(state, params) needs the state of schedule_free_adamw or "
            "another schedule-free optimizer, or of a chain that holds one."
        )
    leaves = Leaves(params)
    result = dict(leaves)
    for own in found:
        for path, z in Leaves(nested.get(own, ("z",))).items():
            if z is not None:
                stored = dtypes.dtype_of(leaves[path])
                dtype = dtypes.wide(stored)
                z = Codec("z", _Z).read({"z": z})
                y, z, b1 = (
                    jnp.asarray(x, dtype) for x in (leaves[path], z, nested.get(own, ("b1",)))
                )
                result[path] = (y + (1 - b1) / b1 * (y - z)).astype(stored)
    return leaves.rebuild(result)
