"""The order of samples: a pure function of the seed, the epoch and the position, which costs no memory."""

import functools
from collections.abc import Iterator
from dataclasses import dataclass

import numpy as np
from numpy.typing import NDArray

from outsize.runtime.rng import seed_of

Indices = NDArray[np.int64]

_ROUNDS = 8
_SAMPLES_AT_ONCE = 2**15
# Samples are sorted by length among this many batches, and echoed among this many.
_BATCHES_TO_SORT, BATCHES_TO_ECHO = 64, 8
_EPOCH_OF_THE_SPLIT = -1


def shuffled(positions: Indices, length: int, seed: int, epoch: int) -> Indices:
    """The samples at some positions of an epoch. Over all positions, each sample comes once.

    A Feistel network permutes the numbers below a power of four. Applying it again until the result is
    below `length` turns that into a permutation of `range(length)`.
    """
    half_bits = max(2, ((length - 1).bit_length() + 1) // 2)
    mask, tables = (1 << half_bits) - 1, _round_functions(half_bits, seed, epoch)
    indices, outside = np.array(positions, np.int64), np.arange(len(positions))
    while len(outside):
        left, right = indices[outside] >> half_bits, indices[outside] & mask
        for table in tables:
            left, right = right, (left + table.take(right)) & mask
        indices[outside] = found = left << half_bits | right
        outside = outside[found >= length]
    return indices


@functools.lru_cache(maxsize=4)
def _round_functions(half_bits: int, seed: int, epoch: int) -> list[Indices]:
    size = 1 << half_bits
    return [np.array([seed_of(seed, epoch, round_, n) % size for n in range(size)]) for round_ in range(_ROUNDS)]


@dataclass(frozen=True, eq=False)
class Order:
    """Which samples each batch has.

    Attributes:
        share: The part of the seed's own shuffle that is used, where some samples are held out.
        lengths: For each sample, to put those of like length together.
        echo: How often each sample comes.
    """

    source_length: int
    batch_size: int
    shuffle: bool
    seed: int
    drop_last: bool = False
    share: range | None = None
    lengths: NDArray[np.integer] | None = None
    echo: int = 1

    @property
    def samples(self) -> int:
        return self.source_length if self.share is None else len(self.share)

    @property
    def places_in_a_batch(self) -> int:
        """A sample's random numbers follow from its place in the epoch."""
        return self.batch_size

    def __len__(self) -> int:
        positions = self.samples * self.echo
        return positions // self.batch_size if self.drop_last else -(-positions // self.batch_size)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Indices]:
        """From any batch on. Each stretch of batches is worked out by itself."""
        size, count = self.batch_size, len(self)
        stretch = _BATCHES_TO_SORT * max(1, _SAMPLES_AT_ONCE // size // _BATCHES_TO_SORT)
        per_stretch = stretch * self.echo
        for number in range(start // per_stretch, -(-count // per_stretch)):
            indices = _stretch_of(self, epoch, number, stretch * size)
            for at in range(max(0, start - number * per_stretch), min(per_stretch, count - number * per_stretch)):
                yield indices[at * size : (at + 1) * size]

    def stretch(self, epoch: int, number: int, samples: int) -> Indices:
        indices = np.arange(number * samples, min((number + 1) * samples, self.samples))
        if self.shuffle:
            indices = shuffled(indices, self.samples, self.seed, epoch)
        if self.share is not None:
            indices = shuffled(indices + self.share.start, self.source_length, self.seed, _EPOCH_OF_THE_SPLIT)
        if self.lengths is None and self.echo == 1:
            return indices
        # NumPy keeps the streams of `RandomState` the same from release to release.
        generator = np.random.RandomState(seed_of(self.seed, epoch, "stretch", number) % 2**32)
        if self.lengths is not None:
            indices = np.concatenate([self._grouped(w, generator) for w in self._windows(indices)])
        return self._echoed(indices, generator) if self.echo > 1 else indices

    def _echoed(self, indices: Indices, generator: np.random.RandomState) -> Indices:
        """New samples come at an even pace among the echoes, so that the storage is never idle."""
        mixes = self.shuffle and self.lengths is None
        unit = 1 if mixes else self.batch_size
        whole, rest = np.split(indices, [len(indices) - len(indices) % unit])
        rows, lag = whole.reshape(-1, unit), BATCHES_TO_ECHO * self.batch_size / unit / self.echo
        times = np.arange(len(rows)) + lag * np.arange(self.echo)[:, None]
        if mixes:
            times[1:] += lag / 2 * generator.random_sample((self.echo - 1, len(rows)))
        return np.concatenate(
            [rows[np.argsort(times, None, "stable") % max(1, len(rows))].ravel(), *[rest] * self.echo]
        )

    def _windows(self, indices: Indices) -> list[Indices]:
        step = _BATCHES_TO_SORT * self.batch_size
        return [indices[at : at + step] for at in range(0, len(indices), step)]

    def _grouped(self, window: Indices, generator: np.random.RandomState) -> Indices:
        assert self.lengths is not None
        # The short last batch is set aside first, or `drop_last` would always drop the longest samples.
        full, rest = np.split(window, [len(window) - len(window) % self.batch_size])
        rows = full[np.argsort(self.lengths[full], kind="stable")].reshape(-1, self.batch_size)
        return np.concatenate([(generator.permutation(rows) if self.shuffle else rows).ravel(), rest])


# A feeder is asked for one batch at a time.
_stretch_of = functools.lru_cache(maxsize=4)(Order.stretch)
