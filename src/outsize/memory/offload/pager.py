"""Keeping one tier within its limit: reading how much room there is, and making more."""

import time
import weakref
from collections import deque
from collections.abc import Callable, Container, Iterable
from contextlib import nullcontext
from dataclasses import dataclass
from typing import Any, Protocol

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block, BlockPlace
from outsize.memory.errors import NoRoom
from outsize.memory.offload.collectives import Collective, InFlight
from outsize.memory.offload.lookahead import Lookahead
from outsize.memory.offload.registry import BlockRegistry
from outsize.memory.offload.reservations import reservations
from outsize.memory.offload.transfers import TransferQueue
from outsize.memory.ops.addresses import Loan, Use
from outsize.memory.ops.geometry import Geometry, new_storage
from outsize.memory.ops.runs import PAGE
from outsize.memory.policy.eviction import Eviction, Policy, RecomputeCost
from outsize.memory.sizes import MIB, SMALLEST_BLOCK
from outsize.memory.tiers.tier import UNLIMITED, Tier
from outsize.runtime import private

# Two runs of one program differ by about this much in what they hold besides tensors.
SLACK_BETWEEN_RUNS = 16 * MIB
# The process may grow by this much between `can_fit` and `make_room`. The margin covers it, so the answer stands.
_DRIFT = 2 * MIB
_SHARE_OF_TIME_FOR_RELEASING = 0.04


class Rematerializer(Protocol):
    """The way to evict a storage without writing it anywhere."""

    def cost(self, block: Block, most_seconds: float) -> RecomputeCost | None: ...

    def drop(self, block: Block, history: Any) -> None: ...

    def sees_all_readers(self) -> bool: ...

    def has_missing(self) -> bool: ...

    def begin_era(self) -> None: ...


class UpperTier(Protocol):
    """A tier above, which keeps its evicted storages in this one's memory."""

    limit_bytes: int

    def upper_tier_bytes(self) -> int: ...

    def leave(self) -> bool:
        """Give some of it back. False if none can go."""


