"""The accounts of torch's caching allocator.

Tensors over 1 MiB lie in segments, and take the tightest gap. Smaller ones have a pool of their own, which is only
counted. The cap is compared with the request before that is rounded up to pages.
"""

import bisect
import contextlib
import re

import torch

from outsize.runtime import private
from stand_in.clock import synchronize

MIB = 2**20
PAGE, SMALL, SMALL_PAGE = 20 * MIB, MIB, 2 * MIB
_FAR = 2**50


class Refused(torch.OutOfMemoryError):
    """The allocator's own error, which libraries catch."""


def round_up(nbytes, unit):
    return nbytes + -nbytes % unit


class Allocator:
    """One device's.

    Attributes:
        outside_bytes: What the context and the libraries hold past it.
        refuses: Asked at each allocation, so that a test can have any of them fail.
    """

    def __init__(self):
        self.capacity, self.share, self.outside_bytes = 16 * 2**30, 1.0, 0
        self.allocated = self.peak = self.flushes = 0
        self.observers, self.refuses = [], lambda: False
        self._taken, self._fixed, self._pages = [], [], set()
        self._small = self._small_reserved = 0

    @property
    def reserved(self):
        return self._small_reserved + PAGE * len(self._pages) + sum(stop - start for start, stop in self._fixed)

    @property
    def available(self):
        return self.capacity - self.outside_bytes - self.reserved

    def allocate(self, nbytes):
        """Gives what `free` takes."""
        nbytes, is_refused = round_up(nbytes, 512), nbytes and self.refuses()
        place = None if is_refused else self._try(nbytes)
        if place is None and not is_refused:
            self.flushes += 1
            self.empty_cache()
            place = self._try(nbytes)
        if place is None:
            for observer in self.observers:
                observer(0, nbytes, self.reserved, self.available)
            raise Refused(f"The stand-in is out of memory. Tried to allocate {nbytes / MIB:.2f} MiB.")
        self.allocated, self.peak = self.allocated + nbytes, max(self.peak, self.reserved)
        return place, nbytes

    @contextlib.contextmanager
    def unfailing(self):
        outer, self.refuses = self.refuses, lambda: False
        try:
            yield
        finally:
            self.refuses = outer

    def free(self, place, nbytes):
        self.allocated -= nbytes
        if nbytes <= SMALL:
            self._small -= nbytes
        else:
            self._taken.remove((place, place + nbytes))

    def empty_cache(self):
        synchronize()
        self._small_reserved = round_up(self._small, SMALL_PAGE)
        self._pages &= {page for start, stop in self._taken for page in _pages_of(start, stop) if start < _FAR}
        self._fixed = [each for each in self._fixed if any(each[0] <= start < each[1] for start, _ in self._taken)]

    def _try(self, nbytes):
        if nbytes <= SMALL:
            if self._small + nbytes > self._small_reserved:
                if not self._may_reserve(SMALL_PAGE, SMALL_PAGE):
                    return None
                self._small_reserved += SMALL_PAGE
            self._small += nbytes
            return 0
        settings = private.allocator_settings()
        most_split = int(found[1]) * MIB if (found := re.search(r"max_split_size_mb:(\d+)", settings)) else _FAR
        gaps = [(stop - start, start) for start, stop in self._gaps(self._runs_of_pages() + self._fixed)]
        suited = [gap for gap in gaps if gap[0] >= nbytes and (gap[0] < most_split or gap[0] < nbytes + PAGE)]
        start = min(suited)[1] if suited else self._reserve(nbytes, "expandable_segments:True" in settings)
        if start is not None:
            bisect.insort(self._taken, (start, start + nbytes))
        return start

    def _reserve(self, nbytes, expands):
        asked = PAGE if nbytes < 10 * MIB else round_up(nbytes, SMALL_PAGE)
        if expands:
            start = next(start for start, stop in self._gaps([(0, _FAR)]) if stop - start >= nbytes)
            fresh = set(_pages_of(start, start + nbytes)) - self._pages
            if not self._may_reserve(asked, PAGE * len(fresh)):
                return None
            self._pages |= fresh
            return start
        if not self._may_reserve(asked, asked):
            return None
        start = max((stop for _, stop in self._fixed), default=_FAR) + PAGE
        self._fixed.append((start, start + asked))
        return start

    def _may_reserve(self, asked, taken):
        return self.reserved + asked <= self.capacity * self.share and taken <= self.available

    def _runs_of_pages(self):
        runs = []
        for page in sorted(self._pages):
            start = runs.pop()[0] if runs and runs[-1][1] == page * PAGE else page * PAGE
            runs.append((start, (page + 1) * PAGE))
        return runs

    def _gaps(self, stretches):
        for at, end in stretches:
            for start, stop in self._taken[bisect.bisect(self._taken, (at,)) : bisect.bisect(self._taken, (end,))]:
                yield at, start
                at = stop
            yield at, end


def _pages_of(start, stop):
    return range(start // PAGE, -(-stop // PAGE))


allocator = Allocator()
