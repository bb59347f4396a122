"""Telling which rules compute the same thing, whatever their hyperparameters are."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.spec.value import hyperparameters_of


def pattern_of(rule: Any) -> Any:
    """The rule without what its step gets as arrays or never reads, to compare and to hash."""
    live = hyperparameters_of(rule).items()
    blank = {k: 0.0 for k, x in live if x is not None}
    selectors = (x.name for x in dataclasses.fields(rule) if x.metadata.get("selects"))
    return bound(rule, {}, **blank, **dict.fromkeys(selectors))


def once_for_each_type(fn: Callable[..., Any], rules: tuple[Any, ...]) -> Callable[..., Any]:
    """``fn``, whose first argument holds these rules, traced once for each type if that is safe."""
    return _jitted(fn) if is_plain_data(rules) and not jax.config.jax_debug_nans else fn


@functools.cache
def _jitted(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(fn, static_argnums=0, inline=True)


def is_plain_data(value: Any) -> bool:
    """Whether it is made of gradtx's own classes and of constants.

    Anything else, such as a user's rule or a function, may read values that change between calls.
    """
    if isinstance(value, tuple):
        return all(map(is_plain_data, value))
    if isinstance(value, Mapping):
        return all(map(is_plain_data, value.values()))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("gradtx."):
        return all(is_plain_data(getattr(value, x.name)) for x in dataclasses.fields(value))
    return value is None or isinstance(value, int | float | str | np.dtype)
