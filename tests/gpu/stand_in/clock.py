"""Streams, events and the host, each with a virtual time and a vector clock.

Bytes move at once, in the order of the calls. The vector clocks tell whether a real device would have kept that order.
The host's time is what Python really takes outside the stand-in, and the cost of each launch.
"""

import collections
import ctypes
import functools
import threading
import time

from outsize.memory.cards import CARDS, LAUNCH_SECONDS
from outsize.memory.threads import states

LAUNCH_QUEUE, EVENT_SECONDS = 1024, 1e-6
_THIS_THREAD, _ENTER_TRACING, _LEAVE_TRACING = (
    ctypes.PYFUNCTYPE(ctypes.c_void_p, ctypes.c_void_p)((f"PyThreadState_{name}", ctypes.pythonapi))
    for name in ("Get", "EnterTracing", "LeaveTracing")
)


class Hazard(AssertionError):
    """On a real GPU this would be a race or an illegal address."""


class Clock:
    """The host's side.

    Attributes:
        lags: The device is as late as it may be, so work is over only once the host has waited for it.
        known: For each stream, how much of its work the host knows to be over.
        crossing_seconds: What it takes torch to reach a kernel in Python, beyond one in C++.
        waits: How often the host has waited for the device.
    """

    def __init__(self):
        self.card, self.lags = CARDS["RTX3060"], True
        self.now, self.known, self.waits, self.waited_seconds = 0.0, {}, 0, 0.0
        self.streams, self.lock, self.current = [], threading.RLock(), threading.local()
        self.depth, self.left_at, self.crossing_seconds = 0, time.perf_counter(), 0.0

    def wait_for(self, point):
        self.waits += 1
        self.waited_seconds += max(0.0, point.time - self.now)
        self.now = max(self.now, point.time)
        merge(self.known, point.order)


clock = Clock()
_inside = collections.Counter()


def _unless_inside(judge):
    """A native kernel shows no frames. The stand-in's do, and its lock or a dict's `get` would pass for a wait."""
    return lambda *given: not _inside[given[-1]] and judge(*given)


states.is_a_wait, states.is_idle = _unless_inside(states.is_a_wait), _unless_inside(states.is_idle)


def off_the_clock(function):
    """The stand-in's own time does not count. As in native code, no thread is paused there."""

    @functools.wraps(function)
    def stopped(*args, **kwargs):
        entered = time.perf_counter()
        _inside[ident := threading.get_ident()] += 1
        _ENTER_TRACING(thread := _THIS_THREAD(None))
        clock.lock.acquire()
        clock.now += max(0.0, entered - clock.left_at) * (not clock.depth)
        clock.depth += 1
        try:
            return function(*args, **kwargs)
        finally:
            clock.depth -= 1
            clock.lock.release()
            _inside[ident] -= 1
            _LEAVE_TRACING(thread)
            clock.left_at = time.perf_counter()

    return stopped


def as_kernel(function):
    function = off_the_clock(function)

    def kernel(*args, **kwargs):
        clock.left_at += clock.crossing_seconds * (not clock.depth)
        return function(*args, **kwargs)

    return kernel


def merge(order, other):
    for stream, tick in other.items():
        if tick > order.get(stream, 0):
            order[stream] = tick


class Stream:
    def __init__(self, device=None):
        self.time, self.order, self.busy_seconds = 0.0, {self: 0}, 0.0
        self._ends = collections.deque(maxlen=LAUNCH_QUEUE)
        clock.streams.append(self)

    def enqueue(self, seconds):
        clock.now = max(clock.now + LAUNCH_SECONDS, self._ends[0] if len(self._ends) == LAUNCH_QUEUE else 0)
        self.time = max(self.time, clock.now) + seconds
        self.busy_seconds += seconds
        self._ends.append(self.time)
        self.order[self] += 1

    def comes_after(self, stream, tick):
        return tick <= max(self.order.get(stream, 0), clock.known.get(stream, 0))

    @off_the_clock
    def wait_event(self, point):
        clock.now += EVENT_SECONDS
        self.time = max(self.time, point.time)
        merge(self.order, point.order)

    wait_stream = wait_event

    @off_the_clock
    def synchronize(self):
        clock.wait_for(self)


DEFAULT = Stream()


def current_stream(device=None):
    return getattr(clock.current, "stream", DEFAULT)


class Event:
    def __init__(self, enable_timing=False):
        self._is_timed = enable_timing

    @off_the_clock
    def record(self, stream):
        clock.now += EVENT_SECONDS
        self.time, self.order = max(stream.time, clock.now), dict(stream.order)

    @off_the_clock
    def query(self):
        clock.now += EVENT_SECONDS
        if not clock.lags and self.time <= clock.now:
            merge(clock.known, self.order)
        return all(tick <= clock.known.get(stream, 0) for stream, tick in self.order.items())

    @off_the_clock
    def synchronize(self):
        if not self.query():
            clock.wait_for(self)

    def elapsed_time(self, end):
        if not (self._is_timed and end._is_timed and end.query()):
            raise Hazard("an event was read before it was reached, or it keeps no time")
        return (end.time - self.time) * 1000


@off_the_clock
def synchronize(device=None):
    everything = Event()
    everything.time, everything.order = max(each.time for each in clock.streams), {}
    for stream in clock.streams:
        merge(everything.order, stream.order)
    clock.wait_for(everything)


class Accesses:
    """The reads and writes of some memory that may still be under way."""

    def __init__(self):
        self._ticks = {}

    def note(self, stream, addresses, *, writes):
        self.check(stream, addresses, writes=writes)
        self._ticks[stream, addresses, writes] = stream.order[stream]

    def check(self, stream, addresses, *, writes, what="it was used"):
        """`stream` is `None` for the host."""
        for key, tick in list(self._ticks.items()):
            other, touched, wrote = key
            if tick <= clock.known.get(other, 0):
                del self._ticks[key]
                continue
            clashes = (writes or wrote) and touched.start < addresses.stop and addresses.start < touched.stop
            if clashes and not (stream and stream.comes_after(other, tick)):
                raise Hazard(f"{what} without waiting for another stream's {'write' if wrote else 'read'}")
