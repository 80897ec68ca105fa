"""One large `.npy` or `.npz`, whose rows are the samples."""

import math
import struct
import zipfile
from collections.abc import Collection, Mapping
from typing import Any, Protocol

import numpy as np

from outsize.data.errors import DataError, some
from outsize.data.formats.npy import HEADER_BYTES, Header, InFile, cut_short, parse_header
from outsize.data.formats.reader import Reader, check_size, parsing
from outsize.data.storage.scratch import Blob, Scratch
from outsize.data.storage.store import Store, StoredFile
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

_BYTES_AT_ONCE = 16 * MIB


class Column(Protocol):
    """An array whose rows can be read one by one."""

    def __len__(self) -> int: ...

    def __getitem__(self, index: int, /) -> Any: ...


class ArrayRows(Reader):
    """The reader of arrays whose rows are the samples."""

    def __init__(self, name: str, columns: Mapping[str, Column], *, is_portable: bool) -> None:
        self._name, self._columns, self.is_portable = name, columns, is_portable
        lengths = {field: len(column) for field, column in columns.items()}
        if len(set(lengths.values())) != 1:
            found = f"arrays with these numbers of rows: {some(lengths.items())}" if lengths else "no arrays with rows"
            raise DataError(f"{shown(name)} has {found}. Name those that go together, with `input` and `target`.")
        self._length = next(iter(lengths.values()))

    def __len__(self) -> int:
        return self._length

    def read(self, index: int) -> dict[str, Any]:
        with parsing(self._name, "arrays"):
            return {field: column[index] for field, column in self._columns.items()}

    def locate(self, index: int) -> str:
        return f"{shown(self._name)}, row {index}"

    def files(self) -> list[str]:
        return [self._name]


class RawColumn:
    """An array that lies in a file as it would in memory."""

    def __init__(self, name: str, blob: Blob, header: Header) -> None:
        self._name, self._length = name, header.shape[0]
        self._shape, self._dtype = header.shape[1:], header.dtype
        self._row_bytes = math.prod(self._shape) * self._dtype.itemsize
        check_size(name, self._row_bytes)
        is_by_rows = not header.is_fortran or not self._shape
        self.blob, self._start = (blob, header.start) if is_by_rows else (self._by_rows(blob, header), 0)

    def __len__(self) -> int:
        return self._length

    def __getitem__(self, index: int) -> Any:
        blob, start = self.blob, self._start + index * self._row_bytes
        if isinstance(blob, StoredFile) and InFile.suits(blob.store, self._dtype, self._row_bytes):
            return InFile(blob.store, blob.name, start, self._shape, self._dtype)
        if len(data := blob.read(start, self._row_bytes)) < self._row_bytes:
            raise cut_short(self._name)
        return np.frombuffer(data, self._dtype).reshape(self._shape)[()]

    def _by_rows(self, blob: Blob, header: Header) -> Scratch:
        scratch, size, step = Scratch(), self._dtype.itemsize, max(1, _BYTES_AT_ONCE // max(1, self._row_bytes))
        for first in range(0, self._length, step):
            count = min(step, self._length - first)
            starts = [header.start + (at * self._length + first) * size for at in range(math.prod(self._shape))]
            data = b"".join(blob.read(start, count * size) for start in starts)
            scratch.append(np.frombuffer(data, self._dtype).reshape((count, *self._shape), order="F").tobytes())
        return scratch


def chosen(name: str, fields: Collection[str], wanted: Collection[str]) -> list[str]:
    """The `wanted` fields, or all if none is."""
    if missing := [field for field in wanted if field not in fields]:
        hint = " If a title comes before the header, give `skip_rows`." * ("Unnamed: 2" in fields)
        raise DataError(f"{shown(name)} has no field {some(missing)}. It has {some(fields, 30) or 'none'}.{hint}")
    return list(wanted or fields)


def open_npy(store: Store, name: str) -> ArrayRows:
    header = parse_header(name, store.read(name, 0, HEADER_BYTES, once=True))
    if store.size(name) < header.start + header.nbytes:
        raise cut_short(name)
    columns = {"input": RawColumn(name, StoredFile(store, name), header)} if header.shape else {}
    return ArrayRows(name, columns, is_portable=not header.is_fortran)


def open_npz(store: Store, name: str, wanted: Collection[str]) -> ArrayRows:
    """What is compressed is unpacked to the disk."""
    columns = {}
    with parsing(name, "an .npz"), store.open(name) as file, zipfile.ZipFile(file) as archive:
        members = {each.filename[:-4]: each for each in archive.infolist() if each.filename.endswith(".npy")}
        for field in chosen(name, members, wanted):
            member, start = members[field], 0
            blob: Blob = StoredFile(store, name)
            if member.compress_type == zipfile.ZIP_STORED:
                lengths = struct.unpack("<2H", blob.read(member.header_offset + 26, 4))  # Of its name and its extras.
                start = member.header_offset + 30 + sum(lengths)
            else:
                with archive.open(member) as packed:
                    blob = Scratch().fill_from(packed)
            header = parse_header(f"{name}:{field}", blob.read(start, min(HEADER_BYTES, member.file_size)))
            if member.file_size < header.start + header.nbytes:
                raise cut_short(name)
            if header.shape:
                columns[field] = RawColumn(name, blob, header._replace(start=start + header.start))
    return ArrayRows(name, columns, is_portable=all(isinstance(column.blob, StoredFile) for column in columns.values()))
