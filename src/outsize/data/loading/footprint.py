"""How many threads and batches fit in a loader's share of the memory."""

import math
from dataclasses import dataclass

from outsize.memory.sizes import MIB

# Reading, decoding and transforming hold about this many copies of a sample, and a thread has a heap of its own.
_COPIES_AT_WORK, _THREAD_BYTES = 3, 2 * MIB
# A task should take about this long, so that handing it over costs little.
_TASK_SECONDS = 0.05
_LEAST_DEPTH = 2


@dataclass
class Footprint:
    """What samples have been seen to cost.

    Attributes:
        sample_bytes: Of the largest sample so far.
        decoded_bytes: Of the largest that a sample was on the way, where the source tells.
        sample_seconds: What one has taken of late.
    """

    batch_size: int
    sample_bytes: int = 0
    decoded_bytes: int = 0
    sample_seconds: float = math.inf

    def note(self, nbytes: int, seconds: float) -> None:
        if nbytes > self.sample_bytes:
            self.sample_bytes = nbytes * 9 // 8  # Or each new largest sample would change the plan.
        is_first = self.sample_seconds == math.inf
        self.sample_seconds = seconds if is_first else 0.8 * self.sample_seconds + 0.2 * seconds

    @property
    def batch_bytes(self) -> int:
        """A batch, and the samples that it is made of."""
        return 2 * self.batch_size * self.sample_bytes

    @property
    def thread_bytes(self) -> int:
        return _COPIES_AT_WORK * max(self.sample_bytes, self.decoded_bytes) + _THREAD_BYTES

    def part_size(self, workers: int) -> int:
        return max(1, min(int(_TASK_SECONDS / max(self.sample_seconds, 1e-9)), -(-self.batch_size // workers)))

    def fit(self, threads: int, most_bytes: int) -> tuple[int, int, int]:
        """The threads, the batches to make ahead, and the memory for both. All are 0 if none fit."""
        for count in range(threads, 0, -1):
            for depth in (
                _LEAST_DEPTH + count * self.part_size(count) // self.batch_size,
                1 + (count - 1) // self.batch_size,
            ):
                if (nbytes := (depth + 1) * self.batch_bytes + count * self.thread_bytes) <= most_bytes:
                    return count, depth, nbytes
        return 0, 0, 0
