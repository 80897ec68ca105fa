"""The file that holds spilled storages. It has no name, so the system removes it however the process ends."""

import bisect
import errno
import os
import shutil
import tempfile
import time
import weakref
from collections import deque
from pathlib import Path
from typing import NamedTuple

import psutil

from outsize.memory.errors import SpillError
from outsize.memory.policy import Link
from outsize.memory.runs import PAGE
from outsize.memory.sizes import format_size

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_ELSEWHERE = "Give `spill_dir` (`--spill-dir` on the command line) a writable folder on a disk with room."


class Extent(NamedTuple):
    file: "SpillFile"
    offset: int
    length: int


class SpillFile:
    """Hands out extents whose disk space is reserved, so that writing to one cannot find the disk full.

    Attributes:
        sealed: A forked child reads this file too, so no extent of it may be changed or used again.
    """

    def __init__(self, folder: Path, link: Link) -> None:
        self.folder, self.sealed, self.size = folder, False, 0
        self._link = link
        self._free: list[tuple[int, int]] = []
        self._released: deque[tuple[int, int]] = deque()
        try:
            with tempfile.TemporaryFile(dir=folder, prefix="outsize-") as file:
                self.descriptor = os.dup(file.fileno())
        except OSError as error:
            raise SpillError(f"Cannot write a spill file in {folder}: {error.strerror}. {_ELSEWHERE}") from None
        weakref.finalize(self, os.close, self.descriptor).atexit = False
        self.inode = os.fstat(self.descriptor).st_ino
        self._bypass_page_cache()

    def reserve(self, length: int) -> Extent:
        self._collect_released()
        fitting = [hole for hole in self._free if hole[1] >= length]
        if fitting:
            start, size = hole = min(fitting, key=lambda hole: hole[1])
            self._free.remove(hole)
            if size > length:
                bisect.insort(self._free, (start + length, size - length))
            return Extent(self, start, length)
        ends_free = bool(self._free) and sum(self._free[-1]) == self.size
        start = self._free[-1][0] if ends_free else self.size
        self._grow_to(start + length)
        if ends_free:
            self._free.pop()
        return Extent(self, start, length)

    def release(self, extent: Extent) -> None:
        """Only queues it, since a finalizer may call this in the middle of `reserve`."""
        self._released.append((extent.offset, extent.length))

    def shrink(self) -> None:
        """Give the disk back the free space at the end."""
        self._collect_released()
        if self._free and sum(self._free[-1]) == self.size and not self.sealed:
            self.size = self._free.pop()[0]
            os.ftruncate(self.descriptor, self.size)

    def write(self, offset: int, data: memoryview) -> None:
        started, done = time.perf_counter(), 0
        try:
            while done < len(data):
                done += os.pwritev(self.descriptor, [data[done:]], offset + done)
        except OSError as error:
            raise SpillError(f"Cannot write to the spill file in {self.folder}: {error}. {_ELSEWHERE}") from None
        self._link.writes.record(done, time.perf_counter() - started)

    def read(self, offset: int, into: memoryview) -> None:
        started, done = time.perf_counter(), 0
        while done < len(into):
            count = os.preadv(self.descriptor, [into[done:]], offset + done)
            if not count:
                raise SpillError(f"The spill file in {self.folder} was cut short by something else.")
            done += count
        self._link.reads.record(done, time.perf_counter() - started)

    def _grow_to(self, size: int) -> None:
        try:
            os.posix_fallocate(self.descriptor, self.size, size - self.size)
        except OSError as error:
            os.ftruncate(self.descriptor, self.size)  # A failed call keeps what it had got.
            full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
            raise SpillError(
                f"{'The disk is full' if full else 'The disk failed'} ({error.strerror}): the spill file in "
                f"{self.folder} holds {format_size(self.size)} and needs {format_size(size - self.size)} more, with "
                f"{format_size(shutil.disk_usage(self.folder).free)} free. No tensor was damaged. "
                f"{_ELSEWHERE} Or free some space, or raise the limit."
            ) from None
        self.size = size

    def _collect_released(self) -> None:
        while self._released:
            start, length = self._released.pop()
            at = bisect.bisect(self._free, (start, length))
            if at < len(self._free) and self._free[at][0] == start + length:
                length += self._free.pop(at)[1]
            if at and sum(self._free[at - 1]) == start:
                at -= 1
                start, before = self._free.pop(at)
                length += before
            self._free.insert(at, (start, length))

    def _bypass_page_cache(self) -> None:
        """Use direct I/O where it works: it costs almost no CPU, and pushes nothing else out of RAM."""
        import fcntl  # Not on Windows.
        import mmap

        flags = fcntl.fcntl(self.descriptor, fcntl.F_GETFL)
        try:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags | os.O_DIRECT)
            os.posix_fallocate(self.descriptor, 0, PAGE)
            with mmap.mmap(-1, PAGE) as page:
                os.pwritev(self.descriptor, [page], 0)
        except OSError:
            fcntl.fcntl(self.descriptor, fcntl.F_SETFL, flags)
        os.ftruncate(self.descriptor, 0)


def choose_folder(asked: str | os.PathLike[str] | None) -> Path:
    """The folder that was asked for, made if need be, or else the first usual one that is on a real disk."""
    if asked is None:
        usual = [Path(folder) for folder in (tempfile.gettempdir(), "/var/tmp", os.environ.get("HOME", "."), ".")]
        for folder in usual:
            if os.access(folder, os.W_OK | os.X_OK) and _file_system(folder) not in _IN_MEMORY:
                return folder.resolve()
        raise SpillError(f"None of {', '.join(map(str, usual))} is a writable folder on a real disk. {_ELSEWHERE}")
    folder = Path(asked).expanduser().resolve()
    if (kind := _file_system(folder)) in _IN_MEMORY:
        raise SpillError(f"{folder} is kept in RAM ({kind}), so spilling there would free nothing. {_ELSEWHERE}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SpillError(f"Cannot use {folder} as the spill folder: {reason}. {_ELSEWHERE}") from None
    return folder


def _file_system(folder: Path) -> str:
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[mount] for mount in (folder, *folder.parents) if mount in kinds), "")
