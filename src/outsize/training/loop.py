"""The one training loop."""

import itertools
import math
import statistics
import time
from collections.abc import Iterator
from contextlib import suppress
from dataclasses import dataclass
from typing import Any

from outsize.data.loading.loader import Loader
from outsize.training import non_finite
from outsize.training.callbacks import Callbacks
from outsize.training.checkpointing import Checkpointer
from outsize.training.history import History, Monitor
from outsize.training.learner import Learner
from outsize.training.losses import Outcome
from outsize.training.progress import Display
from outsize.training.stopping import Stopping
from outsize.training.strategy import ControlRequests
from outsize.training.validating import validate

NON_FINITE = "non-finite"


@dataclass
class Loop:
    """The training loop.

    Between any two of its turns, the learner and the history are all that it needs to go on.
    """

    learner: Learner
    history: History
    batches: Loader
    held_out: Loader | None
    stopping: Stopping
    watched: Monitor
    checkpointer: Checkpointer
    display: Display
    callbacks: Callbacks
    _started: float = 0.0
    _data_seconds: float = 0.0

    def run(self) -> str:
        """Train until a rule is met, and tell which."""
        self.callbacks.call("on_train_begin", self.history)
        reason = self._run()
        self.callbacks.call("on_train_end", self.history)
        return reason

    def _run(self) -> str:
        try:
            reason = self._train()
            self.learner.strategy.settle(self.history)
            self.learner.strategy.agree(self.history, ControlRequests(to_stop=True, to_save=True), self._data_seconds)
            if self.held_out and reason != "interrupted" and self.history.step not in self.history.validations:
                self._validate()
            self._require_finite_weights()
        except _NotFinite as failure:
            self.checkpointer.give_up(self.history, str(failure))
            return NON_FINITE
        finally:
            self.learner.strategy.has_request = lambda: False
        self.checkpointer.finish(self.history, reason)
        return reason

    def _train(self) -> str:
        history = self.history
        if history.position:
            self.batches.load_state_dict(history.position)
        self._started, batches = time.monotonic() - history.seconds, iter(self.batches)
        self.learner.strategy.has_request = self._has_request
        while True:
            if history.is_validation_due and self._validate():
                history.note_regular(self.watched)
                self.checkpointer.after_regular_validation()
                self.learner.after_validation(history.validations[history.step], self.watched)
            history.seconds = time.monotonic() - self._started
            control_requests = ControlRequests(self.stopping.is_interrupted, self.checkpointer.is_due(history.step))
            control_requests = self.learner.strategy.agree(history, control_requests, self._data_seconds)
            if history.is_validation_due:
                return "interrupted"
            if reason := self.stopping.reason(history, is_interrupted=control_requests.to_stop):
                return reason
            if control_requests.to_save:
                self.learner.strategy.settle(history)
                self._require_finite_weights()
                self.checkpointer.save(history)
            if not self._step(batches):
                self._end_epoch()
                batches = iter(self.batches)

    def _has_request(self) -> bool:
        is_ending = self.stopping.is_about_to_end(time.monotonic() - self._started)
        return is_ending or self.checkpointer.is_due(self.history.step + 1)

    def _step(self, batches: Iterator[Any]) -> bool:
        """False at the end of an epoch."""
        history, every = self.history, self.stopping.validate_every
        try:
            asked = time.monotonic()
            taken, position = list[Any](), None
            for batch in itertools.islice(batches, self.learner.job.gradient_accumulation_steps):
                taken, position = [*taken, batch], self.batches.state_dict()
            self._data_seconds += time.monotonic() - asked
        except Exception:
            self._save_what_is_whole()
            raise
        if not taken:
            return False
        stepped = self.learner.step(*taken)
        history.losses.append(stepped.loss)
        for note in self.learner.strategy.notes:
            self.display.say(note)
        if not stepped.is_finite:
            where = non_finite.origin(self.learner, taken[stepped.failed_batch], stepped.loss)
            raise _NotFinite(f"The loss of step {history.step:,} is {stepped.loss:.4g}: {where}.")
        history.position, history.seconds = position, time.monotonic() - self._started
        history.is_validation_due = bool(every and history.step % every == 0)
        self.stopping.note_step()
        self.checkpointer.note_step(history, stepped.parts)
        self.display.show()
        if self.callbacks:
            logs = {"loss": stepped.loss, **stepped.parts, "learning_rate": self.learner.learning_rate}
            self._tell("on_train_batch_end", {name: float(each) for name, each in logs.items() if each is not None})
        return True

    def _end_epoch(self) -> None:
        history = self.history
        if not (history.position and history.position["batch"]):
            advice = "A stream has to start anew each time it is called."
            raise ValueError(f"`data` gave no batch in epoch {history.epochs + 1}. {advice}")
        steps = math.ceil(history.position["batch"] / self.learner.job.gradient_accumulation_steps)
        mean_loss = statistics.fmean(history.losses[-steps:])
        history.epochs, history.position = history.epochs + 1, self.batches.state_dict()
        history.is_validation_due = bool(self.held_out) and not self.stopping.validate_every
        self.learner.after_epoch(mean_loss)
        self._tell("on_epoch_end", {"loss": mean_loss})

    def _tell(self, event: str, logs: dict[str, float]) -> None:
        """A tracker that is out of reach has not touched the model."""
        try:
            self.callbacks.call(event, self.history, logs)
        except Exception:
            self._save_what_is_whole()
            raise

    def _look_at(self, outcome: Outcome) -> None:
        self.callbacks.call("on_validation_batch_end", self.history, outcome.input, outcome.output, outcome.target)

    def _validate(self) -> bool:
        """False if it was interrupted.

        One that ended an earlier call, and is now due, runs again for what it does to the job's attributes.
        """
        assert self.held_out
        is_new = self.history.step not in self.history.validations
        self.learner.strategy.settle(self.history)
        self.checkpointer.before_validation()
        try:
            with self.learner.averaged():
                found = validate(
                    self.learner, self.held_out, lambda: self._is_alone and self.stopping.is_interrupted, self._look_at
                )
            is_best = found is not None and is_new and self.history.note_validation(found, self.watched)
        except Exception:
            self._save_what_is_whole()
            raise
        if found is not None and is_new:
            if math.isnan(found[self.watched.name]):
                self.display.say(
                    f"The validation's {self.watched.name!r} is NaN, which counts as no improvement. If the validation "
                    "data lacks what it measures, such as a class, give `minimize` or `maximize` another metric."
                )
            self.checkpointer.note_validation(self.history, is_best=is_best)
            self.display.show()
            self._tell("on_validation_end", {f"val_{name}": value for name, value in found.items()})
        return found is not None

    def _require_finite_weights(self) -> None:
        if spoiled := non_finite.spoiled_anywhere(self.learner):
            raise _NotFinite(f"After step {self.history.step:,}, {spoiled}.")

    def _save_what_is_whole(self) -> None:
        """A bad sample or a dead worker has not touched the model, so no step need be lost."""
        if self._is_alone:  # The others would not take part.
            with suppress(Exception):
                self._require_finite_weights()
                self.checkpointer.rescue(self.history)

    @property
    def _is_alone(self) -> bool:
        return self.learner.strategy.size == 1


class _NotFinite(Exception):
    """The loss or the weights are not finite."""

    pass
