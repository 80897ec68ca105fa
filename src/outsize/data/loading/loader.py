"""`Loader`: batches that depend on the seed alone."""

import dataclasses
import time
import weakref
from collections import defaultdict
from collections.abc import Callable, Generator, Iterable, Iterator, Mapping, Sequence
from contextlib import closing
from typing import Any, Literal

import numpy as np
import torch
from numpy.typing import NDArray

from outsize.data.affines import with_affine
from outsize.data.collating import with_listed_targets
from outsize.data.errors import DataError, WorkerError, check_count
from outsize.data.loading.batch_builder import BuiltBatch
from outsize.data.loading.batch_requests import ChosenRequests, IndexedRequests, StreamRequests
from outsize.data.loading.epoch import Epoch
from outsize.data.loading.feeders import protocol
from outsize.data.loading.feeders.client import FeederEpoch
from outsize.data.loading.feeders.connection import checked_urls
from outsize.data.loading.hooks import EpochHooks
from outsize.data.loading.report import LoaderReport
from outsize.data.loading.sampling import Draws, batch_sampler_of
from outsize.data.loading.settings import Lengths, Settings
from outsize.data.loading.sharding import LocalBatch
from outsize.data.loading.worker_pool import WorkerPool
from outsize.data.order import Order
from outsize.data.sources import Source, samples_of
from outsize.data.wrappers import has_boxes
from outsize.memory import room
from outsize.runtime.rng import Generators, generator_of
from outsize.runtime.trees import moved

_STATE_VERSION = 1
_MOST_ERRORS = 100


