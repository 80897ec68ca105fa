"""Whatever `predict` is given, as a series of chunks: samples of one shape, stacked."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from typing import Any

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader

from outsize.data.arrays import as_tensor, read_in
from outsize.data.errors import DataError
from outsize.data.formats.volume import Volume
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.opening import open as open_data
from outsize.data.records import Records
from outsize.data.shaping import Shaping
from outsize.data.sources import samples_of
from outsize.data.trees import size_of
from outsize.serving import trees
from outsize.serving.preprocessing import input_of

_CHUNK_BYTES, _MOST_IN_A_CHUNK = 2**22, 256


@dataclass
class Chunk:
    """Samples of one shape, stacked.

    Attributes:
        affines: For each sample that is a scan.
    """

    inputs: Any
    affines: list[Any]

    def __len__(self) -> int:
        return len(self.affines)

    def __getitem__(self, span: slice) -> "Chunk":
        return Chunk(trees.rows(self.inputs, span), self.affines[span])

    @staticmethod
    def of(inputs: Any) -> "Chunk":
        tensors = trees.tensors_of(inputs := trees.as_tensors(inputs))
        if not tensors or any(not each.dim() or len(each) != len(tensors[0]) for each in tensors):
            raise TypeError("`inputs` are tensors or arrays of numbers, each with one row for each sample.")
        return Chunk(inputs, [None] * len(tensors[0]))


class Inputs:
    """What `predict` was given, opened if it is a path.

    Attributes:
        records: If they come from files.
    """

    def __init__(self, given: Any, opening: Mapping[str, Any]) -> None:
        if isinstance(given, str | os.PathLike):
            given = open_data(given, **opening)
        self._given, self._opening = [given] if isinstance(given, Volume) else given, opening
        self.records = given if isinstance(given, Records) else None

    def chunks(self) -> Generator[Chunk, None, None]:
        given: Any = self._given
        if hasattr(given, "to_numpy"):
            columns = self._opening.get("input") if hasattr(given, "columns") else None
            given = (given[[columns] if isinstance(columns, str) else columns] if columns else given).to_numpy(
                np.float32
            )
        parts = given.values() if isinstance(given, Mapping) else given if type(given) is tuple else [given]
        if all(isinstance(each, Tensor | np.ndarray) for each in parts):
            yield from _of_arrays(given)
        elif isinstance(given, Loader | DataLoader):
            yield from (Chunk.of(input_of(batch)) for batch in given)
        elif isinstance(given, Iterator):
            yield from map(self._one, given)
        else:
            yield from self._through_a_loader(given)

    def _through_a_loader(self, source: Any) -> Iterator[Chunk]:
        samples = samples_of(source)
        if samples.stream:
            items = samples.stream()
            yield from (Chunk.of(input_of(each)) if samples.are_batches else self._one(each) for each in items)
            return
        if not len(samples) or not samples.read:
            return
        size = max(1, min(_MOST_IN_A_CHUNK, _CHUNK_BYTES // size_of(samples.read(0))))
        are_stacked = bool(samples.take) or samples.are_batches
        is_small = size == _MOST_IN_A_CHUNK and not (self.records and self.records.is_random)
        loader = Loader(
            source, 1 if samples.are_batches else size, collate_fn=None if are_stacked else list, keep=False
        )
        with loader_with(settings_of(loader), is_evaluating=True, num_workers=0 if is_small else "auto") as loader:
            for batch in loader:
                yield from [Chunk.of(input_of(batch))] if are_stacked else map(self._one, batch)

    def _one(self, sample: Any) -> Chunk:
        if isinstance(sample, Volume):
            options = {name: self._opening[name] for name in ("size", "spacing", "raw") if self._opening.get(name)}
            options = {name: tuple(each) if isinstance(each, list) else each for name, each in options.items()}
            shaping = Shaping(**options, channels_last=self._opening.get("channels_last", False))
            sample = shaping.shape({"input": sample}, "the volume", None)
        input = input_of(sample := read_in(sample))
        if isinstance(input, list) and isinstance(input[0], int | float):
            input = torch.tensor(input)
        if not trees.tensors_of(inputs := trees.map_tensors(lambda each: each[None].clone(), input)):
            raise DataError(f"A sample has no input of numbers: {sample!r:.100}. Say which field is the `input`.")
        return Chunk(inputs, [sample.get("affine") if isinstance(sample, Mapping) else None])


def _of_arrays(given: Any) -> Iterator[Chunk]:
    if not isinstance(given, np.memmap):
        yield Chunk.of(given)
        return
    step = max(1, _CHUNK_BYTES * len(given) // max(1, given.nbytes))
    for start in range(0, len(given), step):
        yield Chunk.of(as_tensor(np.array(given[start : start + step])))


class Rebatcher:
    """Cuts and joins chunks. A batch never mixes shapes, so nothing is padded."""

    def __init__(self, chunks: Iterable[Chunk]) -> None:
        self._chunks = filter(len, chunks)
        self._held: Chunk | None = None

    def peek(self) -> Chunk | None:
        self._held = self._held or next(self._chunks, None)
        return self._held

    def take(self, size: int) -> Chunk:
        parts: list[Chunk] = []
        while size and (chunk := self.peek()):
            if parts and trees.sample_shapes(chunk.inputs) != trees.sample_shapes(parts[0].inputs):
                break
            parts.append(chunk[:size])
            self._held, size = chunk[size:] or None, size - len(parts[-1])
        affines = list(itertools.chain.from_iterable(each.affines for each in parts))
        inputs = trees.joined([each.inputs for each in parts])
        # A model may work in place, and one part is a view of the caller's data.
        return Chunk(trees.map_tensors(torch.clone, inputs) if len(parts) == 1 else inputs, affines)
