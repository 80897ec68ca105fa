"""A member's connection to the supervisor."""

import os
import threading
import time
from collections.abc import Callable
from multiprocessing.connection import Client
from typing import Any

from outsize.memory.sizes import MIB
from outsize.memory.tiers import system
from outsize.supervisor import messages
from outsize.supervisor.messages import NO_CAP, Connection, Offer, Status

_TOTALS = ("written_bytes", "read_bytes")
# So that the next small operation need not ask again.
_SLACK = 4 * MIB
_SECONDS_BETWEEN_TOTALS = 0.2
# Others may free their memory soon: a worker ends its batch, or a rank its operation.
_SECONDS_TO_INSIST, _SECONDS_TO_INSIST_ALONE, _SECONDS_BETWEEN_TRIES = 60.0, 1.0, 0.05


class Membership:
    """What the engine knows as its `Supervisor`. Without one, as after the job's end, there is no cap.

    Attributes:
        describe: Gives the fields of the status that only the engine knows.
    """

    def __init__(self, address: str) -> None:
        self.describe: Callable[[], dict[str, Any]] = dict
        self._address, self._inherited = address, dict.fromkeys(_TOTALS, 0)
        self._begin(Status(os.getpid()), system.held_bytes())

    def _begin(self, status: Status, cap_bytes: int) -> None:
        self.cap_bytes, self.most_bytes, self._spare_bytes = cap_bytes, NO_CAP, NO_CAP
        self._connection: Connection | None = None
        self._lower_offer: Offer | None = None
        self._status, self._sent, self._lock = status, Status(0), threading.RLock()
        self._is_cut_off, self._next_totals, self._members = False, 0.0, 1

    def start_afresh(self) -> None:
        if self._connection:
            self._connection.close()
        figures = self.describe()
        margin, self._inherited = figures["margin_bytes"], {name: figures[name] for name in _TOTALS}
        self._begin(Status(os.getpid(), stage="forked", margin_bytes=margin), system.held_bytes() + margin)

    def _own_figures(self) -> dict[str, Any]:
        figures = self.describe()
        return figures | {name: figures[name] - self._inherited[name] for name in figures.keys() & _TOTALS}

    def tell(self, **news: Any) -> None:
        with self._lock:
            self._status = self._status._replace(**self._own_figures() | news)
            self._talk()
            self._status = self._sent = self._status._replace(fixed_bytes=None, asks_for=None, report=None)

    def exchange(self, forked_bytes: int) -> None:
        if not self._lock.acquire(blocking=False):  # Another thread is waiting for an answer, and hears all.
            return
        try:
            self._status = self._status._replace(forked_bytes=forked_bytes)
            if time.monotonic() > self._next_totals:
                self._next_totals = time.monotonic() + _SECONDS_BETWEEN_TOTALS
                self._status = self._status._replace(**self._own_figures())
            self._talk()
        finally:
            self._lock.release()

    def accept_offer(self) -> None:
        if self._lower_offer:
            with self._lock:
                if offer := self._lower_offer:
                    self._accept(offer)
                    self._talk()

    def report_fixed(self, fixed_bytes: int) -> None:
        self.tell(fixed_bytes=fixed_bytes)

    def ask_for_spare(self, nbytes: int) -> bool:
        wanted = self.cap_bytes + nbytes
        return wanted + _SLACK <= self._spare_bytes and self._ask(wanted, is_needed=False)

    def ask_for_needed(self, nbytes: int, *, insist: bool) -> bool:
        wanted, started = self.cap_bytes + nbytes, time.monotonic()
        if wanted > self.most_bytes and not insist:
            return False
        while not self._ask(wanted, is_needed=True):
            if not insist or time.monotonic() > started + self._patience_seconds:
                return False
            self.accept_offer()  # Or two that insist would keep each other waiting.
            time.sleep(_SECONDS_BETWEEN_TRIES)
        return True

    @property
    def _patience_seconds(self) -> float:
        return _SECONDS_TO_INSIST if self._members > 1 else _SECONDS_TO_INSIST_ALONE

    def _ask(self, wanted: int, **news: Any) -> bool:
        with self._lock:
            self.tell(asks_for=wanted + _SLACK, **news)
        return self.cap_bytes >= wanted

    def _talk(self) -> None:
        """Send the status if it is new, and hear the offers. A request waits for its answer."""
        if self._is_cut_off:
            return
        try:
            connection = self._connection = self._connection or Client(self._address)
            is_waiting = self._status.asks_for is not None
            while True:
                if self._status != self._sent:
                    messages.send(connection, self._status)
                    self._status = self._sent = self._status._replace(fixed_bytes=None, asks_for=None)
                if not (is_waiting or connection.poll()):
                    return
                self._hear(offer := messages.receive(connection, Offer))
                is_waiting &= not offer.is_answer
        except (OSError, EOFError):
            self._is_cut_off, self.cap_bytes, self._lower_offer = True, NO_CAP, None

    def _hear(self, offer: Offer) -> None:
        self.most_bytes, self._spare_bytes, self._lower_offer = offer.most_bytes, offer.spare_bytes, offer
        self._members = offer.members
        if offer.cap_bytes >= self.cap_bytes:
            self._accept(offer)

    def _accept(self, offer: Offer) -> None:
        self.cap_bytes, self._lower_offer = offer.cap_bytes, None
        self._status = self._status._replace(accepted=offer.number)
