"""NumPy's `.npy` and `.npz`. An array of objects is a pickle, and is refused."""

import functools
import io
import math
import zipfile
from typing import Any, NamedTuple

import numpy as np
from numpy.typing import NDArray

from outsize.data.arrays import Unread
from outsize.data.errors import DataError
from outsize.data.formats.reader import check_size, parsing
from outsize.data.storage.store import Store
from outsize.memory.sizes import MIB
from outsize.runtime.urls import shown

HEADER_BYTES = 2**14
_UNREAD_FROM = MIB // 4


class Header(NamedTuple):
    """An array's header, and where its data starts."""

    shape: tuple[int, ...]
    is_fortran: bool
    dtype: np.dtype[Any]
    start: int

    @property
    def nbytes(self) -> int:
        return math.prod(self.shape) * self.dtype.itemsize


def parse_header(name: str, data: bytes | bytearray | memoryview) -> Header:
    """From the start of a file."""
    with parsing(name, "a NumPy array"):
        if data[:6] != np.lib.format.MAGIC_PREFIX:
            raise ValueError("it does not begin as one does")
        width = 2 if data[6] == 1 else 4
        header = _parsed(bytes(data[: min(HEADER_BYTES, 8 + width + int.from_bytes(data[8 : 8 + width], "little"))]))
    if header.dtype.hasobject:
        raise DataError(
            f"{shown(name)} holds Python objects, and loading those could run code. Save arrays of numbers."
        )
    return header


@functools.lru_cache(maxsize=256)  # Parsing takes longer than reading a small array.
def _parsed(data: bytes) -> Header:
    file, formats = io.BytesIO(data), np.lib.format
    read = formats.read_array_header_1_0 if formats.read_magic(file) == (1, 0) else formats.read_array_header_2_0
    return Header(*read(file), len(data))


def cut_short(name: str) -> DataError:
    return DataError(f"{shown(name)} is cut short: its header promises more than it holds. Replace or remove it.")


class InFile(Unread):
    """An array that lies in a file as it would in memory."""

    def __init__(self, store: Store, name: str, start: int, shape: tuple[int, ...], dtype: np.dtype[Any]) -> None:
        self.shape, self.dtype, self.nbytes = shape, dtype, math.prod(shape) * dtype.itemsize
        self._store, self._name, self._start = store, name, start

    @staticmethod
    def suits(store: Store, dtype: np.dtype[Any], nbytes: int) -> bool:
        return store.is_direct and dtype.isnative and dtype.kind in "biufc" and nbytes >= _UNREAD_FROM

    def read_into(self, out: NDArray[Any]) -> None:
        self._store.attempt(self._name, lambda: self._fill(out.reshape(-1).view(np.uint8).data))

    def _fill(self, left: memoryview) -> None:
        with open(self._name, "rb") as file:  # noqa: PTH123
            file.seek(self._start)
            if file.readinto(left) < len(left):
                raise cut_short(self._name)


def read_npy(store: Store, name: str) -> NDArray[Any] | Unread:
    if store.is_direct and (size := store.size(name)) >= _UNREAD_FROM:
        header = parse_header(name, store.read(name, 0, HEADER_BYTES))
        if size < header.start + header.nbytes:
            raise cut_short(name)
        if not header.is_fortran and InFile.suits(store, header.dtype, header.nbytes):
            return InFile(store, name, header.start, header.shape, header.dtype)
    return decode_npy(name, store.read(name))


def decode_npy(name: str, data: bytes | bytearray | memoryview) -> NDArray[Any]:
    header = parse_header(name, data)
    if len(data) < header.start + header.nbytes:
        raise cut_short(name)
    flat = np.frombuffer(data, header.dtype, math.prod(header.shape), header.start)
    return flat.reshape(header.shape, order="F" if header.is_fortran else "C")


def decode_npz(name: str, data: bytes) -> dict[str, NDArray[Any]]:
    with parsing(name, "an .npz"), zipfile.ZipFile(io.BytesIO(data)) as archive:
        check_size(name, sum(member.file_size for member in archive.infolist()))
        members = [member for member in archive.namelist() if member.endswith(".npy")]
        return {member[:-4]: decode_npy(f"{name}:{member}", archive.read(member)) for member in members}
