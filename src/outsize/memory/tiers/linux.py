"""The calls to Linux that Python's own modules do not offer on a raw address."""

import ctypes
import errno
import functools
import mmap
import os
import platform
import re
import struct
import tempfile
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import NamedTuple

import numpy as np

from outsize.memory.ops.runs import PAGE
from outsize.memory.tiers.system import address_of

MADV_RANDOM, MADV_WILLNEED, MADV_DONTNEED, MADV_HUGEPAGE, MADV_NOHUGEPAGE, MADV_POPULATE_WRITE = 1, 3, 4, 14, 15, 23

_READ_WRITE, _GIB, _ZEROS = 3, 2**30, 2**22
_MAP_FIXED, MAP_NORESERVE = 0x10, 0x4000
_MREMAP_MAYMOVE_FIXED = 3
_PUNCH_HOLE, _SET_THP_DISABLE, _GET_THP_DISABLE = 3, 41, 42
_SCHED_SETATTR = {"x86_64": 314, "aarch64": 274}.get(platform.machine())
_FAILED = ctypes.c_size_t(-1).value


@functools.cache
def libc() -> ctypes.CDLL:
    library = ctypes.CDLL(None, use_errno=True)
    word, number = ctypes.c_size_t, ctypes.c_int
    for name, result, arguments in [
        ("mmap", word, [word, word, number, number, number, ctypes.c_int64]),
        ("mremap", word, [word, word, word, number, word]),
        ("mincore", number, [word, word, ctypes.c_char_p]),
        ("munmap", number, [word, word]),
        ("madvise", number, [word, word, number]),
        ("fallocate", number, [number, number, ctypes.c_int64, ctypes.c_int64]),
        ("vmsplice", ctypes.c_ssize_t, [number, ctypes.c_void_p, word, number]),
        ("prctl", number, [number, word, word, word, word]),
        ("malloc", word, [word]),
        ("realloc", word, [word, word]),
        ("free", None, [word]),
        ("sbrk", word, [ctypes.c_ssize_t]),
    ]:
        function = getattr(library, name)
        function.restype, function.argtypes = result, arguments
    return library


def _checked(address: int) -> int:
    if address == _FAILED:
        code = ctypes.get_errno()
        raise OSError(code, f"Cannot map memory: {os.strerror(code)}. Check `ulimit -v` and `sysctl vm.max_map_count`")
    return address


def map_anonymous(length: int, at: int = 0) -> int:
    flags = mmap.MAP_PRIVATE | mmap.MAP_ANONYMOUS | MAP_NORESERVE | (_MAP_FIXED if at else 0)
    return _checked(libc().mmap(at, length, _READ_WRITE, flags, -1, 0))


def map_file(descriptor: int, offset: int, length: int, at: int, *, shared: bool = True) -> None:
    flags = _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE | MAP_NORESERVE)
    _checked(libc().mmap(at, length, _READ_WRITE, flags, descriptor, offset))


def move_pages(source: int, length: int, to: int) -> None:
    _checked(libc().mremap(source, length, length, _MREMAP_MAYMOVE_FIXED, to))


def unmap(address: int, length: int) -> None:
    if length:
        libc().munmap(address, length)


def advise(address: int, length: int, advice: int) -> None:
    libc().madvise(address, length, advice)