class Loader:
    """Batches from any source, made ahead by workers within the enclosing budget. Each iteration is the next epoch.

    ```python
    loader = outsize.Loader(outsize.data.open("pets/", size=224), batch_size=32, shuffle=True)
    for batch in loader:
        loss_fn(model(batch["input"]), batch["target"]).backward()
    print(loader.report())
    ```

    Args:
        source: Anything with a length and indexing, a tuple or dict of arrays, a Keras `PyDataset`, or a stream:
            a generator function or an iterable.
        batch_size: `None` if each sample is a batch already. Batches of a `PyDataset` are joined, that many at a time.
        shuffle: Take the samples in another order in each epoch.
        seed: Fixes the order, and every random number that the source and the functions below draw.
        transform: Makes a sample of a sample.
        num_workers: By default as many as help. With 0, the caller does all the work.
        collate_fn: Makes a batch of a list of samples. By default they are stacked, as in a `DataLoader`.
        drop_last: Leave out a last batch that is smaller.
        worker_kind: `"threads"` vouches that the code can run in several at once.
        batch_transform: Makes a batch of a batch, on `device`.
        device: Where to put the batches.
        lengths: Put samples of like length in one batch. One number for each sample, or a function of a sample.
        shuffle_buffer: Among how many samples a stream is shuffled. By default 64 MiB of them, up to 10,000.
        echo: Use each sample this often for one read, each time transformed anew. An epoch is that many times as long.
        keep: Keep samples in RAM. By default, those of `data.open` if all fit in a quarter of the room.
        on_error: With `"skip"`, a sample that raises is left out of its batch and counted.
        timeout: After this many seconds on a few samples, a worker counts as hung.
        feeders: The URLs of `outsize feed` on the same job. They make the batches, which stay the same.
        sampler: Gives the indices of an epoch, as for a `DataLoader`. It is seeded for each epoch.
        batch_sampler: Gives those of each batch, in place of `sampler` and `batch_size`.
    """

    def __init__(
        self,
        source: Source,
        batch_size: int | None = 1,
        shuffle: bool = False,
        *,
        seed: int = 0,
        transform: Callable[[Any], Any] | None = None,
        num_workers: int | Literal["auto"] = "auto",
        collate_fn: Callable[[list[Any]], Any] | None = None,
        drop_last: bool = False,
        worker_kind: Literal["auto", "threads", "processes"] = "auto",
        batch_transform: Callable[[Any], Any] | None = None,
        device: str | torch.device | None = None,
        lengths: Lengths | None = None,
        shuffle_buffer: int | Literal["auto"] = "auto",
        echo: int = 1,
        keep: bool | Literal["auto"] = "auto",
        on_error: Literal["raise", "skip"] = "raise",
        timeout: float = 600,
        feeders: str | Sequence[str] = (),
        sampler: Iterable[int] | None = None,
        batch_sampler: Iterable[Iterable[int]] | None = None,
    ) -> None:
        if sampler is not None and batch_sampler is not None:
            raise ValueError("Give `sampler` or `batch_sampler`, and not both.")
        if sampler is not None:
            batch_sampler = batch_sampler_of(sampler, batch_size or 1, drop_last=drop_last)
        settings = Settings(
            samples=(samples := samples_of(source)),
            draws=None if batch_sampler is None else Draws(batch_sampler),
            batch_size=batch_size,
            shuffle=shuffle,
            seed=seed,
            transform=with_affine(transform),
            num_workers=num_workers,
            collate_fn=collate_fn or (with_listed_targets if has_boxes(samples.source) else None),
            drop_last=drop_last,
            worker_kind=worker_kind,
            batch_transform=batch_transform,
            device=None if device is None else torch.device(device),
            lengths=lengths,
            shuffle_buffer=shuffle_buffer,
            echo=echo,
            keep=keep,
            on_error=on_error,
            timeout=timeout,
            feeders=checked_urls(feeders or ()),
        )
        if settings.feeders:
            protocol.library()
            settings = dataclasses.replace(settings, code_digests=protocol.digests_of(settings))
        self._set_up(settings)

    def _set_up(self, settings: Settings) -> None:
        self._settings = settings
        self._worker_pool: WorkerPool | None = None
        self._running: Callable[[], Generator[Any, None, None] | None] = lambda: None
        self._epoch, self._batch, self._is_begun, self._hooks = 0, 0, False, EpochHooks(settings)
        self._batches = self._samples = self._skipped = self._fed = 0
        self._seconds, self._workers = 0.0, (0, 0)
        self._waited: defaultdict[str, float] = defaultdict(float)
        self._errors: list[str] = []
        self._last_indices: Any = ()

    def __len__(self) -> int:
        """The batches in an epoch. A stream has no length."""
        return len(self._settings.order())

    def __bool__(self) -> bool:
        return True

    def __iter__(self) -> Iterator[Any]:
        """Begin the next epoch, and end any that is under way."""
        self._stop_running()
        room.store_all()
        if self._is_begun:
            self._epoch, self._batch = self._epoch + 1, 0
        self._is_begun = True
        batches = self._run()
        self._running = weakref.ref(batches)
        return self._while_current(batches, self._running)

    def _while_current(self, batches: Iterator[Any], mark: object) -> Iterator[Any]:
        yield from batches
        if self._running is not mark:
            raise RuntimeError(
                "This epoch was ended by another `iter(loader)`, `load_state_dict` or `close`. A Loader runs one epoch "
                "at a time, so make a second one to look at other batches."
            )

    def reduce_for_shipping(self) -> Any:
        """Another process gets a new loader with the same settings."""
        return loader_with, (settings_of(self),)

    def state_dict(self) -> dict[str, Any]:
        """The epoch and the batch that come next, and the options that fix the order, as plain data."""
        return {"version": _STATE_VERSION, "epoch": self._epoch, "batch": self._batch, **self._what_fixes_the_order()}

    def load_state_dict(self, state: Mapping[str, Any]) -> None:
        """Go to where a `state_dict` was taken. The next iteration gives the rest of that epoch, whatever the workers.

        Raises:
            ValueError: The state is that of a loader with other batches.
        """
        if not isinstance(state, Mapping) or state.get("version") != _STATE_VERSION:
            raise ValueError(
                f"This is not the `state_dict` of a Loader of this release or an earlier one: {state!r:.100}"
            )
        own = self._what_fixes_the_order()
        if differences := [
            f"{key} was {state.get(key)!r} and is {own[key]!r}" for key in own if state.get(key) != own[key]
        ]:
            raise ValueError(
                f"The state is that of other batches: {', '.join(differences)}. Make the loader as it was."
            )
        for name in ("epoch", "batch"):
            check_count(name, state.get(name), least=0)
        self._stop_running()
        self._epoch, self._batch, self._is_begun = int(state["epoch"]), int(state["batch"]), False

    def report(self) -> LoaderReport:
        """How long the caller has waited, and for what."""
        worker_pool, records = self._worker_pool, self._settings.samples.records
        hits, reads = records.cache_counts if records else (0, 0)
        return LoaderReport(
            batches=self._batches,
            samples=self._samples,
            seconds=self._seconds,
            waited=dict(self._waited),
            threads=self._workers[0],
            processes=self._workers[1],
            kept_bytes=worker_pool.kept.nbytes if worker_pool else 0,
            cache_hits=hits,
            cache_reads=reads,
            fed=self._fed,
            skipped=self._skipped,
            errors=list(self._errors),
            notes=list(worker_pool.notes.values()) if worker_pool else [],
        )

    def close(self) -> None:
        """Stop the workers now, and not when the loader is collected. It can be used again."""
        self._stop_running()
        if self._worker_pool:
            self._worker_pool.close()
            self._worker_pool = None
        if self._settings.samples.chooser:
            self._settings.samples.chooser.close()

    def __enter__(self) -> "Loader":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def _stop_running(self) -> None:
        if running := self._running():
            running.close()
        self._running = lambda: None

    def _run(self) -> Generator[Any, None, None]:
        settings, last = self._settings, time.perf_counter()
        if self._worker_pool is None:
            self._worker_pool = WorkerPool(settings)
            weakref.finalize(self, self._worker_pool.close)
        worker_pool, good_before, skipped_before = self._worker_pool, self._samples, self._skipped
        self._hooks.announce(self._epoch, self._batch)
        worker_pool.begin_epoch()
        key = f"{settings.seed},{self._epoch}"
        finish = self._finisher(key)
        try:
            with closing(self._makers(worker_pool, key)) as epoch:
                asked = last
                for made in epoch:
                    self._batch, self._last_indices = made.number + 1, made.indices
                    batches = [finish(made)] if made.content else []
                    if settings.data_shard and not settings.is_evaluating:
                        batches = [LocalBatch(batches.pop(), made.samples * (not made.is_stand_in))]
                    self._count(made, time.perf_counter() - asked, worker_pool)
                    self._seconds, last = self._seconds + (now := time.perf_counter()) - last, now
                    del made
                    if batches:
                        yield batches.pop()  # Not held here, or it would lie beside the next one.
                    asked = time.perf_counter()
        except (WorkerError, KeyboardInterrupt):
            self._worker_pool = None
            worker_pool.close()
            raise
        finally:
            self._seconds += time.perf_counter() - last
        self._epoch, self._batch, self._is_begun = self._epoch + 1, 0, False
        if self._samples == good_before and self._skipped - skipped_before >= self._samples_in_epoch():
            raise DataError(f"Every sample of the epoch was bad. The first: {self._errors[0]}")

    def _samples_in_epoch(self) -> int:
        return 1 if self._settings.samples.stream else max(1, self._settings.order().samples)

    def _makers(self, worker_pool: WorkerPool, key: str) -> Epoch | FeederEpoch:
        settings, place = self._settings, (self._epoch, self._batch)
        if settings.samples.stream:
            return Epoch(worker_pool, StreamRequests(settings, key, self._batch))
        if settings.samples.chooser:
            return Epoch(
                worker_pool, ChosenRequests(settings.order(), *place, settings.samples.chooser, lambda: self._batch)
            )
        if settings.feeders:
            return FeederEpoch(worker_pool, self._whole_order(), *place, is_first=not self._batches)
        return Epoch(worker_pool, IndexedRequests(self._whole_order(), *place))

    def _finisher(self, key: str) -> Callable[[BuiltBatch], Any]:
        transform, device = self._settings.batch_transform, self._settings.device
        if transform is None:
            return lambda made: moved(made.content.pop(), device)
        generators, data_shard = Generators.of_data(transform, generator_of(device)), self._settings.data_shard
        key += f",rank {data_shard.rank}" if data_shard and not data_shard.takes_turns else ""

        def finish(made: BuiltBatch) -> Any:
            started = time.perf_counter()
            with generators.seeded(f"{key},batch,{self._batch}"):
                batch = transform(moved(made.content.pop(), device))
            made.own_seconds = time.perf_counter() - started
            return batch

        return finish

    def _count(self, made: BuiltBatch, waited: float, worker_pool: WorkerPool) -> None:
        good = made.samples - len(made.skipped)
        self._batches, self._samples = self._batches + bool(good), self._samples + good
        self._workers, self._fed = (worker_pool.threads.wanted, worker_pool.processes.ready), self._fed + made.is_fed
        if made.skipped:
            self._skipped += len(made.skipped)
            self._errors += made.skipped[: _MOST_ERRORS - len(self._errors)]
        if made.own_seconds:
            self._waited["batch_transform"] += made.own_seconds
        share = (waited - made.own_seconds) / (sum(made.seconds.values()) or 1)
        for stage, seconds in made.seconds.items():
            self._waited[stage] += seconds * share

    def _whole_order(self) -> Order:
        if callable(self._settings.lengths):
            self._settings = dataclasses.replace(self._settings, lengths=lengths_of(self._settings))
        return self._settings.order(lengths_of(self._settings))

    def _what_fixes_the_order(self) -> dict[str, Any]:
        s, is_stream = self._settings, bool(self._settings.samples.stream)
        return {
            "samples": None if is_stream else self._settings.order().samples,
            "batch_size": int(s.samples_per_batch),
            "shuffle": bool(s.shuffle),
            "seed": int(s.seed),
            "echo": int(s.echo),
            "by_length": s.lengths is not None,
            "shuffle_buffer": s.shuffle_buffer if is_stream else None,
        }


