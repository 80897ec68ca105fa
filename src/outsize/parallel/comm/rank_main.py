"""A process that `launch` has started. It is never forked, and runs no script again."""

import faulthandler
import os
import sys
from pathlib import Path

from outsize.runtime import processes
from outsize.runtime.startup import import_torch_for_good


def main(folder_name: str, parent: int, cores: tuple[int, int] | None) -> None:
    folder, rank = Path(folder_name), int(os.environ["RANK"])
    if cores and hasattr(os, "sched_setaffinity"):  # Before any thread starts.
        os.sched_setaffinity(0, sorted(os.sched_getaffinity(0))[slice(*cores)])
    processes.die_with(parent)
    faulthandler.enable(os.open(folder / f"crash-{rank}", os.O_WRONLY | os.O_CREAT), all_threads=False)
    import_torch_for_good()
    from outsize.parallel.comm import parcels

    try:
        task = parcels.read_task(folder)
        (folder / f"loaded-{rank}").touch()
        result = task()
        if rank == 0:
            parcels.write(result, folder / "result")
    except BaseException as error:
        parcels.write(processes.sendable(error, f"rank {rank}"), folder / f"error-{rank}")
        sys.stdout.flush()
        (folder / f"failed-{rank}").touch()
        os._exit(1)
    (folder / f"done-{rank}").touch()
