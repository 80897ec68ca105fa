"""The options that commands share, and their checks."""

import importlib.util
import re
from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import Annotated

import typer

from outsize.memory.sizes import parse_limit
from outsize.training.durations import seconds_of

# Those of all commands. The app fills it in.
FLAGS: set[str] = set()


def _checked_limit(limit: str) -> str:
    try:
        parse_limit(limit)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None
    return limit


def checked_time(time: str | None) -> str | None:
    try:
        if time is not None:
            seconds_of("It", time)
    except ValueError as error:
        raise typer.BadParameter(str(error).replace("`", "")) from None
    return time


def steps_or_time(every: str) -> int | str:
    if every.isdecimal() and int(every) > 0:
        return int(every)
    checked_time(None if every == "auto" else every)
    return every


def checked_shares(weights: str | None, count: int) -> list[float]:
    from outsize.weights.averaging.files import shares_of

    try:
        numbers = None if weights is None else [float(each) for each in weights.split(",")]
    except ValueError:
        raise typer.BadParameter("Write numbers with commas between, such as 2,1,1.", param_hint="--weights") from None
    with as_wrong_call():
        return shares_of(numbers, count)


def checked_picture(path: Path | None) -> Path | None:
    if path and path.suffix.lower() not in (".png", ".svg", ".pdf"):
        raise typer.BadParameter(f"{path} has to end in .png, .svg or .pdf.")
    if path and not path.parent.is_dir():
        raise typer.BadParameter(f"The folder {path.parent} does not exist.")
    if path and not importlib.util.find_spec("matplotlib"):
        raise typer.BadParameter('It needs matplotlib: pip install "outsize[plot]"')
    return path


def _checked_network(network: str) -> str:
    from outsize.parallel.step_cost import Network

    with as_wrong_call():
        Network.parse(network)
    return network


@contextmanager
def as_wrong_call() -> Iterator[None]:
    try:
        yield
    except ValueError as error:
        raise typer.BadParameter(re.sub(r"`(\w+)`", _as_flag, str(error))) from None


def _as_flag(argument: re.Match[str]) -> str:
    """An argument of the library keeps its name where no command has a flag for it."""
    flag = "--" + argument[1].replace("_", "-")
    return flag if flag in FLAGS else argument[0]


JobFile = Annotated[Path, typer.Argument(exists=True, dir_okay=False, help="A Python file that defines `job`.")]
AsJson = Annotated[bool, typer.Option("--json", help="Print the result as JSON.")]
Memory = Annotated[str, typer.Option(callback=_checked_limit, metavar="LIMIT", help="Such as 8GiB, 80% or +256MiB.")]
SpillDir = Annotated[Path | None, typer.Option(help="Where to spill: a folder on a fast disk.")]
Device = Annotated[str | None, typer.Option(metavar="NAME", help="Whose memory the limit is for: cpu or cuda.")]
HostLimit = Annotated[
    str, typer.Option(callback=_checked_limit, metavar="LIMIT", help="On a GPU, the limit for the host's memory.")
]
Host = Annotated[str, typer.Option(metavar="ADDRESS", help="Any but loopback needs a token in OUTSIZE_TOKEN.")]
Exact = Annotated[bool, typer.Option("--exact", help="Never tile, and give plain PyTorch's every bit.")]
Processes = Annotated[
    int, typer.Option(min=1, metavar="N", help="Share each batch among this many. They share the limit.")
]
Timeout = Annotated[
    str, typer.Option(callback=checked_time, metavar="TIME", help="How long to wait for another process.")
]
NetworkRate = Annotated[
    str, typer.Option(callback=_checked_network, metavar="RATE", help="Such as 10Gbit or 100Mbit,20ms.")
]