def lengths_of(settings: Settings) -> NDArray[np.integer] | None:
    if (lengths := settings.lengths) is None:
        return None
    found = np.asarray(_measured(settings, lengths) if callable(lengths) else lengths)
    if found.shape != (len(settings.samples),) or found.dtype.kind not in "iuf":
        raise ValueError(f"`lengths` needs a number for each of the {len(settings.samples):,} samples.")
    return found


def _measured(settings: Settings, measure: Callable[[Any], int]) -> NDArray[np.int32]:
    """Where bad samples are skipped, one at a time, so that the others keep their places."""
    size, lengths = 1 if settings.on_error == "skip" else 256, np.zeros(len(settings.samples), np.int32)
    options: dict[str, Any] = {"seed": settings.seed, "on_error": settings.on_error, "collate_fn": np.array}
    with Loader(settings.samples.source, size, transform=measure, **options) as loader:
        for batch in loader:
            lengths[(loader._batch - 1) * size :][: len(batch)] = batch
    return lengths


def settings_of(loader: Loader) -> Settings:
    return loader._settings


def last_indices_of(loader: Loader) -> NDArray[np.int64]:
    """Of the samples in the batch that it has just given."""
    return np.asarray(loader._last_indices)


def loader_with(settings: Settings, **changes: Any) -> Loader:
    """A new one, at the start of its first epoch."""
    loader = Loader.__new__(Loader)
    loader._set_up(dataclasses.replace(settings, **changes))
    return loader
