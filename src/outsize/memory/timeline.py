"""Where the time goes: totals for the report, and the latest events for a trace."""

import json
import os
import threading
from collections import deque
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path
from time import perf_counter
from typing import NamedTuple

ACTIVITIES = ("writing", "reading", "recomputing")
# Enough for some steps of a large model, and about 3 MiB.
_KEPT = 16_384


class Event(NamedTuple):
    """Something that took time. `nbytes` is what it moved, or for an operation what was held after it."""

    name: str
    thread: str
    start: float
    end: float
    nbytes: int
    is_operation: bool = False


class Timeline:
    """The time spent on each activity, and the latest events.

    Attributes:
        seconds: How long the computation has stood still for each of `ACTIVITIES`.
    """

    def __init__(self) -> None:
        self.seconds = dict.fromkeys(ACTIVITIES, 0.0)
        self.events: deque[Event] = deque(maxlen=_KEPT)
        self._accounted = 0.0

    def add(self, name: str, start: float, nbytes: int = 0, *, is_operation: bool = False) -> None:
        self.events.append(Event(name, threading.current_thread().name, start, perf_counter(), nbytes, is_operation))

    @contextmanager
    def event(self, name: str, nbytes: int = 0) -> Iterator[None]:
        start = perf_counter()
        yield
        self.add(name, start, nbytes)

    @contextmanager
    def doing(self, activity: str) -> Iterator[None]:
        """Under the engine's lock. Time in a nested activity counts only for that one."""
        start, accounted = perf_counter(), self._accounted
        yield
        own = perf_counter() - start - (self._accounted - accounted)
        self.seconds[activity] += own
        self._accounted += own
        self.add(activity, start)


timeline = Timeline()


def write_trace(events: Iterable[Event], path: str | os.PathLike[str]) -> None:
    """In Chrome's trace format, whose times are microseconds."""
    threads: dict[str, int] = {}
    rows: list[dict[str, object]] = []
    for event in sorted(events, key=lambda event: (event.start, -event.end)):
        thread = threads.setdefault(event.thread, len(threads) + 1)
        start, end = round(event.start * 1e6), round(event.end * 1e6)
        span = {"ph": "X", "pid": 1, "tid": thread, "name": event.name, "ts": start, "dur": end - start}
        rows.append(span | ({"args": {"bytes": event.nbytes}} if event.nbytes and not event.is_operation else {}))
        if event.is_operation:
            rows.append({"ph": "C", "pid": 1, "name": "memory", "ts": end, "args": {"bytes": event.nbytes}})
    rows += [
        {"ph": "M", "pid": 1, "tid": n, "name": "thread_name", "args": {"name": name}} for name, n in threads.items()
    ]
    Path(path).write_text(json.dumps({"traceEvents": rows}))
