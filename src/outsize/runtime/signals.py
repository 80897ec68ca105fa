"""Ctrl-C and its kin: handling them for a while, and holding them back while a tensor is half moved."""

import _signal  # type: ignore[import-not-found]
import signal
import sys
import threading
import time
import traceback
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
            # This runs for each operation, and `signal`'s own functions spend ten times as long on enums.
            if callable(handler := _signal.getsignal(number)):
                _handlers[number] = handler
                _signal.signal(number, _hold)
        yield
    finally:
        try:
            for number, handler in reversed(_handlers.items()):
                if _signal.getsignal(number) is _hold:
                    _signal.signal(number, handler)
        finally:
            _handlers.clear()
        if deliver_at_end:
            deliver()


def deliver() -> None:
    """Run the handlers of the signals that were held back. Call it only where every tensor is whole."""
    while _pending and threading.current_thread() is threading.main_thread():
        handler, number, frame = _pending.pop(0)
        handler(number, frame)


def forget_held() -> None:
    """In a forked child. They were sent to the parent."""
    _pending.clear()


def raise_soon(error: BaseException, not_inside: str) -> None:
    """In the main thread, for an exception that a handler has raised where it cannot propagate. Only on Linux.

    Args:
        not_inside: The file whose frames would swallow it again.
    """
    is_delivered = False  # An `Event` has a lock, which the next signal's handler would wait for.

    def on_signal(number: int, frame: FrameType | None) -> None:
        nonlocal is_delivered
        is_safe = not _handlers and all(
            each.f_code.co_filename != not_inside for each, _ in traceback.walk_stack(frame)
        )
        if frame and is_safe and not is_delivered:
            is_delivered = True
            raise error

    def knock(ident: int) -> None:
        time.sleep(1e-3)
        while not is_delivered:
            signal.pthread_kill(ident, signal.SIGRTMAX)
            time.sleep(1e-3)

    if sys.platform == "linux" and threading.current_thread() is threading.main_thread():
        signal.signal(signal.SIGRTMAX, on_signal)
        threading.Thread(target=knock, args=[threading.get_ident()], daemon=True).start()


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None], *, with_sigterm: bool = True) -> Iterator[None]:
    """A handler that the program has set stays, and only the main thread may set one."""
    usual = {signal.SIGINT: signal.default_int_handler} | ({signal.SIGTERM: signal.SIG_DFL} if with_sigterm else {})
    with ExitStack() as undo:
        for number, default in usual.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is default:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
