"""The samples, a block at a time, from an array, a memory map, a DataFrame or a source of `data.open`."""

import mmap
from collections.abc import Iterator
from typing import Any

import numpy as np
from numpy.typing import NDArray
from sklearn.utils import check_array
from sklearn.utils.validation import validate_data

from outsize.data.errors import DataError
from outsize.data.records import Records

Array = NDArray[Any]
FLOATS = [np.float64, np.float32]
_READ_BYTES, _COMPARED = 2**22, 2**12


class Rows:
    """The rows that a kernel method is fitted to.

    What is on the disk is read anew in each pass, and checked as it is read.
    """

    def __init__(self, source: Any) -> None:
        self._source, self._is_file = source, _is_whole_file(source)
        first = self.take(np.arange(min(1, len(source))))
        self.columns, self.dtype = first.shape[1], first.dtype

    @staticmethod
    def checked(estimator: Any, given: Any, *, is_fitting: bool) -> "Rows":
        """With scikit-learn's own checks, and its record of the columns."""
        if isinstance(given, Records) or _is_whole_file(given):
            validate_data(estimator, (rows := Rows(given)).take(np.arange(1)), reset=is_fitting)
            return rows
        return Rows(validate_data(estimator, given, reset=is_fitting, dtype=FLOATS))

    def __len__(self) -> int:
        return len(self._source)

    def take(self, indices: Array) -> Array:
        source = self._source
        if isinstance(source, Records):
            found = field(source, indices, "input")
            return check_array(found.reshape(len(found), -1), dtype=FLOATS, input_name="X")
        if not self._is_file:
            return np.asarray(source[indices])
        step, order = max(1, _READ_BYTES * len(source) // max(1, source.nbytes)), np.argsort(indices)
        found = np.empty((len(indices), *source.shape[1:]), source.dtype)
        for part in np.split(order, np.flatnonzero(np.diff(indices[order] // step)) + 1):
            found[part] = _mapped_anew(source)[indices[part]]
        return check_array(found, dtype=FLOATS, input_name="X")

    def blocks(self, size: int) -> Iterator[tuple[slice, Array]]:
        step = size * max(1, _READ_BYTES // (size * self.columns * self.dtype.itemsize))
        is_in_memory = not isinstance(self._source, Records) and not self._is_file
        for start in range(0, len(self), step):
            stop = min(start + step, len(self))
            read = self._source[start:stop] if is_in_memory else self.take(np.arange(start, stop))
            for at in range(0, len(read), size):
                yield slice(start + at, min(start + at + size, stop)), read[at : at + size]

    def sample(self, count: int, generator: np.random.RandomState) -> tuple[Array, Array]:
        """The indices and the rows of that many at most."""
        indices = np.sort(generator.permutation(len(self))[:count])
        return indices, self.take(indices)


def field(records: Records, indices: Array, role: str) -> Array:
    if role not in records[0]:
        raise DataError(f"The data has no {role}. Tell `data.open` which fields are the `input` and the `target`.")
    parts = np.array_split(indices, -(-len(indices) // 2**16) or 1)
    if records.can_take:
        return np.concatenate([records.take(part)[role].numpy() for part in parts])
    return np.concatenate([np.array([np.asarray(records[at][role]) for at in part]) for part in parts])


def _is_whole_file(array: Any) -> bool:
    """Whether it is a memory map that can be opened again by its name."""
    if not (isinstance(array, np.memmap) and isinstance(array.base, mmap.mmap)):
        return False
    if not array.filename or array.mode == "c":
        return False
    try:
        anew = _mapped_anew(array)
    except (OSError, ValueError):  # The file has been deleted, or replaced by a shorter one.
        if array.base.size() < array.offset + array.nbytes:  # Cut short in place, so reading it would be a SIGBUS.
            raise
        return False
    # A map outlives the replacing of its file and does not tell which one it has, so their ends are compared.
    old, new = (each.ravel("K") for each in (array, anew))
    return all(old[end].tobytes() == new[end].tobytes() for end in (slice(_COMPARED), slice(-_COMPARED, None)))


def _mapped_anew(array: Any) -> Array:
    """What has been read through a mapping counts as the process's memory, until that is dropped."""
    return np.memmap(
        array.filename, array.dtype, "r", array.offset, array.shape, "C" if array.flags.c_contiguous else "F"
    )
