"""Making the batches that a feeder is asked for, in any order, with a loader's own workers."""

import dataclasses
import queue
from collections import deque
from collections.abc import Callable
from concurrent.futures import Future
from contextlib import closing, nullcontext, suppress
from dataclasses import dataclass, field
from typing import NoReturn

from outsize.data.loading.crew import Crew
from outsize.data.loading.dealing import Hand
from outsize.data.loading.epoch import Epoch
from outsize.data.loading.feeders import bodies, contract
from outsize.data.loading.hooks import EpochHooks
from outsize.data.loading.loader import lengths_of
from outsize.data.loading.recipe import Ticket
from outsize.data.loading.settings import Settings
from outsize.data.loading.tickets import Indexed
from outsize.data.order import Order
from outsize.memory import private, room

_MOST_WAITING = 1024


@dataclass(frozen=True)
class _Request:
    epoch: int
    number: int
    hand: Hand | None
    body: Future[bytes] = field(default_factory=Future)


class Kitchen:
    """It runs in the thread that has the budget, as a loader's caller would.

    Args:
        load: Gives the settings. A Keras dataset that has to go back to an earlier epoch is loaded anew.
    """

    _crew: Crew

    def __init__(self, load: Callable[[], Settings]) -> None:
        self._load, self.facts = load, contract.facts_of(settings := load())
        self._set_up(settings)
        self._waiting = _Waiting(order := settings.order(lengths_of(settings)))
        self.batches = len(order)

    def ask(self, epoch: int, number: int, hand: Hand | None) -> Future[bytes]:
        """From any thread. Raises `queue.Full` if too many are waiting."""
        request = _Request(epoch, number, hand)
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
                    self._crew.close()
                    self._crew = Crew(self._settings)
        finally:
            self._crew.close()

    def _set_up(self, settings: Settings) -> None:
        self._settings = dataclasses.replace(settings, feeders=(), device=None, batch_transform=None)
        self._hooks = EpochHooks(settings)
        self._crew = Crew(self._settings)

    def _make_batches(self, epoch: int) -> None:
        if epoch < self._hooks.epoch:
            self._crew.close()
            self._set_up(self._load())
        self._hooks.announce(epoch)
        self._crew.begin_epoch()
        self._waiting.only_epoch = epoch if self._hooks.exist else None
        # Unwatched, as in a loader's workers. The crew reserves the memory, and the engine would slow small operations.
        unwatched = private.without_modes() if room.other_threads_may_read_tensors() else nullcontext()
        with unwatched, closing(Epoch(self._crew, self._waiting)) as batches:
            for made in batches:
                body = bodies.encode(made)
                self._waiting.under_way.popleft().body.set_result(body)
                del made, body


class _Waiting:
    """The requests, as tickets. They end where one is for another epoch than `only_epoch`."""

    def __init__(self, order: Order) -> None:
        self.new: queue.Queue[_Request] = queue.Queue(_MOST_WAITING)
        self.under_way: deque[_Request] = deque()
        self.only_epoch: int | None = None
        self._order, self._first = order, deque[_Request]()

    def peek(self) -> _Request:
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

    def next(self) -> Ticket | None:
        if (request := self.peek()).epoch != self.only_epoch and self.only_epoch is not None:
            return None
        self.under_way.append(self._first.popleft())
        ticket = Indexed(self._order, request.epoch, request.number).next()
        assert ticket
        ticket.slots = None  # An echo's sample is read again, which gives the same.
        return ticket.dealt(request.hand) if request.hand else ticket

    def close(self) -> None:
        pass
