"""Where each of Python's threads is now."""

import gc
import operator
import sys
import threading
from collections.abc import Callable
from types import FrameType
from typing import Any

_STEPS: tuple[Callable[[], Any], ...] = (gc.isenabled, gc.disable, sys._current_frames)  # noqa: TID251


def of_other_threads() -> dict[int, FrameType]:
    """The innermost frame of every thread but this one, by its ident.

    Python 3.11 holds the lock of its list of threads while it makes those frames. A garbage collection in the middle
    that frees a `threading.local`, or lets another thread run, waits for that lock for good (CPython's gh-106883).
    """
    # No bytecode runs between the steps, so no other thread can switch the collector on again.
    was_collecting, _, frames = map(operator.call, _STEPS)
    if was_collecting:
        gc.enable()
    del frames[threading.get_ident()]  # Or this frame would hold itself, and every tensor of its callers.
    return frames
