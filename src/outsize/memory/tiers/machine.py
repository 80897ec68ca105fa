"""How much memory this machine has and can still give, container limits included."""

import functools
from collections.abc import Iterator
from contextlib import suppress
from pathlib import Path
from typing import NamedTuple

import psutil

from outsize.memory.sizes import GIB, Limit, format_size

_LARGEST_RESERVE, _SHARE_IN_RESERVE = GIB // 2, 20


class _Files(NamedTuple):
    """What one version of cgroups calls things. `cache` are the lines of memory.stat for reclaimable pages."""

    limits: tuple[str, ...]
    usage: str
    cache: tuple[str, ...]


# Above `memory.high`, the kernel throttles a group, which looks like a freeze.
_V2 = _Files(("memory.max", "memory.high"), "memory.current", ("inactive_file", "active_file"))
_V1 = _Files(("memory.limit_in_bytes",), "memory.usage_in_bytes", ("total_inactive_file", "total_active_file"))


class Capacity(NamedTuple):
    """The size of a machine or a container, and what is free or can be reclaimed there."""

    total_bytes: int
    available_bytes: int


def capacity() -> Capacity:
    memory = psutil.virtual_memory()
    return Capacity(*map(min, zip((memory.total, memory.available), *containers(), strict=True)))


def available_bytes() -> int:
    return capacity().available_bytes


def spare_bytes() -> int:
    """What can be taken before the system is close to swapping or killing. Negative once it is."""
    total, available = capacity()
    return available - min(_LARGEST_RESERVE, total // _SHARE_IN_RESERVE)


def check_has(limit: Limit) -> None:
    if limit.kind == "total" and (limit_bytes := int(limit.amount)) > (total := capacity().total_bytes):
        place = "container" if total < psutil.virtual_memory().total else "machine"
        raise ValueError(
            f"A limit of {format_size(limit_bytes)} is more than the {format_size(total)} that this {place} has, so "
            'it would not keep the system from swapping or killing. State less, or "auto".'
        )


def containers(membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")) -> Iterator[Capacity]:
    """Each cgroup that holds this process and has a limit. A parent's limit binds its children."""
    for folder, files in _groups(membership, root):
        limits = []
        for name in files.limits:
            with suppress(OSError, ValueError):  # Not visible from inside the container, or "max".
                limits.append(int((folder / name).read_text()))
        with suppress(OSError, ValueError):
            limit, usage = min(limits), int((folder / files.usage).read_text())
            statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            cache = sum(int(statistics.get(line, 0)) for line in files.cache)
            # Pages that are mapped count as held already.
            mapped = int(statistics.get("file_mapped", statistics.get("total_mapped_file", "0")))
            yield Capacity(limit, max(0, limit - usage + max(0, cache - mapped)))


@functools.cache
def _groups(membership: Path, root: Path) -> list[tuple[Path, _Files]]:
    found = []
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if not controllers or "memory" in controllers.split(","):
            mount, files = (root / "memory", _V1) if controllers else (root, _V2)
            group = Path(path.lstrip("/"))
            found += [(mount / part, files) for part in (group, *group.parents)]
    return found
