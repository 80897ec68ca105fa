"""How much memory this process may still take, container limits included."""

from collections.abc import Iterator
from pathlib import Path

import psutil

# For each version of cgroups: the files with the limit and the usage, and the page cache's line in memory.stat.
_V2 = ("memory.max", "memory.current", "inactive_file")
_V1 = ("memory.limit_in_bytes", "memory.usage_in_bytes", "total_inactive_file")


def available_bytes() -> int:
    return min([psutil.virtual_memory().available, *container_headrooms()])


def container_headrooms(
    membership: Path = Path("/proc/self/cgroup"), root: Path = Path("/sys/fs/cgroup")
) -> Iterator[int]:
    """The bytes left under each cgroup that holds this process. A parent's limit binds its children."""
    lines = membership.read_text().splitlines() if membership.exists() else []
    for _, controllers, path in (line.split(":", 2) for line in lines):
        if controllers and "memory" not in controllers.split(","):
            continue
        mount, (limit, usage, cache) = (root / "memory", _V1) if controllers else (root, _V2)
        group = Path(path.lstrip("/"))
        for folder in (mount / part for part in (group, *group.parents)):
            try:
                free = int((folder / limit).read_text()) - int((folder / usage).read_text())
                statistics = dict(line.split() for line in (folder / "memory.stat").read_text().splitlines())
            except (OSError, ValueError):  # Not visible from inside the container, or "max".
                continue
            yield max(0, free + int(statistics.get(cache, 0)))
