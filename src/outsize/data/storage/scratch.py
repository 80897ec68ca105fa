"""A file without a name, for what has to be unpacked or rearranged before it can be read in any order."""

import shutil
import threading
import weakref
from typing import IO, Any, Protocol

from outsize.memory.sizes import GIB, MIB, format_size
from outsize.memory.tiers import disk
from outsize.runtime.positional import pread, pwrite, read_at

_DISK_TO_LEAVE = GIB // 4


class Blob(Protocol):
    """Bytes that can be read at any place."""

    def read(self, start: int, size: int) -> bytes:
        """Shorter than `size` only at the end."""


class Scratch:
    """A temporary file with no name.

    It is read with `pread` and never mapped, so its pages do not count as the process's.
    """

    def __init__(self) -> None:
        self.folder, self.size = disk.choose_folder(None), 0
        self._file, self._lock = disk.nameless_file(self.folder), threading.Lock()
        self._checked_up_to = 0
        weakref.finalize(self, self._file.close)

    def read(self, start: int, size: int) -> bytes:
        return read_at(self._file.fileno(), start, size)

    def gather(self, starts: list[int], size: int) -> bytearray:
        descriptor = self._file.fileno()
        return bytearray().join([pread(descriptor, size, start) for start in starts])

    def append(self, data: Any) -> int:
        """Returns where it went."""
        with self._lock:
            start, self.size = self.size, self.size + memoryview(data).nbytes
        self.write(start, data)
        return start

    def write(self, start: int, data: Any) -> None:
        left = memoryview(data).cast("B")
        if (end := start + len(left)) > self._checked_up_to:
            if (free := shutil.disk_usage(self.folder).free) < len(left) + _DISK_TO_LEAVE:
                raise OSError(
                    f"Unpacking the data needs more of {self.folder}, which has {format_size(free)} free. "
                    "Set TMPDIR to a folder on a larger disk."
                )
            self._checked_up_to = end + 64 * MIB
        while left:
            written = pwrite(self._file.fileno(), left, start)
            start, left = start + written, left[written:]

    def fill_from(self, file: IO[bytes] | Any) -> "Scratch":
        while chunk := file.read(MIB):
            self.append(chunk)
        return self
