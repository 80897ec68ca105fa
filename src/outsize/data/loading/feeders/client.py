"""One epoch from feeders. Any of them can make any batch, so what one fails to bring is asked of another."""

import dataclasses
import heapq
import threading
import time
from collections.abc import Callable, Generator, Iterator
from contextlib import closing
from dataclasses import dataclass, field

from outsize.data.errors import DataError, WorkerError
from outsize.data.loading.batch_builder import BuiltBatch
from outsize.data.loading.batch_requests import IndexedRequests
from outsize.data.loading.epoch import Epoch
from outsize.data.loading.feeders import protocol
from outsize.data.loading.feeders.connection import Connection, FeederFailed, FeederLost, FeederRefused
from outsize.data.loading.worker_pool import WorkerPool
from outsize.data.order import Order
from outsize.data.samples import size_of
from outsize.memory import room
from outsize.memory.offload.reservations import Reservation, reservations
from outsize.runtime.urls import shown

_LINES_EACH, _SECONDS_TO_RETRY = 3, 5.0
# A feeder is late after this many times the longest wait so far, or at least after this many seconds.
_PATIENCE, _LEAST_PATIENCE_SECONDS = 10, 5.0
# While it is decoded, a batch is held as the body and as tensors.
_COPIES = 2


@dataclass(eq=False)
class _Feeder:
    """One feeder's connection and standing."""

    url: str
    problem: Exception | None = None
    is_trusted: bool = False
    asked: set[int] = field(default_factory=set)


