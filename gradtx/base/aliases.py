"""Names for the types that public signatures share.

A ``TypeAliasType`` prints as its name, which keeps signatures short in ``help()``.
"""

from collections.abc import Callable
from typing import Any, Protocol, TypeAlias

import jax
import numpy as np
from typing_extensions import TypeAliasType

PyTree = TypeAliasType("PyTree", Any)
"""Any nesting of containers that JAX can flatten. Python's type system cannot describe it."""

Params = TypeAliasType("Params", Any)
"""A pytree of a model's parameters."""

Updates = TypeAliasType("Updates", Any)
"""A pytree of gradients or updates. Each leaf is an array, ``SparseRows`` or ``None``."""

OptState = TypeAliasType("OptState", Any)
"""An optimizer's state, as returned by ``init``."""

Selector = TypeAliasType("Selector", Any)
"""A glob, a pytree of booleans, a function that returns one, or a list of globs and functions."""

ArrayLike = TypeAliasType("ArrayLike", jax.typing.ArrayLike)
"""A JAX array, a NumPy array or a number."""

DType = TypeAliasType("DType", jax.typing.DTypeLike)
"""A dtype or its name, such as ``jnp.bfloat16`` or ``"bfloat16"``."""

Scalar = TypeAliasType("Scalar", float | np.floating | jax.Array)
"""A number, which may be traced."""

Schedule: TypeAlias = Callable[[Any], Any]
"""A function from the number of steps taken so far to a number."""

ScalarOrSchedule = TypeAliasType("ScalarOrSchedule", Scalar | np.ndarray | Schedule)
"""A number, or a function from the number of steps taken so far to a number."""


class _HasInitAndUpdate(Protocol):
    @property
    def init(self) -> Callable[[Any], Any]: ...

    @property
    def update(self) -> Callable[..., Any]: ...


TransformationLike = TypeAliasType("TransformationLike", _HasInitAndUpdate)
"""Any object with ``init`` and ``update`` functions: gradtx's, optax's or your own."""
