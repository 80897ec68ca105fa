"""Whatever `predict` is given, as a series of chunks: samples of one shape, stacked."""

import itertools
import os
from collections.abc import Generator, Iterable, Iterator, Mapping
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import numpy as np
import torch
from torch import Tensor
from torch.utils.data import DataLoader, Subset

from outsize.data.arrays import as_tensor, read_in
from outsize.data.errors import DataError
from outsize.data.formats import nnunet
from outsize.data.formats.csv_layout import Style
from outsize.data.formats.files import Files, is_sample, read_file
from outsize.data.formats.images import Encoded
from outsize.data.formats.packed import MANIFEST
from outsize.data.formats.volume import Volume
from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.opening import open_like
from outsize.data.records import Records
from outsize.data.samples import input_of, size_of
from outsize.data.shaping import Origin, Shaping
from outsize.data.sources import samples_of
from outsize.data.storage.names import Names
from outsize.serving import batch_trees
from outsize.serving.geometry.grid_map import GridMap
from outsize.training.card import Card

_CHUNK_BYTES, _MOST_IN_A_CHUNK = 2**22, 256


class Place(NamedTuple):
    """Where a sample lies.

    Attributes:
        affine: Its own, if it is a scan.
        origin: The grid of its file, if its output is to lie on that.
        on_origin: Where it lies on that grid.
    """

    affine: Any = None
    origin: Origin | None = None
    on_origin: GridMap | None = None

    @property
    def output_affine(self) -> Any:
        return self.origin.affine if self.origin else self.affine


@dataclass
class Chunk:
    """Samples of one shape, stacked."""

    inputs: Any
    places: list[Place]

    def __len__(self) -> int:
        return len(self.places)

    def __getitem__(self, span: slice) -> "Chunk":
        return Chunk(batch_trees.rows(self.inputs, span), self.places[span])

    @staticmethod
    def of_batch(batch: Any) -> "Chunk":
        chunk, affines = Chunk.of(input_of(batch)), batch.get("affine") if isinstance(batch, Mapping) else None
        return chunk if affines is None else Chunk(chunk.inputs, list(map(Place, affines)))

    @staticmethod
    def of(inputs: Any) -> "Chunk":
        if isinstance(inputs, np.ndarray) and inputs.dtype.kind in "OUS" and isinstance(inputs.flat[0], str | bytes):
            inputs = batch_trees.Texts.of(inputs)
        tensors = batch_trees.tensors_of(inputs := batch_trees.as_tensors(inputs))
        if not tensors or any(not each.dim() or len(each) != len(tensors[0]) for each in tensors):
            raise TypeError("`inputs` are tensors or arrays of numbers, each with one row for each sample.")
        return Chunk(inputs, [Place()] * len(tensors[0]))


