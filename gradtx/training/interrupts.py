"""Keeping Ctrl-C, or a scheduler's signal, from losing the arrays that a step has donated.

Python runs a signal's handler as a compiled call returns, before its result is assigned. By then
the old arrays are deleted, so if the handler raises an exception, the weights would be gone.
"""

import _thread
import contextlib
import signal
import sys
import threading
import weakref
from collections.abc import Callable, Mapping
from types import FrameType
from typing import Any, TypeAlias, TypeVar

import jax

from gradtx.base.aliases import PyTree
from gradtx.base.jax_internals import is_deleted

T = TypeVar("T")
Undo: TypeAlias = Callable[[], object]

_NAMES = "SIGINT", "SIGTERM", "SIGALRM", "SIGUSR1", "SIGUSR2"
_SIGNALS = [getattr(signal, name) for name in _NAMES if hasattr(signal, name)]
_DELAY = 0.05  # Seconds.
_postponed: list[int] = []
"""The signals that have yet to be delivered."""


def without_losing(call: Callable[[], T], donated: PyTree, rescue: Callable[[T], Undo | None]) -> T:
    """Returns ``call()``, and holds back signals from the moment that ``donated`` is deleted.

    Until then, as during a long compilation, Ctrl-C acts at once. The caller must return the result
    with no further call, since Python may run a signal handler at any call.

    Args:
        call: The step.
        donated: Arrays that the step deletes.
        rescue: Puts the result where the user will find it after an exception. It returns a
            function that takes this back, for a handler that raises none. If it cannot rescue the
            result, it returns ``None``, and the signal is postponed until the user has the result.
    """
    if threading.current_thread() is not threading.main_thread():
        return call()
    if _postponed:
        _deliver_postponed()
    handlers = {x: handler for x in _SIGNALS if callable(handler := signal.getsignal(x))}
    held: dict[Any, FrameType | None] = {}
    results: list[T] = []

    def hold(number: Any, frame: FrameType | None) -> None:
        if any(map(is_deleted, jax.tree.leaves(donated))):
            held[number] = frame
        else:
            handlers[number](number, frame)

    try:
        try:
            _install(dict.fromkeys(handlers, hold))
            results.append(call())
        finally:
            _install(handlers)
        if not held:
            return results[0]
    except BaseException as error:  # From the step, or from a handler that has been put back.
        _install(handlers)
        is_lost = results and any(map(is_deleted, jax.tree.leaves(donated)))
        if is_lost and not rescue(results[0]) and isinstance(error, KeyboardInterrupt):
            _postpone([signal.SIGINT])
            return results[0]
        if isinstance(error.__cause__, KeyboardInterrupt | SystemExit):
            raise error.__cause__ from None  # JAX wraps what is raised while it compares pytrees.
        raise
    if undo := rescue(results[0]):
        for number, frame in held.items():
            handlers[number](number, frame)
        undo()
    else:
        _postpone(list(held))
    return results[0]


def place_of(frame: FrameType | None) -> tuple[int, int] | None:
    """Identifies a frame and the instruction that it is at, and does not keep the frame alive."""
    return None if frame is None else (id(frame), frame.f_lasti)


def if_never_received(result: object, call: object, rescue: Callable[[], object]) -> object:
    """Calls ``rescue`` if an exception makes the user's code drop the result as it gets it.

    After a call such as ``f(*args)``, Python runs signal handlers before it assigns the result, and
    so after ``without_losing`` has ended. The result is then freed while the user's frame is still
    at the call, which happens in no other way.

    Args:
        result: An object that only the returned value refers to.
        call: The ``place_of`` the user's frame during the call.
        rescue: It must not refer to ``result``.

    Returns:
        A token. The watch lasts for as long as the token is kept.
    """

    def on_freed(_: object) -> None:
        if place_of(sys._getframe().f_back) == call:
            rescue()

    return weakref.ref(result, on_freed)


def _install(handlers: Mapping[Any, Any]) -> None:
    for number, handler in handlers.items():
        signal.signal(number, handler)


def _postpone(numbers: list[int]) -> None:
    _postponed.extend(numbers)
    threading.Timer(_DELAY, _deliver_postponed).start()


def _deliver_postponed() -> None:
    """Runs in the timer and in the next step, whichever comes first."""
    with contextlib.suppress(IndexError):
        while True:
            _thread.interrupt_main(signal.Signals(_postponed.pop()))
