"""DataLoader, Grain and SPDL, each in the settings that may be its best. Each gives shuffled batches without end."""

import functools
import itertools
import multiprocessing
import os
import random
from collections.abc import Callable, Iterator
from concurrent.futures import ProcessPoolExecutor
from typing import Any, NamedTuple

import numpy as np
from torch.utils.data import BatchSampler, DataLoader

CORES = len(os.sched_getaffinity(0))


class Indexed(NamedTuple):
    """`read` takes an index. If `takes_lists`, it also takes a batch's indices at once."""

    read: Callable[[Any], Any]
    length: int
    batch_size: int
    takes_lists: bool = False


class _Dataset:
    def __init__(self, data: Indexed) -> None:
        self.data = data

    def __len__(self) -> int:
        return self.data.length

    def __getitem__(self, index: Any) -> Any:
        return self.data.read(index)


def _order(length: int) -> Iterator[int]:
    return itertools.chain.from_iterable(random.sample(range(length), length) for _ in itertools.count())


def _stacked(samples: list[Any]) -> Any:
    return tuple(map(np.stack, zip(*samples, strict=True))) if isinstance(samples[0], tuple) else np.stack(samples)


def dataloader(data: Indexed, processes: int, gather: bool = False) -> Iterator[Any]:
    batches = BatchSampler(_order(data.length), data.batch_size, drop_last=False)
    options = {"sampler": batches, "batch_size": None} if gather else {"batch_sampler": batches}
    context = multiprocessing.get_context("fork") if processes else None
    return iter(DataLoader(_Dataset(data), num_workers=processes, multiprocessing_context=context, **options))


def grain(data: Indexed, threads: int = 0, processes: int = 0) -> Iterator[Any]:
    import grain
    from absl import flags

    flags.FLAGS.mark_as_parsed()
    batches = grain.MapDataset.source(_Dataset(data)).shuffle(0).repeat().batch(data.batch_size)
    batches = batches.to_iter_dataset(grain.ReadOptions(threads, prefetch_buffer_size=2 * threads))
    return iter(batches.mp_prefetch(grain.MultiprocessingOptions(processes, 2)) if processes else batches)


def _batch(read: Callable[[Any], Any], indices: list[int]) -> Any:
    return _stacked(list(map(read, indices)))


def spdl(data: Indexed, threads: int = 0, processes: int = 0, gather: bool = False) -> Iterator[Any]:
    from spdl.pipeline import PipelineBuilder

    builder, order = PipelineBuilder(), _order(data.length)
    if gather or processes:
        builder.add_source(BatchSampler(order, data.batch_size, drop_last=False))
        pool = ProcessPoolExecutor(processes, multiprocessing.get_context("fork")) if processes else None
        read = data.read if gather else functools.partial(_batch, data.read)
        builder.pipe(read, concurrency=threads or 2 * processes, executor=pool, output_order="input")
    else:
        builder.add_source(order).pipe(data.read, concurrency=threads, output_order="input")
        builder.aggregate(data.batch_size).pipe(_stacked, concurrency=CORES, output_order="input")
    pipeline = builder.add_sink(3).build(num_threads=threads + CORES)
    with pipeline.auto_stop():
        yield from pipeline


def settings(data: Indexed, *, waits: bool = False) -> list[tuple[str, dict[str, Any]]]:
    """With `waits`, those for slow storage."""
    if waits:
        return [("dataloader", {"processes": 32}), ("grain", {"threads": 32}), ("spdl", {"threads": 32})]
    found = [("dataloader", {"processes": count}) for count in (0, CORES, 2 * CORES)]
    found += [("grain", {"threads": count}) for count in (0, CORES, 2 * CORES)] + [("grain", {"processes": CORES})]
    found += [("spdl", {"threads": count}) for count in (CORES, 2 * CORES)] + [("spdl", {"processes": CORES})]
    if data.takes_lists:
        found += [("dataloader", {"processes": 0, "gather": True}), ("spdl", {"threads": 1, "gather": True})]
    return found
