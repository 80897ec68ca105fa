"""HDF5: arrays whose rows are the samples, or one group for each sample."""

import itertools
import math
from collections.abc import Collection
from typing import Any

import numpy as np

from outsize.data.errors import DataError, import_extra
from outsize.data.formats.npy import Header
from outsize.data.formats.reader import Reader, check_size, parsing
from outsize.data.formats.rows import ArrayRows, Column, RawColumn, chosen
from outsize.data.storage.names import Names
from outsize.data.storage.scratch import Scratch
from outsize.data.storage.store import Store, StoredFile
from outsize.runtime.urls import shown

SUFFIXES = (".h5", ".hdf5", ".hdf", ".he5", ".mat")
# Two or three groups are likelier to be splits of the data than samples.
_SPLITS = frozenset({"train", "training", "val", "valid", "validation", "test"})
_BYTES_AT_ONCE = 2**24


def open_hdf5(store: Store, name: str, wanted: Collection[str]) -> Reader:
    h5py = import_extra("h5py", "hdf5")
    with parsing(name, "HDF5"):
        if (start := store.read(name, 0, 16, once=True)).startswith(b"MATLAB 5"):
            raise DataError(f"{shown(name)} is in an older format of MATLAB. Save it with -v7.3, or as an .npz.")
        file = h5py.File(store.open(name) if store.is_remote else name, "r")
        if start.startswith(b"MATLAB") or any("MATLAB_class" in file[key].attrs for key in itertools.islice(file, 4)):
            return _of_matlab(name, file, wanted)
        are_groups = len(file) > 0 and all(file.get(key, getclass=True) is h5py.Group for key in file)
        if are_groups and not any(field in file for field in wanted) and _SPLITS.isdisjoint(map(str.lower, file)):
            return _Groups(name, file, wanted)
        arrays = {field: array for field, array in _arrays(file).items() if array.shape}
        columns = {field: _column(store, name, arrays[field]) for field in chosen(name, arrays, wanted)}
    return ArrayRows(name, columns, is_portable=not store.is_remote)


def _of_matlab(name: str, file: Any, wanted: Collection[str]) -> Reader:
    """MATLAB stores each array transposed, so they are turned back, onto the disk. Cells and text are left out."""
    arrays = {
        field: array
        for field, array in _arrays(file).items()
        if not field.startswith("#") and array.dtype.kind in "iuf" and array.ndim
        if array.attrs.get("MATLAB_class") not in (b"char", "char") and "MATLAB_empty" not in array.attrs
    }
    picked = {field: arrays[field] for field in chosen(name, arrays, wanted)}
    counts = {array.shape[-1] for array in picked.values()} - {1}
    columns = {}
    for field, array in picked.items():
        is_row = array.ndim == 2 and array.shape[1] == 1 and counts <= {array.shape[0]}  # With a value for each sample.
        shape, scratch = array.shape if is_row else array.shape[::-1], Scratch()
        check_size(name, row_bytes := math.prod(shape[1:]) * array.dtype.itemsize)
        for first in range(0, shape[0], step := max(1, _BYTES_AT_ONCE // max(1, row_bytes))):
            rows = array[first : first + step] if is_row else array[..., first : first + step].T
            scratch.append(np.ascontiguousarray(rows).tobytes())
        columns[field] = RawColumn(name, scratch, Header(shape, False, array.dtype, 0))
    return ArrayRows(name, columns, is_portable=False)


def _arrays(group: Any) -> dict[str, Any]:
    found: dict[str, Any] = {}
    group.visititems(lambda field, each: found.update({field: each} if hasattr(each, "shape") else {}))
    return found


def _column(store: Store, name: str, array: Any) -> Column:
    """A plain array is read from the file itself: h5py lets only one thread read at a time."""
    check_size(name, math.prod(array.shape[1:]) * array.dtype.itemsize)
    start = array.id.get_offset()
    is_plain = array.dtype.kind in "iuf" and array.id.get_storage_size() == array.nbytes and not array.external
    if start is not None and is_plain and not array.file.userblock_size:
        return RawColumn(name, StoredFile(store, name), Header(array.shape, False, array.dtype, start))
    return _decoded(array)


def _decoded(array: Any) -> Any:
    text = import_extra("h5py", "hdf5").check_string_dtype(array.dtype)
    return array.asstr("utf-8") if text else array


class _Groups(Reader):
    """The reader of a file with a group for each sample."""

    is_portable = False

    def __init__(self, name: str, file: Any, wanted: Collection[str]) -> None:
        self._name, self._file, self._wanted, self._keys = name, file, wanted, Names(sorted(file))

    def __len__(self) -> int:
        return len(self._keys)

    def read(self, index: int) -> dict[str, Any]:
        with parsing(self._name, "HDF5"):
            arrays = _arrays(group := self._file[self._keys[index]])
            check_size(self._name, sum(array.nbytes for array in arrays.values()))
            fields = chosen(self.locate(index), [*arrays, *group.attrs], self._wanted)
            return {field: _decoded(arrays[field])[()] if field in arrays else group.attrs[field] for field in fields}

    def locate(self, index: int) -> str:
        return shown(f"{self._name}, group {self._keys[index]}")

    def files(self) -> list[str]:
        return [self._name]
