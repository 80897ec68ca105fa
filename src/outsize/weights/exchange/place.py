"""Where an exchange lies. It has to write, list, read and delete files, with no rename, lock or conditional write."""

import os
import shutil
from collections.abc import Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any

from outsize.runtime.durable import sync_folder, whole_file
from outsize.runtime.urls import file_system, is_url, shown
from outsize.weights.errors import ExchangeError
from outsize.weights.exchange import owners

_BLOCK_BYTES, _MOST_BLOCKS = 8 * 2**20, 9000  # S3 takes a file in 10,000 parts at most.


class Folder:
    """An exchange's place on a disk.

    On a local or a network disk. Names are relative, and one that is not there raises `FileNotFoundError`.
    """

    def __init__(self, root: Path) -> None:
        self._root = root

    def __str__(self) -> str:
        return str(self._root)

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._explained("read"):
            return [each.name for each in (self._root / folder).iterdir()]
        return []

    def read(self, name: str, most_bytes: int) -> bytes:
        with self._explained("read"), (self._root / name).open("rb") as file:
            return file.read(min(most_bytes, os.fstat(file.fileno()).st_size))

    def write(self, name: str, data: bytes) -> None:
        with self._explained("write"):
            (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
            with whole_file(path) as file:
                file.write(data)
            sync_folder(path.parent)

    def touch(self, name: str) -> None:
        with self._explained("write"):
            (path := self._root / name).parent.mkdir(parents=True, exist_ok=True)
            path.touch()

    def modified(self, name: str) -> float:
        """By the store's clock, which may differ from this machine's."""
        with self._explained("read"):
            return (self._root / name).stat().st_mtime

    def delete(self, name: str) -> None:
        with self._explained("write"):
            (self._root / name).unlink(missing_ok=True)

    def delete_folder(self, folder: str) -> None:
        shutil.rmtree(self._root / folder, ignore_errors=True)

    @contextmanager
    def storing(self, folder: str) -> Iterator[Path]:
        """A local folder. What the block writes there is stored when it ends."""
        with self._explained("write"):
            (path := self._root / folder).mkdir(parents=True)
            yield path
            sync_folder(path.parent)

    @contextmanager
    def fetched(self, folder: str, names: Sequence[str]) -> Iterator[Path]:
        """A local folder with those files."""
        yield self._root / folder

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except OSError as error:
            if verb == "read" and isinstance(error, FileNotFoundError):
                raise
            raise _cannot(verb, self, error) from None


class ObjectStore:
    """An exchange's place on any store of fsspec. Files pass through the local disk, a block at a time."""

    def __init__(self, url: str, options: Mapping[str, Any]) -> None:
        self._shown = shown(url)
        self._system, root = file_system(url, options)
        self._root = root.rstrip("/")
        self._has_folders = not hasattr(self._system, "split_path")  # On an object store, that would make a bucket.

    def __str__(self) -> str:
        return self._shown

    def names(self, folder: str) -> list[str]:
        with suppress(FileNotFoundError), self._explained("read"):
            self._system.invalidate_cache()
            return [each.rstrip("/").rpartition("/")[2] for each in self._system.ls(self._path(folder), detail=False)]
        return []

    def read(self, name: str, most_bytes: int) -> bytes:
        with self._explained("read"):
            return self._system.cat_file(self._path(name), start=0, end=most_bytes)

    def write(self, name: str, data: bytes) -> None:
        with self._explained("write"):
            self._system.pipe_file(self._new_path(name), data)

    def touch(self, name: str) -> None:
        self.write(name, b"")

    def modified(self, name: str) -> float:
        with self._explained("read"):
            try:
                return self._system.modified(self._path(name)).timestamp()
            except NotImplementedError:
                self._system.info(self._path(name))
                return 0.0  # Where time stands still, nothing is taken for abandoned.

    def delete(self, name: str) -> None:
        with suppress(FileNotFoundError), self._explained("prune"):
            self._system.rm_file(self._path(name))

    def delete_folder(self, folder: str) -> None:
        for name in self.names(folder):
            self.delete(f"{folder}/{name}")
        if self._has_folders:
            with suppress(Exception):
                self._system.rmdir(self._path(folder))

    @contextmanager
    def storing(self, folder: str) -> Iterator[Path]:
        with owners.own_folder() as staging:
            yield staging
            for path in staging.iterdir():
                self._upload(path, f"{folder}/{path.name}")

    @contextmanager
    def fetched(self, folder: str, names: Sequence[str]) -> Iterator[Path]:
        with owners.own_folder() as staging:
            for name in names:
                with suppress(FileNotFoundError):  # It is then missing there, as it would be in a folder.
                    self._download(self._path(f"{folder}/{name}"), staging / name)
            yield staging

    def _upload(self, path: Path, name: str) -> None:
        if (size := path.stat().st_size) <= _BLOCK_BYTES:
            return self.write(name, path.read_bytes())
        block = max(_BLOCK_BYTES, size // _MOST_BLOCKS)
        with (
            self._explained("write"),
            path.open("rb") as source,
            self._system.open(self._new_path(name), "wb", block_size=block) as target,
        ):
            shutil.copyfileobj(source, target, block)

    def _download(self, source: str, path: Path) -> None:
        with self._explained("read"):
            size = self._system.size(source)
            with path.open("wb") as target:
                for start in range(0, size, _BLOCK_BYTES):
                    target.write(self._system.cat_file(source, start=start, end=min(size, start + _BLOCK_BYTES)))

    def _path(self, name: str) -> str:
        return f"{self._root}/{name}"

    def _new_path(self, name: str) -> str:
        if self._has_folders:
            self._system.makedirs(self._path(name).rpartition("/")[0], exist_ok=True)
        return self._path(name)

    @contextmanager
    def _explained(self, verb: str) -> Iterator[None]:
        try:
            yield
        except Exception as error:  # Each store has errors of its own.
            if isinstance(error, MemoryError) or (verb != "write" and isinstance(error, FileNotFoundError)):
                raise
            raise _cannot(verb, self, error) from None


Place = Folder | ObjectStore


def place_at(url: str | os.PathLike[str], options: Mapping[str, Any]) -> Place:
    if not isinstance(url, str | os.PathLike):
        raise TypeError(f"An exchange is at a path or a URL, not an object of type {type(url).__name__}.")
    if not (name := os.fspath(url)) or not name.isprintable():
        raise ValueError(f"{name!r:.80} is not a path or a URL.")
    if is_url(name):
        return ObjectStore(name, options)
    return Folder(Path(name.removeprefix("file://")).expanduser().absolute())


def _cannot(verb: str, place: Place, error: Exception) -> ExchangeError:
    cause = getattr(error, "strerror", None) or str(error) or type(error).__name__
    advice = "the path and its permissions" if isinstance(place, Folder) else "the URL and the `storage_options`"
    return ExchangeError(f"Cannot {verb} the exchange {place}: {cause:.200}. Check {advice}.")
