"""When a run ends."""

import signal
import sys
import threading
from collections.abc import Iterator
from contextlib import contextmanager
from types import FrameType

from outsize.data.errors import check_count


class Stopping:
    """The first rule to be met ends the run.

    Attributes:
        last_step: `None` if that depends on how long a stream is.
    """

    def __init__(self, steps: int | None, epochs: int | None, steps_per_epoch: int | None) -> None:
        rules = {name: count for name, count in (("steps", steps), ("epochs", epochs)) if count is not None}
        if not rules:
            raise ValueError("Say when to stop: give `steps`, `epochs` or both.")
        for name, count in rules.items():
            check_count(name, count, least=1)
        last_of_epochs = epochs * steps_per_epoch if epochs and steps_per_epoch else None
        self.last_step = min(filter(None, [steps, last_of_epochs]), default=None)
        self._steps, self._epochs, self._interrupted = steps, epochs, False

    def reason(self, step: int, epochs_done: int) -> str | None:
        """Why the run ends after this step, if it does."""
        if step == self._steps:
            return "steps"
        if step == self.last_step or epochs_done == self._epochs:
            return "epochs"
        return "interrupted" if self._interrupted else None

    @contextmanager
    def on_interrupt(self) -> Iterator[None]:
        """Let the first Ctrl-C end the run after its step, so that the weights are those of a whole step."""
        is_main = threading.current_thread() is threading.main_thread()
        if not is_main or signal.getsignal(signal.SIGINT) is not signal.default_int_handler:
            yield
            return
        signal.signal(signal.SIGINT, self._interrupt)
        try:
            yield
        finally:
            signal.signal(signal.SIGINT, signal.default_int_handler)

    def _interrupt(self, number: int, frame: FrameType | None) -> None:
        if self._interrupted:
            raise KeyboardInterrupt
        self._interrupted = True
        print("Stopping after this step. Press Ctrl-C again to stop at once and save nothing.", file=sys.stderr)
