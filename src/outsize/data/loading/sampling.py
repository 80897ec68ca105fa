"""The order that a `Sampler` of torch's gives, and a `DataLoader`'s settings as a `Loader` takes them."""

import inspect
import zlib
from collections.abc import Iterable, Iterator
from dataclasses import dataclass
from typing import Any

import numpy as np
from torch.utils import data

from outsize.data.order import Indices, Order
from outsize.runtime.rng import Generators

_LARGEST_BATCH = 2**24
# By epoch, the numbers that a sampler changes as it runs. They are kept on it, since another loader may get it too.
_COUNTERS = "_outsize_counters"


class Draws:
    """A sampler's batches. It runs under a seed, and with counters, that follow from the epoch."""

    def __init__(self, batch_sampler: Iterable[Iterable[int]]) -> None:
        self._batch_sampler: Any = batch_sampler
        self._last: tuple[str, list[Indices]] = "", []
        self._parts = [batch_sampler, getattr(batch_sampler, "sampler", None)]
        self._may_count = True
        self._checksums: dict[tuple[int, int], str | None] = {}

    def of(self, seed: int, epoch: int, samples: int) -> list[Indices]:
        if (last := self._last)[0] == f"{seed},{epoch},sampler":
            return last[1]
        while self._may_count and (due := self._epochs_counted()) < epoch:  # It has to catch up.
            self._draw(seed, due, samples)
        return self._draw(seed, epoch, samples)

    def checksum(self, seed: int, samples: int) -> str | None:
        """Of the first epoch. `None` if that cannot be drawn again."""
        if (seed, samples) not in self._checksums:  # A callback may change its weights later.
            self._checksums[seed, samples] = self._checksum(seed, samples)
        return self._checksums[seed, samples]

    def _checksum(self, seed: int, samples: int) -> str | None:
        first, again = (np.concatenate([[], *self._draw(seed, 0, samples)]) for _ in range(2))
        return f"{zlib.crc32(first.tobytes()):08x}" if np.array_equal(first, again) else None

    def _epochs_counted(self) -> int:
        return max(max(getattr(each, _COUNTERS, [0])) for each in self._parts)

    def _draw(self, seed: int, epoch: int, samples: int) -> list[Indices]:
        for each in self._parts:
            getattr(each, "__dict__", {}).update(getattr(each, _COUNTERS, {}).get(epoch, {}))
            getattr(each, "set_epoch", lambda _: None)(epoch)
        key, numbers = f"{seed},{epoch},sampler", list(map(_numbers_in, self._parts))
        with Generators.of_data(self._batch_sampler).seeded(key):
            batches = [np.array([int(index) for index in batch], np.int64) for batch in self._batch_sampler]
        self._may_count = False
        for each, before in zip(self._parts, numbers, strict=True):
            if after := {name: now for name, now in _numbers_in(each).items() if before.get(name, now) != now}:
                counters = vars(each).setdefault(_COUNTERS, {})
                counters[epoch], counters[epoch + 1] = {name: before[name] for name in after}, after
                self._may_count = True
        if stray := [each for each in batches if not len(each) or each.min() < 0 or each.max() >= samples]:
            raise ValueError(f"The sampler gave the batch {stray[0].tolist()!s:.100}, and the data has {samples:,}.")
        self._last = key, batches
        return batches

    def count(self, seed: int, samples: int) -> int:
        try:
            return len(self._batch_sampler)
        except TypeError:
            return len(self._last[1] or self.of(seed, 0, samples))


@dataclass(frozen=True, eq=False, kw_only=True)
class SampledOrder(Order):
    """Which samples each batch has, by a sampler."""

    draws: Draws

    @property
    def places_in_a_batch(self) -> int:
        return _LARGEST_BATCH

    def __len__(self) -> int:
        return self.draws.count(self.seed, self.source_length)

    def batches(self, epoch: int, start: int = 0) -> Iterator[Indices]:
        return iter(self.draws.of(self.seed, epoch, self.source_length)[start:])


def _numbers_in(sampler: Any) -> dict[str, Any]:
    return {name: each for name, each in inspect.getmembers_static(sampler) if isinstance(each, int | float)}


def batch_sampler_of(sampler: Any, batch_size: int, *, drop_last: bool) -> Any:
    if not isinstance(sampler, Iterable) or isinstance(sampler, Iterator):
        raise TypeError("`sampler` has to give its indices anew for each epoch, as a list or a torch Sampler does.")
    return data.BatchSampler(sampler, batch_size, drop_last)


def options_of(loader: data.DataLoader[Any]) -> dict[str, Any]:
    """Its workers are left out, and so is a `DistributedSampler`, since outsize shares each batch itself."""
    if type(loader).__iter__ is not data.DataLoader.__iter__:
        raise TypeError(f"A {type(loader).__name__} iterates in its own way. Give `lambda: loader`, as a stream.")
    sampler, batch_sampler = loader.sampler, loader.batch_sampler
    is_usual = loader.collate_fn in (data.default_collate, data.default_convert)
    options: dict[str, Any] = {"source": loader.dataset, "collate_fn": None if is_usual else loader.collate_fn}
    if loader.batch_size is None and batch_sampler is not None:
        return options | {"batch_size": getattr(batch_sampler, "batch_size", 1), "batch_sampler": batch_sampler}
    if loader.batch_size is None and not is_usual:
        options |= {"collate_fn": None, "transform": loader.collate_fn}
    options |= {"batch_size": loader.batch_size, "drop_last": loader.drop_last}
    if isinstance(loader.dataset, data.IterableDataset) or type(sampler) is data.SequentialSampler:
        return options
    if type(sampler) is data.DistributedSampler:
        return options | {"shuffle": sampler.shuffle}
    is_shuffle = type(sampler) is data.RandomSampler and not sampler.replacement
    return options | ({"shuffle": True} if is_shuffle and len(sampler) == len(loader.dataset) else {"sampler": sampler})  # type: ignore[arg-type]
