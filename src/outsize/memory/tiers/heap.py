"""Making `malloc` serve tensors from reused memory and huge pages, and give back what is free.

By default glibc maps each large block afresh, and a kernel then spends much of its time on 4 KiB page
faults. But `malloc` looks among its free chunks before it maps anything. So it is handed one vast
free chunk of untouched address space, marked for huge pages. That serves every allocation of every
kernel with no change to torch, and `malloc_trim` returns the free parts when room runs short.
"""

import ctypes
import os
from contextlib import ExitStack
from pathlib import Path

from outsize.memory.sizes import GIB, MIB
from outsize.memory.tiers import linux
from outsize.memory.tiers.host import HUGE_PAGE

_M_TRIM_THRESHOLD, _M_MMAP_THRESHOLD, _M_MMAP_MAX = -1, -3, -4
_DEFAULT_MMAP_MAX = 65536
# glibc cannot be told to adapt its thresholds again. These are the values that they adapt up to.
_SETTLED_MMAP_THRESHOLD, _SETTLED_TRIM_THRESHOLD = 32 * MIB, 64 * MIB
_ADDRESS_SPACE = 64 * GIB


class Heap:
    """The tuning of the process's allocator, from `tune` to `restore`.

    Attributes:
        trims: `malloc_trim` really returns freed tensors. It does not under jemalloc, tcmalloc or musl.
        huge_pages: Memory may become resident 2 MiB at a time.
    """

    def __init__(self) -> None:
        self._libc = linux.libc()
        self._is_glibc = hasattr(self._libc, "gnu_get_libc_version")
        self._areas: list[range] = []
        self._keystone = 0
        self._advised = False
        self._undo = ExitStack()
        self.trims = False
        self.huge_pages = False

    def tune(self, *, huge_pages: bool) -> None:
        self.huge_pages = gets_huge_pages(asked=huge_pages)
        self._advised = self.huge_pages and not gets_huge_pages(asked=False)
        if not self.huge_pages:  # NumPy asks for them too, and its advice stays on the heap after the array has gone.
            self._undo.enter_context(linux.without_huge_pages())
        self.return_freed_memory()
        self.trims = self._is_glibc and self._is_in_use()
        if self.trims and _address_space_is_free():
            self._make_free_chunk()

    def return_freed_memory(self) -> None:
        # Other threads have heaps of their own, which a trim does not empty. Keep large blocks out of them.
        if self._is_glibc:
            self._libc.mallopt(_M_MMAP_THRESHOLD, MIB)
            self._libc.mallopt(_M_TRIM_THRESHOLD, MIB)

    def restore(self) -> None:
        self._undo.close()
        if not self._is_glibc:
            return
        for area in self._areas if self._advised else []:
            linux.advise(area.start, len(area), linux.MADV_NOHUGEPAGE)
        self._libc.free(self._keystone)
        self._areas, self._keystone, self._advised = [], 0, False
        self._libc.mallopt(_M_MMAP_THRESHOLD, _SETTLED_MMAP_THRESHOLD)
        self._libc.mallopt(_M_TRIM_THRESHOLD, _SETTLED_TRIM_THRESHOLD)

    def fresh_pages(self, length: int, at: int = 0) -> int:
        address = linux.map_anonymous(length, at)
        if self._advised:
            linux.advise(address, length, linux.MADV_HUGEPAGE)
        return address

    def aligned_pages(self, length: int, phase: int) -> int:
        """Fresh ones, which begin that far behind the start of a huge page."""
        start = self.fresh_pages(length + HUGE_PAGE)
        lead = (phase - start) % HUGE_PAGE
        linux.unmap(start, lead)
        linux.unmap(start + lead + length, HUGE_PAGE - lead)
        return start + lead

    def is_tuned_here(self) -> bool:
        """Whether this thread's large blocks come from the vast chunk. Other threads have heaps of their own."""
        if not self._areas or not (chunk := self._take_free_chunk(256 * MIB)):
            return False
        self._libc.free(chunk)
        return True

    def take_free_chunks(self, smallest: int) -> list[range]:
        """All of the heap's, down to that size."""
        taken, size = [], _largest_request()
        while size >= smallest:
            if chunk := self._take_free_chunk(size):
                taken.append(range(chunk, chunk + size))
            else:
                size //= 2
        return taken

    def _take_free_chunk(self, nbytes: int) -> int:
        top = self._libc.sbrk(0)
        if (chunk := self._libc.malloc(nbytes)) > top - nbytes:  # It is fresh memory.
            self._libc.free(chunk)
            return 0
        return int(chunk)

    def _is_in_use(self) -> bool:
        """Whether `malloc` is glibc's own, and not a preloaded one."""
        return bool(_address_of(self._libc, "malloc") == _address_of(self._libc, "__libc_malloc")) and not any(
            name in os.environ.get("LD_PRELOAD", "") for name in ("tcmalloc", "jemalloc", "mimalloc")
        )

    def _make_free_chunk(self) -> None:
        piece = _largest_request()
        self._libc.mallopt(_M_MMAP_MAX, -(2**31))  # Freeing an array's header takes the count below 0.
        chunks = [chunk for _ in range(_ADDRESS_SPACE // piece + 1) if (chunk := self._libc.malloc(piece))]
        self._libc.mallopt(_M_MMAP_MAX, _DEFAULT_MMAP_MAX)
        in_heap = sorted(chunk for chunk in chunks if chunk < self._libc.sbrk(0))
        if in_heap:
            # A few bytes stay in use at the top, or `free` would hand the rest back to the kernel.
            chunks.remove(in_heap[-1])
            self._keystone = self._libc.realloc(in_heap.pop(), 16)
        self._areas = [linux.whole_pages(chunk, piece) for chunk in in_heap]
        for area in self._areas:
            self.fresh_pages(len(area), at=area.start)  # Unreserved, so that `fork` is not refused.
        for chunk in chunks:
            self._libc.free(chunk)


def gets_huge_pages(*, asked: bool) -> bool:
    policy = _read("/sys/kernel/mm/transparent_hugepage/enabled")
    return "[always]" in policy or (asked and "[madvise]" in policy)


def _largest_request() -> int:
    """The kernel refuses one for more than the machine has, and `malloc` then moves the thread to another heap."""
    return min(4 * GIB, os.sysconf("SC_PHYS_PAGES") * os.sysconf("SC_PAGESIZE") // 2)


def _address_of(library: ctypes.CDLL, function: str) -> int | None:
    return ctypes.cast(getattr(library, function), ctypes.c_void_p).value


def _address_space_is_free() -> bool:
    import resource  # Not on Windows.

    limits = (resource.getrlimit(kind)[0] for kind in (resource.RLIMIT_AS, resource.RLIMIT_DATA))
    return all(limit == resource.RLIM_INFINITY for limit in limits) and _read("/proc/sys/vm/overcommit_memory") != "2"


def _read(path: str) -> str:
    try:
        return Path(path).read_text().strip()
    except OSError:
        return ""
