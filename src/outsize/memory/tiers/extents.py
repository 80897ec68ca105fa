"""Handing out stretches of a file or a buffer, and merging them again as they come back."""

import bisect
import functools
from collections import deque

from outsize.memory.tiers.forks import forks


class Extents:
    """The free stretches among `size` bytes. One that a forked child reads is free only once that has ended."""

    def __init__(self, size: int = 0, *, is_inherited: bool = True) -> None:
        """`is_inherited` says whether forked children read it. If not, any part of a stretch may be released."""
        self._is_inherited = is_inherited
        self.size = size
        self._free: list[tuple[int, int]] = [(0, size)] if size else []
        self._released: deque[tuple[int, int, int]] = deque()
        self._forks_before: dict[int, int] = {}

    def take(self, length: int) -> int | None:
        """The start of the tightest free stretch, or `None` if none is long enough."""
        self._collect_released()
        fitting = [hole for hole in self._free if hole[1] >= length]
        if not fitting:
            return None
        start, size = hole = min(fitting, key=lambda hole: hole[1])
        self._free.remove(hole)
        if size > length:
            bisect.insort(self._free, (start + length, size - length))
        if self._is_inherited:
            self._forks_before[start] = forks.count
        return start

    def is_shared(self, start: int) -> bool:
        """Whether a child still reads a stretch that is taken, so that it must not change."""
        return forks.any_alive(self._forks_before[start], forks.count)

    def release(self, start: int, length: int) -> None:
        """Only queues it, since a finalizer may call this in the middle of `take`."""
        self._released.append((start, length, forks.count))

    def end_of_taken(self) -> int:
        """Where the free stretch at the end begins."""
        self._collect_released()
        return self._free[-1][0] if self._free and sum(self._free[-1]) == self.size else self.size

    def resize(self, size: int) -> None:
        """Move the end to anywhere from `end_of_taken` on."""
        end = self.end_of_taken()
        if end < self.size:
            self._free.pop()
        if end < size:
            self._free.append((end, size - end))
        self.size = size

    def add_apart(self, length: int) -> None:
        """A free stretch at the end, which never merges with what lies before it."""
        self._free.append((self.size + 1, length))
        self.size += 1 + length

    def _collect_released(self) -> None:
        is_read = functools.cache(forks.any_alive) if self._released else forks.any_alive
        for _ in range(len(self._released)):
            start, length, forks_before_release = released = self._released.popleft()
            if start in self._forks_before and is_read(self._forks_before[start], forks_before_release):
                self._released.append(released)
                continue
            self._forks_before.pop(start, None)
            at = bisect.bisect(self._free, (start, length))
            if at < len(self._free) and self._free[at][0] == start + length:
                length += self._free.pop(at)[1]
            if at and sum(self._free[at - 1]) == start:
                at -= 1
                start, before = self._free.pop(at)
                length += before
            self._free.insert(at, (start, length))
