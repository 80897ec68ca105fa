"""Where the files are: a local disk, or whatever fsspec reaches. Reads are tried again, and cached if asked."""

# Names are strings here, since they may be URLs and there may be millions.

import glob
import io
import os
import time
from collections.abc import Callable, Iterator, Mapping
from typing import IO, Any, NamedTuple, TypeVar

from outsize.data.errors import DataError
from outsize.data.storage.cache import Cache
from outsize.memory.sizes import MIB
from outsize.runtime.positional import read_at
from outsize.runtime.urls import file_system, is_url, shown

T = TypeVar("T")
_FIRST_PAUSE_SECONDS, _LONGEST_PAUSE_SECONDS = 0.1, 5.0
_DEEPEST_FOLDER = 32
_JUNK = ("__MACOSX", "__pycache__", "@eaDir", "Thumbs.db", "desktop.ini")


def is_hidden(name: str) -> bool:
    return name.startswith(".") or name in _JUNK


class Store:
    """The local file system."""

    is_remote = False

    def __init__(self, retries: int = 0) -> None:
        self.retries = retries
        self.cache: Cache | None = None

    @property
    def is_direct(self) -> bool:
        """Whether a file may be opened by its name, and not through `read`."""
        return not self.is_remote and self.cache is None

    def read(self, name: str, start: int = 0, size: int | None = None, *, once: bool = False) -> bytes:
        """What is read only `once` is not worth a place in the cache."""
        cache, key = None if once else self.cache, f"{name}\0{start}\0{size}"
        if cache and (data := cache.get(key)) is not None:
            return data
        data = self.attempt(name, lambda: self._read(name, start, size))
        if cache:
            cache.offer(key, data)
        return data

    def attempt(self, name: str, action: Callable[[], T]) -> T:
        for tries in range(self.retries + 1):
            try:
                return action()
            except (FileNotFoundError, NotADirectoryError):
                raise DataError(f"{shown(name)} does not exist. Check the path.") from None
            except (DataError, MemoryError, ImportError):
                raise
            except Exception as error:
                is_final = isinstance(error, PermissionError | IsADirectoryError)
                if is_final or getattr(error, "status", 0) in (401, 403) or tries == self.retries:
                    cause = getattr(error, "strerror", None) or getattr(error, "message", None) or repr(error)
                    after = f" in {tries + 1} tries" * (tries > 0)
                    raise DataError(f"{shown(name)} could not be read{after}: {cause!s:.200}.") from None
            time.sleep(min(_FIRST_PAUSE_SECONDS * 2**tries, _LONGEST_PAUSE_SECONDS))
        raise AssertionError("the last try returns or raises")

    def walk(self, folder: str, prefix: str = "", above: tuple[str, ...] = ()) -> Iterator[str]:
        """The files below a folder, relative to it, in an order that is the same everywhere."""
        real = folder if self.is_remote else os.path.realpath(folder)
        if real in above or len(above) > _DEEPEST_FOLDER:
            raise DataError(f"{shown(folder)} links back to itself, or lies over {_DEEPEST_FOLDER} folders deep.")
        for name in self.entries(folder):
            if name.endswith("/"):
                yield from self.walk(f"{folder}/{name[:-1]}", prefix + name, (*above, real))
            else:
                yield prefix + name

    def entries(self, folder: str) -> list[str]:
        """Sorted. Those that are folders end in a slash."""
        found = self.attempt(folder, lambda: self._entries(folder))
        return sorted((name for name in found if not is_hidden(name.rstrip("/"))), key=lambda name: name.rstrip("/"))

    def open(self, name: str) -> IO[bytes]:
        return self.attempt(name, lambda: open(name, "rb"))

    def size(self, name: str) -> int:
        return self.attempt(name, lambda: os.path.getsize(name))

    def stamp(self, name: str) -> str:
        """It changes when the file does."""
        found = self.attempt(name, lambda: os.stat(name))
        return f"{found.st_size},{found.st_mtime_ns}"

    def exists(self, name: str) -> bool:
        return os.path.exists(name)

    def is_folder(self, name: str) -> bool:
        return os.path.isdir(name)

    def glob(self, pattern: str) -> list[str]:
        return sorted(glob.iglob(pattern, recursive=True))

    def _entries(self, folder: str) -> list[str]:
        with os.scandir(folder) as entries:
            return [entry.name + "/" * entry.is_dir() for entry in entries]

    def _read(self, name: str, start: int, size: int | None) -> bytes:
        with open(name, "rb", buffering=0) as file:
            return file.readall() if size is None else read_at(file.fileno(), start, size)


