"""Host memory on Linux. An evicted storage keeps its address, with the spill file mapped over it.

So NumPy aliases, other threads and C extensions still find the right bytes, also after the budget
has ended. The mapping is for them: the engine moves its own bytes with `pread` and `pwrite`, since
one byte read through a mapping can make 2 MiB resident.
"""

import weakref
from collections.abc import Callable
from contextlib import AbstractContextManager
from pathlib import Path

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block, BlockPlace, Exposure
from outsize.memory.ops.geometry import first_byte
from outsize.memory.ops.runs import PAGE
from outsize.memory.policy.eviction import Link
from outsize.memory.sizes import MIB
from outsize.memory.threads import safepoint
from outsize.memory.tiers import host, late_writes, linux, machine, system
from outsize.memory.tiers.arrays import Arrays
from outsize.memory.tiers.heap import Heap, gets_huge_pages
from outsize.memory.tiers.scratch_heap import ScratchHeap, scratch_heap
from outsize.memory.tiers.spill_file import Extent, SpillFile
from outsize.memory.tiers.staging import StagedFromFile
from outsize.memory.tiers.tier import UNLIMITED, Move
from outsize.runtime import private

# The ragged ends of huge pages, and the 16 MiB that khugepaged may fill in at any moment.
_HUGE_PAGE_MARGIN = 20 * MIB
_LEAST_ROOM_FOR_HUGE_PAGES = 192 * MIB
_CHUNK, _WORTH_READING_THE_MAPPINGS = 4 * MIB, 16 * MIB


