"""Batches from anything that has a length and can be indexed."""

import math
from collections.abc import Callable, Iterator
from dataclasses import dataclass
from typing import Any, Protocol

from torch.utils.data import default_collate

from outsize.data.order import shuffled_index


class Source(Protocol):
    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


@dataclass(frozen=True)
class Batches:
    source: Source
    batch_size: int
    shuffle: bool
    seed: int
    collate_fn: Callable[[list[Any]], Any] | None

    def __len__(self) -> int:
        """The batches in one epoch. The last may be smaller."""
        return math.ceil(len(self.source) / self.batch_size)

    def epoch(self, epoch: int) -> Iterator[Any]:
        length = len(self.source)
        for start in range(0, length, self.batch_size):
            positions = range(start, min(start + self.batch_size, length))
            yield self.load([shuffled_index(p, length, self.seed, epoch) if self.shuffle else p for p in positions])

    def load(self, indices: list[int]) -> Any:
        samples = [self._sample(index) for index in indices]
        if self.collate_fn:
            return self.collate_fn(samples)
        try:
            return default_collate(samples)
        except (RuntimeError, TypeError) as error:
            raise ValueError(
                f"The samples {indices[:8]} cannot be stacked into a batch: {error}. "
                "Give them one shape, use batch_size=1, or give the job a `collate_fn`."
            ) from error

    def _sample(self, index: int) -> Any:
        try:
            return self.source[index]
        except Exception as error:
            error.add_note(f"This happened while reading sample {index}.")
            raise
