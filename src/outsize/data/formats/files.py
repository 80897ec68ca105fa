"""Data with a file for each sample, and perhaps another for its mask."""

import posixpath
import re
from collections.abc import Iterable, Iterator
from typing import Any

import numpy as np
import torch
from numpy.typing import NDArray

from outsize.data.errors import DataError
from outsize.data.formats import dicom, images, itk, nifti, npy
from outsize.data.formats.reader import Reader
from outsize.data.formats.volume import Volume
from outsize.data.storage.names import Names
from outsize.data.storage.store import Store
from outsize.runtime.urls import is_url, shown

SUFFIXES = (*images.SUFFIXES, *nifti.SUFFIXES, *itk.SUFFIXES, *dicom.SUFFIXES, ".npy", ".npz")
# Between the files of a DICOM series, in the name of their sample.
SERIES_SEPARATOR = "\1"
# After each file of a sample that has one for each channel.
CHANNEL_SEPARATOR = "\2"


def is_sample(name: str) -> bool:
    return name.lower().endswith(SUFFIXES)


def without_suffix(name: str) -> str:
    suffix = max((each for each in SUFFIXES if name.lower().endswith(each)), key=len, default="")
    return name[: len(name) - len(suffix)]


def first_file(name: str) -> str:
    """Of a sample, which has several if it is a DICOM series."""
    return name.partition(SERIES_SEPARATOR)[0].partition(CHANNEL_SEPARATOR)[0]


def case_name(name: str) -> str:
    """That of its first file, less the number of a channel."""
    stem = without_suffix(first := first_file(name))
    return stem[: -len("_0000")] + first[len(stem) :] if CHANNEL_SEPARATOR in name else first


def read_file(store: Store, root: str, name: str) -> Any:
    if CHANNEL_SEPARATOR in name:
        return _read_channels(store, root, name.split(CHANNEL_SEPARATOR)[:-1])
    path, lower = below(root, name), name.lower()
    if SERIES_SEPARATOR in name or lower.endswith(dicom.SUFFIXES):
        return dicom.read_series(store, _paths(root, name))
    if lower.endswith(images.SUFFIXES):
        return images.read_encoded(store, path).or_stack()
    if lower.endswith(nifti.SUFFIXES):
        return nifti.read_nifti(store, path)
    if lower.endswith(itk.SUFFIXES):
        return itk.read_scan(store, path)
    return npy.read_npy(store, path) if lower.endswith(".npy") else npy.decode_npz(path, store.read(path))


def _read_channels(store: Store, root: str, names: list[str]) -> Any:
    first, *others = [read_file(store, root, name) for name in names]
    if not others:
        return first
    if not all(isinstance(each, Volume) and each.voxels.dim() == 3 for each in (first, *others)):
        raise DataError(f"{shown(below(root, names[0]))} is one of several channels, so each has to be a 3D scan.")
    for name, other in zip(names[1:], others, strict=True):
        if fault := first.disagreement(other):
            raise DataError(f"{shown(below(root, name))} and the first channel disagree, since {fault}. Resample it.")
    return Volume(torch.stack([each.voxels.float() for each in (first, *others)], 3), first.affine)


def below(root: str, name: str) -> str:
    return name if is_url(name) else posixpath.join(root, name)


def _paths(root: str, name: str) -> list[str]:
    return [below(root, each) for each in re.split(f"[{SERIES_SEPARATOR}{CHANNEL_SEPARATOR}]", name) if each]


class Files(Reader):
    """The reader of samples that have a file each."""

    def __init__(
        self,
        store: Store,
        root: str,
        inputs: Names,
        targets: Names | NDArray[Any] | None = None,
        classes: list[str] | None = None,
        *,
        has_numbers: bool = False,
    ) -> None:
        self._has_numbers = has_numbers
        self._store, self._root, self._inputs, self._targets, self.classes = store, root, inputs, targets, classes

    @property
    def labels(self) -> NDArray[Any]:
        return self._targets if isinstance(self._targets, np.ndarray) else np.empty(0)

    @property
    def has_masks(self) -> bool:
        return isinstance(self._targets, Names)

    @property
    def has_channel_files(self) -> bool:
        return bool(len(self)) and self._inputs[0].count(CHANNEL_SEPARATOR) > 1

    def stored_numbers(self) -> list[int] | None:
        return np.unique(self.labels).tolist() if self._has_numbers else None

    def __len__(self) -> int:
        return len(self._inputs)

    def read(self, index: int) -> dict[str, Any]:
        found = read_file(self._store, self._root, self._inputs[index])
        record = found if isinstance(found, dict) else {"input": found}
        if isinstance(self._targets, Names):
            record["target"] = mask = read_file(self._store, self._root, self._targets[index])
            if isinstance(mask, dict):
                if len(mask) != 1:
                    raise DataError(f"{shown(self._targets[index])} has several arrays, and a mask has to be one.")
                (record["target"],) = mask.values()
        elif self._targets is not None:
            target = self._targets[index]
            record.setdefault("target", int(target) if isinstance(target, np.integer) else target)
        return record

    def inputs_at(self, indices: Iterable[int]) -> "Files":
        return Files(self._store, self._root, Names(map(self._inputs.__getitem__, indices)))

    def input_name(self, index: int) -> str:
        """Below the root. For a DICOM series, that of its first file."""
        return case_name(self._inputs[index])

    def input_path(self, index: int) -> str:
        return below(self._root, first_file(self._inputs[index]))

    def locate(self, index: int) -> str:
        lists = [names for names in (self._inputs, self._targets) if isinstance(names, Names)]
        return " with ".join(shown(_paths(self._root, names[index])[0]) for names in lists)

    def files(self) -> Iterator[str]:
        lists = [names for names in (self._inputs, self._targets) if isinstance(names, Names)]
        return (path for names in lists for name in names for path in _paths(self._root, name))
