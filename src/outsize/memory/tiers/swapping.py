"""Eviction that needs nothing of the system: a storage gives up its memory, and points at its copy instead.

So it stays readable to code that the engine does not see. But its address changes, and a storage whose
address somebody else holds has to stay where it is.
"""

import threading
import time
from abc import ABC, abstractmethod
from collections.abc import Callable, Sequence
from pathlib import Path
from typing import NamedTuple

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.ops.geometry import Geometry, bytes_of, new_storage
from outsize.memory.ops.runs import Runs
from outsize.memory.policy.eviction import Link
from outsize.memory.tiers.arenas import ArenaSlot, FileArenas
from outsize.memory.tiers.tier import UNLIMITED, Arrival, Move
from outsize.runtime import private

# Kernels choose their path by alignment, so a staged view keeps its own up to that of any allocator.
_ALIGNMENT = 512


class Transfer(NamedTuple):
    """Bytes to move between a buffer and a slot.

    Attributes:
        runs: The start of each run in the slot, and in the buffer.
        length: The bytes in each run.
        block: The one that is moved as a whole, if so.
    """

    slot: ArenaSlot
    buffer: Tensor
    runs: Sequence[tuple[int, int]]
    length: int
    block: Block | None = None


class SwappingTier(ABC):
    """The part of a `Tier` that is the same for a GPU and for a process that cannot map over its memory."""

    keeps_addresses = False
    margin: int

    def __init__(self, device: torch.device) -> None:
        self.device, self.link, self.limit_bytes = device, Link(), UNLIMITED
        self._files, self._bus = FileArenas(), threading.Lock()
        self._blocks: set[Block] = set()
        self._borrowed: set[Block] = set()
        self._offloaded: set[Block] = set()

    @abstractmethod
    def copy(self, transfer: Transfer, *, outwards: bool) -> None:
        """Move the bytes, and return once they have arrived."""

    @abstractmethod
    def before_freeing(self, block: Block) -> None: ...

    def launch(self, transfer: Transfer, *, outwards: bool) -> Arrival | None:
        """Start to move them, if that takes no thread."""
        return None

    def usual_margin(self, room_bytes: int) -> int:
        return self.margin

    def set_limit(self, limit_bytes: int) -> None:
        self.limit_bytes = limit_bytes

    def spill_to(self, folder: Path) -> None:
        self._files.folder = folder

    def inspect(self, block: Block, storage: UntypedStorage) -> None:
        # `torch.load` gives unresizable storages, as NumPy does. But an array would hold a tensor of its own.
        if block.is_borrowed and private.tensors_on(storage) == 1 and private.is_from_cpu_allocator(storage):
            private.make_resizable(storage)
            block.mark_owned()
        aliases = [
            other for other in list(self._blocks if block.is_borrowed else self._borrowed) if block.overlaps(other)
        ]
        for each in [block, *aliases] if block.is_borrowed or aliases else []:
            each.mark_immovable()
        self._blocks.add(block)
        if block.is_borrowed:
            self._borrowed.add(block)

    def can_move(self, block: Block) -> bool:
        storage = block.storage()
        return block.state.is_movable and storage is not None and storage.resizable() and not block.is_lent()

    def allocate_evicted(self, nbytes: int, adopt: Callable[[UntypedStorage], Block]) -> UntypedStorage:
        slot, storage = self._take_slot(nbytes), new_storage(0, self.device)
        private.point_at(storage, slot.address, nbytes)
        self._note_place(adopt(storage), storage, slot)
        return storage

    def begin_evicting(self, block: Block) -> Move:
        return self._way_down(block, self._take_slot(block.nbytes))

    def _way_down(self, block: Block, slot: ArenaSlot) -> Move:
        def commit() -> None:
            self.before_freeing(block)
            self._point_at_slot(block, _storage_of(block), slot)

        return self._whole_move(lambda: _whole(_storage_of(block), slot, block), commit, slot.release, outwards=True)

    def begin_fetching(self, block: Block) -> Move:
        slot, memory = block.state.slot, [new_storage(block.nbytes, self.device)]

        def commit() -> Move:
            with block.still_watched():
                private.swap_memory(storage := _storage_of(block), memory.pop())
            self._offloaded.discard(block)
            block.mark_resident(private.address_of(storage))
            return self._way_down(block, slot)

        return self._whole_move(lambda: _whole(memory[0], slot, block), commit, memory.clear, outwards=False)

    def _whole_move(
        self,
        transfer: Callable[[], Transfer],
        commit: Callable[[], Move | None],
        abandon: Callable[[], None],
        *,
        outwards: bool,
    ) -> Move:
        def run() -> None:
            with private.bare_kernels():  # This may be the transfer thread.
                self.move(transfer(), outwards=outwards)

        return Move(run, commit, abandon, lambda: self.launch(transfer(), outwards=outwards))

    def put_within_reach(self, block: Block) -> None:  # noqa: B027
        pass

    def prepare_to_write(self, block: Block) -> None:  # noqa: B027
        pass

    def stage(self, block: Block, view: Tensor) -> "StagedFromSlot":
        return StagedFromSlot(self, block.state.slot, view)

    def discard(self, block: Block, *, address_is_valid: bool) -> None:
        self._blocks.discard(block)
        self._borrowed.discard(block)
        self._leave_slot(block)

    def _leave_slot(self, block: Block) -> None:
        self._offloaded.discard(block)
        if slot := block.state.slot:
            block.mark_resident()
            slot.release()

    def move(self, transfer: Transfer, *, outwards: bool) -> None:
        """Kernels that are launched afterwards find it done."""
        if arrival := self.launch(transfer, outwards=outwards):
            return arrival.result()
        with self._bus:  # Transfers share the files' positions and a buffer.
            started = time.perf_counter()
            self.copy(transfer, outwards=outwards)
            speed = self.link.writes if outwards else self.link.reads
            speed.record(len(transfer.runs) * transfer.length, time.perf_counter() - started)

    def _take_slot(self, nbytes: int) -> ArenaSlot:
        return self._files.take(nbytes)

    def _offloaded_storages(self) -> list[tuple[Block, UntypedStorage]]:
        """Held by the caller, so that none can die half moved."""
        pairs = [(block, block.storage()) for block in list(self._offloaded)]
        return [(block, storage) for block, storage in pairs if storage is not None and block.describes(storage)]

    def _point_at_slot(self, block: Block, storage: UntypedStorage, slot: ArenaSlot) -> None:
        with block.still_watched():
            private.point_at(storage, slot.address, block.nbytes)
        self._note_place(block, storage, slot)

    def _note_place(self, block: Block, storage: UntypedStorage, slot: ArenaSlot) -> None:
        self._leave_slot(block)
        block.mark_offloaded(slot, private.address_of(storage))
        self._offloaded.add(block)


