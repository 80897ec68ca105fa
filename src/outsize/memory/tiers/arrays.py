"""The memory of NumPy's large arrays on Linux, which is evicted by mapping the spill file over it.

Nothing tells when an array is used, so an evicted one stays on the file, and the pages that are read are dropped again.

NumPy frees an array with `free`, at moments when no Python may run. So each begins on a page that looks to glibc like a
whole mapped chunk. `free` unmaps that page alone, which tells that the array has died. The rest is only ever unmapped
here, so no thread can free it under an eviction.
"""

import ctypes
import os
import time
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import suppress
from dataclasses import dataclass, field

from outsize.memory.ops.runs import PAGE
from outsize.memory.sizes import MIB
from outsize.memory.threads import safepoint
from outsize.memory.tiers import late_writes, linux
from outsize.memory.tiers.heap import Heap
from outsize.memory.tiers.spill_file import Extent

_HEADER = 16
_STRETCH = 64 * MIB
# Each takes two of a process's 65,000 mappings.
_MOST_ARRAYS = 16_000
# Temporaries die young, so only so many are looked at for each new array.
_YOUNGEST = 16
# More than any heap of another thread can hold.
_ALWAYS_MAPPED = 128 * MIB


@dataclass(eq=False)
class _Stretch:
    """Pages of an array that lie on the spill file. After a fork they are mapped privately, so writes are copies."""

    pages: range
    extent: Extent
    is_private: bool = False


@dataclass(eq=False)
class _Array:
    """One allocation.

    Attributes:
        pages: All but its first.
        is_one_mapping: Its pages can be moved to another array. Most kernels refuse to move several mappings at once.
        is_rewritten: A native thread keeps writing to the same bytes of it, so it stays where it is.
    """

    pages: range
    born: float = field(default_factory=time.monotonic)
    stretches: list[_Stretch] = field(default_factory=list)
    was_borrowed: bool = False
    is_one_mapping: bool = True
    is_rewritten: bool = False

    @property
    def address(self) -> int:
        return self.pages.start - PAGE + _HEADER


