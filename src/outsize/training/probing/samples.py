"""The probe of a job's data: sketches of samples as they are read, and of small batches as they are made."""

import dataclasses
import itertools
import math
import time
import types
from collections.abc import Callable, Iterable, Iterator
from contextlib import suppress
from typing import Any

import numpy as np
from torch import Tensor, nn

from outsize.data.arrays import read_in
from outsize.data.loading.loader import loader_with
from outsize.data.loading.settings import Settings
from outsize.data.order import shuffled
from outsize.data.samples import copied, size_of
from outsize.data.sources import Samples
from outsize.memory import room
from outsize.memory.sizes import MIB
from outsize.runtime.reachable import is_array, is_users_code, reachable
from outsize.runtime.rng import Generators
from outsize.training.attributes.walk import is_used_up_by_reading
from outsize.training.probing.sketches import Sketch, are_close, fields_of, sketch, total
from outsize.training.strategy import Strategy

_MOST_SAMPLES, _MOST_SHARDED, _MOST_OF_COLUMNS, _MOST_BATCHES = 4096, 256, 64, 16
_SECONDS, _BYTES_TO_KEEP = 1.0, 8 * MIB
_ELEMENTS_IN_MEMORY, _ELEMENTS_IN_A_FILE = 2**26, 2**21
_OTHER_DECODER = 2e-2

# The sums of the sketches of each field, after 1, 2, 4 and so on items and after the last, by that count.
Series = dict[str, dict[str, Any]]


class DataProbe:
    """The probe of one loader's data. It reads the source, and leaves the loader itself alone.

    Attributes:
        is_leading: This process has the samples that stand for all.
    """

    def __init__(self, settings: Settings, model: nn.Module, strategy: Strategy) -> None:
        self._settings, self._strategy, self._samples = (
            settings,
            strategy,
            dataclasses.replace(settings.samples, chooser=None),
        )
        source, self._data_shard = settings.samples.source, settings.data_shard
        hooks = [getattr(type(source), name, None) for name in ("on_epoch_begin", "on_epoch_end")]
        self._hooks: list[Any] = list(filter(is_users_code, hooks))
        inside = [each for _, each in reachable(self._samples.stream)] if self._samples.stream else []
        # Reading such a stream would take samples from the training, or tell of the model and not of the data.
        self._can_be_read = not any(each is model or is_used_up_by_reading(each) for each in inside)
        self._indices = np.arange(0) if self._samples.stream else _spread(len(self._samples))
        self.is_leading = (
            bool(len(self._data_shard.offsets(0, self._indices[:1]))) if self._data_shard else not strategy.rank
        )

    def of_the_source(self) -> dict[str, Any]:
        """All processes call it together."""
        if self._data_shard:
            return {"columns": {}, "samples": self._series_of_all_processes()}
        columns = {}
        with suppress(Exception):  # The loader raises it again, when it gets there.
            columns = self._columns()
        indices = self._indices[: _MOST_OF_COLUMNS if columns and self._samples.take else None]
        return {"columns": columns, "samples": self._if_it_repeats(lambda: self._read(indices), None, 4)}

    def of_the_batches(self, size: int) -> dict[str, Any]:
        """After the transform and the `collate_fn`. Two can be compared if they have the same `form`."""
        series = self._if_it_repeats(lambda: self.batches(size), _MOST_BATCHES, 1)
        return {
            "form": [size, bool(self._data_shard)],
            "has_transform": bool(self._settings.transform),
            "series": series,
        }

    def _if_it_repeats(self, items: Callable[[], Iterator[Any]], most: int | None, again: int) -> Series:
        """What draws random numbers that no seed reaches, or comes from outside, tells nothing."""
        if self._hooks:  # They may have shuffled the samples.
            return {}
        series, repeated = (_series(itertools.islice(items(), count)) for count in (most, again))
        return {} if differing_in_series(series, repeated, is_same_software=True) else series

    def batches(self, size: int) -> Iterator[Any]:
        """Of samples that do not depend on the job's seed or on the number of processes."""
        samples = self._samples
        if samples.stream or samples.are_batches or self._data_shard:
            few = self._few(size)
            samples = Samples(few, few.__getitem__, is_in_memory=True, are_batches=samples.are_batches)
            vars(samples)["padding"] = self._samples.padding
        plain: dict[str, Any] = {
            "lengths": None,
            "echo": 1,
            "keep": False,
            "share": None,
            "draws": None,
            "data_shard": None,
            "feeders": (),
        }
        plain |= {"batch_transform": None, "device": None, "num_workers": 0, "drop_last": False, "seed": 0}
        batch_size = self._settings.batch_size and size
        with loader_with(self._settings, samples=samples, batch_size=batch_size, shuffle=True, **plain) as loader:
            yield from loader

    def _few(self, size: int) -> list[Any]:
        if self._data_shard:  # The others may be on other machines.
            own = self._indices[:1] if self.is_leading else self._data_shard.stand_in(self._indices)
            return list(map(copied, list(self._read(own)) * size))
        kept, nbytes = [], 0
        for sample in itertools.islice(self._read(self._indices), size * _MOST_BATCHES):
            kept.append(copied(sample))  # Many a generator fills the same array again.
            if len(kept) % size == 0 and (nbytes := nbytes + size * size_of(sample)) > _BYTES_TO_KEEP:
                break
        return kept

    def _read(self, indices: Any) -> Iterator[Any]:
        samples, records = self._samples, self._samples.records
        if not self._can_be_read:
            return
        code = samples.stream or (samples.read if samples.is_foreign else None)
        generators = Generators.of_data(code)
        before = generators.states()
        try:
            generators.seed("probe")
            found = samples.stream() if samples.stream else map(self._read_one, indices.tolist())
            for sample in itertools.islice(found, _MOST_SAMPLES):
                yield read_in(records.shaped(sample) if records and records.is_random and sample else sample)
        finally:
            generators.restore(before)

    def _read_one(self, index: int) -> Any:
        assert self._samples.read
        try:
            return self._samples.read(index)
        except Exception:
            if self._settings.on_error == "skip":
                return None
            raise

    def _columns(self) -> dict[str, Any]:
        """Arrays that have a part of every sample."""
        source, records = self._samples.source, self._samples.records
        if self._hooks:  # They may shuffle, so only sums stay the same, and only of what they do not assign.
            named = {name for hook in self._hooks for name in _names_reached(hook, type(source))}
            arrays = {name: each for name, each in vars(source).items() if is_array(each) and name not in named}
            norms = {name: math.sqrt(sketch(each, most=_most(each)).squares) for name, each in arrays.items()}
            return {name: Sketch(0, norm**2, (norm,), 1e-6) for name, norm in norms.items()}
        if records:
            arrays = {"target": np.asarray(records.reader.labels)} if hasattr(records.reader, "labels") else {}
        elif self._samples.is_foreign or not hasattr(source, "arrays"):
            arrays = {}
        else:
            names = list(fields_of(source[0]))
            arrays = dict(zip(names, source.arrays, strict=True)) if len(names) == len(source.arrays) else {}
        return {name: sketch(each, most=_most(each)) for name, each in arrays.items()}

    def _series_of_all_processes(self) -> Series:
        assert self._data_shard
        indices, own = self._indices[:_MOST_SHARDED], None
        with suppress(Exception):
            places = self._data_shard.offsets(0, indices)
            sketches = map(_sketches, self._read(indices[places]), places.tolist())
            own = _sums(list(sketches))
        parts: list[Any] = self._strategy.gather(own)
        return {} if None in parts else {str(len(indices)): _sums(parts)}


