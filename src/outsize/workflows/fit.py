"""`fit`: train a job inside a memory limit."""

import os
from contextlib import ExitStack, closing, nullcontext
from pathlib import Path

import numpy as np
import torch

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget, budget, checked_device
from outsize.training.durations import Duration
from outsize.training.history import Watched
from outsize.training.identity import identity_of
from outsize.training.job import Job
from outsize.training.journal import Journal, tensorboard_writer
from outsize.training.keeping import Cadence, FolderKeeper, Keeper
from outsize.training.learner import Learner
from outsize.training.loop import Loop
from outsize.training.preparing import prepared_model
from outsize.training.progress import Display
from outsize.training.run import Run
from outsize.training.seeding import seeded
from outsize.training.stopping import Stopping
from outsize.weights import run_folder, safetensors_file


def fit(
    job: Job,
    *,
    memory: int | str | Budget = "auto",
    steps: int | None = None,
    epochs: int | None = None,
    max_time: Duration | None = None,
    patience: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    device: str | torch.device | None = None,
    validate_every: int | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    save_every: int | Duration = "auto",
    tensorboard: bool = False,
) -> Run:
    """Train a job inside a memory limit, with its progress on stderr.

    ```python
    run = outsize.fit(job, memory="8GiB", epochs=10, run_dir="runs/unet")
    ```

    The first rule to be met ends the run, and so do Ctrl-C, SIGTERM and a loss that is not finite. The same call on
    the same `run_dir` goes on from the last checkpoint, and the rules count from the run's start.

    Args:
        job: What to train.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        steps: Stop after this many steps.
        epochs: Stop after this many passes over the data.
        max_time: Stop after this long: seconds, a `timedelta`, or text such as `"1h30m"`.
        patience: Stop after this many validations in a row with no improvement.
        run_dir: Where the checkpoints, the model, the log and the chart go.
        device: Where to train, such as `"cuda"`. The model and each batch are moved there. By default,
            wherever the model is.
        validate_every: In steps. By default, after each epoch.
        minimize: The metric that tells the best validation, for `patience` and the best weights. By default the loss.
        maximize: In place of `minimize`.
        save_every: A number of steps, or a time such as `"10min"`. By default every 30 seconds, or less often where
            that would take over a hundredth of the time.
        tensorboard: Also log for TensorBoard, in the `run_dir`.

    Raises:
        OSError: The `run_dir` cannot be written, is in use, or holds another job's run.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`fit` takes an outsize.Job, not an object of type {type(job).__name__}.")
    _check_needs(job.validation, "`validation` in the job", patience=patience, validate_every=validate_every)
    _check_needs(job.validation, "`validation` in the job", minimize=minimize, maximize=maximize)
    _check_needs(run_dir, "a `run_dir`", save_every=save_every != "auto", tensorboard=tensorboard)
    if minimize and maximize:
        raise ValueError("Give `minimize` or `maximize`, and not both.")
    if tensorboard:
        tensorboard_writer()
    stopping = Stopping(
        steps=steps,
        epochs=epochs,
        max_time=max_time,
        patience=patience,
        validate_every=validate_every,
        steps_per_epoch=None if job.loading[0].samples.stream else len(loader_with(job.loading[0])),
    )
    watched, cadence = Watched(maximize or minimize or "loss", bool(maximize)), Cadence(save_every)
    named = None if device is None else checked_device(device)
    scope = memory if isinstance(memory, Budget) else budget(memory, device=named)
    folder = None if run_dir is None else Path(run_dir).expanduser()

    with run_folder.claimed(folder) if folder else nullcontext(), scope, seeded(job.seed), ExitStack() as stack:
        model, gpu = prepared_model(job, scope, named)
        learner, display = Learner(job, model, gpu), Display(stopping, watched.name, scope.report)
        batches, *held_out = [stack.enter_context(loader_with(s, device=gpu or s.device)) for s in job.loading if s]
        keeper = Keeper(display.say)
        if folder:
            safetensors_file.check_storable(model.state_dict(keep_vars=True))  # Now, and not after hours of training.
            journal = stack.enter_context(
                closing(Journal(folder, learner, scope, display.say, tensorboard=tensorboard))
            )
            keeper = FolderKeeper(
                folder, learner, identity_of(learner, batches, watched), cadence, journal, display.say
            )
        history = keeper.resume()
        with stopping.on_signals(saves=bool(folder)), display.following(history):
            loop = Loop(learner, history, batches, next(iter(held_out), None), stopping, watched, keeper, display)
            stop_reason = loop.run()
        loading = batches.report()
    return Run(
        model=model,
        losses=np.array(history.losses),
        step=history.step,
        stop_reason=stop_reason,
        report=scope.report(),
        weights_path=keeper.weights_path,
        validation_losses={step: each["loss"] for step, each in history.validations.items() if "loss" in each},
        loading=loading,
        validations=history.validations,
        best_step=history.best_step,
        best_path=keeper.best_path if history.best_step else None,
        saving_seconds=keeper.seconds,
        notes=display.notes,
    )


def _check_needs(needed: object, what: str, **options: object) -> None:
    if needed is None and (given := [name for name, value in options.items() if value]):
        raise ValueError(f"`{given[0]}` needs {what}.")
