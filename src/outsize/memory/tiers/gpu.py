"""A GPU's memory. Storages go to pinned host memory while the process has room for that, and then to disk.

A storage in pinned memory is still a tensor of that GPU, whose kernels can read it over the bus. So it
stays valid after the budget has ended.
"""

import itertools
import warnings
from collections.abc import Callable, Iterable, Iterator
from contextlib import ExitStack, contextmanager
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.sizes import GIB, MIB, format_size
from outsize.memory.threads import safepoint
from outsize.memory.tiers import cuda, machine, system
from outsize.memory.tiers.arenas import ArenaSlot, FileArena, PinnedArena
from outsize.memory.tiers.kernel_times import KernelTimes
from outsize.memory.tiers.streams import CopyStreams, LaunchedCopy
from outsize.memory.tiers.swapping import SwappingTier, Transfer
from outsize.memory.tiers.tier import UNLIMITED, Tier
from outsize.runtime import private

# What the allocator maps at a time for large tensors, and the least that it takes from the driver for them.
PAGE = 20 * MIB
# One page above the cap, one that the cap counts although it is mapped already, and two that are partly used.
MARGIN = 4 * PAGE
_SMALLEST_ARENA, _LARGEST_ARENA = 32 * MIB, 2 * GIB
_BOUNCE = 8 * MIB
_ON_DISK = (
    "This GPU tensor was spilled to disk, and the machine had no memory for it when the budget ended. "
    "Use it inside `with outsize.budget(...)`."
)


