"""Places where evicted storages lie. Each has an address, so what lies there can still be read in place."""

import mmap
import os
import sys
import weakref
from pathlib import Path
from typing import NamedTuple

from torch import Tensor

from outsize.memory.ops.runs import PAGE
from outsize.memory.sizes import MIB
from outsize.memory.tiers import disk, system
from outsize.memory.tiers.extents import Extents
from outsize.runtime import private

_SMALLEST_FILE = 64 * MIB


class ArenaSlot(NamedTuple):
    """An evicted storage's place in an arena."""

    arena: "Arena"
    offset: int
    length: int

    @property
    def address(self) -> int:
        return self.arena.address + self.offset

    def is_shared(self) -> bool:
        """Whether a forked child reads it, so that it must not change."""
        return self.arena.extents.is_shared(self.offset)

    def release(self) -> None:
        self.arena.extents.release(self.offset, self.length)


class Arena:
    """A stretch of addresses that is handed out in slots."""

    def __init__(self, address: int, size: int) -> None:
        self.address, self.extents = address, Extents(size)

    def take(self, nbytes: int) -> ArenaSlot | None:
        length = nbytes + -nbytes % PAGE
        offset = self.extents.take(length)
        return None if offset is None else ArenaSlot(self, offset, length)


class PinnedArena(Arena):
    """Host memory that a GPU can reach directly, at the same address."""

    def __init__(self, memory: Tensor) -> None:
        super().__init__(private.address_of(memory.untyped_storage()), len(memory))
        self.memory = memory


class FileArena(Arena):
    """A mapped file. The engine reads and writes the file itself, so that the mapping takes no memory."""

    def __init__(self, folder: Path, size: int) -> None:
        self.folder, self._file = folder, disk.nameless_file(folder)
        weakref.finalize(self, self._file.close).atexit = False
        self._file.truncate(size)
        self._mappings: list[mmap.mmap] = []
        self._private: set[int] = set()
        super().__init__(self._map(size, mmap.ACCESS_WRITE), size)

    def take(self, nbytes: int) -> ArenaSlot | None:
        slot = super().take(nbytes)
        if slot and sys.platform == "linux":  # A full disk that is met through the mapping would be a SIGBUS.
            try:
                os.posix_fallocate(self._file.fileno(), slot.offset, slot.length)
            except OSError:
                slot.release()
                raise
        return slot

    def write(self, offset: int, data: memoryview) -> None:
        try:
            self._file.seek(offset)
            while data:
                data = data[self._file.write(data) :]
        except OSError as error:
            raise disk.cannot_write(self.folder, error, len(data)) from None

    def read(self, offset: int, into: memoryview) -> None:
        self._file.seek(offset)
        while into:
            if not (count := self._file.readinto(into)):  # type: ignore[attr-defined]
                raise disk.cut_short(self.folder)
            into = into[count:]

    def let_go(self) -> None:
        """Give back the pages that were touched through the mapping. The file keeps the bytes."""
        if not self._private:  # Their writes are in no file.
            system.let_go(self._mappings[0])

    def set_private(self, slot: ArenaSlot, is_private: bool) -> None:
        """Keep what is written at the slot's address out of the file, or end that. A sandbox may raise `OSError`."""
        system.map_over(slot.address, slot.length, self._file.fileno(), slot.offset, shared=not is_private)
        (self._private.add if is_private else self._private.discard)(slot.offset)

    def private_address(self) -> int:
        """The address of a mapping whose writes reach nobody else."""
        if len(self._mappings) == 1:
            self._map(self.extents.size, mmap.ACCESS_COPY)
        return system.address_of(self._mappings[1])

    def _map(self, size: int, access: int) -> int:
        self._mappings.append(mmap.mmap(self._file.fileno(), size, access=access))
        return system.address_of(self._mappings[-1])


class FileArenas:
    """The arenas on disk. A mapping cannot grow, so there are several, each larger than the last."""

    def __init__(self) -> None:
        self.folder = Path()
        self.arenas: list[FileArena] = []

    def take(self, nbytes: int) -> ArenaSlot:
        try:
            for arena in self.arenas:
                if arena.folder == self.folder and (slot := arena.take(nbytes)):
                    return slot
            self.drop_empty()
            size = max(nbytes + -nbytes % MIB, _SMALLEST_FILE, sum(s.extents.size for s in self.arenas) // 4)
            self.arenas.append(FileArena(self.folder, size))
        except OSError as error:
            raise error if error.errno is None else disk.cannot_write(self.folder, error, nbytes) from None
        return self.take(nbytes)

    def drop_empty(self) -> None:
        self.arenas = [arena for arena in self.arenas if arena.extents.end_of_taken()]
