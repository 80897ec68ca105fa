"""Showing a run's progress on stderr: a bar on a terminal, and plain lines in a log."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from datetime import timedelta

from rich.console import Console
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from outsize.memory.report import Report
from outsize.memory.sizes import format_size
from outsize.training.loop import History

_SECONDS_BETWEEN_LINES = 10.0
_NARROWEST_BAR, _WIDEST_BAR = 6, 40


class _Status:
    def __init__(self, last_step: int | None, report: Callable[[], Report]) -> None:
        self.last_step, self.step, self.loss = last_step, 0, float("nan")
        self.validation_loss: float | None = None
        self._report = report
        self._started = self._first_ended = self._ended = time.monotonic()

    def advance(self, history: History) -> None:
        self.step, self.loss, self._ended = len(history.losses), history.losses[-1], time.monotonic()
        self.validation_loss = next(reversed(history.validation_losses.values()), None)
        if self.step == 1:
            self._first_ended = self._ended

    def line(self) -> str:
        report = self._report()
        parts = [
            f"step {self.step}" + f"/{self.last_step}" * bool(self.last_step),
            f"loss {self.loss:.4g}" * bool(self.step),
        ]
        parts += [] if self.validation_loss is None else [f"validation {self.validation_loss:.4g}"]
        parts += [f"peak {format_size(report.peak_bytes)} of {format_size(report.limit_bytes)}", self._time()]
        return "  ".join(filter(None, parts))

    def _time(self) -> str:
        now = time.monotonic()
        if self.last_step is None or self.step in (0, self.last_step):
            return f"{timedelta(seconds=round(now - self._started))} elapsed"
        # The first step also builds things, so it counts only while it is the only one.
        pace = (self._ended - self._first_ended) / (self.step - 1) if self.step > 1 else self._ended - self._started
        left = pace * (self.last_step - self.step) - min(now - self._ended, pace)
        return f"{timedelta(seconds=round(left))} left"


@contextmanager
def show_progress(last_step: int | None, report: Callable[[], Report]) -> Iterator[Callable[[History], None]]:
    """Gives the function to call after each step and each validation."""
    console, status = Console(stderr=True), _Status(last_step, report)
    if console.is_interactive or console.is_jupyter:
        with Live(console=console, get_renderable=lambda: _bar(status, console.width), redirect_stdout=False):
            yield status.advance
        return
    next_line = 0.0

    def log(history: History) -> None:
        nonlocal next_line
        status.advance(history)
        if time.monotonic() >= next_line or status.step == last_step:
            next_line = time.monotonic() + _SECONDS_BETWEEN_LINES
            console.out(status.line(), highlight=False)

    yield log


def _bar(status: _Status, width: int) -> Table | Text:
    text = Text(status.line())
    bar_width = min(width - len(text) - 2, _WIDEST_BAR)
    if bar_width < _NARROWEST_BAR:
        return text
    row = Table.grid(padding=(0, 1))
    row.add_row(ProgressBar(status.last_step, status.step, width=bar_width), text)
    return row