class Arrays:
    """The arrays of one process, by address.

    Any thread may allocate. All else needs the engine's lock. Whoever pops an array from `_untouched` owns it.
    """

    def __init__(self, heap: Heap, reserve: Callable[[int], Extent]) -> None:
        self._heap, self._reserve = heap, reserve
        self._all: dict[int, _Array] = {}
        self._untouched: dict[_Array, bool] = {}
        self._evictable: dict[_Array, int] = {}  # The most that each may have resident, the oldest first.
        self._inherited: set[_Array] = set()
        self._header, self._memory = b"", -1
        self.has_evicted = False

    def __len__(self) -> int:
        return len(self._all)

    def is_possible(self) -> bool:
        if self._memory < 0 and self._heap.trims:
            with suppress(OSError), ThreadPoolExecutor(1, "outsize-arrays") as thread:
                self._memory = os.open("/proc/self/mem", os.O_RDONLY)
                self._header = thread.submit(self._sample_header).result()
        return bool(self._header)

    def _sample_header(self) -> bytes:
        """Of a real mapped chunk of one page, since its layout differs between releases of glibc."""
        libc = linux.libc()
        chunk = libc.realloc(libc.malloc(_ALWAYS_MAPPED), PAGE // 2)
        header = self._header_before(chunk)
        libc.free(chunk)
        is_one_page = chunk % PAGE == _HEADER and int.from_bytes(header[8:], "little") < 2 * PAGE
        return header if is_one_page and not self._header_before(chunk) else b""

    def _header_before(self, address: int) -> bytes:
        try:
            return os.pread(self._memory, _HEADER, address - _HEADER)
        except OSError:  # Nothing is mapped there.
            return b""

    def _is_dead(self, array: _Array) -> bool:
        return self._header_before(array.address) != self._header

    # Allocating

    def allocate(self, nbytes: int, *, zeroed: bool, on_file: Callable[[int], Extent] | None = None) -> int:
        """0 if there are too many. `on_file` gives an extent of zeros, on which it lies from the start."""
        if len(self._all) >= _MOST_ARRAYS:
            return 0
        length = -(-(nbytes + _HEADER) // PAGE) * PAGE - PAGE
        extent = on_file(length) if on_file else None
        start = self._heap.aligned_pages(PAGE + length, phase=-PAGE)
        array, is_filled = _Array(range(start + PAGE, start + PAGE + length)), zeroed or bool(extent)
        ctypes.memmove(start, self._header, _HEADER)
        dead = self._take_dead(self._youngest())
        donors = [each for each in dead if each.is_one_mapping and 2 * len(each.pages) > length and not is_filled]
        try:
            for donor in donors[:1]:  # Fresh pages are slow.
                moved = donor.pages[:length]
                linux.move_pages(moved.start, len(moved), to=array.pages.start)
                donor.pages, array.is_one_mapping = donor.pages[length:], len(moved) == length
        except OSError:  # It may have unmapped the new pages, which then are no longer ours to touch.
            return 0
        finally:
            for each in dead:
                linux.unmap(each.pages.start, len(each.pages))
        if extent:
            linux.map_file(extent.file.descriptor, extent.offset, length, at=array.pages.start)
            array.stretches, self.has_evicted = [_Stretch(array.pages, extent)], True
        self._all[array.address] = array
        if not extent:
            self._evictable[array], self._untouched[array] = length, True
        return array.address

    def size_of(self, address: int) -> int:
        """0 for memory that is `malloc`'s."""
        array = self._all.get(address)
        return array.pages.stop - address if array else 0

    def unwritten_bytes(self) -> int:
        """What the newest arrays are about to take, as they are filled."""
        return sum(len(each.pages) - linux.resident_bytes(each.pages) for each in self._youngest())

    def _youngest(self) -> list[_Array]:
        return list(self._untouched)[-_YOUNGEST:]

    def _take_dead(self, arrays: list[_Array]) -> list[_Array]:
        dead = [each for each in arrays if self._is_dead(each) and self._untouched.pop(each, False)]
        for array in dead:
            self._forget(array)
        return dead

    def _forget(self, array: _Array) -> None:
        del self._all[array.address]
        self._evictable.pop(array, None)

    # Giving memory back

    def release_young(self) -> None:
        """Any thread may call it."""
        for array in self._take_dead(self._youngest()):
            linux.unmap(array.pages.start, len(array.pages))

    def release_dead(self) -> None:
        for array in self._take_dead(list(self._untouched)):
            linux.unmap(array.pages.start, len(array.pages))
        for array in [each for each in list(self._all.values()) if each.stretches and self._is_dead(each)]:
            self._forget(array)
            linux.unmap(array.pages.start, len(array.pages))
            for stretch in array.stretches:
                stretch.extent.file.release(stretch.extent)
        self.has_evicted = self.has_evicted and any(array.stretches for array in list(self._all.values()))

    def release_pages(self) -> None:
        """Those that were touched through shared mappings. The file keeps their bytes."""
        for stretch in self._stretches():
            if not stretch.is_private:
                linux.advise(stretch.pages.start, len(stretch.pages), linux.MADV_DONTNEED)

    def has_private_pages(self) -> bool:
        return any(stretch.is_private for stretch in self._stretches())

    def release_private_pages(self) -> None:
        """While all other threads are paused. An array that has been written to can be evicted again."""
        for array in list(self._all.values()):
            if sum(linux.drop_unwritten(each.pages) for each in array.stretches if each.is_private):
                self._evictable[array] = len(array.pages)

    def _stretches(self) -> list[_Stretch]:
        return [stretch for array in list(self._all.values()) for stretch in array.stretches]

    # Evicting

    def most_evictable_bytes(self) -> int:
        return sum(self._evictable.values())

    def evictable_bytes(self) -> int:
        plain = [array for array in list(self._evictable) if not (array.stretches or array.was_borrowed)]
        return sum(linux.resident_bytes(array.pages) for array in plain)

    def has_evictable(self, least_age: float) -> bool:
        oldest = list(self._evictable)[:1]
        return any(time.monotonic() - array.born >= least_age for array in oldest)

    def evict_some(self, borrowed: Callable[[], list[range]], least_age: float) -> bool:
        """A stretch of the oldest array, but for what tensors have `borrowed`. False if there is none."""
        holes = borrowed() if self._evictable else []
        for array in list(self._evictable):
            if time.monotonic() - array.born < least_age:
                break
            if not array.stretches and not self._untouched.pop(array, False):
                continue
            try:
                if not self._is_dead(array) and self._evict_stretch(array, holes):
                    return True
                self._evictable.pop(array, None)
            finally:
                if not array.stretches:
                    self._untouched[array] = True
        return False

    def reconsider(self) -> None:
        """Those that had nothing to evict may have been filled since, or be borrowed no longer."""
        for array in list(self._all.values()):
            has_to_stay = array in self._inherited or array.is_rewritten
            if not has_to_stay and sum(len(each.pages) for each in array.stretches) < len(array.pages):
                self._evictable[array] = len(array.pages)

    def _evict_stretch(self, array: _Array, holes: list[range]) -> bool:
        stale = [each for each in array.stretches if each.is_private and linux.written_since_mapped(each.pages)]
        parts = linux.difference(array.pages, [*holes, *(each.pages for each in array.stretches)])
        pieces = [part[at : at + _STRETCH] for part in parts for at in range(0, len(part), _STRETCH)]
        pages = stale[0].pages if stale else next(filter(linux.resident_bytes, pieces), None)
        if not pages:
            return False
        extent, self.has_evicted, done = self._reserve(len(pages)), True, 0
        try:
            with safepoint.paused():
                while piece := pages[done : done + late_writes.LARGEST_MOVE]:
                    if not late_writes.move_to_file(piece, extent.file, extent.offset + done):
                        array.is_rewritten = True
                        break
                    done += len(piece)
        finally:  # A failing disk leaves the rest where it was.
            if done:
                array.stretches.append(_Stretch(pages[:done], extent))
                self._evictable[array] = max(0, self._evictable[array] - done)
            else:
                extent.file.release(extent)
            for old in stale[:1]:
                old.pages = pages[done:]
                if not old.pages:
                    array.stretches.remove(old)
                    old.extent.file.release(old.extent)
        return not array.is_rewritten

    def is_anonymous(self, addresses: range) -> bool:
        """Whether that is an array's start, and no file has ever been mapped there."""
        array = self._all.get(addresses.start)
        return bool(array and not array.stretches and not array.was_borrowed)

    def lend(self, addresses: range) -> bool:
        """A tensor is going to share that memory. Gives whether some of it is evicted, and so must not be moved."""
        array = self._all.get(addresses.start)
        arrays = [array] if array else [a for a in list(self._all.values()) if linux.intersection(a.pages, addresses)]
        for each in arrays:
            each.was_borrowed, each.is_one_mapping = True, False
        return any(linux.intersection(stretch.pages, addresses) for each in arrays for stretch in each.stretches)

    # Forking

    def map_privately(self) -> None:
        """So that neither parent nor child sees what the other writes."""
        for stretch in self._stretches():
            if not stretch.is_private:
                file, offset, _ = stretch.extent
                linux.map_file(file.descriptor, offset, len(stretch.pages), at=stretch.pages.start, shared=False)
                stretch.is_private = True

    def detach_from_parent(self) -> None:
        """Evicting what the parent has too would free nothing."""
        self._evictable, self._inherited = {}, set(self._all.values())
        if self._memory >= 0:
            os.close(self._memory)
            self._memory = os.open("/proc/self/mem", os.O_RDONLY)
