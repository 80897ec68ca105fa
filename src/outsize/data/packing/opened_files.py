"""The files that the user's code reads while it makes a pack's samples, so that a change in one is noticed."""

import functools
import json
import os
import sys
import threading
from collections.abc import Callable, Iterable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, NamedTuple

from outsize.data.errors import DataError
from outsize.data.formats.reader import parsing
from outsize.data.storage.store import Store
from outsize.runtime.durable import whole_file
from outsize.runtime.reachable import is_users_file

_SUFFIX = ".files.json"
_NOT_DATA = ("/proc/", "/sys/", "/dev/")
_watched = threading.local()


class Noted(NamedTuple):
    """A value, and the files that were read for it."""

    value: Any
    files: list[str]


@contextmanager
def opened_files() -> Iterator[list[str]]:
    """Those that this thread opens for reading in the block, as far as Python's audit events tell."""
    _install()
    outer, _watched.files = getattr(_watched, "files", None), []
    try:
        yield _watched.files
    finally:
        _watched.files, inner = outer, _watched.files
        if outer is not None:
            outer += inner


def read_noting(read: Callable[[int], Any], index: int) -> Noted:
    with opened_files() as files:
        return Noted(read(index), files)


def stream_noting(stream: Callable[[], Iterable[Any]]) -> Iterator[Noted]:
    end, samples = object(), None
    while True:
        with opened_files() as files:
            sample = next(samples := iter(stream()) if samples is None else samples, end)
        if sample is end:
            return
        yield Noted(sample, files)


def save_stamps(files: Iterable[str], shard: Path) -> None:
    """Beside the shard. A file that is gone already was a temporary one."""
    if stamps := {name: stamp for name in sorted(files) if (stamp := _stamp(name))}:
        with whole_file(shard.with_suffix(_SUFFIX)) as file:
            file.write(json.dumps(stamps).encode())
    else:
        shard.with_suffix(_SUFFIX).unlink(missing_ok=True)


def changed_file(shards: Iterable[Path]) -> str | None:
    for path in (shard.with_suffix(_SUFFIX) for shard in shards):
        with parsing(str(path), "a pack's list of files"):
            stamps = json.loads(path.read_bytes()) if path.exists() else {}
            if changed := next((name for name, stamp in stamps.items() if _stamp(name) != stamp), None):
                return changed
    return None


def _stamp(name: str) -> str | None:
    with suppress(DataError):
        return Store().stamp(name) if Path(name).is_file() else None
    return None


@functools.cache
def _install() -> None:
    sys.addaudithook(_note)


def _note(event: str, arguments: tuple[Any, ...]) -> None:
    if event != "open" or (files := getattr(_watched, "files", None)) is None:
        return
    path, _, flags = arguments
    if isinstance(path, str | bytes | os.PathLike) and not flags & (os.O_WRONLY | os.O_RDWR):
        name = os.path.abspath(os.fsdecode(path))  # noqa: PTH100
        if is_users_file(name) and not name.startswith(_NOT_DATA) and not name.endswith((".py", ".pyc")):
            files.append(name)