class StagedFromSlot:
    """The `Staged` copy of a view whose storage lies in a slot."""

    def __init__(self, tier: SwappingTier, slot: ArenaSlot, view: Tensor) -> None:
        runs, first = Runs(view.shape, view.stride(), view.itemsize), int(view.storage_offset()) * view.itemsize
        lead = first % _ALIGNMENT
        storage = new_storage(lead + runs.staged_bytes, tier.device)
        self.tensor = Geometry(view.dtype, lead // view.itemsize, view.shape, runs.staged_strides).on(storage)
        self.has_gaps = runs.has_gaps
        places = [(first + at, lead + staged_at) for at, staged_at in runs]
        self._tier, self._transfer = tier, Transfer(slot, bytes_of(storage), places, runs.length)

    def load(self) -> None:
        self._tier.move(self._transfer, outwards=False)

    def store(self) -> None:
        self._tier.move(self._transfer, outwards=True)

    def launch(self, *, outwards: bool) -> Arrival | None:
        return self._tier.launch(self._transfer, outwards=outwards)


def _whole(storage: UntypedStorage, slot: ArenaSlot, block: Block) -> Transfer:
    return Transfer(slot, bytes_of(storage), [(0, 0)], storage.nbytes(), block)


def _storage_of(block: Block) -> UntypedStorage:
    storage = block.storage()
    assert storage is not None, "the caller holds it"
    return storage