class MappedHost(host.Synchronous):
    """The `Tier` of the process's own memory, with a disk below it."""

    device = torch.device("cpu")
    largest_margin = system.MARGIN + _HUGE_PAGE_MARGIN
    keeps_addresses = True
    touch = staticmethod(host.touch)

    def __init__(self) -> None:
        self.link = Link()
        self.limit_bytes = UNLIMITED
        self.margin = system.MARGIN
        self._heap, self._is_tuned = Heap(), False
        self._residency = linux.Residency()
        self._folder = Path()
        self._file: SpillFile | None = None
        self._files: weakref.WeakSet[SpillFile] = weakref.WeakSet()
        self._blocks: set[Block] = set()
        self._borrowed: set[Block] = set()
        self._shared: set[Block] = set()
        self._on_evicted_arrays: set[Block] = set()
        self._mapped_privately: dict[Block, Extent] = {}
        self._half_moved: dict[Block, Extent] = {}
        self._orphans: list[tuple[range, Extent]] = []
        self._file_bytes_when_swept = self._file_bytes_when_paused = 0
        self._file_bytes_of_code = self._file_bytes()
        self.arrays = Arrays(self._heap, self._reserve)

    def open(self) -> None:
        self._is_tuned = False

    def set_limit(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes
        if not self._is_tuned:
            self._is_tuned = True
            self._heap.tune(huge_pages=limit_bytes - self.used_bytes() >= _LEAST_ROOM_FOR_HUGE_PAGES)
            self.margin = system.MARGIN + _HUGE_PAGE_MARGIN * self._heap.huge_pages

    def close(self) -> None:
        self.limit_bytes = UNLIMITED
        self._heap.restore()
        system.trim_allocator()
        self.arrays.release_dead()
        self._release_orphans()
        for file in list(self._files):
            file.shrink()

    def spill_to(self, folder: Path) -> None:
        self._folder = folder

    def usual_margin(self, room_bytes: int) -> int:
        has_huge_pages = gets_huge_pages(asked=room_bytes >= _LEAST_ROOM_FOR_HUGE_PAGES)
        return system.MARGIN + _HUGE_PAGE_MARGIN * has_huge_pages

    def used_bytes(self) -> int:
        return self._residency.total_and_file_bytes()[0]

    def held_and_available_bytes(self) -> tuple[int, int]:
        return self.used_bytes(), machine.available_bytes()

    def high_water_bytes(self) -> int:
        return system.high_water_bytes()

    def release_unused(self) -> None:
        system.trim_allocator()
        self.arrays.release_young()
        self.release_touched()

    def release_touched(self, least_bytes: int = 0) -> None:
        if self._file_bytes() > self._file_bytes_when_swept + least_bytes:
            # Something has read through a mapping. The file keeps the bytes, so the pages can go.
            self.arrays.release_pages()
            for block in list(self._blocks):
                storage = block.storage()  # Held, so that it cannot die under the call.
                if (block.is_offloaded or block in self._shared) and block.describes(storage):
                    linux.advise(_pages(block).start, len(_pages(block)), linux.MADV_DONTNEED)
            self._file_bytes_when_swept = self._file_bytes()
        self._file_bytes_when_swept = min(self._file_bytes_when_swept, self._file_bytes())

    def release_file_pages(self, least_bytes: int = MIB) -> None:
        """What was read from the spill file since a fork, and from the program's files. It pauses other threads."""
        mapped = [block for block in list(self._mapped_privately) if block.state.place is BlockPlace.MAPPED]
        self._file_bytes_when_paused = min(self._file_bytes_when_paused, self._file_bytes())
        has_grown = self._file_bytes() > self._file_bytes_when_paused + least_bytes
        if has_grown and (mapped or self.arrays.has_private_pages()):
            with safepoint.paused():
                self.arrays.release_private_pages()
                for block in mapped:
                    if block.describes(_storage := block.storage()):
                        linux.drop_unwritten(_pages(block))
            self._file_bytes_when_paused = self._file_bytes()
        self._release_mapped_data()

    def _release_mapped_data(self) -> None:
        """The pages of the program's own mapped files, such as an `np.memmap`, LMDB's or Arrow's."""
        self._file_bytes_of_code = min(self._file_bytes_of_code, self._file_bytes())
        if self._file_bytes() > self._file_bytes_of_code + _WORTH_READING_THE_MAPPINGS:
            self.release_touched()
        if self._file_bytes() > self._file_bytes_of_code + _WORTH_READING_THE_MAPPINGS:
            with safepoint.paused():  # Or one might be unmapped meanwhile, and its addresses used again.
                for mapping in filter(linux.Mapping.is_of_data, linux.mappings()):
                    if mapping.shared:
                        linux.advise(mapping.addresses.start, len(mapping.addresses), linux.MADV_DONTNEED)
                    elif not mapping.writable:
                        linux.drop_unwritten(mapping.addresses)
            self._file_bytes_of_code = self._file_bytes()

    def drop_if_unwritten(self, block: Block) -> bool:
        if block not in self._mapped_privately:
            return False
        with safepoint.paused():
            if is_unwritten := not linux.drop_unwritten(_pages(block)):
                block.mark_mapped()
        return is_unwritten

    def evict_array(self, least_age: float) -> bool:
        def borrowed() -> list[range]:
            return [_pages(block) for block in list(self._borrowed) if block not in self._on_evicted_arrays]

        return self.arrays.evict_some(borrowed, least_age)

    def zeros_on_file(self, length: int) -> Extent:
        """In a file of its own, since an extent that is used again has old bytes."""
        self._files.add(file := SpillFile(self._folder, self.link))
        return file.reserve(length)

    def _file_bytes(self) -> int:
        return self._residency.total_and_file_bytes()[1]

    def inspect(self, block: Block, storage: UntypedStorage) -> None:
        if storage.is_shared():
            block.mark_exposed(Exposure.BORROWED)
        addresses = range(block.address, block.address + block.nbytes)
        # Of two storages on the same memory, only the first may move it.
        aliases = list(filter(block.overlaps, list(self._blocks if block.is_borrowed else self._borrowed)))
        for alias in aliases:
            alias.mark_exposed()
        if aliases or host.is_pinned(storage):
            block.mark_immovable()
        self._blocks.add(block)
        if not block.is_borrowed:
            return
        self._borrowed.add(block)
        is_anonymous = self.arrays.is_anonymous(addresses)
        if is_evicted := self.arrays.lend(addresses):
            block.mark_immovable()
            self._on_evicted_arrays.add(block)
        if is_anonymous or is_evicted:  # Reading the mappings takes long, with one for each array.
            return
        under = [mapping for mapping in linux.mappings() if linux.intersection(mapping.addresses, addresses)]
        ours = {file.inode for file in list(self._files)}
        # Mapping over a shared mapping, such as a writable `np.memmap`, would lose its writes.
        is_shared = [mapping.shared and mapping.inode not in ours for mapping in under]
        if any(is_shared):
            block.mark_immovable()
        if block.state.is_movable and any(mapping.inode for mapping in under):
            block.mark_mapped()
            if private.is_slice(storage):
                block.mark_unshared()
        if all(is_shared):
            self._shared.add(block)

    def can_move(self, block: Block) -> bool:
        return block.state.is_movable

    def bytes_to_use_in_place(self, block: Block, view: Tensor) -> int:
        return host.bytes_mapped_in(block, view) if block.is_offloaded or not block.state.is_movable else 0

    def allocate_evicted(self, nbytes: int, adopt: Callable[[UntypedStorage], Block]) -> UntypedStorage:
        storage = UntypedStorage(nbytes)
        block = adopt(storage)
        self._map(block, self._reserve(len(_pages(block))))
        return storage

    def begin_evicting(self, block: Block) -> Move:
        pages = _pages(block)
        extent = self._reserve(len(pages))
        if block.is_borrowed or block in self._mapped_privately or not block.is_private():
            return Move(lambda: None, lambda: self._evict_in_pieces(block, extent), lambda: extent.file.release(extent))
        return self._way_down(block, extent)

    def _way_down(self, block: Block, extent: Extent) -> Move:
        def write() -> None:
            extent.file.write(extent.offset, system.bytes_at(_pages(block).start, extent.length))

        return Move(write, lambda: self._map(block, extent), lambda: extent.file.release(extent))

    def _evict_in_pieces(self, block: Block, extent: Extent) -> None:
        """A native thread may be writing to it. Or it is a mapped file, which must not become resident all at once."""
        pages = _pages(block)
        for done in range(0, len(pages), late_writes.LARGEST_MOVE):
            try:
                piece = pages[done : done + late_writes.LARGEST_MOVE]
                if not late_writes.move_to_file(piece, extent.file, extent.offset + done):
                    return self._leave_half_moved(block, extent)
            except OSError:
                if done:
                    self._leave_half_moved(block, extent)
                else:
                    extent.file.release(extent)
                raise
        block.mark_offloaded(extent)
        if before := self._mapped_privately.pop(block, None):
            before.file.release(before)

    def _leave_half_moved(self, block: Block, extent: Extent) -> None:
        """It counts as resident, and stays as it is until it dies."""
        self._half_moved[block] = extent
        block.mark_resident()
        block.mark_immovable()

    def begin_fetching(self, block: Block) -> Move:
        # Read aside and swap in at once, so that another thread never sees it half filled.
        pages, extent = _pages(block), block.state.slot
        aside = self._heap.aligned_pages(len(pages), pages.start)  # Huge pages survive the move only if aligned alike.

        def commit() -> Move:
            if block.is_private():
                linux.move_pages(aside, len(pages), to=pages.start)
            elif not late_writes.move_from_file(pages, extent.file, extent.offset, aside):
                self._leave_half_moved(block, extent)
                return Move(lambda: None, lambda: None, lambda: None)
            block.mark_resident()
            return self._way_down(block, extent)

        def read() -> None:
            extent.file.read(extent.offset, system.bytes_at(aside, len(pages)))

        return Move(read, commit, lambda: linux.unmap(aside, len(pages)))

    def put_within_reach(self, block: Block) -> None:
        """It always is."""

    def prepare_to_write(self, block: Block) -> None:
        old: Extent = block.state.slot
        if not old.file.is_shared(old):
            return
        new = self._reserve(old.length)
        buffer = torch.empty(_CHUNK + PAGE, dtype=torch.uint8)
        with safepoint.paused(members_too=not block.is_private()):
            for done in range(0, old.length, _CHUNK):
                chunk = system.bytes_at(first_byte(buffer) + -first_byte(buffer) % PAGE, min(_CHUNK, old.length - done))
                old.file.read(old.offset + done, chunk)
                new.file.write(new.offset + done, chunk)
            self._map(block, new)
        old.file.release(old)

    def stage(self, block: Block, view: Tensor) -> StagedFromFile:
        return StagedFromFile(block, view)

    def discard(self, block: Block, *, address_is_valid: bool) -> None:
        for blocks in (self._blocks, self._shared, self._on_evicted_arrays):
            blocks.discard(block)
        pages = _pages(block)
        extent = block.state.slot or self._half_moved.pop(block, None) or self._mapped_privately.pop(block, None)
        if inherited := self._mapped_privately.pop(block, None):  # It was half moved from there.
            self._orphans.append((pages, inherited))
        if not extent:
            if address_is_valid and not block.is_borrowed and not self._heap.trims:
                linux.advise(pages.start, len(pages), linux.MADV_DONTNEED)
        elif address_is_valid and not block.is_borrowed:
            self._heap.fresh_pages(len(pages), at=pages.start)  # `free` must not get a piece of the file.
            extent.file.release(extent)
        elif address_is_valid and block.is_offloaded and self._may_fetch_for_its_owner(block):
            (fetching := self.begin_fetching(block)).run()
            if way_back := fetching.commit():
                way_back.abandon()
        else:
            # Another owner may still use these addresses, so the file stays under them.
            self._orphans.append((pages, extent))
        block.mark_resident()
        self._borrowed.discard(block)  # Until now, its array must not be evicted.

    def _may_fetch_for_its_owner(self, block: Block) -> bool:
        """A finalizer cannot pause the threads that may be writing to the array which stays."""
        if self.arrays.size_of(block.address) or not safepoint.is_alone():
            return False
        system.trim_allocator()
        return self.used_bytes() + block.nbytes + self.margin <= self.limit_bytes

    def _reserve(self, length: int) -> Extent:
        if len(self._orphans) >= 8:
            self._release_orphans()
        if self._file is None or self._file.folder != self._folder:
            self._file = SpillFile(self._folder, self.link)
            self._files.add(self._file)
        return self._file.reserve(length)

    def _map(self, block: Block, extent: Extent, *, shared: bool = True) -> None:
        linux.map_file(extent.file.descriptor, extent.offset, extent.length, at=_pages(block).start, shared=shared)
        block.mark_offloaded(extent)

    def _release_orphans(self) -> None:
        """Take back the extents whose addresses have been unmapped since."""
        orphans = [self._orphans.pop() for _ in range(len(self._orphans))]
        mappings = linux.mappings() if orphans else []
        for pages, extent in orphans:
            if any(m.inode == extent.file.inode and linux.intersection(m.addresses, pages) for m in mappings):
                self._orphans.append((pages, extent))
            else:
                extent.file.release(extent)

    # Paging

    def has_scratch_heap(self) -> bool:
        return self._heap.is_tuned_here()

    def scratch_heap(self, nbytes: int, arguments: set[Block]) -> AbstractContextManager[ScratchHeap]:
        return scratch_heap(self._heap, self._folder, nbytes, arguments)

    def release_mapped(self, blocks: set[Block]) -> None:
        self.arrays.release_pages()
        for block in [each for each in list(blocks) if each.is_offloaded or each in self._shared]:
            linux.advise(_pages(block).start, len(_pages(block)), linux.MADV_DONTNEED)

    # Forking

    def has_spilled(self) -> bool:
        return any(file.size for file in list(self._files))

    def prepare_to_fork(self) -> None:
        if not self.has_spilled():
            return
        self.arrays.map_privately()
        offloaded = [block for block in list(self._blocks) if block.is_offloaded and block.describes(block.storage())]
        # A write that the engine does not see would reach the child through the file.
        for block in [block for block in offloaded if block.is_exposed]:
            self._map_privately(block)
        # Where the file still lies under memory that no storage has now, `malloc` may have put anything there.
        files, live = {file.inode: file for file in list(self._files)}, [_pages(block) for block in offloaded]
        for mapping in linux.mappings():
            if mapping.shared and mapping.inode in files:
                for stray in linux.difference(mapping.addresses, live):
                    offset = mapping.offset + stray.start - mapping.addresses.start
                    linux.map_file(files[mapping.inode].descriptor, offset, len(stray), at=stray.start, shared=False)

    def detach_from_parent(self) -> None:
        self._residency, self._file = linux.Residency(), None
        self._file_bytes_when_swept = self._file_bytes_when_paused = 0
        self.arrays.detach_from_parent()
        if self.limit_bytes != UNLIMITED and linux.stop_using_huge_pages():  # Each worker would need their margin.
            self.margin = system.MARGIN
        for file in list(self._files):
            file.is_inherited = True
        for block in list(self._blocks):
            if block.is_offloaded and block.describes(block.storage()):
                self._map_privately(block)

    def _map_privately(self, block: Block) -> None:
        """It then counts as resident, like any storage that is mapped from a file."""
        self._map(block, extent := block.state.slot, shared=False)
        self._mapped_privately[block] = extent
        block.mark_mapped()


def _pages(block: Block) -> range:
    return linux.whole_pages(block.address, block.nbytes)
