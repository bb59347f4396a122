"""The base classes of schedules."""

import dataclasses
from collections.abc import Iterator, Sequence

import jax.numpy as jnp
import numpy as np
from jax import Array
from typing_extensions import TypeAliasType

from gradtx.base.aliases import ArrayLike, Scalar
from gradtx.rule.value import Value

Steps = TypeAliasType("Steps", float | np.integer | np.floating | Array)
"""A number of steps. It may be traced, and need not be whole, as in ``0.1 * total_steps``."""

Counts = TypeAliasType("Counts", ArrayLike | Sequence[float])
"""The step, or the steps, at which to evaluate a schedule."""


class Curve(Value):
    """A schedule that is compared, hashed and printed by its fields. Subclasses define ``at``."""

    def __call__(self, count: Counts) -> Array:
        """Returns the value after ``count`` steps, as a float array with the shape of ``count``."""
        count = jnp.asarray(count, float)
        # Adding zeros broadcasts a constant to the count's shape, and removes any weak type.
        return jnp.zeros(count.shape, count.dtype) + jnp.asarray(self.at(count), count.dtype)

    def at(self, count: Array) -> Scalar:
        """Evaluates the formula at a float step count. Users call the schedule itself instead."""
        raise NotImplementedError

    def levels(self) -> Iterator[Scalar]:
        """Yields the values that the schedule is known to reach, such as its start and its end.

        An optimizer checks them against the valid range of the scheduled hyperparameter.
        """
        named = (getattr(self, f.name) for f in dataclasses.fields(self) if "level" in f.metadata)
        return (value for value in named if value is not None)


class Composite(Curve):
    """A schedule that is built from simpler schedules. Subclasses define ``parts``."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parts()  # Reports invalid arguments now, and not at the first call.

    def parts(self) -> Curve:
        """Returns an equivalent schedule that is made of simpler ones."""
        raise NotImplementedError

    def at(self, count: Array) -> Scalar:
        return self.parts()(count)

    def levels(self) -> Iterator[Scalar]:
        return self.parts().levels()
