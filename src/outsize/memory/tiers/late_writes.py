"""Mapping a file over memory that a native thread may be filling, since such a thread cannot be paused.

A pipe keeps hold of the old pages. So what reached them between the copy and the mapping can be carried over.
"""

import ctypes
import mmap
import os
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress

import numpy as np

from outsize.memory.sizes import MIB
from outsize.memory.threads import safepoint
from outsize.memory.tiers import linux, system
from outsize.memory.tiers.spill_file import SpillFile

LARGEST_MOVE = 4 * MIB
# The most that Linux lets a user's pipe hold.
_PIPE = MIB


def move_to_file(pages: range, file: SpillFile, offset: int) -> None:
    """Up to `LARGEST_MOVE` bytes, while Python's threads are paused. If it raises, they are where they were."""
    memory, copy = system.bytes_at(pages.start, len(pages)), memoryview(mmap.mmap(-1, len(pages)))

    def take_copy() -> None:
        copy[:] = memory

    # A write to a page that is untouched, or shared with a fork, would go to another than the pipe holds.
    linux.advise(pages.start, len(pages), linux.MADV_POPULATE_WRITE)
    with ExitStack() as stack:
        pipes = {at: stack.enter_context(_holding(pages[at : at + _PIPE])) for at in range(0, len(pages), _PIPE)}
        safepoint.copy_undisturbed(take_copy)
        file.write(offset, copy)
        linux.map_file(file.descriptor, offset, len(pages), at=pages.start)
        for at, pipe in pipes.items():
            last = np.frombuffer(os.read(pipe, _PIPE), np.uint8)
            copied, mapped = (np.frombuffer(each, np.uint8, len(last), at) for each in (copy, memory))
            if (is_late := last != copied).any():
                np.copyto(mapped, last, where=is_late & (mapped == copied))


@contextmanager
def _holding(pages: range) -> Iterator[int]:
    """A pipe from which those very pages are read, as they are then. It is empty where the system cannot do that."""
    import fcntl  # Not on Windows.

    reading, writing = os.pipe()
    try:
        with suppress(OSError):
            fcntl.fcntl(writing, fcntl.F_SETPIPE_SZ, _PIPE)
        linux.libc().vmsplice(writing, (ctypes.c_size_t * 2)(pages.start, len(pages)), 1, os.SPLICE_F_NONBLOCK)
        os.close(writing)
        yield reading
    finally:
        os.close(reading)
