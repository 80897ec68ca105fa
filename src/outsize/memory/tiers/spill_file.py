"""The one file that holds what a Linux process has spilled."""

import mmap
import os
import time
import weakref
from pathlib import Path
from typing import NamedTuple

from outsize.memory.ops.runs import PAGE
from outsize.memory.policy.eviction import Link
from outsize.memory.tiers import disk, linux
from outsize.memory.tiers.extents import Extents


class Extent(NamedTuple):
    """An evicted storage's place in the spill file."""

    file: "SpillFile"
    offset: int
    length: int


class SpillFile:
    """Hands out extents whose disk space is reserved, so that writing to one cannot find the disk full.

    Attributes:
        is_inherited: It is the file of the process that forked this one, and must not be changed.
    """

    def __init__(self, folder: Path, link: Link) -> None:
        self.folder, self.is_inherited = folder, False
        self._link, self._extents = link, Extents()
        with disk.nameless_file(folder) as file:
            self.descriptor = os.dup(file.fileno())
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.inode = os.fstat(self.descriptor).st_ino
        self._bypass_page_cache()

    @property
    def size(self) -> int:
        return self._extents.size

    def reserve(self, length: int) -> Extent:
        while (start := self._extents.take(length)) is None:
            self._grow_to(self._extents.end_of_taken() + length)
        return Extent(self, start, length)

    def release(self, extent: Extent) -> None:
        self._extents.release(extent.offset, extent.length)

    def is_shared(self, extent: Extent) -> bool:
        """Whether a forked child reads it, so that it must not change."""
        return self._extents.is_shared(extent.offset)

    def shrink(self) -> None:
        """Give the disk back the free space at the end."""
        if not self.is_inherited:
            self._extents.resize(self._extents.end_of_taken())
            os.ftruncate(self.descriptor, self.size)

    def write(self, offset: int, data: memoryview) -> None:
        started, done = time.perf_counter(), 0
        try:
            while done < len(data):
                done += os.pwritev(self.descriptor, [data[done:]], offset + done)
        except OSError as error:
            raise disk.cannot_write(self.folder, error, len(data) - done) from None
        self._link.writes.record(done, time.perf_counter() - started)

    def read(self, offset: int, into: memoryview) -> None:
        started, done = time.perf_counter(), 0
        while done < len(into):
            count = os.preadv(self.descriptor, [into[done:]], offset + done)
            if not count:
                raise disk.cut_short(self.folder)
            done += count
        self._link.reads.record(done, time.perf_counter() - started)

    def _grow_to(self, size: int) -> None:
        if size <= self.size:  # A finalizer has just freed enough.
            return
        try:
            linux.reserve(self.descriptor, self.size, size - self.size)
        except OSError as error:
            os.ftruncate(self.descriptor, self.size)  # A failed call keeps what it had got.
            raise disk.cannot_write(self.folder, error, size - self.size) from None
        self._extents.resize(size)

    def _bypass_page_cache(self) -> None:
        """Use direct I/O where it works: it costs almost no CPU, and pushes nothing else out of RAM.

        On NFS it also has a write tell of a full disk at once, where the cache would take it and fail later.
        """
        import fcntl  # Not on Windows.

        flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            with mmap.mmap(-1, PAGE) as page:
                os.pwritev(self.descriptor, [page], 0)
        except OSError:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags)
        os.ftruncate(self.descriptor, 0)
