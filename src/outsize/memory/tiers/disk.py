"""The disk that is spilled to: which folder, nameless files in it, and what to say when it fails."""

import errno
import os
import shutil
import tempfile
from pathlib import Path
from typing import IO

import psutil

from outsize.memory.errors import SpillError
from outsize.memory.sizes import format_size

_IN_MEMORY = {"tmpfs", "ramfs", "devtmpfs"}
_REMOTE = {"nfs", "nfs4", "cifs", "smb3", "smbfs", "lustre", "gpfs", "beegfs", "ceph", "fuse.sshfs"}
_ELSEWHERE = "Give `spill_dir` (`--spill-dir` on the command line) a writable folder on a disk with room."


def choose_folder(asked: str | os.PathLike[str] | None) -> Path:
    """The folder that was asked for, made if need be, or else the first usual one on a disk, local if any."""
    if asked is None:
        usual = [Path(folder) for folder in (tempfile.gettempdir(), "/var/tmp", os.environ.get("HOME", "."), ".")]
        for unfit in (_IN_MEMORY | _REMOTE, _IN_MEMORY):
            for folder in usual:
                if os.access(folder, os.W_OK | os.X_OK) and _file_system(folder) not in unfit:
                    return folder.resolve()
        raise SpillError(f"None of {', '.join(map(str, usual))} is a writable folder on a real disk. {_ELSEWHERE}")
    folder = Path(asked).expanduser().resolve()
    if (kind := _file_system(folder)) in _IN_MEMORY:
        raise SpillError(f"{folder} is kept in RAM ({kind}), so spilling there would free nothing. {_ELSEWHERE}")
    try:
        folder.mkdir(parents=True, exist_ok=True)
    except OSError as error:
        reason = "it is a file" if isinstance(error, FileExistsError) else error.strerror
        raise SpillError(f"Cannot use {folder} as the spill folder: {reason}. {_ELSEWHERE}") from None
    nameless_file(folder).close()
    return folder


def nameless_file(folder: Path) -> IO[bytes]:
    """The system removes it however the process ends."""
    try:
        return tempfile.TemporaryFile(buffering=0, dir=folder, prefix="outsize-")
    except OSError as error:
        raise SpillError(f"Cannot write a spill file in {folder}: {error.strerror}. {_ELSEWHERE}") from None


def cannot_write(folder: Path, error: OSError, wanted_bytes: int) -> SpillError:
    full = error.errno in (errno.ENOSPC, errno.EDQUOT, errno.EFBIG)
    return SpillError(
        f"{'The disk is full' if full else 'The disk failed'} ({error.strerror}): spilling to {folder} needs "
        f"{format_size(wanted_bytes)} more, with {format_size(shutil.disk_usage(folder).free)} free. "
        f"No tensor was damaged. {_ELSEWHERE} Or free some space, or raise the limit."
    )


def cut_short(folder: Path) -> SpillError:
    return SpillError(f"The spill file in {folder} was cut short by something else.")


def _file_system(folder: Path) -> str:
    kinds = {Path(disk.mountpoint): disk.fstype for disk in psutil.disk_partitions(all=True)}
    folder = folder.resolve()
    return next((kinds[mount] for mount in (folder, *folder.parents) if mount in kinds), "")
