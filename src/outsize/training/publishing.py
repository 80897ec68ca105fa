"""Publishing a run's weights to an exchange as it goes."""

import secrets
import time
from pathlib import Path

from torch import Tensor

from outsize.training import non_finite
from outsize.training.checkpointing import Checkpointer, SaveSchedule
from outsize.training.gathering import Gatherer
from outsize.training.history import History, Monitor
from outsize.training.learner import Learner
from outsize.weights.exchange.exchange import Exchange, publish_checkpoint
from outsize.weights.exchange.versions import Version, finite_score


class Publisher(Checkpointer):
    """A checkpointer around another, which also publishes to an exchange when that is due, and at the end."""

    def __init__(
        self,
        inner: Checkpointer,
        exchange: Exchange,
        learner: Learner,
        watched: Monitor,
        schedule: SaveSchedule,
        folder: Path | None,
    ) -> None:
        super().__init__(inner.say)
        if learner.strategy.is_split and folder is None:
            raise ValueError("To publish a model that is split over processes, also give a `run_dir`.")
        self._inner, self._exchange, self._learner, self._watched = inner, exchange, learner, watched
        self._schedule, self._gatherer = schedule, Gatherer(learner.strategy, folder or Path())
        self._name, self._published = folder.as_posix() if folder else f"fit-{secrets.token_hex(4)}", (0, False)

    def resume(self) -> History:
        self._learner.strategy.by_leader(self._try_the_exchange)  # Now, and not after hours of training.
        history = self._inner.resume()
        self._schedule.restart(history.step, 0.0)
        return history

    def note_step(self, history: History, parts: dict[str, Tensor]) -> None:
        self._inner.note_step(history, parts)

    def note_validation(self, history: History, *, is_best: bool) -> None:
        self._inner.note_validation(history, is_best=is_best)
        if not non_finite.spoiled_anywhere(self._learner):
            self._publish(history)

    def before_validation(self) -> None:
        self._inner.before_validation()

    def after_regular_validation(self) -> None:
        self._inner.after_regular_validation()

    def is_due(self, step: int) -> bool:
        return self._inner.is_due(step) or self._schedule.is_due(step)

    def save(self, history: History) -> None:
        control_requests = self._learner.strategy.gather(
            [self._inner.is_due(history.step), self._schedule.is_due(history.step)]
        )
        to_save, to_publish = map(any, zip(*control_requests, strict=True))
        if to_save:
            self._inner.save(history)
        if to_publish:
            self._publish(history)

    def rescue(self, history: History) -> None:
        self._inner.rescue(history)
        if self._schedule.is_due(history.step):
            self._publish(history)

    def finish(self, history: History, reason: str) -> None:
        self._publish(history)  # First, since finishing may make a split model whole.
        self._inner.finish(history, reason)
        self._take_over_results()

    def give_up(self, history: History, cause: str) -> None:
        self._inner.give_up(history, cause)
        self._take_over_results()

    def _take_over_results(self) -> None:
        self.weights_path, self.best_path = self._inner.weights_path, self._inner.best_path
        self.seconds += self._inner.seconds

    def _try_the_exchange(self) -> None:
        with self._exchange.catalog.hold("trial"):
            pass

    def _publish(self, history: History) -> None:
        """A failure is told, and the run goes on."""
        validation, started = history.validations.get(history.step), time.monotonic()
        if self._published != (moment := (history.step, validation is not None)):
            try:
                self._write(history.step, validation or {})
                self._published = moment
            except OSError as error:
                self.say(f"Step {history.step:,} could not be published. {error.strerror or error}")
        self.seconds += (seconds := time.monotonic() - started)
        self._schedule.restart(history.step, seconds)

    def _write(self, step: int, validation: dict[str, float]) -> None:
        learner, gatherer = self._learner, self._gatherer
        draft = Version(
            number=0,
            token="",
            name=self._name,
            step=step,
            score=finite_score(validation.get(self._watched.name)),
            higher_is_better=self._watched.is_maximized,
            settings={"learning_rate": learner.learning_rate},
            details={"validation": validation},
        )
        with gatherer.tidily():
            weights = gatherer.weights(gatherer.own(learner.weights(step)))
            parts = {"learner": gatherer.state("learner", learner.state_dict())}
            learner.strategy.by_leader(lambda: publish_checkpoint(self._exchange, draft, weights, parts).number)