def resident_bytes(pages: range) -> int:
    """Of anonymous memory. Of a mapped file, it is what the page cache holds."""
    states = ctypes.create_string_buffer(len(pages) // PAGE)
    return 0 if libc().mincore(pages.start, len(pages), states) else len(pages) - states.raw.count(0) * PAGE


def written_since_mapped(pages: range) -> list[range]:
    """The runs of a private mapping that have memory of their own. All of it, if the kernel does not tell."""
    try:
        with Path("/proc/self/pagemap").open("rb", buffering=0) as file:
            entries = os.pread(file.fileno(), len(pages) // PAGE * 8, pages.start // PAGE * 8)
    except OSError:
        return [pages]
    if len(entries) != len(pages) // PAGE * 8:
        return [pages]
    flags = np.frombuffer(entries, np.uint64) >> np.uint64(61)  # Present, swapped, of a file.
    is_copy = (flags >= 2) & (flags % 2 == 0)
    edges = np.flatnonzero(np.diff(is_copy, prepend=False, append=False)) * PAGE + pages.start
    return [range(start, stop) for start, stop in edges.reshape(-1, 2).tolist()]


def drop_unwritten(pages: range) -> int:
    """From a private mapping of a file, while nothing can write to it. Gives the bytes that had to stay."""
    written = [run for at in range(0, len(pages), _GIB) for run in written_since_mapped(pages[at : at + _GIB])]
    for clean in difference(pages, written):
        advise(clean.start, len(clean), MADV_DONTNEED)
    return sum(map(len, written))


def reserve(descriptor: int, offset: int, length: int) -> None:
    """Disk space, so that a write through a mapping cannot find it full.

    NFS 3 cannot, and glibc would then write to each block in turn, which with direct I/O is a round trip for each.
    """
    if not libc().fallocate(descriptor, 0, offset, length):
        return
    if (code := ctypes.get_errno()) not in (errno.EOPNOTSUPP, errno.ENOSYS, errno.EINTR):
        raise OSError(code, os.strerror(code))
    with mmap.mmap(-1, _ZEROS) as zeros, memoryview(zeros) as view:
        while length:
            written = os.pwritev(descriptor, [view[:length]], offset)
            offset, length = offset + written, length - written


def punch_hole(descriptor: int, offset: int, length: int) -> None:
    libc().fallocate(descriptor, _PUNCH_HOLE, offset, length)


def stop_using_huge_pages() -> bool:
    return not libc().prctl(_SET_THP_DISABLE, 1, 0, 0, 0)


@contextmanager
def without_huge_pages() -> Iterator[None]:
    was_off = libc().prctl(_GET_THP_DISABLE, 0, 0, 0, 0) > 0
    if not was_off:
        stop_using_huge_pages()
    try:
        yield
    finally:
        if not was_off:
            libc().prctl(_SET_THP_DISABLE, 0, 0, 0, 0)


def ask_for_short_slices() -> None:
    """From Linux 6.12 on, this thread then preempts others as soon as it wakes."""
    attributes = struct.pack("IIQiIQQQ", 48, os.SCHED_OTHER, 0, os.nice(0), 0, 100_000, 0, 0)
    if _SCHED_SETATTR:
        libc().syscall(_SCHED_SETATTR, 0, attributes, 0)


def whole_pages(address: int, nbytes: int) -> range:
    """The addresses of the pages that lie wholly inside the given bytes."""
    return range(address + -address % PAGE, (address + nbytes) // PAGE * PAGE)


class Residency:
    """The kernel's count of this process's resident memory. A reading takes a few microseconds."""

    def __init__(self) -> None:
        self._descriptor = os.open("/proc/self/statm", os.O_RDONLY)

    def total_and_file_bytes(self) -> tuple[int, int]:
        fields = os.pread(self._descriptor, 128, 0).split()
        # gVisor does not tell a file's pages apart, and gives 0. There, any growth may be theirs.
        return int(fields[1]) * PAGE, (int(fields[2]) or int(fields[1])) * PAGE


def can_map_over_memory() -> bool:
    """A sandbox may forbid fixed mappings or `mremap`, or hide the list of mappings."""
    try:
        mappings()
        with mmap.mmap(-1, PAGE) as page, tempfile.TemporaryFile() as file:
            file.truncate(PAGE)
            map_file(file.fileno(), 0, PAGE, at=address_of(page))
            move_pages(map_anonymous(PAGE), PAGE, to=address_of(page))
    except OSError:
        return False
    return True


class Mapping(NamedTuple):
    """One line of the process's memory map."""

    addresses: range
    shared: bool
    offset: int
    inode: int
    writable: bool
    path: bytes

    def is_of_data(self) -> bool:
        """Of a file on disk, other than a library."""
        is_special = self.path.startswith((b"/dev/", b"/sys/", b"/proc/", b"/memfd:")) or self.path.endswith(
            b"(deleted)"
        )
        return self.path.startswith(b"/") and not is_special and not re.search(rb"\.so(\.|$)", self.path)


def mappings() -> list[Mapping]:
    found = []
    for line in Path("/proc/self/maps").read_bytes().splitlines():
        addresses, permissions, offset, _, inode, *path = line.split(maxsplit=5)
        start, stop = (int(end, 16) for end in addresses.split(b"-"))
        is_shared, is_writable = permissions.endswith(b"s"), b"w" in permissions
        found.append(Mapping(range(start, stop), is_shared, int(offset, 16), int(inode), is_writable, b"".join(path)))
    return found


def intersection(a: range, b: range) -> range:
    return range(max(a.start, b.start), min(a.stop, b.stop))


def difference(whole: range, holes: list[range]) -> list[range]:
    parts, start = [], whole.start
    for hole in sorted((hole for hole in holes if intersection(hole, whole)), key=lambda hole: hole.start):
        parts.append(range(start, hole.start))
        start = max(start, hole.stop)
    return [part for part in (*parts, range(start, whole.stop)) if part]
