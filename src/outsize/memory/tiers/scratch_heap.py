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
from outsize.memory.sizes import GIB, KIB, MIB
from outsize.memory.tiers import disk, linux
from outsize.memory.tiers.heap import Heap
from outsize.runtime import private

_LARGEST_PLUG, _SMALLEST_PLUG, _SMALLEST_IN_FILE = 64 * GIB, MIB, 64 * KIB
_READ_AHEAD = 2 * MIB


class ScratchHeap:
    """The stretch that lies on the file, and the evicted storages whose pages are dropped with its own."""

    def __init__(self, heap: Heap, pages: range) -> None:
        self.pages, self.plugs = pages, list[tuple[int, int]]()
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

    def plug(self, smallest: int) -> None:
        """Take every free chunk of the heap down to that size."""
        size = _LARGEST_PLUG
        while size >= smallest:
            if address := self._heap.take_free_chunk(size):
                self.plugs.append((address, size))
            else:
                size //= 2

    def seal(self) -> None:
        """Nothing large is allocated on the file from here on."""
        self.plug(_SMALLEST_PLUG)


@contextmanager
def scratch_heap(heap: Heap, folder: Path, nbytes: int, arguments: Iterable[Block]) -> Iterator[ScratchHeap]:
    nbytes, libc = min(nbytes, shutil.disk_usage(folder).free // 2), linux.libc()
    with linux.without_huge_pages(), disk.nameless_file(folder) as file:
        while not (chunk := heap.take_free_chunk(nbytes)):
            nbytes //= 2
        pages = linux.whole_pages(chunk, nbytes)
        try:
            os.posix_fallocate(file.fileno(), 0, len(pages))
            linux.map_file(file.fileno(), 0, len(pages), at=pages.start)
        except OSError as error:
            libc.free(chunk)
            raise disk.cannot_write(folder, error, nbytes) from None
        scratch = ScratchHeap(heap, pages)
        try:
            for block in (each for each in arguments if each.is_offloaded):
                scratch.release_also(block)
                for start in linux.whole_pages(block.address, block.nbytes)[::_READ_AHEAD]:
                    linux.advise(start, _READ_AHEAD, linux.MADV_WILLNEED)
            scratch.plug(_SMALLEST_PLUG)
        finally:
            libc.free(chunk)
        try:
            yield scratch
        finally:
            _give_back(scratch, heap, file.fileno())


def _give_back(scratch: ScratchHeap, heap: Heap, descriptor: int) -> None:
    """What is free gets ordinary memory again. The little that is still in use keeps its page of the file."""
    scratch.plug(_SMALLEST_IN_FILE)
    scratch.release()
    pages = scratch.pages
    linux.map_file(descriptor, 0, len(pages), at=pages.start, shared=False)
    for address, size in scratch.plugs:
        if free := linux.intersection(linux.whole_pages(address, size), pages):
            heap.fresh_pages(len(free), at=free.start)
            linux.punch_hole(descriptor, free.start - pages.start, len(free))
        linux.libc().free(address)
