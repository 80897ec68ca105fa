"""Training in one process, be it alone or one of several ranks."""

import math
from collections.abc import Callable
from contextlib import ExitStack, closing
from dataclasses import dataclass
from pathlib import Path

import numpy as np
import torch

from outsize.data.loading.loader import Loader, loader_with
from outsize.memory.budget import Budget
from outsize.training.attributes.tracking import Attributes
from outsize.training.callbacks import Callback, Callbacks
from outsize.training.checkpointing import Checkpointer, FolderCheckpointer, SaveSchedule
from outsize.training.durations import Duration
from outsize.training.evaluation_data import for_validation
from outsize.training.history import Monitor
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.loop import Loop
from outsize.training.model_setup import prepared_model
from outsize.training.progress import Display
from outsize.training.publishing import Publisher
from outsize.training.run import Run
from outsize.training.run_log import RunLog, tensorboard_writer
from outsize.training.seeding import seeded
from outsize.training.stopping import Stopping
from outsize.training.strategy import Strategy
from outsize.weights import run_folder, safetensors_file
from outsize.weights.exchange.exchange import Exchange


@dataclass(frozen=True, kw_only=True)
class FitOptions:
    """The arguments of `fit` that say how long to train and what to keep.

    Attributes:
        seconds_for_the_folder: How long to wait if it is in use, as it may be by a run that is just being restarted.
        checkpointer: For a caller that keeps the run in a way of its own, and tells of its progress itself.
        returns_model: The model is to go to another process, with its attributes.
    """

    steps: int | None = None
    epochs: int | None = None
    max_time: Duration | None = None
    patience: int | None = None
    folder: Path | None = None
    allow_changes: bool = False
    validate_every: int | None = None
    minimize: str | None = None
    maximize: str | None = None
    save_every: int | Duration = "auto"
    tensorboard: bool = False
    publish_to: Exchange | None = None
    publish_every: int | Duration = "auto"
    seconds_for_the_folder: float = 0
    checkpointer: Callable[[Learner, Loader], Checkpointer] | None = None
    returns_model: bool = False
    callbacks: tuple[Callback, ...] = ()

    def check(self, validation: object) -> None:
        """Raise now what `train` would raise later, perhaps in another process."""
        _check_needs(validation, "`validation` in the job", patience=self.patience, validate_every=self.validate_every)
        _check_needs(validation, "`validation` in the job", minimize=self.minimize, maximize=self.maximize)
        _check_needs(self.folder, "a `run_dir`", save_every=self.save_every != "auto", tensorboard=self.tensorboard)
        _check_needs(self.folder, "a `run_dir`", allow_changes=self.allow_changes)
        _check_needs(self.publish_to, "`publish_to`", publish_every=self.publish_every != "auto")
        Monitor.of(self.minimize, self.maximize)
        if self.tensorboard:
            tensorboard_writer()
        self.stopping(None)
        SaveSchedule(self.save_every)
        SaveSchedule(self.publish_every, "publish_every")

    def stopping(self, steps_per_epoch: int | None) -> Stopping:
        return Stopping(
            steps=self.steps,
            epochs=self.epochs,
            max_time=self.max_time,
            patience=self.patience,
            validate_every=self.validate_every,
            steps_per_epoch=steps_per_epoch,
        )


def train(job: Job, fit_options: FitOptions, scope: Budget, device: torch.device | None, strategy: Strategy) -> Run:
    count = None if job.loading[0].samples.stream else len(loader_with(job.loading[0]))
    stopping = fit_options.stopping(count and math.ceil(count / job.gradient_accumulation_steps))
    watched, folder = Monitor.of(fit_options.minimize, fit_options.maximize), fit_options.folder

    with ExitStack() as stack:
        if folder and strategy.rank == 0:
            stack.enter_context(run_folder.claimed(folder, fit_options.seconds_for_the_folder))
        stack.enter_context(scope)
        stack.enter_context(seeded(job.seed))
        model, gpu = prepared_model(job, scope, device)
        learner = Learner(job, model.train(), gpu, strategy=strategy)
        display = Display(stopping, watched.name, scope.report, strategy, is_quiet=bool(fit_options.checkpointer))
        validation, notes = for_validation(job, gpu)
        own = [strategy.loading(settings, learner) for settings in (job.loading[0], validation) if settings]
        batches, *held_out = [stack.enter_context(loader_with(each, device=gpu or each.device)) for each in own]
        checkpointer = (
            fit_options.checkpointer(learner, batches) if fit_options.checkpointer else Checkpointer(display.say)
        )
        if folder or fit_options.publish_to:
            safetensors_file.check_storable(model.state_dict(keep_vars=True))  # Now, and not after hours of training.
        attributes = Attributes(learner) if folder or fit_options.returns_model else None
        if folder and attributes:
            run_log = RunLog(folder, learner, scope, display.say, tensorboard=fit_options.tensorboard)
            stack.enter_context(closing(run_log))
            checkpointer = FolderCheckpointer(
                folder, learner, attributes, SaveSchedule(fit_options.save_every), run_log, display.say
            )
            with stopping.while_probing():
                checkpointer.admit(batches, watched, allow_changes=fit_options.allow_changes)
        strategy.begin(learner)
        chooser = job.loading[0].samples.chooser
        for note in [*notes, *strategy.notes, *(chooser.notes_for(model) if chooser else ())]:
            display.say(note)
        if fit_options.publish_to:
            checkpointer = Publisher(
                checkpointer, fit_options.publish_to, learner, watched, SaveSchedule(fit_options.publish_every), folder
            )
        history = checkpointer.resume()
        with stopping.on_signals(saves=bool(folder or fit_options.publish_to)), display.following(history):
            loop = Loop(
                learner,
                history,
                batches,
                next(iter(held_out), None),
                stopping,
                watched,
                checkpointer,
                display,
                Callbacks(fit_options.callbacks, learner, stopping, folder),
            )
            stop_reason = loop.run()
        if (
            fit_options.checkpointer and stopping.is_interrupted
        ):  # Its caller has more runs to come, and has to hear of it.
            stop_reason = "interrupted"
        loading = batches.report()
        strategy.make_whole()
        learner.keep_averages()
        changes = attributes.changes(for_the_caller=True) if attributes and fit_options.returns_model else []
    return Run(
        model=model,
        losses=np.array(history.losses),
        step=history.step,
        stop_reason=stop_reason,
        report=scope.report(),
        weights_path=checkpointer.weights_path,
        validation_losses={step: each["loss"] for step, each in history.validations.items() if "loss" in each},
        loading=loading,
        validations=history.validations,
        best_step=history.best_step,
        best_path=checkpointer.best_path if history.best_step else None,
        saving_seconds=checkpointer.seconds,
        notes=display.notes,
        ranks=strategy.ranks,
        _changes=changes,
    )


def _check_needs(needed: object, what: str, **options: object) -> None:
    if needed is None and (given := [name for name, value in options.items() if value]):
        raise ValueError(f"`{given[0]}` needs {what}.")
