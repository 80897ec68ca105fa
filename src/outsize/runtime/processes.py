"""Starting and ending child processes: a loader's workers, ranks, the miner and the exporter.

Each is started afresh and never forked, so it inherits no lock and runs no script again. It ends with its parent.
"""

import json
import os
import signal
import subprocess
import sys
from collections.abc import Callable, Iterator, Mapping, Sequence
from contextlib import contextmanager, suppress
from typing import Any

import psutil
import torch

from outsize.runtime import frameworks, process_tree

_THREAD_COUNTS = ("OMP_NUM_THREADS", "MKL_NUM_THREADS", "OPENBLAS_NUM_THREADS")

Process = subprocess.Popen[bytes]


def start(
    main: Callable[..., None],
    *arguments: Any,
    threads: int,
    cores: tuple[int, int] | None = None,
    device: torch.device | None = None,
    variables: Mapping[str, str] | None = None,
    has_pipes: bool = False,
    files: Sequence[int] = (),
) -> Process:
    """Call `main(*arguments)` in a new process. Linux ends it with the calling thread, so that has to stay.

    Args:
        arguments: Plain values, since they travel as JSON.
        cores: The span of this process's cores that it is to keep to.
        device: Where frameworks are to put new models.
        variables: More for its environment.
        has_pipes: Its standard input and output are pipes to this process.
        files: Descriptors that it inherits.
    """
    environment = os.environ | dict.fromkeys(_THREAD_COUNTS, str(threads)) | frameworks.environment(device)
    environment["PYTHONPATH"] = os.pathsep.join(str(folder) or "." for folder in sys.path)
    order = json.dumps([os.getpid(), cores, main.__module__, main.__name__, arguments])
    process = subprocess.Popen(
        [sys.executable, "-P", "-c", "from outsize.runtime.child import main; main()", order],
        stdin=subprocess.PIPE if has_pipes else subprocess.DEVNULL,
        stdout=subprocess.PIPE if has_pipes else None,
        env=environment | dict(variables or {}),
        pass_fds=files,
        start_new_session=True,  # Ctrl-C is for the parent to handle.
        creationflags=getattr(subprocess, "CREATE_NEW_PROCESS_GROUP", 0),
    )
    process_tree.counted_apart.add(process.pid)  # Whoever starts one has set its memory aside.
    return process


def end(*processes: Process) -> None:
    """With whatever they have started."""
    for process in processes:
        if process.poll() is not None:
            continue
        if sys.platform == "win32":
            for pid in [process.pid, *process_tree.descendants(process.pid)]:
                with suppress(psutil.Error):
                    psutil.Process(pid).kill()
        else:
            with suppress(ProcessLookupError, PermissionError):
                os.killpg(process.pid, signal.SIGKILL)
    for process in processes:
        process.wait()
        process_tree.counted_apart.discard(process.pid)


def pass_signal(process: Process, number: int) -> None:
    """Windows can send only Ctrl-Break, which `child` turns into Ctrl-C."""
    if sys.platform == "win32":
        number = signal.CTRL_BREAK_EVENT
    process.send_signal(number)


def how_it_ended(exit_code: int, doing: str = "") -> str:
    how = f"was ended by {signal.Signals(-exit_code).name}" if exit_code < 0 else f"exited with {exit_code}"
    return f"{how} {doing}".strip() + ". The system does that when it is out of memory" * (how.endswith("SIGKILL"))


@contextmanager
def default_variables(defaults: Mapping[str, str]) -> Iterator[None]:
    """In the block, the environment has those of them that it lacked."""
    added = {name: value for name, value in defaults.items() if name not in os.environ}
    os.environ.update(added)
    try:
        yield
    finally:
        for name in added:
            os.environ.pop(name, None)
