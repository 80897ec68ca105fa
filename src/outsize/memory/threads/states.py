"""Whether a thread that is inside a native call is computing there, or only waiting. For use inside a pause."""

import dis
import functools
import itertools
import operator
import sys
import threading
import time
from contextlib import suppress
from pathlib import Path
from types import CodeType, FrameType
from typing import Any

from outsize.runtime.frames import of_other_threads

# What blocks in the standard library and in ZeroMQ. Other calls are judged by the system's word, which takes longer.
_WAITS = frozenset(
    "__enter__ accept acquire control device get input join poll proxy read readline recv select sleep wait waitpid "
    "zmq_poll".split()
)
_TASKS = Path("/proc/self/task")
# Some OpenMP teams never stop spinning. Then the caller itself has to have slept this long.
_LONG_SLEEP_SECONDS = 2.0
# Windows counts CPU time in ticks of 16 ms.
_QUIET_SECONDS = 0.05

# By thread: its CPU time, and when it was first seen asleep with that. Zero once it is known to be idle.
_asleep: dict[int, tuple[float | None, float]] = {}


def called_name(frame: FrameType) -> str:
    """The name by which the frame's present instruction calls something, or `""`."""
    return _called_name(frame.f_code, frame.f_lasti)


@functools.lru_cache(maxsize=256)
def _called_name(code: CodeType, offset: int) -> str:
    *before, call = [each for each in dis.get_instructions(code) if each.offset <= max(offset, 0)]
    if call.opname == "BEFORE_WITH":
        return "__enter__"
    if "CALL" not in call.opname or not (span := call.positions) or span.col_offset is None:
        return ""
    for each in reversed(before):  # What is called starts where the call does, and its arguments start later.
        is_part = each.positions and each.positions[::2] == span[::2] and each.positions != span
        if is_part and each.opname != "PUSH_NULL":
            return each.argval if each.opname.startswith("LOAD_") and isinstance(each.argval, str) else ""
    return ""


def is_a_wait(name: str, ident: int) -> bool:
    """A call named `read` may as well be filling an array, as h5py's does."""
    if name == "read" and _TASKS.is_dir() and (task := _task_of(ident)):
        return _sleeps(task)
    return name in _WAITS


def fills_a_buffer(name: str) -> bool:
    return name.endswith(("into", "readv", "read"))


def is_idle(ident: int) -> bool:
    """Whether the thread sleeps, and so does every native thread that could be computing for it."""
    if not _TASKS.is_dir() or (task := _task_of(ident)) is None:
        return _is_process_quiet()
    seconds, now = cpu_seconds(ident), time.monotonic()
    if not _sleeps(task):
        return False
    if ident not in _asleep or _asleep[ident][0] != seconds:
        _asleep[ident] = seconds, now
    if now - _asleep[ident][1] > _LONG_SLEEP_SECONDS:
        return True
    python = [threading.get_ident(), *of_other_threads()]
    native: set[Any] = {int(each.name) for each in _TASKS.iterdir()} - set(map(_task_of, python))
    # The thread is looked at again, since a team that has just ended wakes it.
    if is_waiting := all(map(_sleeps, [*native, task])) and cpu_seconds(ident) == seconds:
        _asleep[ident] = seconds, 0.0
    return is_waiting


def cpu_seconds(ident: int) -> float | None:
    """`None` where the system does not tell."""
    with suppress(OSError):
        if _TASKS.is_dir() and (task := _task_of(ident)):
            # Linux's name for the thread's clock.
            return time.clock_gettime(~task << 3 | 6)
    return None


def _task_of(ident: int) -> int | None:
    """The thread's id in Linux, also where `threading` did not start it. Only while the collector is off."""
    # Asking for the clock of a thread that has ended may crash, so no bytecode runs once it has been found alive.
    listing = map(operator.call, [sys._current_frames])  # noqa: TID251
    alive = filter(ident.__eq__, itertools.chain.from_iterable(listing))
    return next((~(clock >> 3) for clock in map(time.pthread_getcpuclockid, alive)), None)


def _sleeps(task: int) -> bool:
    try:
        return (_TASKS / str(task) / "stat").read_bytes().rpartition(b")")[2].split()[0] not in (b"R", b"D")
    except (FileNotFoundError, ProcessLookupError):
        return True


def _is_process_quiet() -> bool:
    before = time.process_time() - time.thread_time()
    time.sleep(_QUIET_SECONDS)
    return time.process_time() - time.thread_time() - before < _QUIET_SECONDS / 100
