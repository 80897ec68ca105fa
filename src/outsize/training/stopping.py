"""When a run ends."""

import os
import signal
from contextlib import AbstractContextManager, suppress
from types import FrameType

from outsize.data.errors import check_count
from outsize.runtime.signals import handling_signals
from outsize.training.durations import Duration, seconds_of
from outsize.training.history import History


class Stopping:
    """The rules that end a run.

    The first rule to be met ends the run. Each counts from the run's start, over all calls.

    Attributes:
        last_step: `None` if no rule tells it beforehand.
        validate_every: In steps. `None` for each epoch.
    """

    def __init__(
        self,
        *,
        steps: int | None,
        epochs: int | None,
        max_time: Duration | None,
        patience: int | None,
        validate_every: int | None,
        steps_per_epoch: int | None,
    ) -> None:
        if (steps, epochs, max_time, patience) == (None,) * 4:
            raise ValueError(
                'Say when to stop: give `steps`, `epochs`, `max_time` (such as "2h") or `patience` (how many '
                "validations may pass with no improvement). With several, the first to be met ends the run."
            )
        counts = {"steps": steps, "epochs": epochs, "patience": patience, "validate_every": validate_every}
        for name, count in counts.items():
            if count is not None:
                check_count(name, count, least=1)
        self._steps, self._epochs, self._patience, self.validate_every = steps, epochs, patience, validate_every
        self._seconds = None if max_time is None else seconds_of("max_time", max_time)
        self._steps_per_epoch, self.is_interrupted, self._is_put_off = steps_per_epoch, False, False
        self.last_step = min(self._last_steps().values(), default=None)

    def reason(self, history: History, *, is_interrupted: bool) -> str | None:
        """Why the run ends here, if it does."""
        met = {
            "steps": self._steps and history.step >= self._steps,
            "epochs": self._epochs and history.epochs >= self._epochs,
            "patience": self._patience and history.validations_since_best >= self._patience,
            "time": self._seconds and history.seconds >= self._seconds,
            "interrupted": is_interrupted,
        }
        return next((name for name, is_met in met.items() if is_met), None)

    def is_about_to_end(self, seconds: float) -> bool:
        """By a signal or by the clock."""
        return self.is_interrupted or self._is_put_off or bool(self._seconds and seconds >= self._seconds)

    def forecast(self, history: History, seconds_per_step: float) -> tuple[str, float | None]:
        """The rule that will be met first if nothing improves, and in how many seconds, if that can be told."""
        left = {name: (last - history.step) * seconds_per_step for name, last in self._last_steps().items()}
        if self._patience and (period := self.validate_every or self._steps_per_epoch):
            last = (history.regular or [0])[-1] + (self._patience - history.validations_since_best) * period
            left["patience"] = (last - history.step) * seconds_per_step
        if self._seconds:
            left["time"] = self._seconds - history.seconds
        return min(left.items(), key=lambda rule: rule[1], default=("epochs" if self._epochs else "patience", None))

    def _last_steps(self) -> dict[str, int]:
        rules = {"steps": self._steps, "epochs": (self._epochs or 0) * (self._steps_per_epoch or 0)}
        return {name: last for name, last in rules.items() if last}

    def on_signals(self, *, saves: bool) -> AbstractContextManager[None]:
        """Let Ctrl-C end the run after its step, and SIGTERM too if there is something to save for."""
        return handling_signals(self._interrupt, with_sigterm=saves)

    def while_probing(self) -> AbstractContextManager[None]:
        """The model has made-up weights meanwhile, so Ctrl-C is put off, and counts as one in the next step."""
        return handling_signals(self._put_off, with_sigterm=False)

    def note_step(self) -> None:
        self.is_interrupted |= self._is_put_off

    def _put_off(self, number: int, frame: FrameType | None) -> None:
        if self._is_put_off:
            raise KeyboardInterrupt
        self._is_put_off = True
        with suppress(OSError):
            os.write(2, b"Stopping after the next step. Ctrl-C now stops at once.\n")

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self.is_interrupted and number == signal.SIGINT:
            raise KeyboardInterrupt
        self.is_interrupted = True
        with suppress(OSError):  # Not `print`, which may be what the signal has interrupted.
            os.write(2, b"Stopping after this step. Ctrl-C now stops at once, and saves nothing more.\n")
