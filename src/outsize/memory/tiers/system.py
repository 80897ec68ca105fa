"""What each operating system says of a process's memory, and how it is asked to take some back."""

import ctypes
import functools
import mmap
import os
import sys
from pathlib import Path

import psutil

from outsize.memory.sizes import KIB, MIB

# Kernels' code being paged in, threads' stacks and buffers, and Python's own objects.
MARGIN = 12 * MIB + min(os.cpu_count() or 1, 64) * MIB

_MAP_FIXED = 0x10  # On Linux and macOS.
_Memory = ctypes.c_char * 2**46


class _MacUsage(ctypes.Structure):
    """`rusage_info_v0`, from <sys/resource.h>."""

    _fields_ = (
        ("uuid", ctypes.c_uint8 * 16),
        ("times_and_counts", ctypes.c_uint64 * 5),
        ("wired_size", ctypes.c_uint64),
        ("resident_size", ctypes.c_uint64),
        ("phys_footprint", ctypes.c_uint64),
        ("start_and_exit", ctypes.c_uint64 * 2),
    )


def held_bytes() -> int:
    """The resident set. On macOS the footprint, since memory that is compressed there is not resident."""
    if sys.platform == "darwin":
        usage = _MacUsage()
        if not _c_library().proc_pid_rusage(os.getpid(), 0, ctypes.byref(usage)):
            return usage.phys_footprint
    return _process(os.getpid()).memory_info().rss


def high_water_bytes() -> int:
    """The most that `held_bytes` has ever been, or 0 where the system does not say."""
    if sys.platform == "win32":
        return _process(os.getpid()).memory_info().peak_wset
    if sys.platform != "linux":
        return 0
    after_label = Path("/proc/self/status").read_bytes().partition(b"VmHWM:")[2].split()
    return int(after_label[0]) * KIB if after_label else 0


def trim_allocator() -> None:
    """Return the memory that `malloc` holds free."""
    if sys.platform == "darwin":
        _c_library().malloc_zone_pressure_relief(None, ctypes.c_size_t(0))
    elif sys.platform != "win32" and hasattr(_c_library(), "malloc_trim"):
        _c_library().malloc_trim(0)


def discard_pages(address: int, nbytes: int) -> None:
    """Of memory that is about to be freed, where the allocator cannot be asked to give it back."""
    if sys.platform == "win32":
        start, stop = address + -address % mmap.PAGESIZE, (address + nbytes) // mmap.PAGESIZE * mmap.PAGESIZE
        ctypes.windll.kernel32.DiscardVirtualMemory(ctypes.c_void_p(start), ctypes.c_size_t(stop - start))


def let_go(mapping: mmap.mmap) -> None:
    """Take the pages of a shared mapping out of the process's count."""
    if sys.platform == "win32":  # On pages that are not locked, this is the documented effect.
        ctypes.windll.kernel32.VirtualUnlock(ctypes.c_void_p(address_of(mapping)), ctypes.c_size_t(len(mapping)))
    else:
        mapping.madvise(mmap.MADV_DONTNEED)


def map_over(address: int, length: int, descriptor: int, offset: int, *, shared: bool) -> None:
    """Put a part of a file at an address that is mapped already. Not on Windows."""
    assert sys.platform != "win32"
    word, flags = ctypes.c_size_t, _MAP_FIXED | (mmap.MAP_SHARED if shared else mmap.MAP_PRIVATE)
    call = ctypes.CFUNCTYPE(word, word, word, *[ctypes.c_int] * 3, ctypes.c_int64, use_errno=True)(
        ("mmap", _c_library())
    )
    if call(address, length, mmap.PROT_READ | mmap.PROT_WRITE, flags, descriptor, offset) != address:
        raise OSError(ctypes.get_errno(), "Cannot map a file over memory")


def address_of(mapping: mmap.mmap) -> int:
    return ctypes.addressof(ctypes.c_char.from_buffer(mapping))


def bytes_at(address: int, length: int) -> memoryview:
    # One array type for every length, since ctypes keeps each type that it makes.
    return memoryview(_Memory.from_address(address)).cast("B")[:length]


@functools.lru_cache(maxsize=1)
def _process(identifier: int) -> psutil.Process:
    return psutil.Process(identifier)


@functools.cache
def _c_library() -> ctypes.CDLL:
    return ctypes.CDLL(None)
