"""Files that appear whole or not at all, and stay through a power cut."""

import os
import shutil
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import BinaryIO


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    partial = _partial(path)
    try:
        partial.unlink(missing_ok=True)  # A kill may have left a link to a checkpoint's file there.
        with partial.open("wb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        partial.replace(path)
    finally:
        partial.unlink(missing_ok=True)


def link_or_copy(source: Path, path: Path) -> None:
    if path.exists() and path.samefile(source):
        return
    try:
        _partial(path).unlink(missing_ok=True)
        _partial(path).hardlink_to(source)
        _partial(path).replace(path)
    except OSError:
        with source.open("rb") as original, whole_file(path) as file:
            shutil.copyfileobj(original, file)


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network mounts cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def _partial(path: Path) -> Path:
    return path.with_name(f".{path.name}.partial")
