"""Reusing one trace for rules that differ only in the values of their hyperparameters."""

import dataclasses
import functools
from collections.abc import Callable, Mapping
from typing import Any

import jax
import numpy as np

from gradtx.rule.hyperparameters import with_current_values
from gradtx.rule.value import Value, hyperparameters_of


def as_cache_key(rule: Value) -> Any:
    """Returns a copy of the rule to use as a cache key.

    Its hyperparameters are zeroed, since the step gets them as arrays. So are the starting values
    of gradtx's own rules, and its selectors are removed, since the step never reads those.
    """
    live = hyperparameters_of(rule).items()
    blank = {k: 0.0 for k, x in live if x is not None}
    if type(rule).__module__.startswith("gradtx."):
        blank |= {x.name: 0.0 for x in dataclasses.fields(rule) if x.metadata.get("starts")}
    selectors = (x.name for x in dataclasses.fields(rule) if x.metadata.get("selects"))
    return with_current_values(rule, {}, **blank, **dict.fromkeys(selectors))


def jit_if_safe(fn: Callable[..., Any], rules: tuple[object, ...]) -> Callable[..., Any]:
    """Returns ``fn`` under ``jit`` if caching its trace is safe for these rules, and else ``fn``.

    The first argument of ``fn`` is static, and holds the rules.
    """
    return _jitted(fn) if is_safe_to_cache(rules) and not jax.config.jax_debug_nans else fn


@functools.cache
def _jitted(fn: Callable[..., Any]) -> Callable[..., Any]:
    return jax.jit(fn, static_argnums=0, inline=True)


def is_safe_to_cache(value: object) -> bool:
    """Returns whether the value is made only of constants and of gradtx's own classes.

    Anything else, such as a user's rule or a function, may read values that change between calls.
    """
    if isinstance(value, tuple):
        return all(map(is_safe_to_cache, value))
    if isinstance(value, Mapping):
        return all(map(is_safe_to_cache, value.values()))
    if dataclasses.is_dataclass(value) and type(value).__module__.startswith("gradtx."):
        return all(is_safe_to_cache(getattr(value, x.name)) for x in dataclasses.fields(value))
    return value is None or isinstance(value, int | float | str | np.dtype)
