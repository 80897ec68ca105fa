"""Keeping one tier within its limit: which storages it holds, and making room in it."""

import weakref
from collections import deque
from collections.abc import Callable, Iterable
from typing import Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory import private, signals
from outsize.memory.blocks import SMALLEST_BLOCK, Block
from outsize.memory.errors import NoRoom
from outsize.memory.geometry import Geometry, new_storage
from outsize.memory.policy import Eviction, Policy, Remake
from outsize.memory.runs import PAGE
from outsize.memory.sizes import MIB
from outsize.memory.tiers.tier import UNLIMITED, Tier

# Two runs of one program differ by about this much in what they hold besides tensors.
_SLACK_BETWEEN_RUNS = 16 * MIB


class Dropper(Protocol):
    """The way to evict a storage without writing it anywhere."""

    def find_droppable(self) -> None: ...

    def cost(self, block: Block) -> Remake | None: ...

    def drop(self, block: Block) -> None: ...


class Guest(Protocol):
    """A tier above, which keeps its evicted storages in this one's memory."""

    limit_bytes: int

    def guest_bytes(self) -> int: ...

    def leave(self) -> bool:
        """Give some of it back. False if none can go."""


class Pager:
    """Decides by the tier's own reading of its memory, so that what torch did not allocate counts too."""

    def __init__(self, tier: Tier, dropper: Dropper) -> None:
        self.tier = tier
        self.peak_bytes = 0
        self.guests: list[Guest] = []
        self._dropper = dropper
        self._policy: Policy[Block] = Policy(tier.link)
        self._blocks: dict[int, Block] = {}
        self._newcomer: Callable[[], Tensor | None] = lambda: None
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
        self._note_use(block)
        return block

    def welcome(self, tensor: Tensor) -> None:
        """Take in a storage that was filled outside any operation, and make room for the next."""
        nbytes = tensor.untyped_storage().nbytes()
        if self.tier.keeps_addresses or tensor.untyped_storage().resizable():
            self.use(tensor)
        else:  # Whether anything else shares it shows only once the running call has let go of it.
            earlier, self._newcomer = self._newcomer(), weakref.ref(tensor)
            if earlier is not None:
                self.use(earlier)
        self.make_room(0, spare_bytes=nbytes)

    def lend(self, tensor: Tensor, *, for_good: bool) -> None:
        """Somebody takes the tensor's address. It holds while the tensor lives, or with `for_good` the storage."""
        block = self.use(tensor)
        assert block
        for dropped in list(block.dependents):  # They may write through it.
            dropped.restore()
        is_out_of_reach = self.tier.bytes_to_use_in_place(block, tensor) is None
        # What is lent cannot go again, so it must not take the room that operations need.
        if is_out_of_reach and self.tier.can_move(block) and self.can_fit(block.nbytes + self.tier.limit_bytes // 4):
            self.make_room(block.nbytes)
            self.fetch(block)
        block.loans.update([private.weak_reference(tensor)])
        block.movable &= not for_good
        block.recipe, block.writes = None, block.writes + 1
        self._note_use(block)

    def leave_in_place(self, block: Block) -> None:
        block.movable = False
        self._note_use(block)

    def give_up(self, block: Block, *, keep_bytes: bool) -> None:
        """The storage is about to get other memory, outside any operation."""
        if block.parked and keep_bytes:
            self.make_room(2 * block.nbytes)
            self.fetch(block)
        self._retire(block, address_is_valid=True)

    def close(self) -> None:
        self.tier.close()
        for block in list(self._blocks.values()):  # It may have brought some back.
            if not block.parked and block not in self._policy:
                self._note_use(block)

    def _note_use(self, block: Block) -> None:
        if not block.parked and self.tier.can_move(block):
            self._policy.use(block, block.nbytes)
        else:
            self._policy.forget(block)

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
            self._retire(block, address_is_valid=private.address_of(identity) == block.address)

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
        return self.is_free(nbytes, or_evictable=self._evictable_bytes(keep))

    def no_room(self, nbytes: int, keep: Iterable[Block] = ()) -> NoRoom:
        stays = self.used_bytes() - self._evictable_bytes(keep)
        needed = stays + nbytes + self.tier.largest_margin + _SLACK_BETWEEN_RUNS
        is_host_limit = any(guest.limit_bytes != UNLIMITED for guest in self.guests)
        return NoRoom(nbytes, self.tier.limit_bytes, needed, "host_limit" if is_host_limit else "limit")

    def _evictable_bytes(self, keep: Iterable[Block]) -> int:
        self._forget_dead()
        return self._policy.evictable_bytes(set(keep)) + sum(guest.guest_bytes() for guest in self.guests)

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
        self._note_use(block)

    def allocate(self, nbytes: int, keep: Iterable[Block], spare_bytes: int) -> UntypedStorage:
        """A new storage: resident if it fits beside `keep` and `spare_bytes`, and else evicted from the start."""
        if nbytes < SMALLEST_BLOCK:
            return new_storage(nbytes, self.tier.device)
        if not self.can_fit(nbytes + spare_bytes, keep):
            return self.tier.allocate_evicted(nbytes, self._adopt)
        self.make_room(nbytes, keep, spare_bytes=spare_bytes)
        storage = new_storage(nbytes, self.tier.device)
        self.tier.touch(storage)
        return storage

    def _evict_one(self, keep: set[Block]) -> bool:
        self._forget_dead()
        choice = self._policy.choose(keep, self._dropper.cost)
        if choice is None:
            has_left = any(guest.leave() for guest in self.guests)
            self.tier.release_unused()
            return has_left
        block, eviction = choice
        if eviction is Eviction.DROP:
            self._dropper.drop(block)
            self.tier.release_unused()
        elif block.describes(storage := block.storage()) and self.tier.can_move(block):
            self.tier.evict(block)
            del storage  # Held until here, so that it could not die half moved.
        self._policy.forget(block)
        return True


class Pagers(dict[torch.device, Pager]):
    """The pager of each device, the host's first."""

    def find(self, tensor: Tensor) -> Block | None:
        pager = self.get(tensor.device)
        return pager.find(tensor) if pager else None

    def use(self, tensors: list[Tensor]) -> set[Block]:
        blocks = (self[tensor.device].use(tensor) for tensor in tensors if tensor.device in self)
        return {block for block in blocks if block}
