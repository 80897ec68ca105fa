"""Making `malloc` serve large blocks from a file, so that all that a kernel allocates can be dropped from memory.

A file is mapped over one free stretch of the heap, and every other large hole is plugged with a block of our own.
"""

import os
import shutil
from collections.abc import Iterable, Iterator
from contextlib import contextmanager
from pathlib import Path

from torch import UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.sizes import KIB, MIB
from outsize.memory.tiers import disk, linux
from outsize.memory.tiers.heap import Heap
from outsize.runtime import private

_SMALLEST_PLUG, _SMALLEST_IN_FILE, _HEADER = MIB, 64 * KIB, 16
_READ_AHEAD = 2 * MIB


class ScratchHeap:
    """The stretch that lies on the file, and the evicted storages whose pages are dropped with its own."""

    def __init__(self, heap: Heap, pages: range, plugs: list[range]) -> None:
        self.pages, self.plugs = pages, plugs
        self._heap, self._mapped = heap, [pages]
        linux.advise(pages.start, len(pages), linux.MADV_RANDOM)

    def holds(self, storage: UntypedStorage) -> bool:
        return private.address_of(storage) + storage.nbytes() // 2 in self.pages

    def release_also(self, block: Block) -> None:
        self._mapped.append(pages := linux.whole_pages(block.address, block.nbytes))
        # Reading ahead makes large folios, and one touch would bring in a whole one.
        linux.advise(pages.start, len(pages), linux.MADV_RANDOM)

    def release(self) -> None:
        for pages in self._mapped:
            linux.advise(pages.start, len(pages), linux.MADV_DONTNEED)

    def seal(self) -> None:
        """Nothing large is allocated on the file from here on."""
        self.plugs += self._heap.take_free_chunks(_SMALLEST_PLUG)


@contextmanager
def scratch_heap(heap: Heap, folder: Path, nbytes: int, arguments: Iterable[Block]) -> Iterator[ScratchHeap]:
    with linux.without_huge_pages(), disk.nameless_file(folder) as file:
        plugs = heap.take_free_chunks(_SMALLEST_PLUG)
        try:
            chunk = _joined(plugs, min(nbytes, shutil.disk_usage(folder).free // 2))
            plugs += heap.take_free_chunks(_SMALLEST_PLUG)
            pages = linux.whole_pages(chunk.start, len(chunk))
            try:
                os.posix_fallocate(file.fileno(), 0, len(pages))
            except OSError as error:
                raise disk.cannot_write(folder, error, len(pages)) from None
            linux.map_file(file.fileno(), 0, len(pages), at=pages.start)
            scratch = ScratchHeap(heap, pages, plugs)
            try:
                plugs.remove(chunk)
                linux.libc().free(chunk.start)
                for block in (each for each in arguments if each.is_offloaded):
                    scratch.release_also(block)
                    for start in linux.whole_pages(block.address, block.nbytes)[::_READ_AHEAD]:
                        linux.advise(start, _READ_AHEAD, linux.MADV_WILLNEED)
                yield scratch
            finally:
                _give_back(scratch, heap, file.fileno())
        finally:
            for plug in plugs:
                linux.libc().free(plug.start)


def _joined(plugs: list[range], nbytes: int) -> range:
    """Make one plug of the longest row of neighbours, of at most that size."""
    rows: list[list[range]] = []
    for plug in sorted(plugs, key=lambda each: each.start):
        if not rows or plug.start - rows[-1][-1].stop > _HEADER:
            rows.append([])
        rows[-1].append(plug)
    row, libc = max(rows, key=lambda each: sum(map(len, each))), linux.libc()
    for plug in row:
        plugs.remove(plug)
        libc.free(plug.start)
    length = min(nbytes, sum(map(len, row)))
    chunk = range(address := libc.malloc(length), address + length)
    plugs.append(chunk)
    return chunk


def _give_back(scratch: ScratchHeap, heap: Heap, descriptor: int) -> None:
    """What is free gets ordinary memory again. The little that is still in use keeps its page of the file."""
    scratch.plugs += heap.take_free_chunks(_SMALLEST_IN_FILE)
    scratch.release()
    pages = scratch.pages
    linux.map_file(descriptor, 0, len(pages), at=pages.start, shared=False)
    for plug in scratch.plugs:
        if free := linux.intersection(linux.whole_pages(plug.start, len(plug)), pages):
            heap.fresh_pages(len(free), at=free.start)
            linux.punch_hole(descriptor, free.start - pages.start, len(free))
