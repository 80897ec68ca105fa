"""This process's share of a limit that bounds other processes too."""

import os
import time
from typing import Protocol

from outsize.memory.sizes import MIB
from outsize.memory.tiers import machine
from outsize.memory.tiers.tier import UNLIMITED
from outsize.runtime import process_tree

_SHARE_OF_TIME_FOR_PSS = 0.03
_SECONDS_BETWEEN_LOOKS, _SECONDS_BETWEEN_LOOKS_AT_THE_MACHINE = 0.02, 0.25
_MOST_EXPECTED_GROWTH = 256 * MIB


class Supervisor(Protocol):
    """The process that deals out the limit of `outsize run`, as one of its members sees it.

    Attributes:
        cap_bytes: The most that this process may have resident now.
        most_bytes: The highest cap that it could ask for.
    """

    cap_bytes: int
    most_bytes: int

    def exchange(self, forked_bytes: int) -> None:
        """Hear its offers and tell it the news, without waiting."""

    def accept_offer(self) -> None:
        """A lower cap takes effect here, between two operations."""

    def ask_for_spare(self, nbytes: int) -> bool:
        """For a higher cap, out of what no other process wants."""

    def ask_for_needed(self, nbytes: int, *, insist: bool) -> bool:
        """For a higher cap, which others may have to evict for."""

    def report_fixed(self, fixed_bytes: int) -> None:
        """This process can get no smaller."""

    def start_afresh(self) -> None:
        """In a forked child, which is a member of its own."""


class Share:
    """What other processes take from the host's limit.

    Attributes:
        counts_children: A budget counts this process's children. A supervisor counts them by itself.
        follows_machine: A limit is a share of what is available, so it shrinks when other programs grow.
        child_bytes: What the children add to this process's resident memory.
        headroom_bytes: What they may grow by before this process has made room.
        forked_bytes: The tensors that were resident at the last fork. The child keeps a copy of those that change.
    """

    def __init__(self) -> None:
        self.supervisor: Supervisor | None = None
        self.counts_children = self.follows_machine = False
        self.child_bytes = self.headroom_bytes = self.forked_bytes = 0
        self._machine_cap_bytes, self._most_child_bytes = UNLIMITED, 0
        self._meter, self._children = process_tree.Meter(), _children()
        self._next_look = self._next_look_at_the_machine = 0.0

    @property
    def cap_bytes(self) -> int:
        """The most that this process may have resident, whatever its budgets say."""
        return min(self._machine_cap_bytes, self.supervisor.cap_bytes if self.supervisor else UNLIMITED)

    def configure(self, *, counts_children: bool, follows_machine: bool) -> None:
        self.counts_children, self.follows_machine = counts_children, follows_machine
        self._forget_what_is_off()

    def _forget_what_is_off(self) -> None:
        if not self.counts_children:
            self.child_bytes = self.headroom_bytes = self._most_child_bytes = 0
        if not self.follows_machine:
            self._machine_cap_bytes = UNLIMITED

    def refresh(self, resident_bytes: int, room_bytes: int) -> None:
        """Read what has changed outside this process. `room_bytes` are free or evictable."""
        if self.supervisor:
            self.supervisor.exchange(self.forked_bytes)
        if self.counts_children and time.monotonic() > self._next_look:
            self._count_children(room_bytes)
        if self.follows_machine and time.monotonic() > self._next_look_at_the_machine:
            self._next_look_at_the_machine = time.monotonic() + _SECONDS_BETWEEN_LOOKS_AT_THE_MACHINE
            self._machine_cap_bytes = resident_bytes + machine.spare_bytes()
        self._forget_what_is_off()  # A budget may have ended meanwhile.

    def note_children(self, nbytes: int) -> None:
        self.child_bytes = nbytes

    def _count_children(self, room_bytes: int) -> None:
        self._next_look, own = time.monotonic() + _SECONDS_BETWEEN_LOOKS, os.getpid()
        if not (children := self._children.now()):
            self.child_bytes = self.headroom_bytes = 0
            return
        usages = self._meter.read([own, *children], _SHARE_OF_TIME_FOR_PSS, settled=[own])
        self.child_bytes = _added_by_children(usages)
        if len(usages) == 1:  # They have ended.
            self.headroom_bytes = 0
            return
        self._most_child_bytes = max(self._most_child_bytes, self.child_bytes)
        growth = self._most_child_bytes - self.child_bytes + min(_MOST_EXPECTED_GROWTH, self._most_child_bytes)
        growth += min(self.forked_bytes, usages[own].copy_on_write)
        self.headroom_bytes = max(0, min(growth, (room_bytes + self.headroom_bytes) // 3))

    def start_afresh(self) -> None:
        """In a forked child."""
        self.configure(counts_children=False, follows_machine=False)
        self._meter, self._children, self.forked_bytes = process_tree.Meter(), _children(), 0
        if self.supervisor:
            self.supervisor.start_afresh()


def bytes_of_children() -> int:
    """What they add to this process's resident memory now."""
    pids = [os.getpid(), *_children().now()]
    return _added_by_children(process_tree.Meter().read(pids, 1, settled=pids)) if pids[1:] else 0


def _children() -> process_tree.Descendants:
    return process_tree.Descendants(os.getpid(), but=process_tree.counted_apart)


def _added_by_children(usages: dict[int, process_tree.Usage]) -> int:
    return max(0, sum(each.held for each in usages.values()) - usages[os.getpid()].resident)