class Inputs:
    """What `predict` was given, opened if it is a path.

    Attributes:
        records: If they come from files.
        are_raw: They are files that the caller cannot have prepared.
    """

    def __init__(self, given: Any, card: Card, *, as_paths: bool = False) -> None:
        self.is_path = isinstance(given, str | os.PathLike)
        if self.is_path:
            given = _opened(given, card)
        elif _are_files(given):
            given, self.is_path = _opened_files(given, card), True
        elif type(given) is Subset and isinstance(getattr(given.dataset, "reader", None), Files):
            given = given.dataset.only(given.indices)  # type: ignore[attr-defined]
        self.given: Any = [given] if isinstance(given, Volume) else given
        self.records = given if isinstance(given, Records) else None
        self.are_raw = self.is_path and not all(
            name.endswith((".npy", ".npz", MANIFEST)) for name in given.reader.files()
        )
        self._opening, self._has_channels_last = card.opening, card.opening.get("channels_last", False)
        self._files = given.reader if as_paths and self.records and isinstance(given.reader, Files) else None

    def count(self) -> int | None:
        """Of the samples, or more. `None` for a stream."""
        parts = self.given.values() if isinstance(self.given, Mapping) else self.given
        if type(self.given) in (tuple, dict) and all(isinstance(each, Tensor | np.ndarray) for each in parts):
            return len(next(iter(parts)))
        is_sized = hasattr(self.given, "__len__") and not isinstance(self.given, Loader | DataLoader)
        return len(self.given) if is_sized else None

    def keep_origins(self, *, may_crop: bool) -> None:
        """So that each output can be put on the grid of its file."""
        if self.records:
            self.given = self.records = self.records.with_origins(may_crop=may_crop)

    def chunks(self) -> Generator[Chunk, None, None]:
        given: Any = self.given
        if self._files:
            yield from (self._by_path(self._files.input_path(index)) for index in range(len(self._files)))
            return
        if hasattr(given, "to_numpy") and isinstance(np.ravel(given[:1])[0], str) and given.ndim == 1:
            given = given.to_numpy(object)
        elif hasattr(given, "to_numpy"):
            columns = self._opening.get("input") if hasattr(given, "columns") else None
            given = (given[[columns] if isinstance(columns, str) else columns] if columns else given).to_numpy(
                np.float32
            )
        parts = given.values() if isinstance(given, Mapping) else given if type(given) is tuple else [given]
        if all(isinstance(each, Tensor | np.ndarray) for each in parts):
            yield from _of_arrays(given)
        elif isinstance(given, Loader | DataLoader):
            yield from (Chunk.of_batch(batch) for batch in given)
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

    def _by_path(self, path: str) -> Chunk:
        """For a job whose transform loads the file."""
        assert self.records
        found, origin = read_file(self.records.store, "", path), None
        if isinstance(found, Volume):
            origin = Origin(tuple(found.voxels.shape[:3]), found.affine)
        elif isinstance(found, Encoded):
            origin = Origin(found.picture().size)
        return Chunk(batch_trees.Texts.of([path]), [Place(None, origin)])

    def _one(self, sample: Any) -> Chunk:
        if isinstance(sample, Volume):
            options = {name: self._opening[name] for name in ("size", "spacing", "raw") if self._opening.get(name)}
            options = {name: tuple(each) if isinstance(each, list) else each for name, each in options.items()}
            shaping = Shaping(**options, channels_last=self._has_channels_last, notes_origins=True)
            sample = shaping.shape({"input": sample}, "the volume", None)
        input = input_of(sample := read_in(sample))
        if isinstance(input, list) and isinstance(input[0], int | float):
            input = torch.tensor(input)
        if not batch_trees.tensors_of(inputs := batch_trees.as_batch(input)):
            raise DataError(
                f"A sample has no input of numbers or text: {sample!r:.100}. Say which field is the `input`."
            )
        if not isinstance(sample, Mapping):
            return Chunk(inputs, [Place()])
        if not isinstance(origin := sample.get("origin"), Origin):
            return Chunk(inputs, [Place(sample.get("affine"))])
        count = len(origin.shape)
        shape = input.shape[:count] if self._is_channels_last(input, count) else input.shape[-count:]
        if origin.affine is None:
            return Chunk(inputs, [Place(None, origin, GridMap.stretching(shape, origin.shape))])
        on_origin = GridMap.between(sample["affine"], shape, origin.affine, origin.shape)
        return Chunk(inputs, [Place(sample["affine"], origin, on_origin)])

    def _is_channels_last(self, input: Tensor, spatial: int) -> bool:
        shaping = self.records.shaping if self.records else None
        return input.dim() > spatial and bool(shaping.channels_last if shaping else self._has_channels_last)


def _opened(path: Any, card: Card) -> Records:
    is_pack = Path(path, MANIFEST).is_file()  # Its samples are shaped already.
    return open_like(Style(**card.table), path, **{} if is_pack else card.opening)


def _are_files(given: Any) -> bool:
    are_names = type(given) in (list, tuple) and given and all(isinstance(each, str | os.PathLike) for each in given)
    return bool(are_names) and all(is_sample(os.fspath(each)) and Path(each).is_file() for each in given)


def _opened_files(paths: Any, card: Card) -> Records:
    names = [Path(each).absolute() for each in paths]
    records, root = _opened(min(names), card), os.path.commonpath([each.parent for each in names])
    own = [each.relative_to(root).as_posix() for each in names]
    own = nnunet.cases(root, own) if card.opening.get("format") == "nnunet" else own
    records.reader = Files(records.store, root, Names(own))
    return records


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
            if parts and batch_trees.sample_shapes(chunk.inputs) != batch_trees.sample_shapes(parts[0].inputs):
                break
            parts.append(chunk[:size])
            self._held, size = chunk[size:] or None, size - len(parts[-1])
        places = list(itertools.chain.from_iterable(each.places for each in parts))
        inputs = batch_trees.joined([each.inputs for each in parts])
        # A model may work in place, and one part is a view of the caller's data.
        return Chunk(batch_trees.map_tensors(lambda each: each.clone(), inputs) if len(parts) == 1 else inputs, places)
