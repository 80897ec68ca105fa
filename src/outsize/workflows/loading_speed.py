"""How long an epoch's data takes to load, as it is and packed."""

import dataclasses
import os
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import Any, NamedTuple

import psutil

from outsize.data.loading.autotune import usable_cores
from outsize.data.loading.loader import loader_with
from outsize.data.loading.settings import Settings
from outsize.data.packing.pack import pack
from outsize.data.samples import size_of
from outsize.data.sources import samples_of
from outsize.memory.sizes import MIB
from outsize.memory.tiers import disk

_SECONDS, _BYTES_TO_PACK, _SAMPLES_TO_PACK = 2.0, 32 * MIB, 4096


class LoadingTime(NamedTuple):
    """What one batch takes to load."""

    seconds: float
    cpu_seconds: float

    def beside(self, step_seconds: float, *, shares_cores: bool) -> float:
        return max(self.seconds, step_seconds + shares_cores * self.cpu_seconds / usable_cores())


def epoch_figures(settings: Settings, step_seconds: float, *, shares_cores: bool) -> dict[str, Any]:
    """The fields of a `Plan`. A stream has none, since its length is not known."""
    if settings.samples.stream:
        return {}
    steps = len(loader_with(settings))
    if not (settings.samples.records or settings.samples.is_foreign or settings.transform):
        return {"epoch_seconds": steps * step_seconds}
    figures = {"epoch_seconds": steps * _loading_pace(settings).beside(step_seconds, shares_cores=shares_cores)}
    if (settings.samples.records or settings.samples.is_foreign) and (packed := _packed_pace(settings)):
        figures |= {
            "packed_epoch_seconds": steps * packed[0].beside(step_seconds, shares_cores=shares_cores),
            "pack_bytes": packed[1],
        }
    return figures


def _loading_pace(settings: Settings) -> LoadingTime:
    """Under another seed, since the samples that planning has just read are in every cache."""
    options: dict[str, Any] = {"shuffle": True, "seed": settings.seed + 1, "keep": False, "lengths": None}
    with loader_with(settings, batch_transform=None, device=None, drop_last=False, **options) as loader:
        next(iter(loader))  # The first also tries the code, and starts workers.
        started, cpu_started, count = time.perf_counter(), _cpu_seconds(), 0
        for count, _ in enumerate(loader, 1):
            if time.perf_counter() - started > _SECONDS and count > 2:
                break
        return LoadingTime((time.perf_counter() - started) / count, (_cpu_seconds() - cpu_started) / count)


def _packed_pace(settings: Settings) -> tuple[LoadingTime, int] | None:
    """And the bytes of the whole pack, from a small one. `None` if the data cannot be packed."""
    samples, few, nbytes, deadline = settings.samples, [], 0, time.perf_counter() + _SECONDS
    if samples.are_batches or (samples.records and samples.records.is_random):
        return None
    plain = {"transform": None, "batch_transform": None, "device": None, "lengths": None, "keep": False, "echo": 1}
    with loader_with(settings, batch_size=1, shuffle=True, collate_fn=list, **plain) as loader:
        for (sample,) in loader:
            few.append(sample)
            nbytes += size_of(sample)
            if nbytes > _BYTES_TO_PACK or len(few) == _SAMPLES_TO_PACK or time.perf_counter() > deadline:
                break
    with tempfile.TemporaryDirectory(dir=disk.choose_folder(None), prefix="outsize-") as folder:
        try:
            packed = pack(few, folder, num_workers=0)
        except (TypeError, ValueError):
            return None
        packed.padding = samples.padding
        pack_bytes = sum(file.stat().st_size for file in Path(folder).glob("shard-*")) * len(samples) // len(few)
        size = min(settings.samples_per_batch, len(few))
        found = _loading_pace(
            dataclasses.replace(settings, samples=samples_of(packed), share=None, draws=None, lengths=None)
        )
        scale = settings.samples_per_batch / size
        return LoadingTime(found.seconds * scale, found.cpu_seconds * scale), pack_bytes


def _cpu_seconds() -> float:
    seconds = time.process_time()
    for worker in psutil.Process(os.getpid()).children():
        with suppress(psutil.NoSuchProcess):
            seconds += sum(worker.cpu_times()[:2])
    return seconds
