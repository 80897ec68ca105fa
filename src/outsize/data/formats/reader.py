"""What every format has in common."""

import bisect
import itertools
import logging
import threading
from abc import ABC, abstractmethod
from collections.abc import Iterable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from outsize.data.errors import DataError
from outsize.memory import room
from outsize.memory.errors import SpillError
from outsize.memory.sizes import GIB, format_size
from outsize.runtime.urls import shown

# A file that claims more for one sample is damaged, or is made to exhaust the memory.
LARGEST_SAMPLE = 16 * GIB


class Reader(ABC):
    """The base of all readers. It gives each sample's fields, with images and scans not yet shaped.

    Attributes:
        classes: The names of the targets 0, 1, 2 and so on, where the layout tells.
        is_portable: A copy of it works in another process.
    """

    classes: list[str] | None = None
    is_portable = True

    def stored_numbers(self) -> list[int] | None:
        """The distinct targets, if the file has them as whole numbers and they are cheap to list."""
        return None

    def row_of(self, index: int) -> int:
        """A sample's place in the files, where rows that are empty count too."""
        return index

    def named_files(self) -> Iterable[str]:
        """Those that its `files` name, which takes a pass over them."""
        return ()

    @abstractmethod
    def __len__(self) -> int: ...

    @abstractmethod
    def read(self, index: int) -> Any: ...

    @abstractmethod
    def locate(self, index: int) -> str:
        """The file, and the place in it."""

    @abstractmethod
    def files(self) -> Iterable[str]:
        """All that it reads from."""


class Joined(Reader):
    """Several files, one after another."""

    def __init__(self, readers: Sequence[Reader]) -> None:
        self._readers, self._starts = readers, [0, *itertools.accumulate(map(len, readers))]
        self.is_portable = all(reader.is_portable for reader in readers)

    def __len__(self) -> int:
        return self._starts[-1]

    def read(self, index: int) -> Any:
        at = bisect.bisect_right(self._starts, index) - 1
        return self._readers[at].read(index - self._starts[at])

    def locate(self, index: int) -> str:
        at = bisect.bisect_right(self._starts, index) - 1
        return self._readers[at].locate(index - self._starts[at])

    def files(self) -> Iterator[str]:
        return (name for reader in self._readers for name in reader.files())


@contextmanager
def parsing(name: str, kind: str) -> Iterator[None]:
    """A library says in many ways that a file is damaged. The user gets one, with the file's name."""
    try:
        yield
    except (DataError, MemoryError, ImportError, SpillError):
        raise
    except Exception as error:
        cause = str(error).partition("\n")[0].rstrip(".") or type(error).__name__
        raise DataError(
            f"{shown(name)} cannot be read as {kind}: {shown(cause):.200}. Replace or remove it."
        ) from error


class _Logged(threading.local):
    """A logging filter that keeps this thread's errors, while there is a list for them."""

    errors: list[str] | None = None

    def filter(self, record: logging.LogRecord) -> bool:
        if self.errors is not None and record.levelno >= logging.ERROR:
            self.errors.append(record.getMessage().rpartition("> ")[2])
        return self.errors is None


_LOGGED = _Logged()


@contextmanager
def logged_errors_raised(library: str) -> Iterator[None]:
    """What the library logs as an error is raised when the block ends. Its warnings are dropped."""
    logging.getLogger(library).addFilter(_LOGGED)
    _LOGGED.errors = errors = list[str]()
    try:
        yield
    finally:
        _LOGGED.errors = None
    if errors:
        raise ValueError(errors[0])


def make_room_for(name: str, nbytes: int) -> None:
    """For what a library is about to take to read a file. It is not a tensor, and cannot be spilled."""
    room.make_room_outside(nbytes, f"Reading {shown(name)}", ", or save it in parts or as a tiled TIFF")


def check_size(name: str, nbytes: int) -> None:
    if not 0 <= nbytes <= LARGEST_SAMPLE:
        raise DataError(
            f"{shown(name)} claims {nbytes:,} bytes for one sample. The most is {format_size(LARGEST_SAMPLE)}."
        )


def read_bounded(file: Any, name: str) -> bytearray:
    """All of a file that is being decompressed."""
    data = bytearray()
    while chunk := file.read(2**24):
        data += chunk
        check_size(name, len(data))
    return data