class Pager:
    """Keeps one tier within its limit, by offloading and prefetching.

    Decides by the tier's own reading of its memory, so that what torch did not allocate counts too.

    Attributes:
        is_all_resident: Nothing has had to be evicted, so every storage is where a kernel expects it.
        is_replaying: The storages that are used now are so only to compute a missing one.
        fixed_bytes: What could not be evicted, when the room was last asked for.
    """

    def __init__(self, tier: Tier, rematerializer: Rematerializer) -> None:
        self.fixed_bytes = 0
        self.tier, self.registry = tier, BlockRegistry(tier)
        self.transfers = TransferQueue(tier, rematerializer.sees_all_readers)
        self.peak_bytes, self.is_all_resident = 0, True
        self.upper_tiers: list[UpperTier] = []
        self._reservations = reservations if tier.device.type == "cpu" else []
        self._rematerializer = rematerializer
        self._policy: Policy[Block] = Policy(tier.link)
        self._lent: set[Block] = set()
        self.in_flight = InFlight()
        self._newcomer: Callable[[], Tensor | None] = lambda: None
        self.lookahead = Lookahead(self, self._policy)
        self._recent_releases, self._last_release = deque([0.0], maxlen=8), 0.0
        self._dropped_bytes = self._last_reading = 0
        self.is_replaying = False

    # What operations do to storages

    def begin(self, signature: int) -> None:
        """An operation begins."""
        self._policy.begin(signature)
        self.lookahead.recent_needs.append(0)
        self._catch_up()

    def find(self, tensor: Tensor) -> Block | None:
        return self.registry.find(tensor.untyped_storage())

    def use(self, tensor: Tensor) -> Block | None:
        """Note that the tensor's storage is in use now. A small one has no block, nor has a missing one."""
        storage = tensor.untyped_storage()
        if storage.nbytes() < SMALLEST_BLOCK or not private.address_of(storage):
            return None
        block = self.registry.find(storage) or self.registry.adopt(storage)
        block.is_stray = False
        self.transfers.receive(block)
        if block.state.place is BlockPlace.MAPPED:
            self._read_in(block, storage)
        self._note_use(block)
        return block

    def track_writes(self, block: Block, activation: Tensor) -> None:
        """Autograd watches this storage for writes, so it may be moved in the background."""
        block.version_source = private.version_source(activation)
        self._note_use(block)
        if block.is_offloaded:
            self.transfers.note_evicted(block)

    def prepare_to_write(self, block: Block) -> None:
        self.transfers.forget(block)
        if block.is_offloaded:
            self.tier.prepare_to_write(block)
        block.mark_written()
        self._note_use(block)

    def hand_over(self, filled: UntypedStorage, missing: UntypedStorage, history: Any) -> None:
        """A missing storage takes the memory of one that has just been computed."""
        block = self.registry.find(filled) or self.registry.adopt(filled)
        block.stop_tracking()
        self.transfers.forget(block)
        private.give_memory(missing, filled)
        self.registry.rebind(block, missing)
        self._policy.continue_history(block, history)
        block.watch()
        was_replaying, self.is_replaying = self.is_replaying, True
        self._note_use(block)
        self.is_replaying = was_replaying

    def seconds_to_offload(self, block: Block) -> float:
        return self._policy.seconds_to_offload(block.nbytes, is_copied=self.transfers.is_copied(block))

    def is_cheaper_to_drop(self, block: Block) -> bool:
        return bool(self._rematerializer.cost(block, self.seconds_to_offload(block)))

    def leave_in_place(self, block: Block) -> None:
        block.mark_immovable()
        self._note_use(block)

    def hold_for(self, block: Block, collective: Collective) -> None:
        self.in_flight.hold(block, collective)
        self._note_use(block)

    def _take_back_from_collectives(self, *, wait: bool) -> bool:
        ended = list(self.in_flight.take_ended(wait=wait))
        for block in ended:
            if block.describes(block.storage()):
                self.transfers.forget(block)
                self._admit(block)
        return bool(ended)

    # What happens to them outside any operation

    def adopt_filled(self, tensor: Tensor) -> None:
        """Take in a storage that was filled outside any operation, and make room for the next."""
        nbytes = tensor.untyped_storage().nbytes()
        if self.tier.keeps_addresses or tensor.untyped_storage().resizable():
            if (block := self.use(tensor)) and not block.state.is_movable:  # Shared memory takes none until it is read.
                return
        else:  # Whether anything else shares it shows only once the running call has let go of it.
            earlier, self._newcomer = self._newcomer(), weakref.ref(tensor)
            if earlier is not None:
                self.use(earlier)
        self.make_room(0, spare_bytes=nbytes)

    def lend(self, tensor: Tensor, use: Use, loan: tuple[int, Loan]) -> None:
        """Somebody takes the tensor's address, which has to hold until the loan ends."""
        block = self.use(tensor)
        assert block
        if use is not Use.SAVING:
            self.prepare_to_write(block)
            block.version_source = None
            block.mark_exposed()
        if self.tier.keeps_addresses:
            return
        if use is Use.ADDRESS and self.tier.can_move(block):
            self._place_for_a_loan(block, tensor)
        self.transfers.forget(block)
        block.loans.update([loan])
        self._lent.add(block)
        self._note_use(block)

    def _place_for_a_loan(self, block: Block, tensor: Tensor) -> None:
        """What is lent cannot go again, so it must not take the room that operations need."""
        spare_bytes = self.tier.limit_bytes // 4 if self.tier.limit_bytes != UNLIMITED else 0
        if self.tier.bytes_to_use_in_place(block, tensor) is None:
            if self.can_fit(block.nbytes + spare_bytes):
                self.make_room(block.nbytes)
                self.fetch(block)
            else:
                self.tier.put_within_reach(block)
        elif self.tier.device.type == "cpu" and not block.is_offloaded and not self.can_fit(spare_bytes, [block]):
            self.evict(block)

    def give_up(self, block: Block, *, keep_bytes: bool) -> None:
        """The storage is about to get other memory."""
        if block.is_offloaded and keep_bytes:
            self.make_room(2 * block.nbytes)
            self.fetch(block)
        self.prepare_to_write(block)
        self.registry.retire(block, address_is_valid=True)

    def note_if_all_resident(self) -> None:
        is_any_offloaded = any(block.is_offloaded for block in list(self.registry.blocks.values()))
        self.is_all_resident = not is_any_offloaded and not self._rematerializer.has_missing()
        if self.is_all_resident:
            self._rematerializer.begin_era()
        for block in list(self.registry.blocks.values()) if self.is_all_resident else []:
            block.stop_tracking()  # Operations are going to take the fast path.

    def close(self) -> None:
        self._catch_up(adopt=False)
        self.transfers.close()
        self.tier.close()
        for block in list(self.registry.blocks.values()):  # It may have brought some back.
            block.stop_tracking()
            self._admit(block)

    def _note_use(self, block: Block) -> None:
        is_evictable = not block.is_offloaded and self.tier.can_move(block)
        block.next_use = self._policy.use(block, block.nbytes, is_evictable=is_evictable, is_replay=self.is_replaying)
        block.last_use = self._policy.clock

    def _admit(self, block: Block) -> None:
        if not block.is_offloaded and block not in self._policy and self.tier.can_move(block):
            self._policy.admit(block, block.nbytes, block.last_use)

    def _catch_up(self, *, adopt: bool = True) -> None:
        """Hear of the storages that have died, arrived or been used since the last time."""
        self._take_back_from_collectives(wait=False)
        for block in self.registry.take_dead():
            self._policy.forget(block)
            self.transfers.forget(block)
            self._lent.discard(block)
        for block in self.transfers.collect(wait=False):
            self._admit(block)
        if adopt and self.registry.untracked:
            for storage in [reference() for reference in self.registry.untracked.values()]:
                is_large = storage is not None and storage.nbytes() >= SMALLEST_BLOCK and private.address_of(storage)
                if storage is not None and is_large and not self.registry.find(storage):
                    self._note_use(self.registry.adopt(storage))
            self.registry.untracked.clear()

    def _read_in(self, block: Block, storage: UntypedStorage) -> None:
        """Make a mapped file resident or evicted, since the accounts know nothing in between."""
        if self.can_fit(2 * block.nbytes):
            self.make_room(block.nbytes)
            Geometry(torch.uint8, 0, [block.nbytes // PAGE], [PAGE]).on(storage).max()
            block.mark_resident()
        else:
            self.evict(block)

    # How much room there is

    def used_bytes(self) -> int:
        used = self.tier.used_bytes() + self.child_bytes()
        self.peak_bytes, self._last_reading = max(self.peak_bytes, used), used
        return used

    def recent_bytes(self) -> int:
        """`used_bytes`, or on a GPU the last reading of that. One takes as long as several launches there."""
        return self.used_bytes() if self.tier.device.type == "cpu" else self._last_reading

    def child_bytes(self) -> int:
        return sum(reservation.child_bytes for reservation in self._reservations)

    def free_bytes(self) -> int:
        return self._usable_bytes() - self.tier.margin - self._promised_bytes() - self.used_bytes()

    def _usable_bytes(self) -> int:
        return self.tier.limit_bytes

    def _promised_bytes(self) -> int:
        return self.transfers.incoming_bytes + sum(reservation.promised_bytes for reservation in self._reservations)

    def room_bytes(self) -> int:
        self.tier.release_unused()
        evictable = self._evictable_bytes(set())
        self.fixed_bytes = (
            self.used_bytes() - evictable - sum(reservation.cached_bytes for reservation in self._reservations)
        )
        return self.free_bytes() + evictable

    def is_free(self, nbytes: int, *, or_evictable: int = 0, roughly: bool = False) -> bool:
        """Whether that much is free, once the allocator has given back what it does not need.

        Asking it means a walk over its free chunks, and a deep model leaves thousands. So `roughly` may say no
        without asking, while the last walk is recent and moving the missing bytes is quicker than another.
        """
        if (missing := nbytes - self.free_bytes() - or_evictable) <= 0:
            return True
        started, walk = time.perf_counter(), min(self._recent_releases)
        is_recent = started - self._last_release < walk / _SHARE_OF_TIME_FOR_RELEASING
        if roughly and is_recent and not self.is_all_resident and self.tier.link.writes.seconds_for(missing) < 4 * walk:
            return False
        self._release_unused()
        return self.free_bytes() + or_evictable >= nbytes

    def _release_unused(self) -> None:
        started = time.perf_counter()
        self.tier.release_unused()
        self._last_release, self._dropped_bytes = time.perf_counter(), 0
        self._recent_releases.append(self._last_release - started)

    def can_fit(self, nbytes: int, keep: Iterable[Block] = ()) -> bool:
        keep = set(keep)
        evictable = self._evictable_bytes(keep)
        if self.tier.device.type != "cpu" and evictable >= nbytes + self.tier.margin:  # Its cap holds the rest.
            return True
        if self.is_free(nbytes, or_evictable=evictable):
            return True
        while self._find_more_to_evict():
            if self.is_free(nbytes, or_evictable=self._evictable_bytes(keep)):
                return True
        return False

    def can_fit_now(self, nbytes: int, keep: Iterable[Block] = ()) -> bool:
        """Without waiting for a collective."""
        with self.in_flight.without_waiting():
            return self.can_fit(nbytes, keep)

    def no_room(self, nbytes: int, keep: Iterable[Block] = ()) -> NoRoom:
        promised = sum(reservation.promised_bytes for reservation in self._reservations)
        stays = self.used_bytes() + promised - self._evictable_bytes(set(keep))
        needed = stays + nbytes + self.tier.largest_margin + SLACK_BETWEEN_RUNS
        is_host_limit = any(upper_tier.limit_bytes != UNLIMITED for upper_tier in self.upper_tiers)
        return NoRoom(nbytes, self.tier.limit_bytes, needed, "host_limit" if is_host_limit else "limit")

    def _evictable_bytes(self, keep: set[Block]) -> int:
        self._catch_up()
        others = sum(upper_tier.upper_tier_bytes() for upper_tier in self.upper_tiers) + sum(
            reservation.nbytes for reservation in self._reservations
        )
        return self._policy.evictable_bytes(keep) + others

    def _find_more_to_evict(self) -> bool:
        """Reads that are under way, loans that have ended, and at last collectives that have yet to."""
        had_incoming, returned = bool(self.transfers.incoming_bytes), [b for b in self._lent if not b.is_lent()]
        self._lent.difference_update(returned)
        for block in [*self.transfers.collect(wait=True), *returned]:
            self._admit(block)
        return had_incoming or bool(returned) or self._take_back_from_collectives(wait=True)

    # Making room

    def make_room(self, nbytes: int, keep: Iterable[Block] = (), *, spare_bytes: int = 0) -> None:
        """Free `nbytes` or raise `NoRoom`, and `spare_bytes` more as far as that is possible."""
        needs = self.lookahead.recent_needs
        needs[-1] = max(needs[-1], nbytes + spare_bytes)
        wanted = nbytes + spare_bytes + self.tier.slack_bytes * (not self.is_all_resident)
        if self.is_free(wanted, roughly=True):
            return
        if caching := [reservation for reservation in self._reservations if reservation.cached_bytes]:
            caching[0].drop_cache()
            return self.make_room(nbytes, keep, spare_bytes=spare_bytes)
        keep, needed = set(keep), nbytes - _DRIFT * (self.tier.device.type == "cpu")
        if self.can_fit(needed, keep):
            self.is_all_resident = False
            while is_short := (free := self.free_bytes()) < wanted:
                with self.in_flight.without_waiting() if free >= needed else nullcontext():
                    if not self._evict_one(keep):
                        break
            # A good reading stands. The next may be lower, since a read under way counts twice as it fills its pages.
            if not is_short or self.is_free(needed):
                return
        if not (staying := [reservation for reservation in self._reservations if reservation.nbytes]):
            raise self.no_room(nbytes, keep)
        staying[0].leave()
        self.make_room(nbytes, keep, spare_bytes=spare_bytes)

    def make_room_for_once(self, nbytes: int, keep: Iterable[Block], *, spare_bytes: int) -> None:
        """`make_room`, for a need that the next operations are not expected to share."""
        usual = self.lookahead.recent_needs[-1]
        self.make_room(nbytes, keep, spare_bytes=spare_bytes)
        self.lookahead.recent_needs[-1] = usual

    def evict(self, block: Block) -> None:
        """The caller holds the storage."""
        self.is_all_resident = False
        self.transfers.evict(block)
        self._policy.remove(block)

    def fetch(self, block: Block, *, to_write: bool = False) -> None:
        """Unless it comes `to_write`, its copy below is kept."""
        self.transfers.fetch(block)
        if to_write:
            self.transfers.forget(block)
        self._note_use(block)

    def allocate(self, nbytes: int, keep: Iterable[Block], spare_bytes: int) -> UntypedStorage:
        """A new storage: resident if it fits beside `keep` and `spare_bytes`, and else evicted from the start."""
        if nbytes < SMALLEST_BLOCK:
            return new_storage(nbytes, self.tier.device)
        at_work = sum(reservation.nbytes - reservation.cached_bytes for reservation in self._reservations)
        if not self.can_fit_now(nbytes + spare_bytes + at_work + self.tier.slack_bytes, keep):
            self.is_all_resident = False
            return self.tier.allocate_evicted(nbytes, self.registry.adopt)
        self.make_room(nbytes, keep, spare_bytes=spare_bytes)
        storage = new_storage(nbytes, self.tier.device)
        self.tier.touch(storage)
        return storage

    def _evict_one(self, keep: set[Block]) -> bool:
        self._catch_up()
        choice = None if self.tier.keeps_addresses else self.choose(_OrAccessed(keep))
        choice = choice or self.choose(keep)
        if choice is None:
            has_more = self._find_more_to_evict() or any(upper_tier.leave() for upper_tier in self.upper_tiers)
            self.tier.release_unused()
            return has_more
        block, eviction = choice
        if self._let_go_without_writing(block):
            return True
        if eviction is Eviction.SPILL and not self.transfers.is_as_fetched(block):
            self.lookahead.wait_of_last_written = self._policy.wait_of(block)
        if eviction is Eviction.DROP:
            self.transfers.forget(block)
            self.tier.before_freeing(block)
            self._rematerializer.drop(block, self._policy.history_of(block))
            # Until the allocator is asked, the memory seems taken and more is evicted. A long walk is worth that.
            self._dropped_bytes += block.nbytes
            if (
                self.tier.link.writes.seconds_for(self._dropped_bytes) >= min(self._recent_releases)
                or not self.tier.link.writes.nbytes
            ):
                self._release_unused()
        elif block.describes(storage := block.storage()) and self.tier.can_move(block):
            self.transfers.evict(block)
            del storage  # Held until here, so that it could not die half moved.
        self._policy.remove(block)
        return True

    def _let_go_without_writing(self, block: Block) -> bool:
        return False

    def choose(self, keep: Container[Block]) -> tuple[Block, Eviction] | None:
        return self._policy.choose(keep, self._rematerializer.cost, self.transfers.is_copied)


@dataclass
class _OrAccessed:
    """Some blocks, and those whose address an extension may be holding while it allocates its results."""

    blocks: set[Block]

    def __contains__(self, block: Any) -> bool:
        return block in self.blocks or block.was_accessed()
