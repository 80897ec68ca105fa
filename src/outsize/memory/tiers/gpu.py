"""A GPU's memory. Storages go to pinned host memory while the process has room for that, and then to disk.

A storage in pinned memory is still a tensor of that GPU, whose kernels can read it over the bus. So it
stays valid after the budget has ended.
"""

import warnings
from collections.abc import Callable
from contextlib import AbstractContextManager, ExitStack
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.sizes import GIB, MIB, format_size
from outsize.memory.threads import safepoint
from outsize.memory.tiers import cuda, machine, system
from outsize.memory.tiers.arenas import ArenaSlot, FileArena, PinnedArena
from outsize.memory.tiers.swapping import SwappingTier, Transfer
from outsize.memory.tiers.tier import UNLIMITED, Tier
from outsize.runtime import private

_SMALLEST_ARENA, _LARGEST_ARENA = 32 * MIB, 2 * GIB
_BOUNCE = 8 * MIB
_ON_DISK = (
    "This GPU tensor was spilled to disk, and the machine had no memory for it when the budget ended. "
    "Use it inside `with outsize.budget(...)`."
)


class Host(Protocol):
    """What a GPU's tier asks of the host's pager."""

    tier: Tier

    def is_free(self, nbytes: int) -> bool: ...


class Gpu(SwappingTier):
    """The `Tier` of one GPU, and an `UpperTier` of the host.

    It plans by the bytes that are allocated. The allocator's own cap holds the bytes that are reserved.
    """

    # The allocator's rounding to pages of 20 MiB, and the workspaces of cuBLAS.
    margin = largest_margin = 64 * MIB

    def __init__(self, device: torch.device, host: Host) -> None:
        super().__init__(device)
        self.link.wear_seconds_a_byte = 0.0  # Pinned memory does not wear out.
        self._gpu, self._host = cuda.Device(device), host
        self._pinned: list[PinnedArena] = []
        self._bounce = cuda.pinned_bytes(_BOUNCE)
        self._stranded: list[Block] = []
        self._undo = ExitStack()
        self._users_cap = 1.0
        self.stop_transfers: Callable[[], None] = lambda: None

    # The limit

    def open(self) -> None:
        for block in self._stranded:
            if (storage := block.storage()) is not None:
                private.forbid_access(storage, None)
        self._stranded.clear()
        self._users_cap = self._gpu.cap
        self._undo.callback(setattr, self._gpu, "cap", self._users_cap)
        self._undo.enter_context(cuda.expandable_segments())

    def set_limit(self, limit_bytes: int) -> None:
        reachable = self._gpu.reserved_bytes() + self._gpu.available_bytes()
        self.limit_bytes = min(limit_bytes, reachable, int(self._users_cap * self._gpu.total_bytes))
        self._gpu.cap = self.limit_bytes / self._gpu.total_bytes
        if self._gpu.reserved_bytes() > self.limit_bytes:
            self._gpu.empty_cache()

    def close(self) -> None:
        with self._undo:
            self._undo.callback(setattr, self, "limit_bytes", UNLIMITED)
            self._leave_readable()
        self._files.drop_empty()

    def used_bytes(self) -> int:
        return self._gpu.allocated_bytes()

    def held_and_available_bytes(self) -> tuple[int, int]:
        return self._gpu.reserved_bytes(), self._gpu.available_bytes()

    def high_water_bytes(self) -> int:
        return self._gpu.most_reserved_bytes()

    def release_unused(self) -> None:
        """The allocator empties its cache by itself when it meets the cap."""

    def stopwatch(self) -> AbstractContextManager[Callable[[], float]]:
        return self._gpu.stopwatch()

    def bytes_to_use_in_place(self, block: Block, view: Tensor) -> int | None:
        return None if block.is_offloaded else 0

    def touch(self, storage: UntypedStorage) -> None:
        """Device memory counts from the moment that it is allocated."""

    # Transfers

    def queue(self) -> Any:
        return self._gpu.current_stream()

    def wait(self, queue: Any) -> None:
        self._gpu.wait(queue)

    def copy(self, transfer: Transfer, *, outwards: bool) -> None:
        slot, length = transfer.slot, transfer.length
        with private.bare_kernels():  # This may be the transfer thread.
            runs = [(slot.offset + at, transfer.buffer[start : start + length]) for at, start in transfer.runs]
            if isinstance(slot.arena, PinnedArena):
                self._over_the_bus([(slot.arena.memory[at : at + length], run) for at, run in runs], outwards)
                return
            assert isinstance(slot.arena, FileArena)
            for at, run in runs:
                for done in range(0, length, _BOUNCE):
                    self._through_bounce(slot.arena, at + done, run[done : done + _BOUNCE], outwards)

    def _over_the_bus(self, pairs: list[tuple[Tensor, Tensor]], outwards: bool) -> None:
        with self._gpu.transferring():
            for on_host, on_device in pairs:
                target, source = (on_host, on_device) if outwards else (on_device, on_host)
                target.copy_(source, non_blocking=True)

    def _through_bounce(self, arena: FileArena, offset: int, on_device: Tensor, outwards: bool) -> None:
        data = system.bytes_at(private.address_of(self._bounce.untyped_storage()), len(on_device))
        if not outwards:
            arena.read(offset, data)
        self._over_the_bus([(self._bounce[: len(on_device)], on_device)], outwards)
        if outwards:
            arena.write(offset, data)

    # Pinned memory

    def _take_slot(self, nbytes: int) -> ArenaSlot:
        # A quarter of the host's limit is left to the process's own work.
        spare = min(self._host.tier.limit_bytes // 4, 8 * GIB)
        return self._pinned_slot(nbytes, lambda size: self._host.is_free(size + spare)) or self._files.take(nbytes)

    def _pinned_slot(self, nbytes: int, has_room: Callable[[int], bool]) -> ArenaSlot | None:
        for arena in self._pinned:
            if slot := arena.take(nbytes):
                return slot
        # Pinned memory comes in powers of two. Larger arenas waste less of that, and pinning is slow.
        least = max(_SMALLEST_ARENA, 1 << (nbytes - 1).bit_length())
        ample = min(_LARGEST_ARENA, 1 << (self.upper_tier_bytes() // 2).bit_length())
        for size in filter(has_room, sorted({least, max(least, ample)}, reverse=True)):
            try:
                self._pinned.append(PinnedArena(cuda.pinned_bytes(size)))
            except RuntimeError:  # The system has a limit of its own on pinned memory.
                continue
            return self._pinned[-1].take(nbytes)
        return None

    def put_within_reach(self, block: Block) -> None:
        if isinstance(block.state.slot.arena, FileArena) and (storage := block.storage()) is not None:
            self._try_to_pin(block, storage, self._host.is_free)

    def upper_tier_bytes(self) -> int:
        return sum(arena.extents.size for arena in self._pinned)

    def leave(self) -> bool:
        """Move one arena of pinned memory to disk."""
        self.stop_transfers()  # They hold slots too.
        with safepoint.paused():
            freed = self._vacate_an_arena()
        cuda.unpin_unused()
        return freed

    def _vacate_an_arena(self) -> bool:
        self.wait(None)
        offloaded = self._offloaded_storages()
        for arena in sorted(self._pinned, key=lambda arena: bool(arena.extents.end_of_taken())):
            occupants = [(block, storage) for block, storage in offloaded if block.state.slot.arena is arena]
            if all(self.can_move(block) for block, _ in occupants):
                for block, storage in occupants:
                    slot = self._files.take(block.nbytes)
                    assert isinstance(slot.arena, FileArena)
                    slot.arena.write(slot.offset, system.bytes_at(block.address, block.nbytes))
                    self._point_at_slot(block, storage, slot)
                self._pinned.remove(arena)
                return True
        return False

    # The end of the block

    def _leave_readable(self) -> None:
        """Bring back what fits in the limit. Kernels cannot read the disk, so the rest has to be pinned."""
        on_host = on_disk = 0
        for block, storage in sorted(self._offloaded_storages(), key=lambda pair: pair[0].nbytes):
            if self.can_move(block) and self._try_to_fetch(block):
                continue
            if isinstance(block.state.slot.arena, PinnedArena) or self._try_to_pin(block, storage, _machine_has_room):
                on_host += block.nbytes
            else:
                private.forbid_access(storage, _ON_DISK)
                self._stranded.append(block)
                on_disk += block.nbytes
        if on_host or on_disk:
            warnings.warn(_left_behind(self.device, on_disk), stacklevel=1)

    def _try_to_fetch(self, block: Block) -> bool:
        if self.used_bytes() + block.nbytes + self.margin > self.limit_bytes:
            return False
        try:
            fetching = self.begin_fetching(block)
        except torch.OutOfMemoryError:
            return False
        with safepoint.paused():
            fetching.run()
            way_back = fetching.commit()
        assert way_back
        way_back.abandon()
        return True

    def _try_to_pin(self, block: Block, storage: UntypedStorage, has_room: Callable[[int], bool]) -> bool:
        slot = self._pinned_slot(block.nbytes, has_room)
        if slot:
            self.wait(None)  # A kernel may still be reading what lay there before.
            with self._bus:
                block.state.slot.arena.read(block.state.slot.offset, system.bytes_at(slot.address, block.nbytes))
            self._point_at_slot(block, storage, slot)
        return bool(slot)


def _machine_has_room(nbytes: int) -> bool:
    return nbytes < machine.available_bytes() // 2


def _left_behind(device: torch.device, on_disk: int) -> str:
    text = (
        f"The budget has ended, and not all tensors of {device} fit in its limit. The rest lie in host memory, "
        "where they are valid but slow. To have them moved in as they are needed, use them inside a budget."
    )
    return text + f" {format_size(on_disk)} stay on disk, and can be used only there." * bool(on_disk)
