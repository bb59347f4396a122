"""Schedules: values that map the number of steps taken so far to a hyperparameter."""

from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.fields import Scalar, non_negative
from gradtx.core.value import Value


class inverse_time_schedule(Value):
    """``init_value / (1 + step * decay_rate)``, with ``step`` counted from 0.

    >>> print(inverse_time_schedule(1.0, 0.5)(2))
    0.5
    """

    init_value: Scalar = non_negative()
    decay_rate: Scalar = non_negative()

    def __call__(self, count: Any) -> Array:
        return jnp.divide(self.init_value, 1 + jnp.asarray(count, float) * self.decay_rate)
