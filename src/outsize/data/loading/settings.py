"""A loader's options, checked."""

import math
from collections.abc import Callable, Sequence
from dataclasses import dataclass
from typing import Any, Literal

import torch
from numpy.typing import NDArray

from outsize.data.errors import check_choice, check_count
from outsize.data.loading.sampling import Draws, SampledOrder
from outsize.data.loading.sharding import DataShard
from outsize.data.order import Order
from outsize.data.sources import Samples

_MOST_WORKERS = 256
Lengths = Sequence[int] | NDArray[Any] | Callable[[Any], int]


@dataclass(frozen=True, eq=False)
class Settings:
    """The arguments of `Loader`, and five that only outsize's own code sets.

    Attributes:
        code_digests: Of the data and the functions as they were given, for feeders to compare.
        draws: Of its `sampler` or `batch_sampler`.
        share: The part of the seed's own shuffle of the source that is used.
        is_evaluating: The source's own random crop is left out.
        data_shard: Only this process's samples are made. For training, each batch then comes as a `LocalBatch`.
    """

    samples: Samples
    batch_size: int | None
    shuffle: bool
    seed: int
    transform: Callable[[Any], Any] | None
    num_workers: int | Literal["auto"]
    collate_fn: Callable[[list[Any]], Any] | None
    drop_last: bool
    worker_kind: Literal["auto", "threads", "processes"]
    batch_transform: Callable[[Any], Any] | None
    device: torch.device | None
    lengths: Lengths | None
    shuffle_buffer: int | Literal["auto"]
    echo: int
    keep: bool | Literal["auto"]
    on_error: Literal["raise", "skip"]
    timeout: float
    feeders: tuple[str, ...] = ()
    code_digests: dict[str, str] | None = None
    share: range | None = None
    is_evaluating: bool = False
    data_shard: DataShard | None = None
    draws: Draws | None = None

    def __post_init__(self) -> None:
        check_count("batch_size", 1 if self.batch_size is None else self.batch_size, least=1)
        check_count("seed", self.seed, least=0)
        check_count("echo", self.echo, least=1)
        for name, least in (("num_workers", 0), ("shuffle_buffer", 1)):
            if (value := getattr(self, name)) != "auto":
                check_count(name, value, least=least)
        if self.num_workers != "auto" and self.num_workers > _MOST_WORKERS:
            raise ValueError(f'`num_workers` can be {_MOST_WORKERS} at most. "auto" finds the number that helps.')
        check_choice("shuffle", self.shuffle, [False, True])
        check_choice("worker_kind", self.worker_kind, ["auto", "threads", "processes"])
        check_choice("keep", self.keep, ["auto", False, True])
        check_choice("on_error", self.on_error, ["raise", "skip"])
        if not isinstance(self.timeout, int | float) or not 0 < self.timeout < math.inf:
            raise ValueError(f"`timeout` is a number of seconds above 0, not {self.timeout!r:.60}.")
        for name in ("transform", "collate_fn", "batch_transform"):
            if (code := getattr(self, name)) is not None and not callable(code):
                raise TypeError(f"`{name}` has to be a function, not an object of type {type(code).__name__}.")
        if self.samples.stream and (self.lengths is not None or self.keep is True or self.echo > 1):
            raise ValueError("`lengths`, `keep` and `echo` need a source that can be indexed. `data.pack` makes one.")
        if self.samples.chooser and (self.lengths is not None or self.echo > 1 or self.share is not None):
            raise ValueError("`mine` chooses the samples, so `lengths`, `echo` and holding out a share do not apply.")
        if self.draws and (self.samples.stream or self.samples.chooser or self.feeders):
            raise ValueError("A sampler needs a source that can be indexed, and does not go with `mine` or feeders.")
        if self.draws and (self.shuffle or self.lengths is not None or self.echo > 1 or self.share is not None):
            raise ValueError(
                "A sampler fixes the order, so `shuffle`, `lengths`, `echo` and a held-out share do not apply."
            )
        if self.feeders:
            self.require_feedable()

    def require_feedable(self) -> None:
        if self.samples.stream or self.samples.chooser:
            raise ValueError(
                "A feeder has to be able to make any batch by its position, which a stream or `mine` cannot. "
                "`data.pack` turns a stream into a source that can be indexed."
            )

    def order(self, lengths: NDArray[Any] | None = None) -> Order:
        size = self.samples_per_batch
        if self.draws:
            return SampledOrder(len(self.samples), size, False, self.seed, draws=self.draws)
        return Order(len(self.samples), size, self.shuffle, self.seed, self.drop_last, self.share, lengths, self.echo)

    @property
    def samples_per_batch(self) -> int:
        return self.batch_size or 1

    @property
    def are_batches(self) -> bool:
        return self.batch_size is None or self.samples.are_batches
