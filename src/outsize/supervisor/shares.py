"""Dividing the room among the members, by need. It is arithmetic alone."""

from collections.abc import Sequence
from typing import NamedTuple

from outsize.memory.sizes import MIB

# Enough for a small operation, or a slab of a large one.
WORKING_ROOM = 16 * MIB
_LEAST_WEIGHT = 64 * MIB


class Claim(NamedTuple):
    """What one member would like above what it cannot evict. Each is served for all before the next is for any.

    Attributes:
        kept: It is using that, and cannot give it up now.
        asked: It waits for that, and has no use for less.
        needed: Its operations have lately needed that.
        wanted: With that, it would not have to evict.
    """

    kept: int = 0
    asked: int = 0
    needed: int = 0
    wanted: int = 0


def divide(room: int, claims: Sequence[Claim]) -> list[int]:
    """Those who asked first come first. The shares add up to no more than the room, or than what is kept."""
    shares = [claim.kept for claim in claims]
    _fill(shares, [WORKING_ROOM] * len(claims), room)
    for index, claim in enumerate(claims):
        if 0 < claim.asked - shares[index] <= room - sum(shares):
            shares[index] = claim.asked
    _fill(shares, [claim.needed for claim in claims], room)
    _fill(shares, [claim.wanted for claim in claims], room)
    left, weights = max(0, room - sum(shares)), [claim.wanted + _LEAST_WEIGHT for claim in claims]
    return [share + left * weight // sum(weights) for share, weight in zip(shares, weights, strict=True)]


def _fill(shares: list[int], goals: list[int], room: int) -> None:
    """Max-min fairness: raise the lowest shares alike, each up to its goal."""

    def at(level: int) -> list[int]:
        return [max(share, min(goal, level)) for share, goal in zip(shares, goals, strict=True)]

    low, high = 0, max(goals, default=0)
    if sum(at(high)) <= room:
        low = high
    while high - low > 1:
        middle = (low + high) // 2
        low, high = (middle, high) if sum(at(middle)) <= room else (low, middle)
    shares[:] = at(low)
