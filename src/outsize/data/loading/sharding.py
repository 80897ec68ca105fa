"""Sharding the samples of each batch among processes, so that each reads and transforms only its own."""

from dataclasses import dataclass
from typing import Any, NamedTuple

import numpy as np

from outsize.data.order import Indices


class LocalBatch(NamedTuple):
    """A process's part of a batch. With no `samples` it is a stand-in, which lets the process keep in step."""

    batch: Any
    samples: int


@dataclass(frozen=True)
class DataShard:
    """What one process gets: an even share of each batch, or with `takes_turns` every so many batches whole."""

    rank: int
    size: int
    takes_turns: bool = False

    def offsets(self, number: int, indices: Indices) -> Indices:
        """In the batch with that number, which has those samples."""
        if self.takes_turns:
            return np.arange(len(indices) * (number % self.size == self.rank))
        return np.arange(len(indices))[self.span(len(indices))]

    def span(self, samples: int) -> slice:
        each, spare = divmod(samples, self.size)
        start = self.rank * each + min(self.rank, spare)
        return slice(start, start + each + (self.rank < spare))

    def stand_in(self, indices: Indices) -> Indices:
        """A sample that this process can read."""
        return indices[:1]
