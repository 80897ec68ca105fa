"""The loader's threads. They take the earliest batch's work first, and one that hangs keeps no process alive."""

import ctypes
import functools
import heapq
import itertools
import threading
import time
import traceback
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch

from outsize.runtime import private
from outsize.runtime.frames import of_other_threads
from outsize.runtime.rng import ENTROPY, DrawRefused

Task = Callable[[], None]


class WorkerThreads:
    """A loader's worker threads."""

    def __init__(self) -> None:
        self.wanted = 0
        self._threads: list[threading.Thread] = []
        self._queue: list[tuple[int, int, Task]] = []
        self._serials = itertools.count()
        self._busy_since: dict[int, float] = {}
        self._lock = threading.RLock()  # A finalizer may stop the pool from anywhere.
        self._has_work, self._is_idle = threading.Condition(self._lock), threading.Condition(self._lock)

    def resize(self, count: int) -> None:
        with self._lock:
            self.wanted = count
            while len(self._threads) < count:
                self._threads.append(threading.Thread(target=self._serve, name="outsize-loader", daemon=True))
                self._threads[-1].start()
            self._has_work.notify_all()

    def submit(self, priority: int, tasks: Sequence[Task]) -> None:
        with self._lock:
            for task in tasks:
                heapq.heappush(self._queue, (priority, next(self._serials), task))
            self._has_work.notify(len(tasks))

    def drain(self, timeout: float) -> None:
        """Drop what has not started, and wait for what has."""
        with self._lock:
            self._queue.clear()
            self._is_idle.wait_for(lambda: not self._busy_since.keys() - {threading.get_ident()}, timeout)
            self._queue.clear()

    def close(self, timeout: float) -> None:
        threads, deadline = list(self._threads), time.monotonic() + timeout
        self._queue.clear()
        self.resize(0)
        for thread in threads:
            if thread is not threading.current_thread():
                thread.join(max(0.0, deadline - time.monotonic()))

    def stuck_at(self, seconds: float) -> str | None:
        """The stack of a thread that has been on one task for so long."""
        overdue = [ident for ident, since in list(self._busy_since.items()) if time.monotonic() - since > seconds]
        return stack_of(overdue[0]) if overdue else None

    def _serve(self) -> None:
        with one_torch_thread():
            while task := self._next():
                try:
                    task()
                finally:
                    del task  # It holds a batch.

    def _next(self) -> Task | None:
        with self._lock:
            self._busy_since.pop(threading.get_ident(), None)
            self._is_idle.notify_all()
            self._has_work.wait_for(lambda: self._queue or len(self._threads) > self.wanted)
            if len(self._threads) > self.wanted:
                self._threads.remove(threading.current_thread())
                self._has_work.notify()
                return None
            self._busy_since[threading.get_ident()] = time.monotonic()
            return heapq.heappop(self._queue)[-1]


def stack_of(ident: int | None) -> str:
    frame = of_other_threads().get(ident or 0)
    return "".join(traceback.format_stack(frame)) if frame else ""


class _NoDrawing(private.Mode):
    """The mode that stops a thread before it draws one of torch's random numbers."""

    def __torch_dispatch__(
        self, func: Any, types: Sequence[type], args: Sequence[Any] = (), kwargs: dict[str, Any] | None = None
    ) -> Any:
        if torch.Tag.nondeterministic_seeded in getattr(func, "tags", ()):
            raise DrawRefused
        return func(*args, **kwargs or {})


@contextmanager
def no_drawing() -> Iterator[None]:
    """The training draws from torch's generator meanwhile, so it has to be guarded and not merely watched."""
    with private.in_this_thread_alone(_NoDrawing()), ENTROPY.refused():
        yield


@contextmanager
def one_torch_thread() -> Iterator[None]:
    """As in a worker process, so that a sum rounds alike everywhere. `set_num_threads` would reach other threads."""
    before, set_count = torch.get_num_threads(), _openmp_setter()
    set_count(1)
    try:
        yield
    finally:
        set_count(before)


@functools.cache
def _openmp_setter() -> Callable[[int], object]:
    try:
        return ctypes.PyDLL(None).omp_set_num_threads
    except (AttributeError, OSError, TypeError):
        return lambda count: None
