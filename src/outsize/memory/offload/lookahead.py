"""Writing behind and reading ahead, so that the next operations need not wait for a transfer."""

from collections import deque
from collections.abc import Container
from typing import Protocol

import torch

from outsize.memory.blocks import Block
from outsize.memory.offload.transfers import TransferQueue
from outsize.memory.policy.eviction import Eviction, Policy
from outsize.memory.tiers.tier import UNLIMITED, Tier
from outsize.runtime import private

# Reading ahead leaves room for the largest of this many operations.
_RECENT_OPERATIONS = 24
# How far to read, how many operations' room to prepare, and how long a storage has to be idle for that.
_OPERATIONS_AHEAD, _NEEDS_AHEAD, _LEAST_WAIT = 24, 4, 4


class Paging(Protocol):
    """What the lookahead needs of its pager."""

    tier: Tier
    transfers: TransferQueue
    is_all_resident: bool

    def free_bytes(self) -> int: ...

    def is_free(self, nbytes: int, *, roughly: bool) -> bool: ...

    def is_cheaper_to_drop(self, block: Block) -> bool: ...

    def choose(self, keep: Container[Block]) -> tuple[Block, Eviction] | None: ...

    def evict(self, block: Block) -> None: ...


class Lookahead:
    """Chooses the transfers that one pager runs in the background.

    Attributes:
        recent_needs: The room that each of the last operations asked for.
        wait_of_last_written: How many operations off the next use was, of the last storage that had to be written.
    """

    def __init__(self, pager: Paging, policy: Policy[Block]) -> None:
        self._pager, self._policy, self._tier, self._transfers = pager, policy, pager.tier, pager.transfers
        self.recent_needs = deque([0], maxlen=_RECENT_OPERATIONS)
        self.wait_of_last_written = 0

    def offload_and_prefetch(self, keep: set[Block]) -> None:
        """Start the transfers that can run beside the kernel which is about to."""
        if self._pager.is_all_resident or self._tier.limit_bytes == UNLIMITED:
            return
        self._read_ahead(keep)
        if self.wait_of_last_written:
            self._write_behind(keep)

    def _write_behind(self, keep: set[Block]) -> None:
        """Something has had to be written. Copy its like, so that the next few operations need not wait."""
        least_wait, self.wait_of_last_written = max(_LEAST_WAIT, self.wait_of_last_written * 3 // 4), 0
        free = self._pager.free_bytes() - self._tier.slack_bytes
        wanted = min(_NEEDS_AHEAD * max(self.recent_needs), (free + self._policy.resident_bytes) // 2)
        for block in self._policy.next_to_offload(keep, least_wait):
            if free >= wanted:
                return
            if self._transfers.is_copied(block) or not self._pager.is_cheaper_to_drop(block):
                self._transfers.start_offload(block)
            free += block.nbytes

    def _read_ahead(self, keep: set[Block]) -> None:
        """Fetch what is needed soon. Where the last step does not tell, backward needs the last evicted first."""
        reserve = max(self.recent_needs) * 3 // 2 + self._tier.slack_bytes  # Gradients pile up meanwhile.
        while (block := self._transfers.next_to_prefetch(self._policy.clock)) and block not in keep:
            is_foreseen = (wait := (block.next_use or 0) - self._policy.clock) > 0
            if wait > _OPERATIONS_AHEAD or not (is_foreseen or private.is_in_backward()):
                return
            if block.nbytes + reserve > (self._pager.free_bytes() + self._policy.resident_bytes) // (1 + is_foreseen):
                self._transfers.pass_over()
                continue
            while is_foreseen and self._pager.free_bytes() < block.nbytes + reserve and self._evict_a_copied_one(keep):
                pass
            if not self._pager.is_free(block.nbytes + reserve, roughly=True):
                return
            try:
                self._transfers.start_prefetch(block)
            except torch.OutOfMemoryError:
                return

    def _evict_a_copied_one(self, keep: set[Block]) -> bool:
        """Only if that is the policy's choice, takes no waiting, and is not needed sooner."""
        choice = self._pager.choose(keep) if self._tier.keeps_addresses or self._tier.device.type != "cpu" else None
        if not choice or choice[1] is Eviction.DROP or not self._transfers.has_arrived_below(block := choice[0]):
            return False
        if self._policy.wait_of(block) <= 2 * _OPERATIONS_AHEAD or not block.describes(storage := block.storage()):
            return False
        self._pager.evict(block)
        del storage  # Held until here, so that it could not die half moved.
        return True
