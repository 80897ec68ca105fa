"""The processes below one, and the memory that they hold together.

Their sum is that of the proportional set size (PSS), in which a page that several share counts once.
"""

import os
import time
from collections.abc import Container, Iterable
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

_LISTS_CHILDREN = Path("/proc/thread-self/children").exists()
_SHARE_OF_TIME_FOR_WALKS, _LONGEST_PAUSE_SECONDS = 0.02, 0.5

# Children whose memory is accounted for in another way, with all that they start.
counted_apart: set[int] = set()


class Usage(NamedTuple):
    """One process's memory, in bytes.

    Attributes:
        held: Its PSS.
        resident: With each shared page counted whole.
        copy_on_write: What it has in common with its forks or its parent.
        kinds: The PSS again, in words for what it consists of.
    """

    held: int
    resident: int
    copy_on_write: int = 0
    kinds: tuple[tuple[str, int], ...] = ()


class Descendants:
    """The processes below one. They are listed anew only once the system has started any process or thread."""

    def __init__(self, pid: int, but: Container[int] = ()) -> None:
        self._pid, self._but = pid, but
        self._found, self._newest, self._next_walk = list[int](), 0, 0.0

    def now(self) -> list[int]:
        started = time.monotonic()
        if started > self._next_walk and (not (newest := _newest_pid()) or newest != self._newest):
            self._found, self._newest = descendants(self._pid, self._but), newest
            pause = (time.monotonic() - started) / _SHARE_OF_TIME_FOR_WALKS
            self._next_walk = started + min(pause, _LONGEST_PAUSE_SECONDS)
        return [pid for pid in self._found if pid not in self._but]


def _newest_pid() -> int:
    """0 where the system does not tell."""
    with suppress(OSError, IndexError):
        return int(Path("/proc/loadavg").read_bytes().split()[4])
    return 0


def descendants(pid: int, but: Container[int] = ()) -> list[int]:
    children = [child for child in _children(pid) if child not in but]
    return [each for child in children for each in (child, *descendants(child, but))]


def _children(pid: int) -> list[int]:
    found: list[int] = []
    with suppress(OSError, psutil.Error):
        if not _LISTS_CHILDREN:  # psutil reads the state of every process on the machine.
            return [child.pid for child in psutil.Process(pid).children()]
        for thread in Path(f"/proc/{pid}/task").iterdir():
            with suppress(OSError):
                found += map(int, (thread / "children").read_bytes().split())
    return found


def command_of(pid: int) -> list[str]:
    with suppress(psutil.Error):
        return psutil.Process(pid).cmdline()
    return []


class Meter:
    """Follows the memory of a changing set of processes.

    The kernel walks all page tables to tell a PSS. So that is read for a share of the time and whenever the set
    changes. In between, it moves with the resident size, which takes microseconds.
    """

    def __init__(self) -> None:
        self._exact: dict[int, Usage] = {}
        self._processes: dict[int, psutil.Process] = {}
        self._last_read = self._seconds_to_read = 0.0

    def read_exactly_next(self) -> None:
        self._exact = {}

    def read(self, pids: Iterable[int], share_of_time: float, *, settled: Container[int] = ()) -> dict[int, Usage]:
        """A process counts from the second time on, unless it is `settled`. Before `exec`, it has its parent's size."""
        known, self._processes, resident = self._processes, {}, dict[int, int]()
        for pid in pids:
            with suppress(psutil.Error):
                if nbytes := (process := known.get(pid) or psutil.Process(pid)).memory_info().rss:  # Not a zombie.
                    self._processes[pid] = process
                    if pid in known or pid in settled:
                        resident[pid] = nbytes
        started, has_changed = time.monotonic(), resident.keys() != self._exact.keys()
        is_due = (started - self._last_read) * share_of_time > self._seconds_to_read
        if has_changed or (is_due and len(resident) == len(self._processes)):
            worked = time.thread_time()
            self._exact = {pid: _usage(pid, nbytes) for pid, nbytes in resident.items()}
            self._last_read, self._seconds_to_read = time.monotonic(), time.thread_time() - worked
            return dict(self._exact)
        return {
            pid: usage._replace(held=max(0, usage.held + resident[pid] - usage.resident), resident=resident[pid])
            for pid, usage in self._exact.items()
        }


def _usage(pid: int, resident: int) -> Usage:
    """Where the system tells no PSS, the resident size stands in."""
    with suppress(OSError, KeyError):
        rows = [line.split() for line in Path(f"/proc/{pid}/smaps_rollup").read_text().splitlines()[1:]]
        sizes = {name.rstrip(":"): int(kib) * 1024 for name, kib, *_ in rows}
        words = {"Pss_Anon": "its heap", "Pss_Shmem": "shared memory", "Pss_File": "code and mapped files"}
        kinds = tuple((kind, sizes[field]) for field, kind in words.items() if field in sizes)
        return Usage(sizes["Pss"], sizes["Rss"], sizes["Shared_Dirty"], kinds)
    return Usage(0, 0) if not _is_alive(pid) else Usage(resident, resident)


def _is_alive(pid: int) -> bool:
    with suppress(psutil.Error):
        return bool(psutil.Process(pid).memory_info().rss)
    return False


if hasattr(os, "register_at_fork"):
    os.register_at_fork(after_in_child=counted_apart.clear)
