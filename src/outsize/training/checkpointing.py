"""What a run leaves behind: checkpoints when they are due, the best weights, the log and the chart."""

import functools
import time
from collections.abc import Callable, Iterator
from contextlib import contextmanager, suppress
from pathlib import Path

from torch import Tensor

from outsize.data.errors import check_count
from outsize.data.loading.loader import Loader
from outsize.runtime.durable import link_or_copy
from outsize.training import chart, whole_model
from outsize.training.attributes import saving
from outsize.training.attributes.tracking import Attributes, Change
from outsize.training.card import Card
from outsize.training.durations import Duration, seconds_of
from outsize.training.gathering import NOT_SHARED, Gatherer
from outsize.training.history import History, Monitor
from outsize.training.learner import Learner
from outsize.training.resuming import Resumption
from outsize.training.run_log import RunLog
from outsize.weights import run_folder
from outsize.weights.checkpoints import WEIGHTS, Checkpoints, open_checkpoint
from outsize.weights.errors import RunFolderError, WeightsError
from outsize.weights.model_state import Weights

# By default, saves are this far apart, or further if that keeps them under a hundredth of the time.
_LEAST_SECONDS, _SECONDS_PER_SECOND_SAVED = 30.0, 100


class SaveSchedule:
    """Tells when a checkpoint is due."""

    def __init__(self, every: int | Duration, option: str = "save_every") -> None:
        self._steps, self._is_auto, self._seconds = 0, every == "auto", _LEAST_SECONDS
        if isinstance(every, int | float):
            check_count(option, every, least=1)
            self._steps = int(every)
        elif not self._is_auto:
            self._seconds = seconds_of(option, every)
        self.restart(0, 0.0)

    def is_due(self, step: int) -> bool:
        if self._steps:
            return step // self._steps > self._last_step // self._steps
        return step > self._last_step and time.monotonic() >= self._next_time

    def restart(self, step: int, cost_seconds: float) -> None:
        pause = max(self._seconds, self._is_auto * _SECONDS_PER_SECOND_SAVED * cost_seconds)
        self._last_step, self._next_time = step, time.monotonic() + pause


class Checkpointer:
    """The base of the checkpointers, and the one for a run with no folder. It saves nothing.

    Attributes:
        seconds: Spent on saving.
        weights_path: The weights of the step that the run ended at, or of the last good one.
    """

    def __init__(self, say: Callable[[str], None]) -> None:
        self.say, self.seconds = say, 0.0
        self.weights_path: Path | None = None
        self.best_path: Path | None = None

    def resume(self) -> History:
        return History()

    def note_step(self, history: History, parts: dict[str, Tensor]) -> None:
        pass

    def note_validation(self, history: History, *, is_best: bool) -> None:
        pass

    def before_validation(self) -> None:
        """What it does to the job's attributes is not saved if it is cut short, or only made because the run ends."""

    def after_regular_validation(self) -> None:
        pass

    def is_due(self, step: int) -> bool:
        return False

    def save(self, history: History) -> None:
        pass

    def rescue(self, history: History) -> None:
        """An error is about to end the run, so save whether or not that is due."""
        self.save(history)

    def finish(self, history: History, reason: str) -> None:
        pass

    def give_up(self, history: History, cause: str) -> None:
        self.say(f"{cause} outsize.doctor can tell more.")


