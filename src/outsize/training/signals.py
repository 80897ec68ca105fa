"""Handling Ctrl-C and SIGTERM for a while."""

import signal
import threading
from collections.abc import Callable, Iterator
from contextlib import ExitStack, contextmanager
from types import FrameType


@contextmanager
def handling_signals(handler: Callable[[int, FrameType | None], None], *, with_sigterm: bool = True) -> Iterator[None]:
    """A handler that the program has set stays, and only the main thread may set one."""
    usual = {signal.SIGINT: signal.default_int_handler} | ({signal.SIGTERM: signal.SIG_DFL} if with_sigterm else {})
    with ExitStack() as undo:
        for number, default in usual.items():
            if threading.current_thread() is threading.main_thread() and signal.getsignal(number) is default:
                undo.callback(signal.signal, number, signal.signal(number, handler))
        yield
