"""Naming things after their process, so that others on the same machine can tell at once when it has died."""

import functools
import os
import re
import secrets
import shutil
import tempfile
import zlib
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path

import psutil

from outsize.memory.tiers.disk import choose_folder

OWNER = r"[0-9a-f]{16}-\d{1,9}"
_PREFIX = "outsize-exchange-"


def this_process() -> str:
    return f"{_machine()}-{os.getpid()}"


def has_died(owner: str) -> bool:
    """False if that cannot be told from here."""
    machine, _, pid = owner.partition("-")
    try:
        return machine == _machine() and psutil.Process(int(pid)).status() == psutil.STATUS_ZOMBIE
    except psutil.Error as error:
        return isinstance(error, psutil.NoSuchProcess)


@contextmanager
def own_folder() -> Iterator[Path]:
    """A temporary one on a real disk. Those that killed processes have left are removed."""
    parent = _temporary_root()
    for folder in parent.glob(f"{_PREFIX}*"):
        if (name := re.match(f"{_PREFIX}({OWNER})-", folder.name)) and has_died(name[1]):
            shutil.rmtree(folder, ignore_errors=True)
    with tempfile.TemporaryDirectory(dir=parent, prefix=f"{_PREFIX}{this_process()}-") as own:
        yield Path(own)


@functools.cache
def _temporary_root() -> Path:
    return choose_folder(None)


@functools.cache
def _machine() -> str:
    """The same only where process ids mean the same, which a host's name does not promise in containers."""
    try:
        boot, namespace = Path("/proc/sys/kernel/random/boot_id").read_bytes(), Path("/proc/self/ns/pid").stat().st_ino
    except OSError:
        return secrets.token_hex(8)
    return f"{zlib.crc32(boot):08x}{namespace % 2**32:08x}"
