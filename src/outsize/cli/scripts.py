"""The command `run`."""

from pathlib import Path
from typing import Annotated

import typer

from outsize.cli.options import Device, Exact, HostLimit, Memory, Processes, SpillDir, Timeout, as_wrong_call
from outsize.cli.running import plain_failures
from outsize.memory.errors import SpillError
from outsize.runtime.log import logger
from outsize.supervisor.messages import Settings


def run(
    script: Annotated[str, typer.Argument(help="A Python file, any command, or with -m a module.")],
    arguments: Annotated[list[str] | None, typer.Argument(help="Its own arguments.")] = None,
    is_module: Annotated[bool, typer.Option("-m", help="Run a module, as `python -m` does.")] = False,
    memory: Memory = "auto",
    device: Device = None,
    host_limit: HostLimit = "auto",
    spill_dir: SpillDir = None,
    exact: Exact = False,
    processes: Processes = 1,
    timeout: Timeout = "10min",
) -> None:
    """Run a script or command, unedited, in a limit. All its processes share it. The report goes to stderr."""
    from outsize.supervisor import command, relay
    from outsize.supervisor.supervising import supervise

    arguments = arguments or []
    if memory == "auto" and any(each.partition("=")[0] == "--memory" for each in arguments):
        logger.warning(
            f'Warning: --memory comes after {script}, so it goes to that, and the limit is "auto". '
            f"To set the limit, write: outsize run --memory LIMIT {'-m ' * is_module}{script} ..."
        )
    try:
        words = command.resolve(script, arguments, is_module=is_module)
    except OSError as error:
        raise typer.BadParameter(str(error), param_hint="SCRIPT") from None
    settings = Settings(memory, device, host_limit, str(spill_dir) if spill_dir else None, exact)
    if processes > 1:
        raise typer.Exit(_run_copies(script, arguments, settings, processes, timeout, is_module=is_module))
    with plain_failures(), as_wrong_call():
        try:
            exit_code = supervise(words, settings)
        except SpillError:
            raise
        except OSError as error:
            raise typer.BadParameter(f"Cannot start {script}: {error.strerror}.", param_hint="SCRIPT") from None
    raise typer.Exit(relay.end_like(exit_code))


def _run_copies(
    script: str, arguments: list[str], settings: Settings, processes: int, timeout: str, *, is_module: bool
) -> int:
    from outsize.memory.budget import BudgetOptions
    from outsize.parallel.options import ParallelOptions
    from outsize.parallel.rank_context import Resources
    from outsize.workflows.script import run_in_processes, usual_device

    if not is_module and not Path(script).exists():
        raise typer.BadParameter("It is for a Python file or a module.", param_hint="--processes")
    with as_wrong_call():
        (spread := ParallelOptions(processes, timeout=timeout)).rank_info()
        options = BudgetOptions(
            settings.memory, settings.exact, settings.device, settings.host_limit, settings.spill_dir
        )
        device = settings.device or usual_device()
        machine = Resources.of(options, device, None, take_turns=False, timeout=spread.seconds)
    with plain_failures():
        exit_code, report = run_in_processes(script, arguments, machine, processes, is_module=is_module)
    if report:
        logger.info(report)
    return exit_code
