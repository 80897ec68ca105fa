"""What to evict, and how. The policy reads sizes, costs and the order of uses, and has no torch in it."""

import bisect
import math
from collections import OrderedDict, deque
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from enum import Enum
from itertools import count, islice
from typing import Any, Generic, NamedTuple, TypeVar

from outsize.memory.policy.next_use import NextUse

Key = TypeVar("Key", bound=Hashable)

# The longest idle, the last needed and a few in turn are weighed, so that a deeper model costs no more per eviction.
_SHORTLIST = 8
# An SSD takes some 600 times its size in writes. So a terabyte that is written costs about as much as two hours of a
# small machine, and counts as that.
WEAR_SECONDS_A_BYTE = 8e-9
# A result is too large to keep from this share of the size on at which operations are tiled.
DEFERRED_SHARE = 4
# A stored result is written once, at the price of several reads, and read about three times. So it is deferred if a
# pull reads at most this many times its own bytes.
MOST_READ_BY_A_PULL = 2.6
# Seconds a byte. It lets the waits decide before anything has been measured.
_TIE_BREAK = 1e-15


class Eviction(Enum):
    """How a storage is evicted."""

    SPILL = "spill"
    DROP = "drop"


@dataclass
class Throughput:
    """A speed, from the transfers that really took place. A GPU's are timed later, and not all of them."""

    nbytes: int = 0
    timed_bytes: int = 0
    seconds: float = 0.0

    def record(self, nbytes: int, seconds: float) -> None:
        self.nbytes += nbytes
        self.note_time(nbytes, seconds)

    def note_time(self, nbytes: int, seconds: float) -> None:
        self.timed_bytes += nbytes
        self.seconds += seconds

    def seconds_for(self, nbytes: int) -> float:
        return nbytes * self.seconds / self.timed_bytes if self.timed_bytes else 0.0


@dataclass
class Link:
    """The measured way between a tier and the one below it."""

    writes: Throughput = field(default_factory=Throughput)
    reads: Throughput = field(default_factory=Throughput)
    wear_seconds_a_byte: float = WEAR_SECONDS_A_BYTE

    def seconds_to_read(self, nbytes: int) -> float:
        # Nothing is read back before the first backward pass, so writing stands in until then.
        return (self.reads if self.reads.timed_bytes else self.writes).seconds_for(nbytes)


@dataclass(frozen=True)
class RecomputeCost:
    """What it takes to compute a storage again."""

    seconds: float
    source_bytes: int


class _Resident(NamedTuple):
    """What the policy knows of a storage that it could evict."""

    nbytes: int
    last_use: int
    next_use: int | None


