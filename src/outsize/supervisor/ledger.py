"""The supervisor's accounts of its members, and the caps that it offers them.

The caps add up to no more than the limit. One is raised only out of what no member may be using, so room passes from
one to another in two steps: the first accepts a lower cap and evicts, and then the second is offered more.
"""

import time
from collections import deque
from contextlib import suppress
from dataclasses import dataclass, field
from typing import NamedTuple

from outsize.memory.sizes import MIB
from outsize.runtime.process_tree import Usage
from outsize.supervisor import messages
from outsize.supervisor.messages import Connection, Offer, Status
from outsize.supervisor.shares import WORKING_ROOM, Claim, divide

_SECONDS_REMEMBERED = 30.0
# A member that has been granted room may fill it outside any operation.
_SECONDS_TO_USE_A_GRANT = 0.1
_SECONDS_FOR_SPARE, _SECONDS_FOR_NEEDED = 1.0, 60.0
_SMALLEST_CHANGE, _ROOM_TO_GROW = 2 * MIB, 32 * MIB
# A member that is stopped must not fill the socket, or sending would block.
_MOST_OPEN_OFFERS = 64


class RecentPeak:
    """The largest value of the last half minute."""

    def __init__(self) -> None:
        self._falling: deque[tuple[float, int]] = deque()

    def note(self, value: int) -> int:
        now = time.monotonic()
        while self._falling and self._falling[-1][1] <= value:
            self._falling.pop()
        self._falling.append((now, value))
        while self._falling[0][0] < now - _SECONDS_REMEMBERED:
            self._falling.popleft()
        return self._falling[0][1]


class _Request(NamedTuple):
    """A cap that a member waits for."""

    cap_bytes: int
    is_needed: bool
    since: float


@dataclass(eq=False)
class Account:
    """One member. Its sizes are of resident memory, which is what it can read quickly.

    Attributes:
        fixed_bytes: The least that it is known to have held.
        shared_bytes: How much less than its resident memory it costs the job.
        offers: The one that it keeps to, and the later ones.
    """

    connection: Connection
    status: Status
    has_started: bool = False
    resident_bytes: int = 0
    fixed_bytes: int | None = None
    shared_bytes: int = 0
    request: _Request | None = None
    offers: deque[Offer] = field(default_factory=lambda: deque([Offer(0, 0, 0, 0)]))
    needed: RecentPeak = field(default_factory=RecentPeak)
    used: RecentPeak = field(default_factory=RecentPeak)
    granted: tuple[float, int] = (0.0, 0)

    def hear(self, status: Status) -> None:
        self.status = status
        while self.offers[0].number < status.accepted:
            self.offers.popleft()
        if status.fixed_bytes is not None:
            self.fixed_bytes = status.fixed_bytes
        if status.asks_for is not None:
            self.request = _Request(status.asks_for, status.is_needed, time.monotonic())

    def measure(self, usage: Usage) -> None:
        self.resident_bytes = usage.resident
        is_unknown = self.fixed_bytes is None or self.status.stage == "starting"
        self.fixed_bytes = usage.resident if is_unknown else min(self.fixed_bytes or 0, usage.resident)
        # A forked child keeps its copy of each tensor that this one changes or evicts.
        self.shared_bytes = usage.resident - usage.held - min(self.status.forked_bytes, usage.copy_on_write)

    @property
    def floor_bytes(self) -> int:
        """The cap that leaves it no room."""
        return (self.fixed_bytes or 0) + self.status.margin_bytes

    @property
    def committed_bytes(self) -> int:
        """What it may come to hold without asking."""
        return max(self.resident_bytes, *(offer.cap_bytes for offer in self.offers))

    def claim(self) -> Claim:
        floor, request = self.floor_bytes, self.request
        asked = max(0, request.cap_bytes - floor) if request else 0
        is_needed = bool(request and request.is_needed)
        is_busy = is_needed or self.status.stage == "starting"  # Neither accepts a lower cap.
        kept = self.committed_bytes if is_busy else self.granted[1] * (time.monotonic() < self.granted[0])
        used = self.used.note(max(self.resident_bytes - (self.fixed_bytes or 0), asked * (not is_needed)))
        return Claim(max(0, kept - floor), asked * is_needed, self.needed.note(0), used * 3 // 2 + _ROOM_TO_GROW)

    def offer(self, offer: Offer) -> None:
        self.offers.append(offer)
        with suppress(OSError):  # It has ended.
            messages.send(self.connection, offer)
        if offer.is_answer and (request := self.request):
            self.request = None
            if offer.cap_bytes >= request.cap_bytes - _SMALLEST_CHANGE and self.status.stage != "starting":
                self.granted = time.monotonic() + _SECONDS_TO_USE_A_GRANT, request.cap_bytes
                self.needed.note((request.cap_bytes - self.floor_bytes) * request.is_needed)


def deal(accounts: list[Account], limit_bytes: int) -> None:
    """Offer new caps and answer requests. `limit_bytes` is for the members together."""
    accounts = sorted(accounts, key=lambda each: each.request.since if each.request else float("inf"))
    room = limit_bytes - sum(each.floor_bytes - each.shared_bytes for each in accounts)
    claims = [each.claim() for each in accounts]
    for index, (account, claim) in enumerate(zip(accounts, claims, strict=True)):
        if account.status.stage == "starting":  # It goes on with whatever it gets.
            claims[index] = claim._replace(asked=min(claim.asked, room - WORKING_ROOM * len(accounts)))
    shares = divide(room, claims)
    unwanted = [max(0, share - max(claim)) for share, claim in zip(shares, claims, strict=True)]
    unassigned = limit_bytes - sum(each.committed_bytes - each.shared_bytes for each in accounts)
    is_contended = unassigned < 0 or any(each.request for each in accounts)
    is_serving = any(time.monotonic() < each.granted[0] for each in accounts)
    for account, claim, share, own_unwanted in zip(accounts, claims, shares, unwanted, strict=True):
        last, committed, request = account.offers[-1], account.committed_bytes, account.request
        cap = min(target := account.floor_bytes + share, committed + max(0, unassigned))
        spare = target + sum(unwanted) - own_unwanted
        most = max(spare, account.floor_bytes + room - WORKING_ROOM * (len(accounts) - 1))
        is_answer = False
        if request:
            goal = account.floor_bytes + claim.asked if request.is_needed else request.cap_bytes
            patience = _SECONDS_FOR_NEEDED if request.is_needed else _SECONDS_FOR_SPARE
            # One that has to wait its turn is not refused.
            may_come = goal <= target or (request.is_needed and is_serving and goal <= most)
            is_answer = cap >= goal - _SMALLEST_CHANGE or not may_come or time.monotonic() > request.since + patience
            is_serving |= goal <= target
        # With room to spare, a small change is not worth a message.
        slack = _SMALLEST_CHANGE if is_contended else max(_SMALLEST_CHANGE, (cap - account.resident_bytes) // 8)
        has_changed = (
            abs(cap - last.cap_bytes) > slack
            or (is_contended and cap < last.cap_bytes - MIB // 8)
            or max(abs(spare - last.spare_bytes), abs(most - last.most_bytes)) > 4 * slack
        )
        if is_answer or (has_changed and len(account.offers) < _MOST_OPEN_OFFERS):
            unassigned -= max(0, cap - committed)
            account.offer(Offer(last.number + 1, cap, spare, most, is_answer, len(accounts)))
