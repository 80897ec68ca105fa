"""`Records`: what `data.open` gives."""

import operator
from collections.abc import Iterator
from typing import Any

import torch

from outsize.data.arrays import as_tensor, read_in
from outsize.data.formats.reader import Reader
from outsize.data.order import Indices
from outsize.data.padding import Padding
from outsize.data.picking import Picker
from outsize.data.shaping import Shaping
from outsize.data.storage.store import Store


class Records:
    """Samples that are read when they are asked for, as `open` and `pack` give them.

    It has a length and indexing, so it is also a torch dataset.

    Attributes:
        classes: The names of the targets 0, 1, 2 and so on, or `None` if the data does not tell.
    """

    def __init__(
        self,
        store: Store,
        reader: Reader,
        picker: Picker | None,
        shaping: Shaping | None,
        padding: Padding | None,
        classes: list[str] | None,
    ) -> None:
        self.store, self.reader, self.padding, self.classes = store, reader, padding, classes
        self.picker, self.shaping = picker, shaping

    def __len__(self) -> int:
        return len(self.reader)

    def __getitem__(self, index: int) -> Any:
        """Read one sample. A random crop comes from torch's generator here, and in a `Loader` from its own seed."""
        sample = self.read_stable(self._checked(index))
        return read_in(self.shaped(sample, int(torch.randint(2**62, ()))) if self.is_random else sample)

    def __iter__(self) -> Iterator[Any]:
        return map(self.__getitem__, range(len(self)))

    def __repr__(self) -> str:
        return f"<Records: {len(self):,} samples{f' of {len(self.classes):,} classes' if self.classes else ''}>"

    def locate(self, index: int) -> str:
        """The file that a sample comes from, and its place in it."""
        return self.reader.locate(self._checked(index))

    def _checked(self, index: int) -> int:
        if not -len(self) <= (index := operator.index(index)) < len(self):
            raise IndexError(f"There is no sample {index}: the data has {len(self):,}.")
        return index % len(self)

    # For the loader

    @property
    def is_random(self) -> bool:
        """Whether a sample is cropped anew on each read."""
        return bool(self.shaping and self.shaping.random_crop)

    def read_stable(self, index: int) -> Any:
        """As much of the work as is the same in every epoch, and so can be kept."""
        record, where = self.reader.read(index), self.reader.locate(index)
        sample = (self.picker.pick(record, where) if self.picker else record), where
        return sample if self.is_random else self.shaped(sample)

    def shaped(self, sample: tuple[Any, str], seed: int | None = None) -> Any:
        """The rest of the work. With no seed, a random crop is the largest one in the middle."""
        return self.shaping.shape(*sample, seed) if self.shaping else sample[0]

    @property
    def can_take(self) -> bool:
        """Whether `take` works."""
        return hasattr(self.reader, "take") and not (self.padding or (self.shaping and self.shaping.size))

    def take(self, indices: Indices) -> Any:
        """The batch of those samples, read in one go."""
        return {role: as_tensor(rows) for role, rows in self.reader.take(indices).items()}  # type: ignore[attr-defined]

    @property
    def can_be_sent(self) -> bool:
        """Whether a copy of it works in a worker process."""
        return self.store.is_direct and self.reader.is_portable

    @property
    def most_decoded_bytes(self) -> int:
        """The largest that a sample has been before it was resized."""
        return self.shaping.most_bytes if self.shaping else 0

    @property
    def cache_counts(self) -> tuple[int, int]:
        """The reads that the disk cache has answered, and all that it was asked for."""
        return (self.store.cache.hits, self.store.cache.reads) if self.store.cache else (0, 0)
