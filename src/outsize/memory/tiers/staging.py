"""Moving a view of a spilled storage between the spill file and a buffer, in whole pages."""

import ctypes

import torch
from torch import Tensor

from outsize.memory.blocks import Block
from outsize.memory.ops.geometry import Geometry, first_byte
from outsize.memory.ops.runs import PAGE, Runs
from outsize.memory.tiers import linux
from outsize.memory.tiers.spill_file import Extent
from outsize.memory.tiers.system import bytes_at


class StagedFromFile:
    """The `Staged` copy of a view whose storage has the spill file mapped over its whole pages."""

    def __init__(self, block: Block, view: Tensor) -> None:
        self._runs = Runs(view.shape, view.stride(), view.itemsize)
        self._extent: Extent = block.state.slot
        self._first = first_byte(view)
        self._in_file = linux.whole_pages(block.address, block.nbytes)
        # The first and last bytes share their pages with other allocations, so they never left.
        self._ends = range(block.address, self._in_file.start), range(self._in_file.stop, block.address + block.nbytes)

        buffer = torch.empty(self._runs.staged_bytes + 4 * PAGE, dtype=torch.uint8, device="cpu")
        self._spare_page = first_byte(buffer) + -first_byte(buffer) % PAGE
        self._copy = self._spare_page + PAGE + self._first % PAGE
        # A slice of the storage, since a view into a mapped file need not start at a multiple of its item size.
        storage = buffer.untyped_storage()[self._copy - first_byte(buffer) :]
        self.tensor = Geometry(view.dtype, 0, view.shape, self._runs.staged_strides).on(storage)
        self.has_gaps = self._runs.has_gaps

    def load(self) -> None:
        for run, shift in self._placed_runs():
            if pages := self._pages_in_file(run):
                self._extent.file.read(self._offset(pages.start), bytes_at(pages.start + shift, len(pages)))
            for end in self._ends:
                if part := linux.intersection(end, run):
                    ctypes.memmove(part.start + shift, part.start, len(part))

    def store(self) -> None:
        for run, shift in self._placed_runs():
            if pages := self._pages_in_file(run):
                # Neighbours share the run's first and last page, and may have changed their part since `load`.
                for theirs in (range(pages.start, run.start), range(run.stop, pages.stop)):
                    if theirs:
                        within = theirs.start % PAGE
                        page = bytes_at(self._spare_page, PAGE)
                        self._extent.file.read(self._offset(theirs.start - within), page)
                        ctypes.memmove(theirs.start + shift, self._spare_page + within, len(theirs))
                self._extent.file.write(self._offset(pages.start), bytes_at(pages.start + shift, len(pages)))
            for end in self._ends:
                if part := linux.intersection(end, run):
                    ctypes.memmove(part.start, part.start + shift, len(part))

    def launch(self, *, outwards: bool) -> None:
        """A file takes a thread."""

    def _placed_runs(self) -> list[tuple[range, int]]:
        """Each run's addresses, and the distance from there to its copy."""
        return [
            (range(self._first + at, self._first + at + self._runs.length), self._copy + staged_at - self._first - at)
            for at, staged_at in self._runs
        ]

    def _pages_in_file(self, run: range) -> range:
        return linux.intersection(range(run.start - run.start % PAGE, run.stop + -run.stop % PAGE), self._in_file)

    def _offset(self, address: int) -> int:
        return self._extent.offset + address - self._in_file.start
