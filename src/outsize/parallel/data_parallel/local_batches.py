"""A process's part of each batch, and the whole batch where that is needed."""

import dataclasses
from collections.abc import Iterator
from contextlib import suppress
from typing import Any

import numpy as np
import torch
from torch import Tensor

from outsize.data.loading.loader import Loader, loader_with
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard, LocalBatch
from outsize.data.samples import copied, rows_of
from outsize.nn.augment import Augment
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.row_exchange import (
    Position,
    has_only_its_own,
    load_one,
    own_offsets,
    placed,
    with_all_rows,
)
from outsize.parallel.slicing import RowRange, first_rows, local_batch_of
from outsize.runtime import trees


def for_sharding(settings: Settings) -> Settings:
    """A user's `batch_transform` may mix samples or count its calls, so `LocalBatches` runs it on whole batches."""
    return dataclasses.replace(settings, batch_transform=None) if _transforms_whole_batches(settings) else settings


def _transforms_whole_batches(settings: Settings) -> bool:
    return not isinstance(settings.batch_transform, Augment | None)


class LocalBatches:
    """This rank's part of each batch, and the whole batch on demand.

    What such a loader makes of them is a part of the whole batch only if collating treats each sample by itself. Where
    it does not, as with padding to the longest, every process makes the whole batch and cuts it.

    Attributes:
        cuts: That is so from now on.
        are_rows: The parts are known to be the rows of the whole.
    """

    def __init__(self, settings: Settings | None, group: Communicator) -> None:
        """`settings` have the process's `data_shard`, or are `None` where whole batches come. See `for_sharding`."""
        self._settings, self._group, self._even = settings, group, DataShard(group.rank, group.size)
        self._is_plain = settings is None or not (settings.collate_fn or settings.samples.padding)
        self._is_untransformed = settings is not None and _transforms_whole_batches(settings)
        self._own: LocalBatch | None = None
        self.cuts, self.are_rows = False, True
        self._given: Any = None
        self._position, self._whole = (0, 0), list[Any]()
        self._following: tuple[Position, Loader, Iterator[Any]] | None = None

    def begin(self, given: Any, position: Position) -> None:
        """With what the loader has given for that epoch and batch."""
        if given is not self._given:
            self.end()
            self._given, self._position, self._whole = given, position, [] if isinstance(given, LocalBatch) else [given]

    def end(self) -> None:
        self._given, self._own, self._whole = None, None, []

    def close(self) -> None:
        self.end()
        self.stop_reading_ahead()

    def stop_reading_ahead(self) -> None:
        if self._following:
            self._following[1].close()
        self._following = None

    def own(self, *, checks: bool) -> LocalBatch:
        """All processes call it together."""
        if self._settings and self._is_dealt and self.are_rows:
            may_be_dealt = not self._is_untransformed and (self._is_plain or self._have_one_shape())
            if not may_be_dealt or (checks and self._settings.collate_fn):
                self._compare(may_be_dealt)
        if self._settings and self._is_dealt and self._is_untransformed:
            self._own = self._own or load_one(self._settings, self._position)
            return self._own
        if self._is_dealt:
            return self._given
        part, samples = local_batch_of(self.whole(), self._even)
        return LocalBatch(copied(part), samples)  # A step may change it in place, and then be taken again on the whole.

    def places(self) -> list[int] | None:
        """Of this process's samples in the batch, unless the parts follow each other."""
        if not (self._settings and self._is_dealt and self._has_only_its_own):
            return None
        return own_offsets(self._settings, self._position)[1].tolist()

    def whole(self) -> Any:
        """All processes call it together."""
        if not self._whole:
            self._whole = [self._load_once(None) if self._has_only_its_own else self._load_in_turn()]
        return self._whole[0]

    def for_a_trial(self, own: LocalBatch, *, alike: bool = False) -> list[tuple[Any, int]]:
        """Two or more rows, and the first of those. All processes call it together, and with `alike` get the same."""
        sizes = self._group.gather(own.samples, "choosing rows for a trial")
        if min(sizes) > 1 and self.are_rows and not alike:
            pair = [own, local_batch_of(own.batch, RowRange(0, 1, count=first_rows(own.samples)))]
        else:
            start, count = max(0, min(sum(sizes[: self._group.rank * (not alike)]), sum(sizes) - 2)), max(2, *sizes)
            pair = [self.rows(start, count)]
            pair.append(self.rows(start, first_rows(pair[0].samples)))
        return [(each.batch, each.samples) for each in pair]

    def rows(self, start: int, count: int) -> LocalBatch:
        data_shard = RowRange(0, 1, start=start, count=count)
        return local_batch_of(self.whole(), data_shard) if self.are_rows else self._load_once(data_shard)

    @property
    def _is_dealt(self) -> bool:
        return isinstance(self._given, LocalBatch) and not self.cuts

    @property
    def _has_only_its_own(self) -> bool:
        return self._settings is not None and has_only_its_own(self._settings)

    def _have_one_shape(self) -> bool:
        own = sorted({tuple(each.shape[1:]) for each in _tensors(self._given.batch)})
        shapes = [each for each in self._group.gather(own if self._given.samples else None, "comparing parts") if each]
        return all(each == shapes[0] for each in shapes)

    def _compare(self, may_be_dealt: bool) -> None:
        """With the whole batch's rows. It is before `batch_transform`, whose random numbers differ."""
        assert self._settings
        sharded, whole = (self._load_once(data_shard, batch_transform=None) for data_shard in (self._even, None))
        can_cut = is_equal = False
        with suppress(ValueError):
            if rows_of(whole) == sum(self._group.gather(sharded.samples, "comparing parts")):
                cut, own = _tensors(local_batch_of(whole, self._even).batch), _tensors(sharded.batch)
                can_cut = [each.shape[:1] for each in cut] == [each.shape[:1] for each in own]
                is_equal = can_cut and all(map(_is_equal, cut, own))
        all_can_cut, all_equal = map(all, zip(*self._group.gather([can_cut, is_equal], "comparing parts"), strict=True))
        self.are_rows, self.cuts = all_can_cut, all_can_cut and not (all_equal and may_be_dealt)

    def _load_once(self, data_shard: DataShard | None, **changes: Any) -> Any:
        settings = self._settings
        assert settings
        settings = with_all_rows(settings, self._position, self._group) if self._has_only_its_own else settings
        return load_one(settings, self._position, data_shard=data_shard, **changes)

    def _load_in_turn(self) -> Any:
        """By a loader that stays, and reads ahead."""
        assert self._settings
        if self._following is None or self._following[0] != self._position:
            loader = self._following[1] if self._following else loader_with(self._settings, data_shard=None)
            self._following = self._position, placed(loader, self._position), iter(loader)
        _, loader, batches = self._following
        self._following = (self._position[0], self._position[1] + 1), loader, batches
        return next(batches)


def _tensors(batch: Any) -> list[Tensor]:
    return [torch.as_tensor(each) for each in trees.leaves(batch) if isinstance(each, Tensor) or _has_numbers(each)]


def _has_numbers(value: Any) -> bool:
    return isinstance(value, np.ndarray) and value.dtype.kind in "biuf"


def _is_equal(a: Tensor, b: Tensor) -> bool:
    return a.shape == b.shape and torch.allclose(a, b, equal_nan=True)