class Policy(Generic[Key]):
    """The eviction policy.

    Evicts the storage whose return costs least, for the bytes it frees and the time until it is needed.

    That time comes from the last step. Where the past does not tell, it is taken to be as long as the storage
    has lain idle, since backward consumes activations in the reverse of the order that made them.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._next_use: NextUse[Key] = NextUse()
        self._resident: OrderedDict[Key, _Resident] = OrderedDict()
        self._foreseen: list[tuple[int, int, Key]] = []  # Sorted by next use.
        self._entries: dict[Key, tuple[int, int]] = {}
        self._serials, self._turns = count(), deque[Key]()
        self.resident_bytes = 0

    @property
    def clock(self) -> int:
        return self._next_use.clock

    def __contains__(self, key: Key) -> bool:
        return key in self._resident

    def begin(self, signature: int) -> None:
        self._next_use.begin(signature)

    def use(self, key: Key, nbytes: int, *, is_evictable: bool = True, is_replay: bool = False) -> int | None:
        """The present operation uses the storage. Gives its next use. A replay is no part of the program's order."""
        next_use = self._next_use.expected(key) if is_replay else self._next_use.use(key)
        self.remove(key)
        if not is_evictable:
            return next_use
        self._resident[key] = _Resident(nbytes, self.clock, next_use)
        self.resident_bytes += nbytes
        if next_use is not None:
            self._entries[key] = entry = next_use, next(self._serials)
            bisect.insort(self._foreseen, (*entry, key))
        return next_use

    def admit(self, key: Key, nbytes: int, last_use: int) -> None:
        """A storage that has long been idle becomes evictable."""
        self.remove(key)
        self._resident[key] = _Resident(nbytes, last_use, None)
        self._resident.move_to_end(key, last=False)
        self.resident_bytes += nbytes

    def remove(self, key: Key) -> None:
        """It was evicted, or cannot be."""
        if stay := self._resident.pop(key, None):
            self.resident_bytes -= stay.nbytes
        if entry := self._entries.pop(key, None):
            del self._foreseen[bisect.bisect_left(self._foreseen, entry)]

    def forget(self, key: Key) -> None:
        """It has died."""
        self.remove(key)
        self._next_use.forget(key)

    def history_of(self, key: Key) -> Any:
        """For the key that will stand for the same storage, once that has been computed again."""
        return self._next_use.history_of(key)

    def continue_history(self, key: Key, history: Any) -> None:
        self._next_use.continue_history(key, history)

    def evictable_bytes(self, keep: set[Key]) -> int:
        return self.resident_bytes - sum(self._resident[key].nbytes for key in keep if key in self._resident)

    def wait_of(self, key: Key) -> int:
        """How many operations should pass before it is needed."""
        _, last_use, next_use = self._resident[key]
        return 1 + (next_use - self.clock if next_use and next_use > self.clock else self.clock - last_use)

    def choose(
        self,
        keep: Container[Key],
        remake: Callable[[Key, float], RecomputeCost | None],
        is_copied: Callable[[Key], bool],
    ) -> tuple[Key, Eviction] | None:
        """The next storage to evict.

        Args:
            keep: Those that are in use.
            remake: Gives `None` for one that must not be dropped, or that would take more than so many seconds.
            is_copied: Whether the tier below has its bytes already.
        """
        best: tuple[float, Key, Eviction] | None = None
        for key in self._candidates(keep):
            nbytes, has_copy = self._resident[key].nbytes, is_copied(key)
            worth, most = nbytes * self.wait_of(key), self.seconds_to_offload(nbytes, is_copied=has_copy)
            cost = remake(key, min(most, best[0] * worth) if best else most)
            seconds, eviction = self.cheapest(nbytes, cost, is_copied=has_copy)
            if (score := (seconds + _TIE_BREAK * nbytes) / worth) < (best[0] if best else math.inf):
                best = score, key, eviction
        return best[1:] if best else None

    def next_to_offload(self, keep: Container[Key], least_wait: int) -> list[Key]:
        """Those that are needed last, and not sooner than that."""
        waits = {key: wait for key in self._candidates(keep) if (wait := self.wait_of(key)) >= least_wait}
        return sorted(waits, key=waits.__getitem__, reverse=True)

    def _candidates(self, keep: Container[Key]) -> dict[Key, None]:
        needed_last = (key for _, _, key in reversed(self._foreseen) if key not in keep)
        idle_longest = (key for key in self._resident if key not in keep)
        return dict.fromkeys(
            [*islice(needed_last, _SHORTLIST), *islice(idle_longest, _SHORTLIST), *self._in_turn(keep)]
        )

    def _in_turn(self, keep: Container[Key]) -> list[Key]:
        """The longest idle become checkpoints, which are dear to drop. The cheap ones lie between them."""
        if len(self._resident) <= 4 * _SHORTLIST:
            return [key for key in self._resident if key not in keep]
        if len(self._turns) < 4 * _SHORTLIST:
            self._turns.extend(self._resident)
        turn = (self._turns.popleft() for _ in range(4 * _SHORTLIST))
        return [key for key in turn if key in self._resident and key not in keep]

    def seconds_to_offload(self, nbytes: int, *, is_copied: bool = False) -> float:
        """And to bring it back."""
        writing = self._link.writes.seconds_for(nbytes) + self._link.wear_seconds_a_byte * nbytes
        return writing * (not is_copied) + self._link.seconds_to_read(nbytes)

    def cheapest(self, nbytes: int, remake: RecomputeCost | None, *, is_copied: bool = False) -> tuple[float, Eviction]:
        spill = self.seconds_to_offload(nbytes, is_copied=is_copied)
        if remake:
            # Backward needs the sources anyway, but they have to come sooner and stay longer.
            drop = remake.seconds + self._link.seconds_to_read(remake.source_bytes) / 2
            if drop < spill:
                return drop, Eviction.DROP
        return spill, Eviction.SPILL