class FolderCheckpointer(Checkpointer):
    """Saves into a run's folder. Of several ranks, all read and the first one writes."""

    def __init__(
        self,
        run_dir: Path,
        learner: Learner,
        attributes: Attributes,
        schedule: SaveSchedule,
        run_log: RunLog,
        say: Callable[[str], None],
    ) -> None:
        super().__init__(say)
        self._run_dir, self._learner, self._attributes = run_dir, learner, attributes
        self._schedule, self._run_log, self._checkpoints = schedule, run_log, Checkpoints(run_dir)
        self._strategy, self._gatherer = learner.strategy, Gatherer(learner.strategy, run_dir)
        # It waits for the next checkpoint, since short epochs may each bring a better one.
        self._unsaved_best: Weights | None = None
        self._best_attributes: Weights | None = None
        self._newest: Path | None = None
        self._saved_at = _moment(History())
        self._whole_model = run_dir / name if (name := whole_model.name_of(learner)) else None
        self._is_first_step = self._may_validation_change_attributes = True
        self._as_before_the_validation: Callable[[list[Change]], list[Change]] = list

    def admit(self, batches: Loader, watched: Monitor, *, allow_changes: bool) -> None:
        """Refuse a job that is not the folder's. This comes before the strategy partitions the model."""
        checkpoint, whole = None, self._whole_model
        if whole and self._strategy.by_leader(lambda: whole.exists() and not self._checkpoints.folders()):
            raise RunFolderError(
                f"{whole} would be overwritten, and the folder has no checkpoint to go on from. "
                "Give another `run_dir` (`--run-dir`), or move it away."
            )
        if path := self._strategy.by_leader(self._newest_sound):
            if not (folder := self._run_dir / path).exists():
                raise RunFolderError(f"Rank {self._strategy.rank} does not see {folder}. {NOT_SHARED}")
            checkpoint = open_checkpoint(folder, is_verified=True)
        changes = saving.changes_in(checkpoint, self._strategy) if checkpoint else []
        self._resumption = found = Resumption(self._learner, batches, watched, checkpoint, changes)
        if found.differences and (found.has_other_parameters or not allow_changes):
            advice = "Give another `run_dir` (`--run-dir`). " + (
                "`load_weights` starts a new run from these weights."
                if found.has_other_parameters
                else "To go on from its checkpoint with this job, say `allow_changes=True` (`--allow-changes`)."
            )
            lines = [f"{self._run_dir} holds another job's run:", *found.differences]
            raise RunFolderError("\n  ".join(lines) + f"\n{advice}")

    def resume(self) -> History:
        history, log_bytes, differences = History(), 0, self._resumption.differences
        self._gatherer.check_folder()
        if checkpoint := self._resumption.checkpoint:
            history, log_bytes = self._resumption.resume(self._attributes, self.say), checkpoint.read("log_bytes")
            self._newest, self._saved_at = checkpoint.folder, () if differences else _moment(history)
            changed = f" The job has changed: {'; '.join(differences)}." * bool(differences)
            self.say(f"Going on after step {history.step:,}, from {checkpoint.folder}.{changed}")
        self._schedule.restart(history.step, 0.0)
        self._run_log.open(history, log_bytes)
        with suppress(OSError):  # A full disk is told at the first checkpoint.
            self._strategy.by_leader(lambda: Card.of(self._learner.job).write(self._run_dir))
        if self._resumption.has_other_scores:
            self._strategy.by_leader(lambda: self._set_best_aside(history.step))
        if differences:  # From now on, the folder is this job's.
            self.save(history)
        return history

    def note_step(self, history: History, parts: dict[str, Tensor]) -> None:
        self._run_log.note_step(history, parts)
        if self._is_first_step:
            self._is_first_step = False
            self._strategy.make_attributes_plain()
            self._name_what_is_unsaved()

    def before_validation(self) -> None:
        if self._may_validation_change_attributes:
            self._as_before_the_validation = self._attributes.as_they_are()

    def after_regular_validation(self) -> None:
        if self._may_validation_change_attributes:  # If not, the copies would be wasted from now on.
            now = self._attributes.changes()
            are_same = saving.digests_of(now) == saving.digests_of(self._as_before_the_validation(now))
            self._may_validation_change_attributes = not all(self._strategy.gather(are_same))
        self._as_before_the_validation = list

    def note_validation(self, history: History, *, is_best: bool) -> None:
        self._run_log.note_validation(history)
        if is_best:
            with self._timed():
                self._unsaved_best = None
                self._unsaved_best = self._own_weights(history).copy()
                own = [each for each in self._attributes.changes() if each.address.is_in_the_model]
                self._best_attributes = (
                    saving.beside(Weights({}, self._unsaved_best.metadata), own).copy() if own else None
                )

    def is_due(self, step: int) -> bool:
        return self._schedule.is_due(step)

    def save(self, history: History) -> None:
        """A failure is told, and the run goes on."""
        if _moment(history) == self._saved_at:
            return
        before = self.seconds
        with self._timed():
            try:
                self._write(history)
            except OSError as error:
                kept = f"{self._newest} is whole" if self._newest else "There is none yet"
                self.say(f"The checkpoint of step {history.step:,} could not be saved: {error.strerror}. {kept}.")
        self._schedule.restart(history.step, self.seconds - before)

    def finish(self, history: History, reason: str) -> None:
        is_new = _moment(history) != self._saved_at
        self.save(history)
        self._run_log.note_end(history, reason)
        with self._timed():
            if _moment(history) == self._saved_at:
                self._link_results()
            path = self._whole_model
            if path and self._strategy.by_leader(
                lambda: bool(self.weights_path) and (is_new or self._is_outdated(path))
            ):
                self._strategy.make_whole()
                self._strategy.by_leader(lambda: whole_model.save(self._learner, path, self.say))

    def _is_outdated(self, path: Path) -> bool:
        """An error or a kill may have ended a run between its last checkpoint and the whole model."""
        assert self.weights_path
        written = [each.stat().st_mtime_ns for each in [path, *path.glob("*config.json")] if each.is_file()]
        return max(written, default=0) < self.weights_path.stat().st_mtime_ns

    def give_up(self, history: History, cause: str) -> None:
        self._run_log.note_end(history, "non-finite", cause)
        self._draw(history)
        with suppress(OSError):
            self._write_best()
        self._link_results()
        super().give_up(history, cause + f" The last good checkpoint is {self._newest}." * bool(self._newest))

    def _newest_sound(self) -> str | None:
        for folder in self._checkpoints.folders():
            try:
                return str(open_checkpoint(folder).folder.relative_to(self._run_dir))
            except WeightsError as error:
                self._set_aside(folder, error)
        return None

    def _own_weights(self, history: History) -> Weights:
        return self._gatherer.own(self._learner.weights(history.step))

    def _write(self, history: History) -> None:
        def write() -> str:
            return str(self._checkpoints.save(history.step, weights, parts).relative_to(self._run_dir))

        self._write_best()
        with self._gatherer.tidily():
            weights = self._gatherer.weights(self._own_weights(history))
            changes = self._as_before_the_validation(self._attributes.changes())
            parts = {
                "job": self._resumption.identity,
                saving.PART: self._gatherer.of_each(saving.PART, saving.as_state(changes, self._strategy)),
                "learner": self._gatherer.state("learner", self._learner.state_dict()),
                "log_bytes": self._run_log.flush(history),
                "history": history.state_dict(),
            }
            path = self._strategy.by_leader(write)
        self._newest = self._run_dir / path
        self._saved_at = _moment(history)
        self._name_what_is_unsaved()
        self._draw(history)

    def _name_what_is_unsaved(self) -> None:
        if note := self._attributes.unsaved():
            self.say(note)

    def _set_best_aside(self, step: int) -> None:
        """Or it would pass for the changed job's."""
        with suppress(FileNotFoundError):
            (self._run_dir / run_folder.BEST).rename(self._run_dir / f"until-step-{step}-{run_folder.BEST}")

    def _write_best(self) -> None:
        if self._unsaved_best:
            with self._gatherer.tidily():
                best = self._gatherer.weights(self._unsaved_best)
                self._strategy.by_leader(functools.partial(self._save_best, best))
            self._unsaved_best = self._best_attributes = None

    def _save_best(self, weights: Weights) -> None:
        if self._best_attributes:
            self._best_attributes.save(self._run_dir / run_folder.BEST_ATTRIBUTES)
        else:
            (self._run_dir / run_folder.BEST_ATTRIBUTES).unlink(missing_ok=True)
        weights.save(self._run_dir / run_folder.BEST)

    def _draw(self, history: History) -> None:
        with suppress(OSError):
            self._strategy.by_leader(
                lambda: chart.draw(history, self._run_log.limit_bytes, self._run_dir / run_folder.CHART)
            )

    def _link_results(self) -> None:
        if (best := self._run_dir / run_folder.BEST).exists():
            self.best_path = best
        if self._newest:
            self.weights_path = self._newest / WEIGHTS
            with suppress(OSError):
                self._strategy.by_leader(functools.partial(link_or_copy, self.weights_path, self._run_dir / WEIGHTS))
                self.weights_path = self._run_dir / WEIGHTS

    def _set_aside(self, folder: Path, error: WeightsError) -> None:
        aside = self._checkpoints.set_aside(folder)
        with suppress(FileNotFoundError):  # It may be the same file.
            (self._run_dir / WEIGHTS).rename(aside / f"published-{WEIGHTS}")
        instead = "The one before it is tried" if self._checkpoints.folders() else "The run starts anew"
        self.say(f"{error.cause} That checkpoint is now {aside}. {instead}.")

    @contextmanager
    def _timed(self) -> Iterator[None]:
        started = time.monotonic()
        yield
        self.seconds += time.monotonic() - started


def _moment(history: History) -> tuple[int, ...]:
    return history.step, history.epochs, len(history.validations), len(history.regular)
