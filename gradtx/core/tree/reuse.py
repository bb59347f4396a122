"""Telling which rules compute the same thing, whatever their hyperparameters are."""

import dataclasses
from collections.abc import Mapping
from typing import Any

import numpy as np

from gradtx.core.leaf.hyperparameters import bound
from gradtx.core.spec.value import hyperparameters_of


def pattern_of(rule: Any, *, keep_schedules: bool) -> Any:
    """The rule without what its step gets as arrays or never reads, to compare and to hash."""
    live = hyperparameters_of(rule).items()
    blank = {k: 0.0 for k, x in live if x is not None and not (keep_schedules and callable(x))}
    selectors = (x.name for x in dataclasses.fields(rule) if x.metadata.get("selects"))
    return bound(rule, {}, **blank, **dict.fromkeys(selectors))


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