def differing_fields(was: dict[str, Any], now: dict[str, Any], *, is_same_software: bool) -> list[str]:
    """Of those that both have."""
    tolerances = {name: _OTHER_DECODER * (not is_same_software and Sketch(*now[name]).is_image) for name in now}
    return [name for name in now if name in was and not are_close(was[name], now[name], tolerances[name])]


def differing_in_series(was: Series, now: Series, *, is_same_software: bool) -> list[str]:
    """As far as both have got."""
    if not (counts := was.keys() & now.keys()):
        return []
    before, after = (each[max(counts, key=int)] for each in (was, now))
    gone = [] if before.keys() & after.keys() else list(after)
    return gone + differing_fields(before, after, is_same_software=is_same_software)


def _series(items: Iterable[Any]) -> Series:
    found, sketches, count, deadline = Series(), [], 0, time.monotonic() + _SECONDS
    with suppress(Exception):  # The loader raises it again, when it gets there.
        for item in items:
            sketches.append(_sketches(item, count))
            count, nbytes = count + 1, size_of(item)
            del item
            if count.bit_count() == 1:
                sketches = [_sums(sketches)]
                found[str(count)] = sketches[0]
            if time.monotonic() > deadline:
                return found
            if nbytes > MIB:
                room.make_room(2 * nbytes)
    return found | ({str(count): _sums(sketches)} if sketches else {})


def _sketches(sample: Any, place: int) -> dict[str, Sketch]:
    return {name: sketch(value, place) for name, value in fields_of(sample).items()}


def _sums(sketches: list[dict[str, Any]]) -> dict[str, Any]:
    names = dict.fromkeys(name for each in sketches for name in each)
    return {name: total(each[name] for each in sketches if name in each) for name in names}


def _spread(length: int) -> Any:
    return shuffled(np.arange(min(length, _MOST_SAMPLES)), length, 0, 0)


def _most(array: Any) -> int:
    return _ELEMENTS_IN_MEMORY if isinstance(array, Tensor) or type(array) is np.ndarray else _ELEMENTS_IN_A_FILE


def _names_reached(method: types.FunctionType, kind: type) -> set[str]:
    """By a method, and by those that it calls."""
    names, waiting = set[str](), [method]
    while waiting:
        new = set(waiting.pop().__code__.co_names) - names
        names |= new
        waiting += [getattr(kind, name) for name in new if is_users_code(getattr(kind, name, None))]
    return names
