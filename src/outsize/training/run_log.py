"""A run's log, as lines of JSON and for TensorBoard."""

import json
import math
import time
from collections.abc import Callable, Iterator
from pathlib import Path
from typing import Any

from torch import Tensor

from outsize.memory.budget import Budget
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.weights.run_folder import LOG

FORMAT_VERSION = 1
_SECONDS_BETWEEN_LINES = 1.0
_LONGEST_LINE = 2**24


def tensorboard_writer() -> Any:
    try:
        from torch.utils.tensorboard import SummaryWriter
    except ImportError as error:
        raise ImportError('The log for TensorBoard needs: pip install "outsize[tensorboard]"') from error
    return SummaryWriter


class RunLog:
    """A run's log.

    Steps that take less than a second share a line. Of several processes, the first one writes.
    """

    def __init__(
        self, run_dir: Path, learner: Learner, scope: Budget, say: Callable[[str], None], *, tensorboard: bool
    ) -> None:
        self._run_dir, self._learner, self._scope, self._say = run_dir, learner, scope, say
        self._wants_board, self._board = tensorboard, None
        self._logged_step, self._next_line, self._size = 0, 0.0, 0
        self._parts: dict[str, Tensor] = {}

    @property
    def limit_bytes(self) -> int:
        return self._scope.limit_bytes

    def open(self, history: History, size: int) -> None:
        """What came after the checkpoint is cut off, since those steps are taken again."""
        self._logged_step = history.step
        if self._learner.strategy.rank:
            return
        with (self._run_dir / LOG).open("ab") as file:
            self._size = file.truncate(min(size, file.tell()))
        if self._size < size:
            self._append("\n")  # It was cut short, perhaps in a line.
        self._write({"event": "start", "step": history.step, "outsize.log": FORMAT_VERSION})
        if self._wants_board:
            self._board = tensorboard_writer()(str(self._run_dir / "tensorboard"), purge_step=history.step + 1)

    def close(self) -> None:
        if self._board:
            self._board.close()

    def note_step(self, history: History, parts: dict[str, Tensor]) -> None:
        self._parts = parts
        if time.monotonic() >= self._next_line:
            self.flush(history)

    def flush(self, history: History) -> int:
        """Log the steps that have no line yet. Gives the size of the file."""
        if losses := history.losses[self._logged_step :]:
            held_bytes, peak_bytes = self._scope.held_bytes(), self._scope.report().peak_bytes
            history.note_memory(held_bytes, peak_bytes)
            figures = {
                "loss": sum(losses) / len(losses),
                "learning_rate": self._learner.learning_rate,
                "memory_bytes": held_bytes,
                "peak_bytes": peak_bytes,
            }
            parts = {name: float(part) for name, part in self._parts.items()}
            when = {"step": history.step, "steps": len(losses), "epoch": history.epochs, "seconds": history.seconds}
            self._write({"event": "steps", **when, **figures} | ({"parts": parts} if parts else {}))
            self._show("training", figures | parts, history.step)
            self._logged_step, self._next_line = history.step, time.monotonic() + _SECONDS_BETWEEN_LINES
        return self._size

    def note_validation(self, history: History) -> None:
        self.flush(history)
        self._write({"event": "validation", "step": history.step, "metrics": history.validations[history.step]})
        self._show("validation", history.validations[history.step], history.step)

    def note_end(self, history: History, reason: str, cause: str | None = None) -> None:
        self.flush(history)
        self._write({"event": "stop", "step": history.step, "reason": reason} | ({"cause": cause} if cause else {}))

    def _write(self, line: dict[str, Any]) -> None:
        self._append(json.dumps(without_nan(line)) + "\n")

    def _append(self, text: str) -> None:
        if self._learner.strategy.rank:
            return
        try:
            with (self._run_dir / LOG).open("r+b") as file:
                file.seek(self._size)  # Over what a failed write has left.
                file.write(data := text.encode())
            self._size += len(data)
        except OSError as error:
            self._say(f"The log in {self._run_dir} cannot be written: {error.strerror}.")

    def _show(self, group: str, figures: dict[str, Any], step: int) -> None:
        for name, value in figures.items():
            if self._board and value is not None:
                self._board.add_scalar(f"{group}/{name}", value, step)


def without_nan(value: Any) -> Any:
    """JSON has none."""
    if isinstance(value, dict):
        return {key: without_nan(each) for key, each in value.items()}
    if isinstance(value, list):
        return list(map(without_nan, value))
    return None if isinstance(value, float) and not math.isfinite(value) else value


def read_log(run_dir: Path) -> Iterator[dict[str, Any]]:
    """A line that a kill or a full disk has cut short is passed over."""
    with (run_dir / LOG).open("rb") as file:
        for text in iter(lambda: file.readline(_LONGEST_LINE), b""):
            try:
                line = json.loads(text)
            except (ValueError, RecursionError):
                continue
            if isinstance(line, dict) and "event" in line:
                yield line
