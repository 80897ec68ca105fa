"""`%budget`: a limit on all later cells of a notebook."""

import shlex
from contextlib import ExitStack
from typing import Any

from outsize.memory.budget import Budget, budget
from outsize.memory.report import Report

_OPTIONS = ("device", "host_limit", "spill_dir")


class CellBudget:
    """Enters one budget around each cell of an IPython shell."""

    def __init__(self, shell: Any) -> None:
        self._budget: Budget | None = None
        self._entered = ExitStack()
        shell.events.register("pre_run_cell", self._enter)
        shell.events.register("post_run_cell", self._leave)
        shell.register_magic_function(self.magic, magic_name="budget")

    def magic(self, line: str) -> Report | None:
        """Keep this and all later cells inside a memory limit.

        %budget 8GiB [exact] [device=cuda] [host_limit=16GiB] [spill_dir=/scratch]
        %budget        shows the report
        %budget off    lifts the limit
        """
        words = shlex.split(line)
        if not words:
            if not self._budget:
                raise ValueError("No limit is set. Set one first: %budget 8GiB")
            return self._budget.report()
        options: dict[str, Any] = dict(word.split("=", 1) for word in words if "=" in word)
        if unknown := options.keys() - set(_OPTIONS):
            raise ValueError(f"%budget has no option {min(unknown)!r}. It has exact, {', '.join(_OPTIONS)}.")
        limit = " ".join(word for word in words if "=" not in word and word != "exact")
        chosen = None if limit == "off" else budget(limit or "auto", exact="exact" in words, **options)
        self._leave()
        if chosen:
            self._entered.enter_context(chosen)
        self._budget = chosen
        return None

    def _enter(self, *_: object) -> None:
        self._leave()
        if self._budget:
            self._entered.enter_context(self._budget)

    def _leave(self, *_: object) -> None:
        self._entered.close()
