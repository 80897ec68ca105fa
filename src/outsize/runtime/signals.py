"""Ctrl-C and its kin: handling them for a while, and holding them back while a tensor is half moved."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType
from typing import Any

_STOPPING = [getattr(signal, name) for name in ("SIGINT", "SIGTERM", "SIGALRM", "SIGHUP") if hasattr(signal, name)]

# Python runs handlers in the main thread alone, so this state is that thread's.
_handlers: dict[int, Callable[[int, FrameType | None], Any]] = {}
_pending: list[tuple[Callable[[int, FrameType | None], Any], int, FrameType | None]] = []


def _hold(number: int, frame: FrameType | None) -> None:
    _pending.append((_handlers[number], number, frame))


@contextmanager
def deferred(*, deliver_at_end: bool = True) -> Iterator[None]:
    """Let Python's signal handlers run only at `deliver`, and when the outermost such block ends.

    A finalizer passes `deliver_at_end=False`, since Python would swallow the `KeyboardInterrupt`.
    """
    if _handlers or threading.current_thread() is not threading.main_thread():
        yield
        return
    try:
        for number in _STOPPING:
            if callable(handler := signal.getsignal(number)):
                _handlers[number] = handler
                signal.signal(number, _hold)
        yield
    finally:
        try:
            for number, handler in reversed(_handlers.items()):
                if signal.getsignal(number) is _hold:
                    signal.signal(number, handler)
        finally:
            _handlers.clear()
        if deliver_at_end:
            deliver()


def deliver() -> None:
    """Run the handlers of the signals that were held back. Call it only where every tensor is whole."""
    while _pending and threading.current_thread() is threading.main_thread():
        handler, number, frame = _pending.pop(0)
        handler(number, frame)


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None], *, with_sigterm: bool = True) -> Iterator[None]:
    """A handler that the program has set stays, and only the main thread may set one."""
    usual = {signal.SIGINT: signal.default_int_handler} | ({signal.SIGTERM: signal.SIG_DFL} if with_sigterm else {})
    with ExitStack() as undo:
        for number, default in usual.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is default:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
