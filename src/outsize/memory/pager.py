"""Keeping one tier within its limit: which storages it holds, and making room in it."""

import weakref
from collections import deque
from collections.abc import Iterable
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import private, signals
from outsize.memory.blocks import SMALLEST_BLOCK, Block
from outsize.memory.errors import NoRoom
from outsize.memory.geometry import Geometry
from outsize.memory.policy import Eviction, Policy, Remake
from outsize.memory.runs import PAGE
from outsize.memory.sizes import MIB
from outsize.memory.tiers.tier import Tier

# Two runs of one program differ by about this much in what they hold besides tensors.
_SLACK_BETWEEN_RUNS = 16 * MIB


class Dropper(Protocol):
    """The way to evict a storage without writing it anywhere."""

    def find_droppable(self) -> None: ...

    def cost(self, block: Block) -> Remake | None: ...

    def drop(self, block: Block) -> None: ...


class Pager:
    """Decides by the tier's own reading of its memory, so that what torch did not allocate counts too."""

    def __init__(self, tier: Tier, dropper: Dropper) -> None:
        self.tier = tier
        self.peak_bytes = 0
        self._dropper = dropper
        self._policy: Policy[Block] = Policy(tier.link)
        self._blocks: dict[int, Block] = {}
        self._dead: deque[Block] = deque()

    # Which storages there are

    def find(self, tensor: Tensor) -> Block | None:
        storage = tensor.untyped_storage()
        block = self._blocks.get(private.storage_id(storage))
        if block and not block.describes(storage):
            self._retire(block, address_is_valid=False)
            return None
        return block

    def use(self, tensor: Tensor) -> Block | None:
        """Note that the tensor's storage is in use now. A small one has no block."""
        storage = tensor.untyped_storage()
        if storage.nbytes() < SMALLEST_BLOCK:
            return None
        self._forget_dead()
        block = self.find(tensor) or self._adopt(storage)
        if block.unread:
            self._read_in(block, storage)
        if block.movable and not block.parked:
            self._policy.use(block, block.nbytes)
        return block

    def _adopt(self, storage: UntypedStorage) -> Block:
        identity = private.storage_id(storage)
        reference = weakref.ref(storage, lambda _: self._on_death(identity))
        address, nbytes = storage.data_ptr(), storage.nbytes()
        block = Block(reference, identity, self.tier.device, address, nbytes, borrowed=not storage.resizable())
        self.tier.inspect(block, storage)
        self._blocks[identity] = block
        return block

    def _read_in(self, block: Block, storage: UntypedStorage) -> None:
        """Make a mapped file resident or evicted, since the accounts know nothing in between."""
        if self.can_fit(2 * block.nbytes):
            self.make_room(block.nbytes)
            Geometry(torch.uint8, 0, [block.nbytes // PAGE], [PAGE]).on(storage).max()
        else:
            self.tier.evict(block)
        block.unread = False

    def _on_death(self, identity: int) -> None:
        if block := self._blocks.get(identity):
            self._retire(block, address_is_valid=private.address_in_finalizer(identity) == block.address)

    def _retire(self, block: Block, *, address_is_valid: bool) -> None:
        # This may interrupt the policy or run in another thread, so the policy hears of it later.
        self._blocks.pop(block.identity, None)
        self._dead.append(block)
        block.recipe = None
        if block.parked:
            with signals.deferred(deliver_at_end=False):
                self.tier.discard(block, address_is_valid=address_is_valid)
        else:
            self.tier.discard(block, address_is_valid=address_is_valid)

    def _forget_dead(self) -> None:
        while self._dead:
            self._policy.forget(self._dead.pop())

    # How much room there is

    def used_bytes(self) -> int:
        used = self.tier.used_bytes()
        self.peak_bytes = max(self.peak_bytes, used)
        return used

    def free_bytes(self) -> int:
        return self.tier.limit_bytes - self.tier.margin - self.used_bytes()

    def is_free(self, nbytes: int, *, or_evictable: int = 0) -> bool:
        """Whether that much is free, once the allocator has given back what it does not need."""
        if self.free_bytes() + or_evictable < nbytes:
            self.tier.release_unused()
        return self.free_bytes() + or_evictable >= nbytes

    def can_fit(self, nbytes: int, keep: Iterable[Block] = ()) -> bool:
        self._forget_dead()
        return self.is_free(nbytes, or_evictable=self._policy.evictable_bytes(set(keep)))

    def no_room(self, nbytes: int, keep: Iterable[Block] = ()) -> NoRoom:
        stays = self.used_bytes() - self._policy.evictable_bytes(set(keep))
        return NoRoom(nbytes, self.tier.limit_bytes, stays + nbytes + self.tier.largest_margin + _SLACK_BETWEEN_RUNS)

    # Making room

    def make_room(self, nbytes: int, keep: Iterable[Block] = (), *, spare_bytes: int = 0) -> None:
        """Free `nbytes` or raise `NoRoom`, and `spare_bytes` more as far as that is possible."""
        if self.is_free(nbytes + spare_bytes):
            return
        keep = set(keep)
        if not self.can_fit(nbytes, keep):
            raise self.no_room(nbytes, keep)
        self._dropper.find_droppable()
        while self.free_bytes() < nbytes + spare_bytes and self._evict_one(keep):
            pass
        if self.free_bytes() < nbytes:
            raise self.no_room(nbytes, keep)

    def fetch(self, block: Block) -> None:
        self.tier.fetch(block)
        self._policy.use(block, block.nbytes)

    def allocate(self, nbytes: int, keep: Iterable[Block], spare_bytes: int) -> UntypedStorage:
        """A new storage: resident if it fits beside `keep` and `spare_bytes`, and else evicted from the start."""
        if nbytes < SMALLEST_BLOCK:
            return UntypedStorage(nbytes, device=self.tier.device)
        if not self.can_fit(nbytes + spare_bytes, keep):
            return self.tier.allocate_evicted(nbytes, self._adopt)
        self.make_room(nbytes, keep, spare_bytes=spare_bytes)
        storage = UntypedStorage(nbytes, device=self.tier.device)
        self.tier.touch(storage)
        return storage

    def _evict_one(self, keep: set[Block]) -> bool:
        self._forget_dead()
        choice = self._policy.choose(keep, self._dropper.cost)
        if choice is None:
            return False
        block, eviction = choice
        if eviction is Eviction.DROP:
            self._dropper.drop(block)
            self.tier.release_unused()
        elif block.describes(storage := block.storage()) and block.movable:
            self.tier.evict(block)
            del storage  # Held until here, so that it could not die half moved.
        self._policy.forget(block)
        return True
