"""Whole batches for processes that each have only some of the rows, as Spark's workers do."""

import dataclasses
from collections.abc import Generator
from typing import Any

from outsize.data.arrays import read_in
from outsize.data.loading.loader import Loader, loader_with
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard
from outsize.data.order import Indices
from outsize.parallel.comm.communicator import Communicator

# An epoch, and a batch's number in it.
Position = tuple[int, int]


def has_only_its_own(settings: Settings) -> bool:
    return settings.data_shard is not None and type(settings.data_shard) is not DataShard


def own_offsets(settings: Settings, position: Position) -> tuple[Indices, Indices]:
    """A batch's samples, and where this process's are among them."""
    assert settings.data_shard
    indices = next(settings.order().batches(*position))
    return indices, settings.data_shard.offsets(position[1], indices)


def with_all_rows(settings: Settings, position: Position, group: Communicator) -> Settings:
    """Settings that can read every sample of that batch. All processes call it together."""
    assert settings.samples.read
    indices, offsets = own_offsets(settings, position)
    own = {index: read_in(settings.samples.read(index)) for index in indices[offsets].tolist()}
    rows = {index: each for rank in range(group.size) for index, each in group.share(own, rank).items()}
    return dataclasses.replace(settings, samples=dataclasses.replace(settings.samples, read=rows.get, take=None))


def whole_batches_in_turn(settings: Settings, group: Communicator) -> Generator[tuple[Any, int], None, None]:
    """Every so many batches of the first epoch, each with its number of samples."""
    count = len(settings.order())
    for first in range(0, count, group.size):
        round_ = [with_all_rows(settings, (0, n), group) for n in range(first, min(first + group.size, count))]
        if group.rank < len(round_):
            position = 0, first + group.rank
            yield load_one(round_[group.rank], position, data_shard=None), len(own_offsets(settings, position)[0])


def load_one(settings: Settings, position: Position, **changes: Any) -> Any:
    with placed(loader_with(settings, num_workers=0, keep=False, feeders=(), **changes), position) as loader:
        return next(iter(loader))


def placed(loader: Loader, position: Position) -> Loader:
    loader.load_state_dict(loader.state_dict() | {"epoch": position[0], "batch": position[1]})
    return loader
