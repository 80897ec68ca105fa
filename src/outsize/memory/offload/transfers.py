"""Offloading and prefetching beside the computation, and keeping the copies that are still good.

User code runs while these transfers do, and may write to a tensor in ways that the engine cannot see. So
they are only for storages whose address nobody has, and each is checked against torch's own marks of a write.
"""

import heapq
import itertools
from collections.abc import Callable
from concurrent.futures import ThreadPoolExecutor
from contextlib import ExitStack, suppress
from typing import NamedTuple

from outsize.memory.blocks import Block
from outsize.memory.threads import safepoint
from outsize.memory.threads.membership import TRANSFER_PREFIX
from outsize.memory.tiers.tier import Arrival, Move, Tier
from outsize.memory.timeline import timeline
from outsize.runtime import private


class _PendingMove(NamedTuple):
    """A move that is begun and not committed. It is good while the block's `stamp` stays."""

    move: Move
    arrival: Arrival | None
    stamp: tuple[int, int]


class TransferQueue:
    """Carries out every eviction and fetch of one tier."""

    def __init__(self, tier: Tier, sees_all: Callable[[], bool]) -> None:
        self._sees_all = sees_all
        self._tier = tier
        self._outgoing: dict[Block, _PendingMove] = {}
        self._incoming: dict[Block, _PendingMove] = {}
        self._waiting: list[tuple[int, int, Block]] = []  # Evicted activations, the last used on top.
        self._foreseen: list[tuple[int, int, Block]] = []  # Whatever is evicted, the next needed on top.
        self._serials = itertools.count()
        self._thread: ThreadPoolExecutor | None = None

    @property
    def incoming_bytes(self) -> int:
        return sum(block.nbytes for block in list(self._incoming))

    def is_copied(self, block: Block) -> bool:
        return block in self._outgoing and self._outgoing[block].stamp == self._stamp(block)

    # In the background

    def start_offload(self, block: Block) -> None:
        storage = block.storage()  # Held, so that it cannot die meanwhile.
        if self._stamp(block) and block not in self._outgoing and block.describes(storage):
            with suppress(OSError):  # A full disk is an error only once the room is needed.
                self._keep_copy(block, self._start(block, self._tier.begin_evicting(block), "write"))

    def is_as_fetched(self, block: Block) -> bool:
        return self.is_copied(block) and self._outgoing[block].arrival is None

    def has_arrived_below(self, block: Block) -> bool:
        return self.is_copied(block) and ((arrival := self._outgoing[block].arrival) is None or arrival.done())

    def next_to_prefetch(self, clock: int) -> Block | None:
        while self._foreseen and (self._foreseen[0][0] <= clock or not self._can_prefetch(self._foreseen[0][-1])):
            heapq.heappop(self._foreseen)
        while self._waiting and not self._can_prefetch(self._waiting[0][-1]):
            heapq.heappop(self._waiting)
        return next((queue[0][-1] for queue in (self._foreseen, self._waiting) if queue), None)

    def _can_prefetch(self, block: Block) -> bool:
        is_there = block.is_offloaded and block not in self._incoming
        return is_there and bool(self._stamp(block)) and self._tier.can_move(block)

    def pass_over(self) -> None:
        heapq.heappop(self._foreseen or self._waiting)

    def start_prefetch(self, block: Block) -> None:
        self._incoming[block] = self._start(block, self._tier.begin_fetching(block), "read")

    def collect(self, *, wait: bool) -> list[Block]:
        """Commit the reads that have arrived, and give those blocks."""
        ready = [
            block for block, pending in self._incoming.items() if wait or (pending.arrival and pending.arrival.done())
        ]
        return [block for block in ready if self.receive(block)]

    def receive(self, block: Block) -> bool:
        """If a block is on its way in, see it through. Gives whether it has come."""
        pending, storage = self._incoming.pop(block, None), block.storage()
        if pending is None:
            return False
        is_wanted = block.describes(storage) and pending.stamp == self._stamp(block)
        if _settle(pending, "reading", is_wanted=is_wanted):
            self._commit_if_unchanged(block, pending, lambda move: self._commit_fetch(block, move))
        return is_wanted and not block.is_offloaded

    # At once

    def evict(self, block: Block) -> None:
        is_copied, pending = self.is_copied(block), self._take_copy(block)
        if pending and _settle(pending, "writing", is_wanted=is_copied):
            self._commit_if_unchanged(block, pending, lambda move: move.commit())
        if not block.is_offloaded:
            _carry_out(block, self._tier.begin_evicting, "writing", lambda move: move.commit())
        self.note_evicted(block)

    def fetch(self, block: Block) -> None:
        if not self.receive(block):
            _carry_out(block, self._tier.begin_fetching, "reading", lambda move: self._commit_fetch(block, move))

    def note_evicted(self, block: Block) -> None:
        if block.next_use is not None and self._stamp(block):
            heapq.heappush(self._foreseen, (block.next_use, next(self._serials), block))
        elif block.version_source is not None and self._stamp(block):
            heapq.heappush(self._waiting, (-block.last_use, next(self._serials), block))

    def forget(self, block: Block) -> None:
        """It is about to change, or has died."""
        for pending in (self._take_copy(block), self._incoming.pop(block, None)):
            if pending:
                _settle(pending, "writing", is_wanted=False)

    def close(self) -> None:
        for block in [*self._outgoing, *self._incoming]:
            self.forget(block)
        self._waiting = [entry for entry in self._waiting if entry[-1].is_offloaded]
        heapq.heapify(self._waiting)
        self._foreseen.clear()
        if self._thread:
            self._thread.shutdown()
            self._thread = None

    def _stamp(self, block: Block) -> tuple[int, int] | None:
        """Changes whenever the bytes do. `None` if they could change unnoticed."""
        if not block.are_writes_tracked():
            return None
        if block.version_source is None:  # A write from outside, in the middle of an operation, would go unseen.
            return (block.writes, -1) if self._sees_all() else None
        return block.writes, private.version(block.version_source)

    def _commit_if_unchanged(self, block: Block, pending: _PendingMove, commit: Callable[[Move], object]) -> None:
        with ExitStack() as undo:
            undo.callback(pending.move.abandon)
            with safepoint.paused(members_too=False):
                if pending.stamp == self._stamp(block):
                    undo.pop_all()
                    commit(pending.move)

    def _start(self, block: Block, move: Move, name: str) -> _PendingMove:
        def run() -> None:
            storage = block.storage()  # Held, so that it cannot die under the transfer.
            if not block.describes(storage):
                raise LookupError("it has died in the queue")
            with timeline.event(name, block.nbytes):
                move.run()

        stamp = self._stamp(block)
        assert stamp
        if arrival := move.launch():
            return _PendingMove(move, arrival, stamp)
        self._thread = self._thread or ThreadPoolExecutor(1, f"{TRANSFER_PREFIX}-queue")
        return _PendingMove(move, self._thread.submit(run), stamp)

    def _commit_fetch(self, block: Block, move: Move) -> None:
        way_back = move.commit()
        assert way_back
        if stamp := self._stamp(block):
            self._keep_copy(block, _PendingMove(way_back, None, stamp))
        else:
            way_back.abandon()

    def _keep_copy(self, block: Block, pending: _PendingMove) -> None:
        self._outgoing[block] = pending

    def _take_copy(self, block: Block) -> _PendingMove | None:
        return self._outgoing.pop(block, None)


def _settle(pending: _PendingMove, activity: str, *, is_wanted: bool) -> bool:
    """Whether the move is ready to commit. If not it is abandoned, and one that failed is left to be tried afresh."""
    arrival, is_cancelled = pending.arrival, False
    # One that has not started would wait behind the others, so it is cheaper to begin again.
    if arrival and not arrival.done() and not (is_cancelled := arrival.cancel()):
        with timeline.doing(activity):
            arrival.exception()
    if is_wanted and (arrival is None or not (is_cancelled or arrival.exception())):
        return True
    pending.move.abandon()
    return False


def _carry_out(block: Block, begin: Callable[[Block], Move], activity: str, commit: Callable[[Move], object]) -> None:
    """Copy and commit, with no write by another thread in between."""
    for members_too in [False, True] if block.is_private() else [True]:
        with ExitStack() as undo, timeline.doing(activity):
            undo.callback((move := begin(block)).abandon)
            with safepoint.paused(members_too=members_too):
                safepoint.copy_undisturbed(move.run)
                if members_too or block.is_private():  # Or one of them has got at it meanwhile.
                    undo.pop_all()
                    commit(move)
                    return
