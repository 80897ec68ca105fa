"""Running a command, and reading the summed PSS of its processes from the kernel. It does not use outsize."""

import itertools
import subprocess
import tempfile
import time
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

MIB = 2**20


class Finished(NamedTuple):
    code: int
    out: str
    err: str
    peak_bytes: int
    seconds: float


def tree(pid: int) -> list[int]:
    found = [pid]
    with suppress(OSError):
        for thread in Path(f"/proc/{pid}/task").iterdir():
            found += [each for child in (thread / "children").read_text().split() for each in tree(int(child))]
    return found


def summed_pss(pid: int) -> int:
    kib = 0
    for each in tree(pid):
        with suppress(OSError, IndexError):
            kib += int(Path(f"/proc/{each}/smaps_rollup").read_text().partition("\nPss:")[2].split()[0])
    return kib * 1024


def watched(*command, timeout: float = 300, pause: float = 0.01, **options) -> Finished:
    """A peak has to last two readings, since a child has its parent's memory between `vfork` and `exec`."""
    with tempfile.TemporaryFile("w+") as out, tempfile.TemporaryFile("w+") as err:
        started, readings = time.monotonic(), [0, 0]
        with subprocess.Popen(command, stdout=out, stderr=err, **options) as process:
            while process.returncode is None:
                readings.append(summed_pss(process.pid))
                if time.monotonic() > started + timeout:
                    process.kill()
                with suppress(subprocess.TimeoutExpired):
                    process.wait(pause)
        seconds, peak = time.monotonic() - started, max(map(min, itertools.pairwise(readings)))
        out.seek(0)
        err.seek(0)
        return Finished(process.returncode, out.read(), err.read(), peak, seconds)
