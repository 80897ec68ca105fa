"""What a fresh process needs to run the user's code as its parent would, and to end with it."""

import ctypes
import os
import signal
import sys
import threading
import time
import traceback
from contextlib import suppress
from typing import Any

import psutil

from outsize.runtime import pickling

_PR_SET_PDEATHSIG = 1
_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")


def environment(threads: int) -> dict[str, str]:
    variables = os.environ | dict.fromkeys(_THREAD_COUNTS, str(threads))
    variables["PYTHONPATH"] = os.pathsep.join(str(folder) or "." for folder in sys.path)
    if backend := getattr(sys.modules.get("keras"), "backend", None):
        variables["KERAS_BACKEND"] = backend.backend()
    return variables


def sendable(error: BaseException, place: str) -> Any:
    """With its traceback as a note."""
    where = f"In {place}:\n" + "".join(traceback.format_exception(error)).rstrip()
    try:
        error = pickling.decode(pickling.encode(error))
    except Exception:
        error = RuntimeError(f"{type(error).__name__}: {error}")
    error.add_note(where)
    return error


def die_with(parent: int) -> None:
    if sys.platform == "linux":  # This holds even if the user's code never lets go of the GIL.
        ctypes.CDLL(None).prctl(_PR_SET_PDEATHSIG, signal.SIGKILL)

    def watch() -> None:
        with suppress(psutil.Error):
            process = psutil.Process(parent)
            while process.is_running() and process.status() != psutil.STATUS_ZOMBIE:
                time.sleep(1)
        os._exit(1)

    threading.Thread(target=watch, daemon=True).start()
