"""The job's processes that are not members. They cannot be asked for anything, so room is kept for their growth."""

import time
from contextlib import suppress

import psutil

from outsize.memory.sizes import MIB
from outsize.runtime.process_tree import Usage
from outsize.supervisor.ledger import RecentPeak

_MOST_EXPECTED_GROWTH, _SMALL = 128 * MIB, 8 * MIB
_LONGEST_SUSPENSION_SECONDS = 5.0


class Outsiders:
    """Their sizes, and which of them are suspended.

    Attributes:
        headroom_bytes: What they are expected to grow by.
    """

    def __init__(self) -> None:
        self.headroom_bytes = 0
        self._held: dict[int, int] = {}
        self._peaks: dict[int, RecentPeak] = {}
        self._growing: list[int] = []
        self._suspended: dict[int, psutil.Process] = {}
        self._short_since: float | None = None

    @property
    def held_bytes(self) -> int:
        return sum(self._held.values())

    def any_large(self) -> bool:
        return any(nbytes > _SMALL for nbytes in self._held.values())

    def measure(self, usages: dict[int, Usage]) -> None:
        self._growing = [pid for pid, usage in usages.items() if usage.held > self._held.get(pid, _SMALL) + MIB]
        self._held = {pid: usage.held for pid, usage in usages.items()}
        self._peaks = {pid: self._peaks.get(pid) or RecentPeak() for pid in usages}
        peaks = {pid: self._peaks[pid].note(nbytes) for pid, nbytes in self._held.items()}
        self.headroom_bytes = sum(
            peak - self._held[pid] + min(peak, _MOST_EXPECTED_GROWTH) for pid, peak in peaks.items()
        )
        self.headroom_bytes += _MOST_EXPECTED_GROWTH * bool(self._growing or self._suspended)

    def hold_back(self, *, is_short: bool) -> None:
        """Memory can be taken faster than it is evicted. So those that grow wait, while the members make room."""
        self._short_since = (self._short_since or time.monotonic()) if is_short else None
        if self._short_since and time.monotonic() < self._short_since + _LONGEST_SUSPENSION_SECONDS:
            for pid in self._growing:
                with suppress(psutil.Error):
                    self._suspended[pid] = process = psutil.Process(pid)
                    process.suspend()
            return
        while self._suspended:
            with suppress(psutil.Error):
                self._suspended.popitem()[1].resume()
