"""Samples a second from `Loader` as it comes, and from each peer in its best setting, on the same cores."""

import argparse
import functools
import itertools
import json
import os
import signal
import statistics
import subprocess
import sys
import tempfile
import threading
import time
from collections.abc import Iterator
from concurrent.futures import ThreadPoolExecutor
from pathlib import Path
from typing import Any

import made_up_data
import numpy as np
import peer_loaders
from peer_loaders import CORES, Indexed

WORKLOADS = ("arrays", "photos", "large_photos", "rows", "gil")
PHOTO_SIZES = {"photos": (500, 375), "large_photos": (1600, 1200)}
WARMING_SECONDS = 4.0


def from_file(read: Any, paths: list[Path], index: int) -> Any:
    return read(paths[index])


@functools.cache
def table() -> tuple[np.ndarray, np.ndarray]:
    return np.random.default_rng(0).random((10**6, 32), np.float32), np.arange(10**6)


def row(index: Any) -> tuple[Any, Any]:
    index = np.array(index) if isinstance(index, list) else index
    return table()[0].take(index, 0), table()[1].take(index)


def in_pure_python(index: int) -> np.ndarray:
    return np.full(64, sum(n * n % 7 for n in range(40_000)) + index, np.float32)


def for_peers(workload: str, folder: Path, reduced: bool = False) -> Indexed:
    if workload in ("rows", "gil"):
        return Indexed(row, 10**6, 256, takes_lists=True) if workload == "rows" else Indexed(in_pure_python, 10**5, 32)
    paths = sorted(folder.iterdir())
    read = np.load if workload == "arrays" else functools.partial(made_up_data.random_resized_crop, reduced=reduced)
    return Indexed(functools.partial(from_file, read, paths), len(paths), 4 if workload == "arrays" else 32)


def ours(workload: str, folder: Path, batch_size: int) -> Iterator[Any]:
    import outsize

    options = {"size": made_up_data.CROP, "random_crop": True, "raw": True, "channels_last": True}
    if workload in ("rows", "gil"):
        source, transform = (table(), None) if workload == "rows" else (range(10**5), in_pure_python)
    else:
        source, transform = outsize.data.open(folder, **({} if workload == "arrays" else options)), None
    loader = outsize.Loader(source, batch_size, shuffle=True, transform=transform, keep=False)
    return itertools.chain.from_iterable(itertools.repeat(loader))


def bare_reads(folder: Path, batch_size: int) -> Iterator[Any]:
    """Each core reads file after file into one buffer of its own."""
    paths, own = sorted(folder.iterdir()), threading.local()

    def read(path: Path) -> None:
        own.buffer = getattr(own, "buffer", None) or bytearray(path.stat().st_size)
        with path.open("rb", buffering=0) as file:
            file.readinto(own.buffer)

    with ThreadPoolExecutor(CORES) as pool:
        while True:
            yield from itertools.islice(pool.map(read, paths), batch_size - 1, None, batch_size)


def rate(workload: str, folder: str, name: str, options: dict[str, Any], seconds: float) -> float:
    data = for_peers(workload, Path(folder), options.pop("reduced", False))
    if name in ("outsize", "bare reads"):
        size = data.batch_size
        batches = ours(workload, Path(folder), size) if name == "outsize" else bare_reads(Path(folder), size)
    else:
        batches = getattr(peer_loaders, name)(data, **options)
    next(batches)
    for duration in (WARMING_SECONDS, seconds):
        started, count = time.perf_counter(), 0
        while time.perf_counter() - started < duration:
            next(batches)
            count += data.batch_size
    return count / (time.perf_counter() - started)


def in_a_fresh_process(*arguments: Any) -> float:
    """With all its workers ended afterwards, so that none runs beside the next one."""
    command = [sys.executable, __file__, "--one", json.dumps(arguments)]
    with subprocess.Popen(command, stdout=subprocess.PIPE, text=True, start_new_session=True) as child:
        answer = child.stdout.readline()
        os.killpg(child.pid, signal.SIGKILL)
    return float(answer or 0)


def compare(workload: str, folder: Path, seconds: float, rounds: int) -> None:
    if workload == "arrays":
        made_up_data.write_arrays(folder, 96)
    elif workload in PHOTO_SIZES:
        made_up_data.write_photos(folder, 4096, PHOTO_SIZES[workload])
    os.sync()
    tried = [
        (in_a_fresh_process(workload, str(folder), *each, seconds / 2), each)
        for each in peer_loaders.settings(for_peers(workload, folder))
    ]
    best = {each[0]: each for _, each in sorted(tried, key=lambda pair: pair[0])}
    contenders = [("outsize", {}), *best.values()]
    if workload == "arrays":
        contenders.append(("bare reads", {}))
    elif workload in PHOTO_SIZES:
        name, options = max(tried, key=lambda pair: pair[0])[1]
        contenders.append((name, options | {"reduced": True}))
    taken = [[in_a_fresh_process(workload, str(folder), *each, seconds) for each in contenders] for _ in range(rounds)]
    rates = list(map(statistics.median, zip(*taken, strict=True)))
    for (name, options), found in zip(contenders, rates, strict=True):
        setting = ", ".join(f"{key}={value}" for key, value in options.items())
        print(f"| {workload} | {name} | {setting} | {found:,.0f} | {rates[0] / found:.2f} |", flush=True)


def main() -> None:
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--workloads", nargs="+", choices=WORKLOADS, default=WORKLOADS)
    parser.add_argument("--seconds", type=float, default=4.0)
    parser.add_argument("--rounds", type=int, default=3)
    parser.add_argument("--one", type=json.loads, help=argparse.SUPPRESS)
    arguments = parser.parse_args()
    if arguments.one:
        print(rate(*arguments.one), flush=True)
        return
    print("| Workload | Loader | Best setting | Samples a second | outsize over it |\n|---|---|---|---|---|")
    for workload in arguments.workloads:
        with tempfile.TemporaryDirectory() as folder:
            compare(workload, Path(folder), arguments.seconds, arguments.rounds)


if __name__ == "__main__":
    main()
