"""Which storages one tier has, from when an operation first touches them until they die."""

import weakref
from collections import deque
from collections.abc import Iterator

from torch import UntypedStorage

from outsize.memory.blocks import Block, Exposure
from outsize.memory.tiers.tier import Tier
from outsize.runtime import private, signals


class BlockRegistry:
    """The blocks of one tier, by their storages.

    Finalizers change it at any moment and from any thread, so others hear of a death only through `take_dead`.

    Attributes:
        untracked: Storages that were used while there was room to spare, and have no block yet.
        handed_out: Storages whose address was asked for before they had a block.
    """

    def __init__(self, tier: Tier) -> None:
        self.blocks: dict[int, Block] = {}
        self.untracked: dict[int, weakref.ref[UntypedStorage]] = {}
        self.handed_out: weakref.WeakSet[UntypedStorage] = weakref.WeakSet()
        self._sweep_at = 1024
        self._tier = tier
        self._dead: deque[Block] = deque()

    def find(self, storage: UntypedStorage) -> Block | None:
        block = self.blocks.get(private.storage_id(storage))
        if block and not block.describes(storage):
            self.retire(block, address_is_valid=False)
            return None
        return block

    def note_use(self, storage: UntypedStorage) -> bool:
        """False for somebody else's memory, which has to be adopted at once."""
        identity = private.storage_id(storage)
        if identity not in self.blocks:
            if not storage.resizable():
                return False
            reference = self.untracked.get(identity)
            if reference is None or reference() is None:
                self.untracked[identity] = weakref.ref(storage)
            if len(self.untracked) > self._sweep_at:
                self.untracked = {key: each for key, each in self.untracked.items() if each() is not None}
                self._sweep_at = 2 * len(self.untracked) + 1024
        return True

    def adopt(self, storage: UntypedStorage) -> Block:
        identity = private.storage_id(storage)
        reference = weakref.ref(storage, lambda _: self._on_death(identity))
        address, nbytes = private.address_of(storage), storage.nbytes()
        block = Block(reference, identity, self._tier.device, address, nbytes)
        if not storage.resizable():
            block.mark_exposed(Exposure.BORROWED)
        self._tier.inspect(block, storage)
        if storage in self.handed_out:
            block.mark_exposed()
        self.blocks[identity] = block
        return block

    def rebind(self, block: Block, storage: UntypedStorage) -> None:
        """Its memory has gone to another storage."""
        del self.blocks[block.identity]
        identity = block.identity = private.storage_id(storage)
        block.storage, self.blocks[identity] = weakref.ref(storage, lambda _: self._on_death(identity)), block

    def retire(self, block: Block, *, address_is_valid: bool) -> None:
        self.blocks.pop(block.identity, None)
        self._dead.append(block)
        block.stop_tracking()
        if block.is_offloaded:
            with signals.deferred(deliver_at_end=False):
                self._tier.discard(block, address_is_valid=address_is_valid)
        else:
            self._tier.discard(block, address_is_valid=address_is_valid)

    def offloaded_bytes(self) -> int:
        return sum(block.nbytes for block in list(self.blocks.values()) if block.is_offloaded)

    def take_dead(self) -> Iterator[Block]:
        while self._dead:
            yield self._dead.pop()

    def _on_death(self, identity: int) -> None:
        if block := self.blocks.get(identity):
            self.retire(block, address_is_valid=private.address_of(identity) == block.address)
