"""What to evict, and how. The policy reads sizes, costs and the order of uses, and has no torch in it."""

from collections import OrderedDict
from collections.abc import Callable, Container, Hashable
from dataclasses import dataclass, field
from enum import Enum
from itertools import islice
from typing import Generic, TypeVar

Key = TypeVar("Key", bound=Hashable)

# Only the longest idle are weighed, so that a deeper model costs no more per eviction.
_SHORTLIST = 16


class Eviction(Enum):
    SPILL = "spill"
    DROP = "drop"


@dataclass
class Throughput:
    """A speed, from the transfers that really took place."""

    nbytes: int = 0
    seconds: float = 0.0

    def record(self, nbytes: int, seconds: float) -> None:
        self.nbytes += nbytes
        self.seconds += seconds

    def seconds_for(self, nbytes: int) -> float:
        return nbytes * self.seconds / self.nbytes if self.nbytes else 0.0


@dataclass
class Link:
    """The measured way between a tier and the one below it."""

    writes: Throughput = field(default_factory=Throughput)
    reads: Throughput = field(default_factory=Throughput)

    def seconds_to_read(self, nbytes: int) -> float:
        # Nothing is read back before the first backward pass, so writing stands in until then.
        return (self.reads if self.reads.nbytes else self.writes).seconds_for(nbytes)


@dataclass(frozen=True)
class Remake:
    """What it takes to compute a storage again."""

    seconds: float
    source_bytes: int


class Policy(Generic[Key]):
    """Evicts the storage whose return costs least, for the bytes it frees and the time it has lain idle.

    Where costs are equal that is the one used longest ago. Backward consumes activations in the
    reverse of the order that made them, so this is also the one needed last.
    """

    def __init__(self, link: Link) -> None:
        self._link = link
        self._clock = 0
        self._resident: OrderedDict[Key, tuple[int, int]] = OrderedDict()
        self.resident_bytes = 0

    def __contains__(self, key: Key) -> bool:
        return key in self._resident

    def use(self, key: Key, nbytes: int) -> None:
        self.forget(key)
        self._clock += 1
        self._resident[key] = (nbytes, self._clock)
        self.resident_bytes += nbytes

    def forget(self, key: Key) -> None:
        self.resident_bytes -= self._resident.pop(key, (0, 0))[0]

    def evictable_bytes(self, keep: set[Key]) -> int:
        return self.resident_bytes - sum(self._resident.get(key, (0, 0))[0] for key in keep)

    def choose(self, keep: Container[Key], remake: Callable[[Key], Remake | None]) -> tuple[Key, Eviction] | None:
        """The next storage to evict. `remake` gives `None` for one that must not be dropped."""
        options = []
        for key in list(islice((key for key in self._resident if key not in keep), _SHORTLIST)):
            nbytes, last_use = self._resident[key]
            seconds, eviction = self._cheapest(nbytes, remake(key))
            options.append((seconds / nbytes / (self._clock - last_use + 1), key, eviction))
        return min(options, key=lambda option: option[0])[1:] if options else None

    def _cheapest(self, nbytes: int, remake: Remake | None) -> tuple[float, Eviction]:
        spill = self._link.writes.seconds_for(nbytes) + self._link.seconds_to_read(nbytes)
        if remake:
            # The sources are older than their result, so they are likely to be out by then.
            drop = remake.seconds + self._link.seconds_to_read(remake.source_bytes)
            if drop < spill:
                return drop, Eviction.DROP
        return spill, Eviction.SPILL