def library_bytes(total_bytes: int) -> int:
    """What CUDA's libraries may yet take past torch's allocator. They load their kernels when these are first used."""
    return min(768 * MIB, total_bytes // 8)


def usual_slack(limit_bytes: int, *, expands: bool) -> int:
    """The free memory that lies in pieces, on the pages or in the segments of live tensors."""
    return limit_bytes // (16 if expands else 8)


class Host(Protocol):
    """What a GPU's tier asks of the host's pager."""

    tier: Tier

    def is_free(self, nbytes: int) -> bool: ...


class Gpu(SwappingTier):
    """The `Tier` of one GPU, and an `UpperTier` of the host.

    It plans by the bytes that are allocated. The allocator's own cap holds the bytes that are reserved.
    """

    margin = largest_margin = MARGIN

    def __init__(self, device: torch.device, host: Host, is_engines_call: Callable[[], bool]) -> None:
        super().__init__(device)
        self.link.wear_seconds_a_byte = 0.0  # Pinned memory does not wear out.
        self.link.writes.note_time(16 * MIB, 1e-3)  # Until a copy has been timed, which soon outweighs this.
        self._gpu, self._host = cuda.Device(device), host
        self._streams, times = CopyStreams(self._gpu, self.link), KernelTimes(self._gpu)
        self.stopwatch, self.timing, self.kernels = times.stopwatch, times.of_call, times.kernels
        self._pinned: list[PinnedArena] = []
        self._bounce = cuda.pinned_bytes(_BOUNCE)
        self._stranded: list[Block] = []
        self._last_writes: dict[Block, tuple[int, Any]] = {}
        self._copies_out: dict[Block, LaunchedCopy] = {}
        self._undo = ExitStack()
        self._users_cap, self._allows_fallbacks = 1.0, False
        self.slack_bytes = self._flushes = 0
        self.stop_transfers: Callable[[], None] = lambda: None
        self._gpu.report_refusals(
            when=lambda: self.limit_bytes != UNLIMITED and is_engines_call() and not self._allows_fallbacks
        )

    # The limit

    def open(self) -> None:
        for block in self._stranded:
            if (storage := block.storage()) is not None:
                private.forbid_access(storage, None)
        self._stranded.clear()
        self._users_cap, self._streams.has_unseen_work = self._gpu.cap, True
        self._undo.callback(setattr, self._gpu, "cap", self._users_cap)

    def set_limit(self, limit_bytes: int) -> None:
        is_first, reachable = self.limit_bytes == UNLIMITED, sum(self.held_and_available_bytes())
        self.limit_bytes = min(limit_bytes, reachable, int(self._users_cap * self._gpu.total_bytes))
        # The allocator compares the request with its cap, and only then rounds it up to whole pages.
        self._gpu.cap = max(0, self.limit_bytes - PAGE) / self._gpu.total_bytes
        if self._gpu.reserved_bytes() > self.limit_bytes:
            self._gpu.empty_cache()
        if is_first:
            self._undo.enter_context(cuda.against_fragmentation(self.limit_bytes))
        least_slack = usual_slack(self.limit_bytes, expands=cuda.has_expandable_segments())
        self._flushes = self._gpu.allocated_bytes_and_flushes()[1]
        self._set_slack(max(self.slack_bytes, least_slack))

    def close(self) -> None:
        with self._undo:
            self._undo.callback(setattr, self, "limit_bytes", UNLIMITED)
            self._leave_readable()
        if not self._streams.has_unseen_work:  # From now on, any stream may use what has been moved.
            self._streams.synchronize()
        self._last_writes.clear()
        self._files.drop_empty()

    def used_bytes(self) -> int:
        allocated, flushes = self._gpu.allocated_bytes_and_flushes()
        if flushes > self._flushes:  # The free memory lay in pieces.
            self._flushes = flushes
            self._set_slack(self.slack_bytes + PAGE)
        return allocated

    def _set_slack(self, nbytes: int) -> None:
        self.slack_bytes = max(0, min(nbytes, (self.limit_bytes - self.margin) // 4))

    def held_and_available_bytes(self) -> tuple[int, int]:
        return self._gpu.reserved_bytes(), max(0, self._gpu.available_bytes() - library_bytes(self._gpu.total_bytes))

    def high_water_bytes(self) -> int:
        return self._gpu.most_reserved_bytes()

    def release_unused(self) -> None:
        """The allocator empties its cache by itself when it meets the cap."""

    @contextmanager
    def with_fallbacks(self) -> Iterator[None]:
        outer, self._allows_fallbacks = self._allows_fallbacks, True
        try:
            yield
        finally:
            self._allows_fallbacks = outer

    def bytes_to_use_in_place(self, block: Block, view: Tensor) -> int | None:
        return None if block.is_offloaded else 0

    def touch(self, storage: UntypedStorage) -> None:
        """Device memory counts from the moment that it is allocated."""

    # The order of kernels and transfers

    def note_stream(self) -> None:
        self._streams.note_current()

    def note_written(self, blocks: Iterable[Block]) -> None:
        """The host runs ahead of the device. So a copy that follows only this event starts before it was asked for."""
        event = None
        for block in blocks:
            event = event or self._gpu.event(self._gpu.current_stream())
            self._last_writes[block] = block.writes, event

    def before_freeing(self, block: Block) -> None:
        self._streams.has_unseen_work |= not block.is_private()
        self._streams.join()

    def discard(self, block: Block, *, address_is_valid: bool) -> None:
        self._last_writes.pop(block, None)
        if copy := self._copies_out.pop(block, None):
            copy.result()
        if block.is_offloaded:  # A kernel that was given its address may still be reading the slot.
            self._streams.has_unseen_work |= block.is_exposed
        elif not self._streams.has_unseen_work:  # It may have been fetched into the pool of another stream.
            self._streams.join()
        super().discard(block, address_is_valid=address_is_valid)

    def launch(self, transfer: Transfer, *, outwards: bool) -> LaunchedCopy | None:
        slot, buffer, runs, length, block = transfer
        if not isinstance(slot.arena, PinnedArena):
            return None
        after = None
        if block:
            self._streams.has_unseen_work |= not block.is_private()
            writes, event = self._last_writes.pop(block, (None, None))
            after = event if outwards and writes == block.writes and block.are_writes_tracked() else None
        addresses = range(slot.address, slot.address + slot.length)
        on_host = _runs_of(slot.arena.memory, [slot.offset + at for at, _ in runs], length)
        on_device = [buffer] if block else _runs_of(buffer, [start for _, start in runs], length)
        self._streams.note_current()
        copy = self._streams.launch(on_host, on_device, addresses, outwards=outwards, after=after)
        (self.link.writes if outwards else self.link.reads).nbytes += len(runs) * length
        if block and outwards:
            self._copies_out[block] = copy
        return copy

    def copy(self, transfer: Transfer, *, outwards: bool) -> None:
        """To or from a file, through a pinned buffer."""
        slot, buffer, runs, length, block = transfer
        assert isinstance(slot.arena, FileArena)
        self._streams.has_unseen_work |= bool(block and not block.is_private())
        with private.bare_kernels():  # This may be the transfer thread.
            for (at, start), done in itertools.product(runs, range(0, length, _BOUNCE)):
                piece = buffer[start : start + length][done : done + _BOUNCE]
                data = system.bytes_at(private.address_of(self._bounce.untyped_storage()), len(piece))
                if not outwards:
                    slot.arena.read(slot.offset + at + done, data)
                self._streams.copy_and_wait(self._bounce[: len(piece)], piece, outwards=outwards)
                if outwards:
                    slot.arena.write(slot.offset + at + done, data)

    def on_the_host(self, block: Block) -> UntypedStorage | None:
        """An evicted storage's pinned bytes, once the copies to and from them are over. `None` if it is on disk."""
        if not isinstance((slot := block.state.slot).arena, PinnedArena):
            return None
        self._streams.has_unseen_work |= not block.is_private()
        self._streams.wait_for_copies_of(range(slot.address, slot.address + slot.length))
        return slot.arena.memory.untyped_storage()[slot.offset : slot.offset + block.nbytes]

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
        self._streams.synchronize()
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
            self._streams.synchronize()  # A kernel may still be reading what lay there before.
            with self._bus:
                block.state.slot.arena.read(block.state.slot.offset, system.bytes_at(slot.address, block.nbytes))
            self._point_at_slot(block, storage, slot)
        return bool(slot)


def _runs_of(memory: Tensor, starts: list[int], length: int) -> list[Tensor]:
    """In one call, since a slab has a run for each channel."""
    if len(starts) > 1 and len({b - a for a, b in itertools.pairwise(starts)}) == 1:
        return list(memory.as_strided([len(starts), length], [starts[1] - starts[0], 1], starts[0]).unbind())
    return [memory.narrow(0, start, length) for start in starts]


def _machine_has_room(nbytes: int) -> bool:
    return nbytes < machine.available_bytes() // 2


def _left_behind(device: torch.device, on_disk: int) -> str:
    text = (
        f"The budget has ended, and not all tensors of {device} fit in its limit. The rest lie in host memory, "
        "where they are valid but slow. To have them moved in as they are needed, use them inside a budget."
    )
    return text + f" {format_size(on_disk)} stay on disk, and can be used only there." * bool(on_disk)
