"""What schedules have in common."""

import dataclasses
from collections.abc import Iterator
from typing import Any

import jax.numpy as jnp
from jax import Array

from gradtx.core.spec.value import Value


class Curve(Value):
    """A schedule that is a value. It maps the steps taken so far, from 0, to a number."""

    def __call__(self, count: Any) -> Array:
        count = jnp.asarray(count, float)
        # Adding zeros gives every schedule the count's shape and a dtype that is not weak.
        return jnp.zeros(count.shape, count.dtype) + jnp.asarray(self.at(count), count.dtype)

    def at(self, count: Array) -> Any:
        raise NotImplementedError

    def levels(self) -> Iterator[Any]:
        named = (getattr(self, f.name) for f in dataclasses.fields(self) if "level" in f.metadata)
        return (value for value in named if value is not None)


class Composite(Curve):
    """A schedule that is made of others."""

    def __post_init__(self) -> None:
        super().__post_init__()
        self.parts()

    def parts(self) -> Curve:
        raise NotImplementedError

    def at(self, count: Array) -> Any:
        return self.parts()(count)

    def levels(self) -> Iterator[Any]:
        return self.parts().levels()
