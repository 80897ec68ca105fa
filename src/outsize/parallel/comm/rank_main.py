"""The inside of a process that `launch` has started."""

import faulthandler
import os
import sys
from pathlib import Path

from outsize.runtime import child
from outsize.runtime.startup import import_torch_for_good


def main(folder_name: str) -> None:
    folder, rank = Path(folder_name), int(os.environ["RANK"])
    faulthandler.enable(os.open(folder / f"crash-{rank}", os.O_WRONLY | os.O_CREAT), all_threads=False)
    import_torch_for_good()
    from outsize.runtime import shipping

    try:
        task = shipping.read_task(folder)
        (folder / f"loaded-{rank}").touch()
        result = task()
        if rank == 0:
            shipping.write(result, folder / "result")
    except BaseException as error:
        shipping.write(child.sendable(error, f"rank {rank}"), folder / f"error-{rank}")
        sys.stdout.flush()
        (folder / f"failed-{rank}").touch()
        os._exit(1)
    (folder / f"done-{rank}").touch()
