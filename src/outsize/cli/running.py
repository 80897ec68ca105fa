"""What the commands run inside: a budget, and failures that need no traceback."""

from collections.abc import Iterator
from contextlib import contextmanager
from pathlib import Path
from typing import TYPE_CHECKING

import typer

from outsize.data.errors import DataError, WorkerError
from outsize.memory.errors import BudgetError, SpillError
from outsize.parallel.errors import RankError
from outsize.runtime.log import logger
from outsize.runtime.startup import import_torch_for_good
from outsize.serving.errors import ExportError
from outsize.weights.errors import ExchangeError, RunFolderError, WeightsError

if TYPE_CHECKING:
    from outsize.memory.budget import Budget

_PLAIN = (
    BudgetError,
    SpillError,
    RunFolderError,
    ExchangeError,
    WeightsError,
    DataError,
    WorkerError,
    RankError,
    ExportError,
)


def budget_for(
    memory: str,
    device: str | None = None,
    host_limit: str = "auto",
    spill_dir: Path | None = None,
    exact: bool = False,
    *,
    for_any_machine: bool = False,
) -> "Budget":
    import_torch_for_good()
    from outsize.memory.budget import BudgetOptions

    try:
        return BudgetOptions(memory, exact, device, host_limit, spill_dir).budget(for_any_machine=for_any_machine)
    except ValueError as error:
        raise typer.BadParameter(str(error)) from None


@contextmanager
def plain_failures() -> Iterator[None]:
    """These errors say all in their message. Any other keeps its traceback, which points into the user's code."""
    try:
        yield
    except (*_PLAIN, ImportError) as error:
        if isinstance(error, ImportError) and 'pip install "outsize[' not in str(error):
            raise
        notes = [note for note in getattr(error, "__notes__", ()) if not note.startswith("In rank ")]
        logger.error("\n".join([f"Error: {error}", *notes]))
        raise typer.Exit(1) from None
