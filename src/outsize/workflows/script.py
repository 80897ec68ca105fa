"""Running an unedited script or module inside this process, alone or as one of several copies."""

import functools
import os
import runpy
import secrets
import sys
from collections.abc import Callable
from pathlib import Path
from types import TracebackType

import torch

from outsize.memory.report import Report
from outsize.parallel.comm import rendezvous
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.rank_context import Resources, launched
from outsize.runtime import frameworks
from outsize.runtime.log import logger
from outsize.training.seeding import seeded


def usual_device() -> str:
    """A script has to find its own GPU chosen before it starts."""
    return "cuda" if torch.cuda.is_available() else "cpu"


def run_in_processes(
    target: str, arguments: list[str], machine: Resources, count: int, *, is_module: bool
) -> tuple[int, Report | None]:
    """The exit code, and the first process's report. Under `torchrun`, this process is one of them."""
    script = functools.partial(run_as_main, target, arguments, is_module=is_module)
    try:
        if rank_info := RankInfo.from_environment():
            return 0, _run_as_one(script, 0, machine, rank_info, Path())
        with launched(
            functools.partial(_run_as_one, script, secrets.randbits(31)), machine, count, all_hear_signals=True
        ) as (report, _):
            return 0, report
    except SystemExit as stop:
        return int(stop.code or 0), None


def _run_as_one(
    script: Callable[[], int], seed: int, machine: Resources, rank_info: RankInfo, folder: Path
) -> Report | None:
    """All start from one seed, so that a script which splits its data at random does so alike in each."""
    if rank_info.rank:
        os.dup2(os.open(os.devnull, os.O_WRONLY), sys.stdout.fileno())
    with machine.share_for(rank_info) as (scope, _), scope, seeded(seed):
        for framework in frameworks.installed():
            framework.share_own_fits(rank_info, scope, machine.timeout)
        if exit_code := script():
            raise SystemExit(exit_code)
    if not rendezvous.meetings and not rank_info.rank:
        logger.warning(
            "The script called none of Keras's `fit`, outsize.fit and outsize.replicas. Unless it uses "
            "torch.distributed itself, each process did all of the work alone."
        )
    return None if rank_info.rank else scope.report()


def run_script(target: str, arguments: list[str], *, is_module: bool) -> None:
    sys.argv = [target, *arguments]
    folder = str(Path.cwd() if is_module else Path(target).resolve().parent)
    if not sys.flags.safe_path:
        sys.path[0] = folder
    elif RankInfo.from_environment():  # The flag is the launcher's, and not the user's.
        sys.path.insert(0, folder)
    if is_module:
        runpy.run_module(target, run_name="__main__", alter_sys=True)
    else:
        runpy.run_path(target, run_name="__main__")


def run_as_main(target: str, arguments: list[str], *, is_module: bool) -> int:
    """Returns the exit code, having printed what the interpreter would have."""
    try:
        run_script(target, arguments, is_module=is_module)
    except SystemExit as stop:
        if stop.code is None or isinstance(stop.code, int):
            return stop.code or 0
        print(stop.code, file=sys.stderr)
        return 1
    except BaseException as error:
        own = _from_the_script_on(error.__traceback__)
        sys.excepthook(type(error), error.with_traceback(own), own)
        return 130 if isinstance(error, KeyboardInterrupt) else 1
    return 0


def _from_the_script_on(entry: TracebackType | None) -> TracebackType | None:
    while entry and entry.tb_frame.f_globals.get("__name__") in (__name__, runpy.__name__):
        entry = entry.tb_next
    return entry
