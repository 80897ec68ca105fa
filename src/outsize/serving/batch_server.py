"""Making the batches that a feeder is asked for, in any order, with a loader's own workers."""

import dataclasses
import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from outsize.data.loading.batch_builder import BatchRequest
from outsize.data.loading.batch_requests import IndexedRequests
from outsize.data.loading.epoch import Epoch
from outsize.data.loading.feeders import protocol
from outsize.data.loading.hooks import EpochHooks
from outsize.data.loading.loader import lengths_of
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard
from outsize.data.loading.worker_pool import WorkerPool
from outsize.data.order import Order
from outsize.memory import room
from outsize.runtime import private

_MOST_WAITING = 1024


@dataclass(frozen=True)
class _Pending:
    """A batch that a client waits for."""

    epoch: int
    number: int
    data_shard: DataShard | None
    body: Future[bytes] = field(default_factory=Future)


class BatchServer:
    """Makes a feeder's batches. It runs in the thread that has the budget, as a loader's caller would.

    Args:
        load: Gives the settings. A Keras dataset that has to go back to an earlier epoch is loaded anew.
    """

    _worker_pool: WorkerPool

    def __init__(self, load: Callable[[], Settings]) -> None:
        self._load, self.facts = load, protocol.facts_of(settings := load())
        self._set_up(settings)
        self._waiting = _Waiting(order := settings.order(lengths_of(settings)))
        self.batches = len(order)

    def ask(self, epoch: int, number: int, data_shard: DataShard | None) -> Future[bytes]:
        """From any thread. Raises `queue.Full` if too many are waiting."""
        request = _Pending(epoch, number, data_shard)
        request.body.set_running_or_notify_cancel()
        self._waiting.new.put_nowait(request)
        return request.body

    def run(self) -> NoReturn:
        try:
            while True:
                try:
                    self._make_batches(self._waiting.peek().epoch)
                except Exception as error:
                    self._waiting.fail_the_first(error)
                    self._worker_pool.close()
                    self._worker_pool = WorkerPool(self._settings)
        finally:
            self._worker_pool.close()

    def _set_up(self, settings: Settings) -> None:
        self._settings = dataclasses.replace(settings, feeders=(), device=None, batch_transform=None)
        self._hooks = EpochHooks(settings)
        self._worker_pool = WorkerPool(self._settings)

    def _make_batches(self, epoch: int) -> None:
        if epoch < self._hooks.epoch:
            self._worker_pool.close()
            self._set_up(self._load())
        self._hooks.announce(epoch)
        self._worker_pool.begin_epoch()
        self._waiting.only_epoch = epoch if self._hooks.exist else None
        # Unwatched, as in a loader's workers. The pool reserves the memory, and the engine would slow small operations.
        unwatched = private.without_modes() if room.other_threads_may_read_tensors() else nullcontext()
        with unwatched, closing(Epoch(self._worker_pool, self._waiting)) as batches:
            for made in batches:
                body = protocol.encode(made)
                self._waiting.under_way.popleft().body.set_result(body)
                del made, body


class _Waiting:
    """The requests, as requests. They end where one is for another epoch than `only_epoch`."""

    def __init__(self, order: Order) -> None:
        self.new: queue.Queue[_Pending] = queue.Queue(_MOST_WAITING)
        self.under_way: deque[_Pending] = deque()
        self.only_epoch: int | None = None
        self._order, self._first = order, deque[_Pending]()

    def peek(self) -> _Pending:
        while not self._first:
            with suppress(queue.Empty):  # A signal may wake another thread, and its handler waits until this one runs.
                self._first.append(self.new.get(timeout=0.2))
        return self._first[0]

    def fail_the_first(self, error: Exception) -> None:
        self._first.extendleft(reversed(self.under_way))
        self.under_way.clear()
        self._first.popleft().body.set_exception(error)

    def is_ready(self) -> bool:
        return bool(self._first) or not self.new.empty()

    def next(self) -> BatchRequest | None:
        if (pending := self.peek()).epoch != self.only_epoch and self.only_epoch is not None:
            return None
        self.under_way.append(self._first.popleft())
        request = IndexedRequests(self._order, pending.epoch, pending.number).next()
        assert request
        request.slots = None  # An echo's sample is read again, which gives the same.
        return request.sharded(pending.data_shard) if pending.data_shard else request

    def close(self) -> None:
        pass
