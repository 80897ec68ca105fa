"""Moving memory to a file and back while a native thread may be filling it, since such a thread cannot be paused.

What reached the old pages between the copy and the new mapping is carried over. On the way out, a pipe keeps hold of
them for that. That is exact for bytes that change once. So memory in which the same bytes are seen to change again, as
in a ring buffer, is not moved.
"""

import ctypes
import mmap
import os
import time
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
# Once a write has been seen, so many of the changed words are looked at so often, a millisecond apart.
_WATCHED_WORDS, _LOOKS = 1024, 20


def move_to_file(pages: range, file: SpillFile, offset: int) -> bool:
    """Up to `LARGEST_MOVE` bytes, while Python's threads are paused. Gives whether they have been moved."""
    memory, copy = system.bytes_at(pages.start, len(pages)), memoryview(mmap.mmap(-1, len(pages)))

    def take_copy() -> None:
        copy[:] = memory

    # A write to a page that is untouched, or shared with a fork, would go to another than the pipe holds.
    linux.advise(pages.start, len(pages), linux.MADV_POPULATE_WRITE)
    with ExitStack() as stack:
        pipes = {at: stack.enter_context(_holding(pages[at : at + _PIPE])) for at in range(0, len(pages), _PIPE)}
        safepoint.copy_undisturbed(take_copy)
        file.write(offset, copy)
        if _is_being_rewritten(memory, copy):
            return False
        linux.map_file(file.descriptor, offset, len(pages), at=pages.start)
        for at, pipe in pipes.items():
            _carry_over(memoryview(os.read(pipe, _PIPE)), copy[at:], memory[at:])
    return True


def move_from_file(pages: range, file: SpillFile, offset: int, aside: int) -> bool:
    """Put the pages at `aside`, into which the file has been read, in the place of its mapping. False if some stay."""
    has_moved_all = True
    copy, last = (memoryview(mmap.mmap(-1, min(LARGEST_MOVE, len(pages)))) for _ in range(2))
    for at in range(0, len(pages), LARGEST_MOVE):
        length = min(LARGEST_MOVE, len(pages) - at)
        copy[:length] = system.bytes_at(aside + at, length)
        is_in_use = linux.resident_bytes(pages[at : at + length])  # Or looking would read the disk once more.
        if is_in_use and _is_being_rewritten(system.bytes_at(pages.start + at, length), copy):
            linux.unmap(aside + at, length)
            has_moved_all = False
            continue
        linux.move_pages(aside + at, length, to=pages.start + at)
        with suppress(OSError):  # It was read a moment ago, and a move that is half done cannot be given up.
            file.read(offset + at, last[:length])
            _carry_over(last[:length], copy, system.bytes_at(pages.start + at, length))
    return has_moved_all


def _is_being_rewritten(memory: memoryview, copy: memoryview) -> bool:
    current, copied = (np.frombuffer(each, np.uint64, len(memory) // 8) for each in (memory, copy))
    words = np.flatnonzero(current != copied)
    words = words[:: len(words) // _WATCHED_WORDS + 1]
    seen = current[words].view(np.uint8)
    has_changed = seen != copied[words].view(np.uint8)
    for _ in range(_LOOKS if len(words) else 0):
        time.sleep(1e-3)
        if (current[words].view(np.uint8) != seen)[has_changed].any():
            return True
    return False


def _carry_over(old_pages: memoryview, copy: memoryview, new_pages: memoryview) -> None:
    last, copied, current = (np.frombuffer(each, np.uint8, len(old_pages)) for each in (old_pages, copy, new_pages))
    if not np.array_equal(last.view(np.uint64), copied.view(np.uint64)):
        np.copyto(current, last, where=(last != copied) & (current == copied))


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
