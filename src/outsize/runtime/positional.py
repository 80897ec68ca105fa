"""Reading and writing at a place in a file that threads share. Windows has no `pread`, so there they take turns."""

import os
import sys
import threading

if sys.platform == "win32":
    _turn = threading.Lock()

    def pread(descriptor: int, size: int, start: int, /) -> bytes:
        with _turn:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.read(descriptor, size)

    def pwrite(descriptor: int, data: memoryview, start: int, /) -> int:
        with _turn:
            os.lseek(descriptor, start, os.SEEK_SET)
            return os.write(descriptor, data)

else:
    pread, pwrite = os.pread, os.pwrite


def read_at(descriptor: int, start: int, size: int) -> bytes:
    """Shorter than `size` only at the end."""
    data = pread(descriptor, size, start)
    while len(data) < size and (more := pread(descriptor, size - len(data), start + len(data))):
        data += more  # One call gives 2 GiB at most.
    return data
