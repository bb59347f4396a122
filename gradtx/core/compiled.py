"""Keeping what is compiled for an optimizer for as long as it, or an equal one, is in use.

A global cache would keep every optimizer of a sweep, with its programs and whatever its schedules
close over. Weak keys would too, since a compiled function refers to its optimizer. So each
optimizer holds its cache, and only the table in which equal optimizers find it is weak.
"""

import functools
import itertools
import weakref
from collections.abc import Callable
from typing import Any, TypeVar

from gradtx.rule.value import are_equal

T = TypeVar("T")

_MOST_RESULTS = 32
# A sweep may keep its optimizers, and JAX keeps that of a TrainState which a jit has returned.
_MOST_OPTIMIZERS = 32
_uses = itertools.count()


class Compiled:
    """The cache that equal optimizers share."""

    def __init__(self, tx: object) -> None:
        self._tx, self._last_use = tx, 0
        self._functions: dict[Callable[..., Any], Callable[..., Any]] = {}
        try:
            self._hash = hash(tx)
        except TypeError:  # A user's schedule may have no hash.
            self._hash = hash(type(tx))

    def __hash__(self) -> int:
        return self._hash

    def __eq__(self, other: object) -> bool:
        return isinstance(other, Compiled) and are_equal(self._tx, other._tx)

    def cached(self, function: Callable[..., T]) -> Callable[..., T]:
        """Returns ``function``, with its latest results kept here."""
        self._last_use = next(_uses)
        if (found := self._functions.get(function)) is None:
            found = functools.lru_cache(_MOST_RESULTS, typed=True)(function)
            self._functions[function] = found
            alive = (ref() for ref in _in_use.keyrefs())
            filled = sorted((x for x in alive if x and x._functions), key=lambda x: x._last_use)
            for cache in filled[:-_MOST_OPTIMIZERS]:
                cache._functions.clear()
        return found


_in_use: weakref.WeakKeyDictionary[Compiled, weakref.ref[Compiled]] = weakref.WeakKeyDictionary()


def shared_by_equals(tx: object) -> Compiled:
    own = Compiled(tx)
    return _in_use.setdefault(own, weakref.ref(own))() or own
