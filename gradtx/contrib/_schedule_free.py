"""Schedule-free training, which averages its iterates in place of decaying the rate."""

from collections.abc import Sequence
from typing import Any

import jax.numpy as jnp
import numpy as np
from jax import Array

from gradtx import dtypes
from gradtx.aliases import DType, PyTree, Scalar, ScalarOrSchedule
from gradtx.core.foreign import as_transform
from gradtx.core.leaf.arithmetic import divide
from gradtx.core.leaf.codec import Codec
from gradtx.core.rule import Rule
from gradtx.core.spec.fields import (
    as_state_dtype,
    checked,
    decay_rate,
    hyperparameter,
    non_negative,
    rate,
    whole_number,
)
from gradtx.core.spec.slots import COUNT, Arrays, Slot, Slots, incremented
from gradtx.core.spec.step import Step
from gradtx.core.transformation import Transform, stages_of
from gradtx.core.tree import nested
from gradtx.core.tree.stage import Stage
from gradtx.optimizers.recipe import stage, stage_if
from gradtx.paths import Leaves
from gradtx.transforms.decay import add_decayed_weights
from gradtx.transforms.rms import scale_by_rms

_Z = Slot(jnp.asarray)


class _Averaging(Rule):
    """Turns another optimizer's update into a schedule-free step.

    ``z`` takes that update, ``x`` is a weighted mean of the ``z`` so far, and the parameter is
    ``b1 * x + (1 - b1) * z``. So ``x`` needs no slot.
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

    def next_shared(self, state: Any) -> Arrays:
        # As in optax, a step's weight comes from the next step's rate.
        dtype, count = state["max_lr"].dtype, incremented(jnp.asarray(state[COUNT]))
        ahead = self.in_force(state, dtype, count)
        max_lr = jnp.maximum(state["max_lr"], ahead._rate(count.astype(dtype)))
        weight_sum = state["weight_sum"] + max_lr**ahead.weight_lr_power
        return {"b1": jnp.asarray(ahead.b1), "max_lr": max_lr, "weight_sum": weight_sum}

    def apply(self, grad: Array, slots: Arrays, step: Step) -> tuple[Array, Arrays]:
        share = divide(step.shared["max_lr"] ** self.weight_lr_power, step.shared["weight_sum"])
        move = self._move(grad, step)
        update = share * (slots["z"] - step.param) + (1 - self.b1 * (1 - share)) * move
        return update, {"z": slots["z"] + move}

    def _move(self, grad: Array, step: Step) -> Array:
        return grad

    def _rate(self, steps: Array) -> Any:
        warm = jnp.minimum(steps / self.warmup_steps, 1) if self.warmup_steps else 1.0
        learning_rate: Any = self.learning_rate
        return warm * learning_rate


class _DescentAndAveraging(_Averaging):
    """It gets a direction, and applies the learning rate itself."""

    def _move(self, grad: Array, step: Step) -> Array:
        return -self._rate(step.count - 1) * grad


class schedule_free(Transform):
    """Any optimizer, with averaging in place of a decaying rate (Defazio et al., 2024).

    Evaluate with ``schedule_free_eval_params``. It needs ``params``.

    Args:
        base_optimizer: A whole optimizer, with its learning rate and with no momentum.
        learning_rate: The same number or schedule. Here it only weights the average.
        b1: Where the gradient is taken, from the latest iterate at 0 to the average at 1.
        weight_lr_power: An iterate's weight in the mean is the largest rate so far to this power.
        state_dtype: How the latest iterate is stored.

    >>> import gradtx
    >>> tx = schedule_free(gradtx.rmsprop(0.1), 0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.316
    """

    base_optimizer: Any = checked(as_transform)
    learning_rate: ScalarOrSchedule = rate()
    b1: Scalar = hyperparameter(0.9, above=0, at_most=1)
    weight_lr_power: Scalar = non_negative(default=2.0)
    state_dtype: DType | None = checked(as_state_dtype, default=None)

    def _stages(self) -> Sequence[Stage]:
        return [*stages_of(self.base_optimizer), stage(self, _Averaging, {"warmup_steps": 0})]


class schedule_free_sgd(Transform):
    """Schedule-free SGD. The arguments are those of ``schedule_free_adamw``.

    >>> tx = schedule_free_sgd(0.1)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    -0.200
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
    """Schedule-free AdamW (Defazio et al., 2024). Evaluate with ``schedule_free_eval_params``.

    Args:
        learning_rate: A number or a schedule.
        warmup_steps: If given, the rate rises from 0 in that many steps.
        b1: Where the gradient is taken, from the latest iterate at 0 to the average at 1.
        b2: The decay of the running mean of squares.
        eps: Added to its root.
        weight_decay: As in ``adamw``.
        weight_lr_power: An iterate's weight in the mean is the largest rate so far to this power.
        state_dtype: How the slots are stored. In optax it applies only to the latest iterate.

    >>> tx = schedule_free_adamw(0.1, 2)
    >>> print(f"{tx.update(2.0, tx.init(1.0), 1.0)[0]:.3f}")
    0.000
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


def schedule_free_eval_params(state: Any, params: PyTree) -> PyTree:
    """The averaged weights, from the state of any chain that holds a schedule-free optimizer.

    >>> tx = schedule_free_adamw()
    >>> print(schedule_free_eval_params(tx.init(1.0), 1.0))
    1.0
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
