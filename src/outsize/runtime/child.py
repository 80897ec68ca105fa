"""The inside of a process that `processes.start` has started. It does not import torch."""

import ctypes
import importlib
import json
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import IO, Any

import psutil

from outsize.runtime import pickling

_PR_SET_PDEATHSIG = 1


def main() -> None:
    parent, cores, module, function, arguments = json.loads(sys.argv.pop())
    if cores and sys.platform == "linux":  # Before any thread starts.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[slice(*cores)])
    if sys.platform == "win32":
        signal.signal(signal.SIGBREAK, lambda *_: signal.raise_signal(signal.SIGINT))
    _die_with(parent)
    getattr(importlib.import_module(module), function)(*arguments)


def become_helper() -> IO[bytes]:
    """Gives the pipe to the parent, in which what the user's code prints must not mix."""
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to all, and the parent ends its step first.
    pipe = os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)
    return pipe


def sendable(error: BaseException, place: str) -> Any:
    """With its traceback as a note."""
    where = f"In {place}:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickling.decode(pickling.encode(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(where)
    return error


def _die_with(parent: int) -> None:
    if sys.platform == "linux":  # This holds even if the user's code never lets go of the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
