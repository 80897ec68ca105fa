"""Showing a run's progress on stderr: a bar on a terminal, and plain lines in a log or a notebook."""

import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager

from rich.console import Console, Group
from rich.live import Live
from rich.progress_bar import ProgressBar
from rich.table import Table
from rich.text import Text

from outsize.memory.report import Report
from outsize.memory.sizes import format_size
from outsize.runtime.log import logger
from outsize.training.durations import format_duration
from outsize.training.history import History
from outsize.training.stopping import Stopping
from outsize.training.strategy import Rank, Strategy

_SECONDS_BETWEEN_LINES = 10.0
_NARROWEST_BAR, _WIDEST_BAR = 6, 40
_MOST_RANKS = 16


def rank_lines(ranks: list[Rank]) -> list[str]:
    """Of very many, those that compute the longest, since the others wait for them."""
    shown = sorted(sorted(ranks, key=lambda each: -each.computing_seconds)[:_MOST_RANKS], key=lambda each: each.rank)
    has_hosts = len({each.host for each in ranks}) > 1
    rows = [["rank", "device", "samples", "computing", "communicating", "waiting", "peak"]] * bool(ranks)
    for each in shown:
        times = [each.computing_seconds, each.communicating_seconds, each.waiting_seconds]
        device, peak = f"{each.host} " * has_hosts + each.device, format_size(each.peak_bytes)
        figures = [f"{each.samples:,}", *(f"{seconds:,.1f} s" for seconds in times)]
        rows.append([str(each.rank), device, *figures, f"{peak} of {format_size(each.limit_bytes)}"])
    widths = [max(map(len, column)) for column in zip(*rows, strict=True)]
    return ["  ".join(map(str.rjust, row, widths)) for row in rows]


class Display:
    """A run's progress and notes, as they are shown.

    Attributes:
        notes: All that it has said, each thing once.
    """

    def __init__(
        self,
        stopping: Stopping,
        watched: str,
        report: Callable[[], Report],
        strategy: Strategy,
        *,
        is_quiet: bool = False,
    ) -> None:
        is_quiet = is_quiet or strategy.rank > 0
        self.notes: list[str] = []
        self._stopping, self._watched, self._report, self._strategy = stopping, watched, report, strategy
        self._console = Console(stderr=True, quiet=is_quiet, force_jupyter=False)
        self._history, self._is_over = History(), False
        # A notebook asks for colours, and so passes for a terminal, but cannot move its cursor.
        self._is_live = not is_quiet and self._console.is_interactive and self._console.file.isatty()
        self._first_step, self._next_line, self._validation = 1, 0.0, ""
        self._started = self._first_ended = self._ended = time.monotonic()

    def say(self, note: str) -> None:
        if note not in self.notes:
            self.notes.append(note)
            if not self._console.quiet:
                logger.warning(note)

    @contextmanager
    def following(self, history: History) -> Iterator[None]:
        self._history, self._first_step, self._started = history, history.step + 1, time.monotonic()
        self._read_validation()
        if self._is_live:
            with Live(
                console=self._console,
                get_renderable=lambda: Group(self._bar(), self._ranks()),
                redirect_stdout=False,
            ):
                yield
                self._is_over = True
        else:
            yield
            self._is_over = True
            self._print()

    def show(self) -> None:
        """After each step and each validation."""
        self._ended = time.monotonic()
        if self._history.step <= self._first_step:
            self._first_ended = self._ended
        self._read_validation()
        if not self._is_live and self._ended >= self._next_line:
            self._next_line = self._ended + _SECONDS_BETWEEN_LINES
            self._print()

    def _print(self) -> None:
        ranks = self._strategy.ranks if any(rank.samples for rank in self._strategy.ranks) else []
        if not self._console.quiet:
            logger.info("\n".join([self._line(), *rank_lines(ranks)]))

    def _read_validation(self) -> None:
        latest = next(reversed(self._history.validations.values()), {})
        names = {self._watched: self._watched, "loss": "validation"}
        self._validation = "  ".join(f"{shown} {latest[name]:.4g}" for name, shown in names.items() if name in latest)

    def _line(self) -> str:
        history, last_step, report = self._history, self._stopping.last_step, self._report()
        parts = [
            f"step {history.step}" + f"/{last_step}" * bool(last_step),
            f"loss {history.losses[-1]:.4g}" if history.step else "",
            self._validation,
            f"peak {format_size(report.peak_bytes)} of {format_size(report.limit_bytes)}",
            self._time(),
        ]
        return "  ".join(filter(None, parts))

    def _time(self) -> str:
        now, later_steps = time.monotonic(), self._history.step - self._first_step
        if self._is_over or later_steps < 0:
            return f"{format_duration(now - self._started)} elapsed"
        # The first step also builds things, so it counts only while it is the only one.
        pace = (self._ended - self._first_ended) / later_steps if later_steps else self._ended - self._started
        rule, seconds = self._stopping.forecast(self._history, pace)
        when = "" if seconds is None else f" in {format_duration(seconds - min(now - self._ended, pace))}"
        return f"ends by {rule}{when}" + " unless it improves" * (rule == "patience")

    def _ranks(self) -> Group:
        """A narrow terminal cuts the rows short, since wrapped ones could not be read."""
        return Group(*(Text(row, no_wrap=True, overflow="ellipsis") for row in rank_lines(self._strategy.ranks)))

    def _bar(self) -> Table | Text:
        text = Text(self._line())
        bar_width = min(self._console.width - len(text) - 2, _WIDEST_BAR)
        if bar_width < _NARROWEST_BAR:
            return text
        row = Table.grid(padding=(0, 1))
        row.add_row(ProgressBar(self._stopping.last_step, self._history.step, width=bar_width), text)
        return row
