"""Files that appear whole or not at all, stay through a power cut, and show damage."""

import json
import os
import secrets
import shutil
import socket
import sys
import time
import zlib
from collections.abc import Iterator
from contextlib import contextmanager, suppress
from pathlib import Path
from typing import Any, BinaryIO

import psutil

_TRIES_ON_WINDOWS = 50


@contextmanager
def whole_file(path: Path) -> Iterator[BinaryIO]:
    partial = _partial(path)
    try:
        with partial.open("xb") as file:
            yield file
            file.flush()
            os.fsync(file.fileno())
        _replace(partial, path)
    finally:
        partial.unlink(missing_ok=True)


def _replace(partial: Path, path: Path) -> None:
    """Windows refuses while either is open, as it is for a moment in a reader or a virus scanner."""
    for _ in range(_TRIES_ON_WINDOWS * (sys.platform == "win32")):
        with suppress(PermissionError):
            partial.replace(path)
            return
        time.sleep(0.1)
    partial.replace(path)


def link_or_copy(source: Path, path: Path) -> None:
    if path.exists() and path.samefile(source):
        return
    try:
        (partial := _partial(path)).hardlink_to(source)
        partial.replace(path)
    except OSError:
        with source.open("rb") as original, whole_file(path) as file:
            shutil.copyfileobj(original, file)


def remove_abandoned(folder: Path, *, of_any_writer: bool = False) -> None:
    """The partial files that killed processes of this machine have left. All, for one who has the folder alone."""
    for path in folder.glob(".*.partial"):
        host, _, process = path.suffixes[-2][1:].partition("-") if path.suffixes[1:] else ("", "", "")
        if of_any_writer or (host == _host() and process.isdecimal() and not psutil.pid_exists(int(process))):
            with suppress(OSError):
                path.unlink()


def sync_folder(folder: Path) -> None:
    with suppress(OSError):  # Windows and some network mounts cannot.
        descriptor = os.open(folder, os.O_RDONLY)
        try:
            os.fsync(descriptor)
        finally:
            os.close(descriptor)


def json_with_checksum(content: dict[str, Any]) -> bytes:
    return json.dumps(content | {"crc32": _checksum(content)}).encode()


def checked_json(data: bytes) -> dict[str, Any] | None:
    """What `json_with_checksum` was given, or `None` if it is damaged."""
    try:
        content = json.loads(data)
        return content if content.pop("crc32") == _checksum(content) else None
    except (ValueError, KeyError, AttributeError, TypeError, RecursionError):
        return None


def _checksum(content: Any) -> str:
    return f"{zlib.crc32(json.dumps(content).encode()):08x}"


def _partial(path: Path) -> Path:
    """Each writer has its own, and its name tells the process."""
    return path.with_name(f".{path.name:.50}.{secrets.token_hex(4)}.{_host()}-{os.getpid()}.partial")


def _host() -> str:
    return f"{zlib.crc32(socket.gethostname().encode()):08x}"
