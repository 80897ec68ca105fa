"""Host memory where a file cannot be mapped over a storage: macOS, Windows and a hardened Linux."""

import sys
from contextlib import suppress
from typing import NoReturn

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.sizes import MIB
from outsize.memory.threads import safepoint
from outsize.memory.tiers import host, machine, system
from outsize.memory.tiers.arenas import ArenaSlot, FileArena
from outsize.memory.tiers.heap import Heap
from outsize.memory.tiers.swapping import SwappingTier, Transfer
from outsize.memory.tiers.tier import UNLIMITED
from outsize.runtime import private

_CHUNK = 4 * MIB


class PortableHost(host.Synchronous, SwappingTier):
    """The `Tier` of the process's own memory, with mapped files below it."""

    margin = largest_margin = system.MARGIN + 8 * MIB  # An unknown allocator may be slow to give memory back.
    touch = staticmethod(host.touch)

    def __init__(self) -> None:
        super().__init__(torch.device("cpu"))
        self._heap = Heap() if sys.platform == "linux" else None
        self._mapped_privately: dict[Block, ArenaSlot] = {}
        self._inherited: list[FileArena] = []  # Held for their mappings.

    def open(self) -> None:
        if self._heap:
            self._heap.return_freed_memory()

    def close(self) -> None:
        if self._heap:
            self._heap.restore()
        self._files.drop_empty()
        self.limit_bytes = UNLIMITED

    def used_bytes(self) -> int:
        return system.held_bytes()

    def held_and_available_bytes(self) -> tuple[int, int]:
        return self.used_bytes(), machine.available_bytes()

    def high_water_bytes(self) -> int:
        return system.high_water_bytes()

    def release_unused(self) -> None:
        system.trim_allocator()
        self.release_touched()

    def release_touched(self) -> None:
        self.release_mapped(self._offloaded)

    def inspect(self, block: Block, storage: UntypedStorage) -> None:
        super().inspect(block, storage)
        if storage.is_shared() or host.is_pinned(storage):
            block.mark_immovable()

    def bytes_to_use_in_place(self, block: Block, view: Tensor) -> int:
        return host.bytes_mapped_in(block, view) if block.is_offloaded or block.is_borrowed else 0

    def before_freeing(self, block: Block) -> None:
        if block.is_private() and not block.is_offloaded:
            system.discard_pages(block.address, block.nbytes)

    def _point_at_slot(self, block: Block, storage: UntypedStorage, slot: ArenaSlot) -> None:
        super()._point_at_slot(block, storage, slot)
        system.trim_allocator()

    def prepare_to_write(self, block: Block) -> None:
        old: ArenaSlot = block.state.slot
        if not old.is_shared() or not self.can_move(block) or (storage := block.storage()) is None:
            return
        new, buffer = self._take_slot(block.nbytes), torch.empty(_CHUNK, dtype=torch.uint8, device="cpu")
        with safepoint.paused(members_too=not block.is_private()):
            for done in range(0, block.nbytes, _CHUNK):
                for slot in (old, new):
                    transfer = Transfer(slot, buffer, [(done, 0)], min(_CHUNK, block.nbytes - done))
                    self.move(transfer, outwards=slot is new)
            self._point_at_slot(block, storage, new)

    def copy(self, transfer: Transfer, *, outwards: bool) -> None:
        arena, address = transfer.slot.arena, private.address_of(transfer.buffer.untyped_storage())
        assert isinstance(arena, FileArena)
        move = arena.write if outwards else arena.read
        for in_slot, in_buffer in transfer.runs:
            move(transfer.slot.offset + in_slot, system.bytes_at(address + in_buffer, transfer.length))

    def discard(self, block: Block, *, address_is_valid: bool) -> None:
        is_dying = address_is_valid and block.storage() is None and block.state.is_movable
        if is_dying and not (block.is_offloaded or block.is_exposed) and private.is_from_cpu_allocator(block.identity):
            system.discard_pages(block.address, block.nbytes)
        super().discard(block, address_is_valid=address_is_valid)
        if slot := self._mapped_privately.pop(block, None):
            assert isinstance(slot.arena, FileArena)
            slot.arena.set_private(slot, False)
            slot.release()

    # Paging

    def has_scratch_heap(self) -> bool:
        return False

    def scratch_heap(self, nbytes: int, arguments: set[Block]) -> NoReturn:
        raise NotImplementedError

    def release_mapped(self, blocks: set[Block]) -> None:
        for arena in self._files.arenas:
            arena.let_go()

    # Forking

    def has_spilled(self) -> bool:
        return bool(self._offloaded or self._mapped_privately)

    def prepare_to_fork(self) -> None:
        """A write to what is lent cannot go to a copy elsewhere, so it has to stay out of the file."""
        for block, _ in self._offloaded_storages():
            if block.is_exposed and not self.can_move(block):
                with suppress(OSError):
                    (slot := block.state.slot).arena.set_private(slot, True)
                    self._mapped_privately[block] = slot
                    block.mark_resident()
                    block.mark_immovable()
                    self._offloaded.discard(block)

    def detach_from_parent(self) -> None:
        for block, storage in self._offloaded_storages():
            if self.can_move(block):
                private.point_at(
                    storage, block.state.slot.arena.private_address() + block.state.slot.offset, block.nbytes
                )
            block.mark_resident(private.address_of(storage))
            block.mark_immovable()
        self._offloaded.clear()
        self._inherited += self._files.arenas
        self._files.arenas = []
