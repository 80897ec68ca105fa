"""Saying "I am using this" with an empty file, which counts while its process lives and keeps it fresh."""

import math
import re
import secrets
import threading
import time
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from typing import NamedTuple

from outsize.weights.exchange import owners
from outsize.weights.exchange.place import Place

_FOLDER = "holds"
_NAME = re.compile(rf"([\w-]+)\.({owners.OWNER})\.[0-9a-f]+\.(\d{{1,9}})", re.ASCII)
_RENEWALS_IN_A_LEASE = 4


class _Listed(NamedTuple):
    """A lease as a listing shows it."""

    name: str
    key: str
    owner: str
    lease_seconds: int


class Lease:
    """One process's claim on a key. Several may hold the same key.

    Attributes:
        has_lapsed: It went unrenewed for a whole lease, as in a laptop's sleep, so others may have ignored it.
    """

    def __init__(self, place: Place, key: str, lease_seconds: float) -> None:
        self._place, self._lease_seconds = place, lease_seconds
        self._name = f"{key}.{owners.this_process()}.{secrets.token_hex(4)}.{math.ceil(lease_seconds)}"
        self._renewed, self.has_lapsed = time.time(), False  # The monotonic clock stops in a sleep.

    def renew(self) -> None:
        started = time.time()
        self._place.touch(f"{_FOLDER}/{self._name}")
        self.has_lapsed |= time.time() - self._renewed >= self._lease_seconds
        self._renewed = started

    def keys_of_others(self) -> set[str]:
        """What they hold now. Holds that no longer count are deleted."""
        names = (_NAME.fullmatch(name) for name in self._place.names(_FOLDER) if name != self._name)
        others = [_Listed(name[0], name[1], name[2], int(name[3])) for name in names if name]
        now = self._store_time() if others else 0.0
        return {each.key for each in others if self._counts(each, now)}

    def _store_time(self) -> float:
        """A little early, which errs towards keeping. No two machines' clocks are ever compared."""
        try:
            return self._place.modified(f"{_FOLDER}/{self._name}")
        except FileNotFoundError:
            return -math.inf

    def _counts(self, other: _Listed, now: float) -> bool:
        name = f"{_FOLDER}/{other.name}"
        with suppress(FileNotFoundError):
            if not owners.has_died(other.owner) and now - self._place.modified(name) <= other.lease_seconds:
                return True
            self._place.delete(name)
        return False

    def _keep_fresh(self, released: threading.Event) -> None:
        while not released.wait(self._lease_seconds / _RENEWALS_IN_A_LEASE):
            with suppress(OSError):
                self.renew()

    @contextmanager
    def taken(self) -> Iterator["Lease"]:
        self.renew()
        released = threading.Event()
        thread = threading.Thread(target=self._keep_fresh, args=[released], name="outsize-hold", daemon=True)
        thread.start()
        try:
            yield self
        finally:
            released.set()
            thread.join()
            with suppress(OSError):  # It then expires.
                self._place.delete(f"{_FOLDER}/{self._name}")
