"""Samples that are read once and used again: those that are echoed, and those that are kept in RAM."""

import threading
from collections.abc import Callable
from typing import Any

from outsize.data.arrays import read_in
from outsize.data.loading.steps import Failure
from outsize.data.samples import size_of
from outsize.memory.offload.reservations import Reservation


class SharedSample:
    """A sample that several batches use. Whoever needs it first reads it, and the others wait."""

    __slots__ = ("_lock", "content")

    def __init__(self) -> None:
        self._lock = threading.Lock()
        self.content: list[Any] = []

    def get(self, read: Callable[[], Any]) -> Any:
        with self._lock:
            if not (content := self.content):
                content = self.content = [read_in(read())]
            return content[0]


class EchoedSamples:
    """The shared samples of an echo. Each lives for as long as a batch that needs it does."""

    def __init__(self, echo: int) -> None:
        self._echo = echo
        self._slots: dict[int, tuple[SharedSample, int]] = {}

    def slot(self, index: int) -> SharedSample:
        slot, uses_left = self._slots.pop(index) if index in self._slots else (SharedSample(), self._echo)
        if uses_left > 1:
            self._slots[index] = slot, uses_left - 1
        return slot


class SampleCache:
    """The samples that are kept in RAM.

    Fills up and then stays as it is: under a shuffle, no sample is likelier to come soon than another.
    """

    def __init__(self, reservation: Reservation) -> None:
        self.most_bytes, self.was_dropped = 0, False
        self.samples: dict[int, Any] = {}
        self._reservation, self._lock = reservation, threading.RLock()

    @property
    def nbytes(self) -> int:
        return self._reservation.cached_bytes

    def offer(self, index: int, sample: Any) -> None:
        nbytes = size_of(sample)
        with self._lock:
            fits = self._reservation.cached_bytes + nbytes <= self.most_bytes
            if fits and type(sample) is not Failure and index not in self.samples:
                self.samples[index] = sample
                self._reservation.cached_bytes += nbytes

    def drop(self) -> None:
        with self._lock:
            self.samples, self.most_bytes, self.was_dropped, self._reservation.cached_bytes = {}, 0, True, 0
