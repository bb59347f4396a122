"""Trying a failed build again, ever more rarely, so that a lasting failure costs little."""

import contextlib
from collections.abc import Hashable, Iterator
from typing import NamedTuple

from gradtx.backends.native.availability import Unavailable

_BACKOFF = 8


class BuildFailed(Unavailable):
    """A kernel could not be built or loaded, for a reason that may pass, such as a full disk."""


class _Failure(NamedTuple):
    reason: str
    times: int
    retry_at_step: int


class Retries:
    """The failed builds. Each is tried again after 1 step, then after 1, 8, 64 and so on."""

    def __init__(self) -> None:
        self._step = 0
        self._failures: dict[Hashable, _Failure] = {}

    def begin_step(self) -> None:
        self._step += 1

    def forget(self) -> None:
        self._failures.clear()

    @contextlib.contextmanager
    def attempt(self, key: Hashable) -> Iterator[None]:
        """Runs the block, or repeats its last ``BuildFailed`` if it is too soon to try again."""
        last = self._failures.get(key, _Failure("", 0, 0))
        if self._step < last.retry_at_step:
            raise BuildFailed(last.reason)
        try:
            yield
        except BuildFailed as error:
            wait = _BACKOFF ** max(last.times - 1, 0)
            self._failures[key] = _Failure(str(error), last.times + 1, self._step + wait)
            raise
        self._failures.pop(key, None)