class RemoteStore(Store):
    """A file system that fsspec reaches."""

    is_remote = True

    def __init__(self, url: str, options: Mapping[str, Any], retries: int) -> None:
        super().__init__(retries)
        self._system, self.path = file_system(url, options, DataError)

    def open(self, name: str) -> IO[bytes]:
        return io.BufferedReader(_RemoteFile(self, name), MIB)

    def size(self, name: str) -> int:
        size = self.attempt(name, lambda: self._system.size(name))
        return len(self.read(name)) if size is None else int(size)

    def stamp(self, name: str) -> str:
        info = self.attempt(name, lambda: self._system.info(name))
        return str([info.get(key) for key in ("size", "ETag", "etag", "mtime", "LastModified", "Last-Modified")])

    def exists(self, name: str) -> bool:
        return self.attempt(name, lambda: self._system.exists(name))

    def is_folder(self, name: str) -> bool:
        return self.attempt(name, lambda: self._system.isdir(self._as_folder(name)))

    def glob(self, pattern: str) -> list[str]:
        return sorted(self.attempt(pattern, lambda: self._system.glob(pattern)))

    def _entries(self, folder: str) -> list[str]:
        listed = self._system.ls(self._as_folder(folder), detail=True)
        # A web server's page also links to itself, sorted in other ways. In a bucket, a "?" is part of a key.
        listed = [each for each in listed if not (is_url(each["name"]) and "?" in each["name"])]
        names = {each["name"].rstrip("/"): each["type"] == "directory" for each in listed}
        return [name.rpartition("/")[2] + "/" * is_folder for name, is_folder in names.items() if name != folder]

    def _as_folder(self, name: str) -> str:
        return name + "/" * is_url(name)  # A web page's links are relative to its last slash.

    def _read(self, name: str, start: int, size: int | None) -> bytes:
        if size is None or size == 0:
            return self._system.cat_file(name) if size is None else b""
        data = self._system.cat_file(name, start=start, end=start + size)
        return data if len(data) <= size else data[start : start + size]  # Some servers ignore a range.


class _RemoteFile(io.RawIOBase):
    """A remote file that is read by ranges."""

    def __init__(self, store: Store, name: str) -> None:
        self._store, self._name, self._size, self._position = store, name, store.size(name), 0

    def readable(self) -> bool:
        return True

    def seekable(self) -> bool:
        return True

    def seek(self, offset: int, whence: int = os.SEEK_SET) -> int:
        self._position = offset + (0, self._position, self._size)[whence]
        return self._position

    def readinto(self, buffer: Any) -> int:
        size = max(0, min(len(buffer), self._size - self._position))
        data = self._store.read(self._name, self._position, size, once=True)
        buffer[: len(data)] = data
        self._position += len(data)
        return len(data)


class StoredFile(NamedTuple):
    """One file, as a `Blob`."""

    store: Store
    name: str

    def read(self, start: int, size: int) -> bytes:
        return self.store.read(self.name, start, size)


def store_of(
    path: str | os.PathLike[str], options: Mapping[str, Any] | None = None, retries: int = 3
) -> tuple[Store, str]:
    """The store that has a path, and the path as that store spells it."""
    if not isinstance(path, str | os.PathLike):
        raise TypeError(f"The data's path is a string or a Path, not an object of type {type(path).__name__}.")
    if not (name := os.fspath(path)) or "\0" in name:
        raise DataError(f"{name!r:.80} is not a path.")
    if is_url(name):
        store = RemoteStore(name, options or {}, retries)
        return store, store.path.rstrip("/")
    return Store(retries), os.path.abspath(os.path.expanduser(name.removeprefix("file://")))
