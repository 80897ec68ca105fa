"""Starting processes on this machine as `torchrun` would, and seeing all of them end."""

import os
import signal
import tempfile
import time
from collections.abc import Iterator
from contextlib import ExitStack, contextmanager, suppress
from pathlib import Path
from types import FrameType
from typing import Any

import torch

from outsize.data.loading.autotune import usable_cores
from outsize.parallel.comm import watchdog
from outsize.parallel.comm.rank_info import HAS_LIBUV, LOOPBACK, host_store, interface_with
from outsize.parallel.comm.rank_main import main
from outsize.parallel.errors import RankError
from outsize.runtime import processes, shipping
from outsize.runtime.signals import handling_signals

_SECONDS_BETWEEN_LOOKS, _SECONDS_TO_EXIT = 0.05, 30


class Signalled(BaseException):
    """A signal has ended the processes. It is to end this one too, once the folder is gone."""


@contextmanager
def private_folder(parent: Path) -> Iterator[Path]:
    try:
        with tempfile.TemporaryDirectory(dir=parent, prefix="outsize-") as folder:
            yield Path(folder)
    except Signalled as signalled:
        signal.raise_signal(signalled.args[0])
        raise


def launch(
    folder: Path,
    count: int,
    *,
    take_turns: bool = False,
    all_hear_signals: bool = False,
    are_independent: bool = False,
    device: torch.device | None = None,
) -> Any:
    """Run the task in the folder in each of `count` processes, and give the first one's result.

    Args:
        take_turns: Only one computes at a time, so each gets all the cores.
        all_hear_signals: Otherwise Ctrl-C and SIGTERM go to the first, which tells the others.
        are_independent: Some may be killed, as long as one is not. There is then no result.
        device: Where frameworks are to put new models.
    """
    store, ranks = host_store(LOOPBACK), list[processes.Process]()
    with ExitStack() as stack:
        heard = stack.enter_context(_passing_on_signals(ranks, None if all_hear_signals else 1))
        stack.callback(lambda: processes.end(*ranks))
        for rank in range(count):
            ranks.append(_start(folder, rank, count, store.port, device, take_turns=take_turns))
        failure = _wait(ranks, folder, are_independent=are_independent)
    if failure and heard:
        raise Signalled(heard[0])
    if failure:
        raise failure
    return None if are_independent else shipping.read(folder / "result")


def _start(
    folder: Path, rank: int, count: int, port: int, device: torch.device | None, *, take_turns: bool
) -> processes.Process:
    cores = usable_cores()
    threads = cores if take_turns else max(1, cores // count)
    if (stated := os.environ.get("OMP_NUM_THREADS", "")).isdecimal():
        threads = min(threads, int(stated)) or 1
    places = {"RANK": rank, "LOCAL_RANK": rank, "WORLD_SIZE": count, "LOCAL_WORLD_SIZE": count, "MASTER_PORT": port}
    variables = {name: str(value) for name, value in places.items()}
    variables |= {"MASTER_ADDR": LOOPBACK, "TORCHELASTIC_USE_AGENT_STORE": "True"}
    if interface := os.environ.get("GLOO_SOCKET_IFNAME") or interface_with(LOOPBACK):
        variables["GLOO_SOCKET_IFNAME"] = interface
    if not HAS_LIBUV:
        variables["USE_LIBUV"] = "0"
    own_cores = None if take_turns or count > cores else (rank * cores // count, (rank + 1) * cores // count)
    return processes.start(main, str(folder), threads=threads, cores=own_cores, device=device, variables=variables)


def _wait(ranks: list[processes.Process], folder: Path, *, are_independent: bool) -> BaseException | None:
    """Until all have done their task, or one cannot. One that has may still be kept from exiting by a thread."""
    deadline = None
    while True:
        codes = [process.poll() for process in ranks]
        if are_independent and any(code is None or code >= 0 for code in codes):
            codes = [code and max(code, 0) for code in codes]
        if (arrays := folder / "task.arrays").exists() and len(list(folder.glob("loaded-*"))) == len(ranks):
            with suppress(OSError):
                arrays.unlink()  # So that a kill leaves no copy of the data behind.
        if failure := _cause(codes, folder):
            return failure
        if all(code is not None for code in codes):
            return RankError("The processes have lost touch with this one.") if any(codes) else None
        if deadline is None and len(list(folder.glob("done-*"))) == len(ranks):
            deadline = time.monotonic() + _SECONDS_TO_EXIT
        if deadline and time.monotonic() > deadline:
            return None
        time.sleep(_SECONDS_BETWEEN_LOOKS)


def _cause(codes: list[int | None], folder: Path) -> BaseException | None:
    """One process's own error or death, before what the others say of it."""
    errors = {
        rank: shipping.read(folder / f"error-{rank}")
        for rank in range(len(codes))
        if (folder / f"failed-{rank}").exists()
    }
    if own := [error for error in errors.values() if not isinstance(error, RankError)]:
        return own[0]
    for rank, code in enumerate(codes):
        if code and code != watchdog.EXIT_CODE and rank not in errors and not (folder / f"done-{rank}").exists():
            stack = crash.read_text(errors="replace") if (crash := folder / f"crash-{rank}").exists() else ""
            return RankError(f"{processes.how_it_ended(code)}.\n{stack}".strip(), rank)
    return next((RankError(str(error)) for error in errors.values()), None)


@contextmanager
def _passing_on_signals(ranks: list[processes.Process], hearers: int | None) -> Iterator[list[int]]:
    heard: list[int] = []

    def pass_on(number: int, frame: FrameType | None) -> None:
        if heard and number == signal.SIGINT:
            raise KeyboardInterrupt
        heard.append(number)
        for process in ranks[:hearers]:
            processes.pass_signal(process, number)

    with handling_signals(pass_on):
        yield heard
