"""The pager of the process's own memory, which also holds NumPy's arrays, and whose limit other processes share."""

import time
from collections.abc import Iterable
from contextlib import suppress

from torch import UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.errors import NoRoom
from outsize.memory.offload.pager import Pager, Rematerializer
from outsize.memory.offload.share import Share
from outsize.memory.sizes import MIB
from outsize.memory.tiers.mapped import MappedHost
from outsize.memory.tiers.tier import HostTier

# An array that has lived this long is a cache. It is written once, so it goes before any tensor.
_SECONDS_OF_A_CACHE, _SECONDS_OF_A_TEMPORARY = 2.0, 0.1
_SHORT_OF_ROOM, _SECONDS_BETWEEN_REPORTS = 32 * MIB, 0.25


class HostPager(Pager):
    """When room is short it tries, in this order: what the job has to spare, old arrays, tensors, young arrays, and
    what other processes can evict.

    Attributes:
        mapped: The tier, if it is one that can evict arrays.
    """

    def __init__(self, tier: HostTier, rematerializer: Rematerializer) -> None:
        super().__init__(tier, rematerializer)
        self.share, self.mapped = Share(), tier if isinstance(tier, MappedHost) else None
        self._next_report = 0.0

    def child_bytes(self) -> int:
        return super().child_bytes() + self.share.child_bytes

    def _usable_bytes(self) -> int:
        return min(self.tier.limit_bytes - self.share.headroom_bytes, self.share.cap_bytes + self.child_bytes())

    def movable_bytes(self) -> int:
        """The resident tensors and arrays that are known, without looking for more. Any thread may ask."""
        return self._policy.resident_bytes + self._array_bytes()

    def _array_bytes(self) -> int:
        return self.mapped.arrays.most_evictable_bytes() if self.mapped else 0

    def catch_up(self) -> None:
        self._catch_up()
        if self.mapped:
            self.mapped.arrays.release_dead()

    def adopt_stray(self, storage: UntypedStorage) -> Block:
        (block := self.registry.adopt(storage)).is_stray = True
        self._admit(block)
        return block

    def room_bytes(self) -> int:
        """With what the supervisor could take from other processes."""
        others = self.share.supervisor.most_bytes - self.share.cap_bytes if self.share.supervisor else 0
        room = super().room_bytes() + max(0, min(others, self.tier.limit_bytes - self._usable_bytes()))
        if self.mapped:
            self.mapped.arrays.release_dead()
            room += (arrays := self.mapped.arrays.evictable_bytes())
            self.fixed_bytes -= arrays
        return room

    def can_fit(self, nbytes: int, keep: Iterable[Block] = ()) -> bool:
        keep = set(keep)
        if super().can_fit(nbytes, keep) or self.ask_for_spare(self._missing_bytes(nbytes, keep)):
            return True
        if self.mapped:
            self.mapped.release_file_pages()
            self.mapped.arrays.release_dead()
            if self._missing_bytes(nbytes, keep) <= self._array_bytes():
                self.evict_arrays(nbytes - self._evictable_bytes(keep))
        return self._missing_bytes(nbytes, keep) <= 0 or self._ask_for_needed(nbytes, keep, insist=False)

    def make_room(self, nbytes: int, keep: Iterable[Block] = (), *, spare_bytes: int = 0) -> None:
        keep, wanted = set(keep), nbytes + spare_bytes
        if not self.ask_for_spare(wanted - self.free_bytes()) and self.mapped and self.free_bytes() < wanted:
            self.mapped.release_file_pages()
            if self.mapped.arrays.has_evictable(_SECONDS_OF_A_CACHE) and not self.is_free(wanted):
                self.evict_arrays(wanted, _SECONDS_OF_A_CACHE)
        try:
            super().make_room(nbytes, keep, spare_bytes=spare_bytes)
        except NoRoom:
            self.evict_arrays(nbytes - self._evictable_bytes(keep))
            if not super().can_fit(nbytes, keep) and not self._ask_for_needed(nbytes, keep, insist=True):
                raise
            super().make_room(nbytes, keep, spare_bytes=spare_bytes)

    def make_room_if_possible(self, nbytes: int, *, spare_bytes: int = 0) -> bool:
        """For memory that another library takes. If it does not fit, as much is freed as can be."""
        if fits := self.can_fit(nbytes):
            with suppress(NoRoom):
                self.make_room_for_once(nbytes, (), spare_bytes=spare_bytes)
        self.evict_what_can_go(nbytes + spare_bytes)
        return fits

    def evict_what_can_go(self, nbytes: int) -> bool:
        """Until that much is free, without asking other processes. Gives whether it is."""
        if self.mapped:
            self.mapped.release_file_pages()
        if not self.is_free(nbytes):
            self.evict_arrays(nbytes, _SECONDS_OF_A_CACHE)
            while self.free_bytes() < nbytes and self._evictable_bytes(set()):
                self.is_all_resident = False
                if not self._evict_one(set()):
                    break
            self.evict_arrays(nbytes)
        return self.is_free(nbytes)

    def evict_arrays(self, free_bytes: int, least_age: float = 0) -> None:
        """Once it has begun it frees some more, or each small array would cost a sweep over all the others."""
        age = max(least_age, _SECONDS_OF_A_TEMPORARY)
        if self.mapped and self.free_bytes() < free_bytes:
            while self.free_bytes() < free_bytes and self.mapped.evict_array(least_age):
                pass
            while self.free_bytes() < free_bytes + _SHORT_OF_ROOM and self.mapped.evict_array(age):
                pass

    def no_room(self, nbytes: int, keep: Iterable[Block] = ()) -> NoRoom:
        no_room = super().no_room(nbytes, keep)
        elsewhere = max(0, self.tier.limit_bytes - self.share.cap_bytes - self.child_bytes())
        no_room.least_bytes += elsewhere
        no_room.others_bytes = self.share.child_bytes + elsewhere
        return no_room

    def _let_go_without_writing(self, block: Block) -> bool:
        """A forked worker reads what its parent has spilled, and need not write it again."""
        storage = block.storage()  # Held, so that it cannot die meanwhile.
        if is_gone := bool(self.mapped and block.describes(storage) and self.mapped.drop_if_unwritten(block)):
            self.transfers.forget(block)
            self._policy.remove(block)
        return is_gone

    def _missing_bytes(self, nbytes: int, keep: set[Block]) -> int:
        return nbytes - self._evictable_bytes(keep) - self.free_bytes()

    def _is_the_cap_at_fault(self, missing: int) -> bool:
        return missing > 0 and self._usable_bytes() + missing <= self.tier.limit_bytes - self.share.headroom_bytes

    def ask_for_spare(self, missing: int) -> bool:
        supervisor = self.share.supervisor
        return bool(supervisor and self._is_the_cap_at_fault(missing) and supervisor.ask_for_spare(missing))

    def _ask_for_needed(self, nbytes: int, keep: set[Block], *, insist: bool) -> bool:
        missing, supervisor = self._missing_bytes(nbytes, keep), self.share.supervisor
        return bool(
            supervisor and self._is_the_cap_at_fault(missing) and supervisor.ask_for_needed(missing, insist=insist)
        )

    def report_fixed(self) -> None:
        """Between two operations, since one's own temporaries would seem to stay. It matters when room is short."""
        supervisor, now = self.share.supervisor, time.monotonic()
        if supervisor and now > self._next_report and self.free_bytes() < _SHORT_OF_ROOM:
            self.catch_up()
            self._release_unused()
            supervisor.report_fixed(max(0, self.tier.used_bytes() - self.movable_bytes()))
            self._next_report = now + max(_SECONDS_BETWEEN_REPORTS, 50 * (time.monotonic() - now))

    def start_afresh(self) -> None:
        """In a forked child. Evicting what the parent has too would free nothing."""
        self._reservations.clear()
        self.upper_tiers = []
        self.registry.untracked.clear()
        for block in list(self.registry.blocks.values()):
            self._policy.remove(block)
        self.share.start_afresh()