class FeederEpoch:
    """An epoch whose batches come from feeders.

    The first batch is made here too, and a feeder is trusted once it has brought the same one.

    Args:
        is_first: Of the loader's epochs. Feeders that are refused, or all out of reach, are then an error.
    """

    def __init__(self, worker_pool: WorkerPool, order: Order, epoch: int, start: int, *, is_first: bool) -> None:
        self._worker_pool, self._order, self._epoch, self._start, self._is_first = (
            worker_pool,
            order,
            epoch,
            start,
            is_first,
        )
        self._settings, self._facts = worker_pool.settings, protocol.facts_of(worker_pool.settings)
        self._feeders = [_Feeder(url) for url in self._settings.feeders]
        self._changed, self._is_closed = threading.Condition(), False
        self._wanted: list[int] = []
        self._arrived: dict[int, BuiltBatch] = {}
        self._own: BuiltBatch | None = None
        self._lines: list[Connection] = []
        self._threads: list[threading.Thread] = []
        self._due, self._asked_up_to, self._ahead, self._longest_seconds = start, start + 1, 1, 0.0
        self._reservation = Reservation(lambda: None, self._leave)
        self._batches = self._run()

    def __iter__(self) -> Iterator[BuiltBatch]:
        return self._batches

    def close(self) -> None:
        self._batches.close()

    def _run(self) -> Generator[BuiltBatch, None, None]:
        if self._start >= len(self._order):
            return
        try:
            yield self._begin()
            for number in range(self._start + 1, len(self._order)):
                self._due = number
                if not self._has_arrived():
                    break
                yield self._arrived.pop(number)
            else:
                return
        finally:
            self._hang_up()
        self._worker_pool.notes["feeders"] = "no feeder was left, so the rest of an epoch was made here"
        with closing(Epoch(self._worker_pool, IndexedRequests(self._order, self._epoch, self._due))) as rest:
            yield from rest

    def _begin(self) -> BuiltBatch:
        for feeder in self._feeders:
            for number in range(_LINES_EACH):
                self._lines.append(
                    line := Connection(feeder.url, self._facts, self._settings.data_shard, self._settings.timeout)
                )
                self._threads.append(threading.Thread(target=self._serve, args=[feeder, line, not number], daemon=True))
                self._threads[-1].start()
        started, alone = time.monotonic(), WorkerPool(dataclasses.replace(self._settings, num_workers=0, keep=False))
        with closing(alone), closing(Epoch(alone, IndexedRequests(self._order, self._epoch, self._start))) as epoch:
            made = next(iter(epoch))
        self._reserve(size_of(made.content))
        own = protocol.decode(
            protocol.encode(made)
        )  # The caller may change its batch, and an unsendable one shows now.
        with self._changed:
            self._own, self._longest_seconds = own, time.monotonic() - started
            self._ask()
            if self._is_first:
                self._require_sound_feeders()
        return made

    def _reserve(self, batch_bytes: int) -> None:
        """A quarter of the room at most, with the copies of the first batch that each feeder brings."""
        self._ahead = max(1, min(2 * len(self._lines), room.room_bytes() // 4 // (_COPIES * max(1, batch_bytes))))
        self._reservation.promised_bytes = _COPIES * (self._ahead + 1) * batch_bytes
        reservations.append(self._reservation)
        room.make_room()

    def _require_sound_feeders(self) -> None:
        self._wait(lambda: all(each.is_trusted or each.problem for each in self._feeders))
        for feeder in self._feeders:
            if isinstance(feeder.problem, FeederRefused):
                raise DataError(
                    f"The feeder {shown(feeder.url)} is refused, since {feeder.problem}. "
                    "Start it on the same file, data and version of Python."
                )
        if all(each.problem for each in self._feeders):
            first = self._feeders[0]
            raise WorkerError(f"No feeder works. {shown(first.url)}: {first.problem}. Start `outsize feed` there.")

    def _has_arrived(self) -> bool:
        """Wait for the batch that is due. False if nobody is left to bring it."""
        with self._changed:
            self._ask()
            while self._due not in self._arrived:
                if self._is_closed or all(each.problem for each in self._feeders):
                    return False
                if not self._wait(lambda: self._due in self._arrived or all(each.problem for each in self._feeders)):
                    for feeder in self._feeders:
                        if self._due in feeder.asked or not (feeder.is_trusted or feeder.problem):
                            self._lose(feeder, FeederLost("it has stopped answering"))
            return True

    def _wait(self, is_over: Callable[[], bool]) -> bool:
        return self._changed.wait_for(is_over, max(_LEAST_PATIENCE_SECONDS, _PATIENCE * self._longest_seconds))

    def _ask(self) -> None:
        for number in range(self._asked_up_to, last := min(self._due + self._ahead + 1, len(self._order))):
            heapq.heappush(self._wanted, number)
        self._asked_up_to = max(self._asked_up_to, last)
        self._changed.notify_all()

    def _lose(self, feeder: _Feeder, problem: Exception) -> None:
        with self._changed:
            for number in feeder.asked:
                heapq.heappush(self._wanted, number)
            feeder.problem, feeder.is_trusted, feeder.asked = problem, False, set()
            if not self._is_closed:
                self._worker_pool.notes[feeder.url] = f"{shown(feeder.url)} was passed over: {problem}"
            self._changed.notify_all()

    def _leave(self) -> None:
        self._hang_up()
        self._arrived.clear()

    def _hang_up(self) -> None:
        with self._changed:
            self._is_closed, self._reservation.promised_bytes = True, 0
            self._changed.notify_all()
        for line in self._lines:
            line.interrupt()
        for thread in self._threads:
            thread.join(0.1)  # One that is still connecting ends by itself.
        if self._reservation in reservations:
            reservations.remove(self._reservation)

    # In a line's thread

    def _serve(self, feeder: _Feeder, line: Connection, does_trials: bool) -> None:
        with closing(line):
            while not self._is_closed:
                try:
                    if does_trials and not feeder.is_trusted:
                        self._try(feeder, line)
                    self._bring_one(feeder, line, does_trials)
                except Exception as problem:
                    self._lose(feeder, problem)
                    if not isinstance(problem, FeederLost):
                        return

    def _try(self, feeder: _Feeder, line: Connection) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed, _SECONDS_TO_RETRY * bool(feeder.problem))
        if self._is_closed or isinstance(feeder.problem, FeederRefused | FeederFailed):
            return
        made = self._fetch(line, self._start)
        with self._changed:
            self._changed.wait_for(lambda: self._own or self._is_closed)
        if self._own and not protocol.are_alike(self._own, made):
            raise FeederRefused(f"its batch {self._start} of epoch {self._epoch} is not the one that is made here")
        with self._changed:
            feeder.problem, feeder.is_trusted = None, True
            self._changed.notify_all()

    def _bring_one(self, feeder: _Feeder, line: Connection, does_trials: bool) -> None:
        with self._changed:
            self._changed.wait_for(lambda: self._is_closed or (self._wanted if feeder.is_trusted else does_trials))
            if self._is_closed or not feeder.is_trusted:
                return
            feeder.asked.add(number := heapq.heappop(self._wanted))
        made = self._fetch(line, number)
        with self._changed:
            if number in feeder.asked:  # Or else another has been asked for it.
                feeder.asked.remove(number)
                self._arrived[number] = made
                self._changed.notify_all()

    def _fetch(self, line: Connection, number: int) -> BuiltBatch:
        started = time.monotonic()
        made = line.fetch(self._epoch, number)
        made.seconds["feeders"], made.is_fed = time.monotonic() - started, True
        self._longest_seconds = max(self._longest_seconds, made.seconds["feeders"])
        return made
