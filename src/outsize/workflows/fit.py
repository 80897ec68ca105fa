"""`fit`: train a job inside a memory limit."""

import os
from collections.abc import Sequence
from pathlib import Path

import torch

from outsize.memory.budget import Budget, BudgetOptions, resolve
from outsize.memory.errors import BudgetError
from outsize.parallel.comm.rendezvous import USUAL_TIMEOUT
from outsize.parallel.data_parallel.diloco import DiLoCo
from outsize.parallel.options import ParallelOptions, Shard
from outsize.parallel.pipeline.units import Branches
from outsize.parallel.rank_context import Resources
from outsize.training.callbacks import Callback, checked
from outsize.training.durations import Duration
from outsize.training.job import Job
from outsize.training.job_file import stop_if_only_looking
from outsize.training.run import Run
from outsize.training.strategy import Strategy
from outsize.weights.exchange.exchange import Exchange, exchange_at
from outsize.workflows import fit_distributed
from outsize.workflows.fit_locally import FitOptions, train
from outsize.workflows.plan import for_the_whole_step


def fit(
    job: Job,
    *,
    memory: int | str | Budget | BudgetOptions = "auto",
    steps: int | None = None,
    epochs: int | None = None,
    max_time: Duration | None = None,
    patience: int | None = None,
    run_dir: str | os.PathLike[str] | None = None,
    allow_changes: bool = False,
    device: str | torch.device | None = None,
    validate_every: int | None = None,
    minimize: str | None = None,
    maximize: str | None = None,
    save_every: int | Duration = "auto",
    tensorboard: bool = False,
    callbacks: Sequence[Callback] = (),
    publish_to: Exchange | str | os.PathLike[str] | None = None,
    publish_every: int | Duration = "auto",
    processes: int = 1,
    spatial: int = 1,
    stages: int = 1,
    parallel: Branches | DiLoCo | None = None,
    shard: Shard | None = None,
    micro_batches: int = 1,
    timeout: Duration = USUAL_TIMEOUT,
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
        allow_changes: Go on from the `run_dir`'s checkpoint although the data, the loss, the optimizer or the model's
            code has changed. The new ones hold from there on.
        device: Where to train, such as `"cuda"`. The model and each batch are moved there. By default,
            wherever the model is.
        validate_every: In steps. By default, after each epoch.
        minimize: The metric that tells the best validation, for `patience` and the best weights. By default the loss.
        maximize: In place of `minimize`.
        save_every: A number of steps, or a time such as `"10min"`. By default every 30 seconds, or less often where
            that would take over a hundredth of the time.
        tensorboard: Also log for TensorBoard, in the `run_dir`.
        callbacks: Each a `Callback`, such as `Preview()`.
        publish_to: An `Exchange`, or its folder or URL. It gets a version after each validation, and at the end.
        publish_every: And also this often, as for `save_every`.
        processes: Share each batch among this many, each with a GPU or a share of the cores. They share the limit on
            the machine's memory. Under `torchrun`, the processes that it has started are used.
        spatial: Deal each sample among this many processes: the planes of a scan, or the tokens of a sequence. With
            `processes`, there are so many such groups.
        stages: Split the model over this many processes.
        parallel: Another way for the `processes` to work together: `branches(...)` or `diloco(...)`.
        shard: Let the `processes` share the `"optimizer"`'s state, or that and the `"weights"`.
        micro_batches: Cut each batch into this many, so that the `stages` work at the same time. It changes what batch
            norms give.
        timeout: A process that keeps the others waiting this long counts as hung.

    Returns:
        A `Run`, with the trained model, the loss of each step and the reason that it stopped.

    Raises:
        OSError: The `run_dir` cannot be written, is in use, or holds another job's run. Or the exchange cannot.
        RankError: Another process has died or hangs. An error that it raises is raised here as it is.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`fit` takes an outsize.Job, not an object of type {type(job).__name__}.")
    stop_if_only_looking(job)
    fit_options = FitOptions(
        steps=steps,
        epochs=epochs,
        max_time=max_time,
        patience=patience,
        folder=None if run_dir is None else Path(run_dir).expanduser(),
        allow_changes=allow_changes,
        validate_every=validate_every,
        minimize=minimize,
        maximize=maximize,
        save_every=save_every,
        tensorboard=tensorboard,
        callbacks=checked(callbacks),
        publish_to=None if publish_to is None else exchange_at(publish_to),
        publish_every=publish_every,
    )
    fit_options.check(job.validation)
    spread = ParallelOptions(processes, stages, parallel, shard, micro_batches, timeout, spatial)
    if (rank_info := spread.rank_info()) or spread.count > 1:
        machine = Resources.of(
            BudgetOptions.of(memory), device, job.model, take_turns=spread.takes_turns, timeout=spread.seconds
        )
        if not rank_info:
            return fit_distributed.train_in_new_processes(job, fit_options, spread, machine)
        with machine.taking(rank_info) as context:
            return fit_distributed.train_as_rank(job, fit_distributed.restartable(fit_options), spread, context)
    scope, named = resolve(memory, device)
    try:
        return train(job, fit_options, scope, named, Strategy())
    except BudgetError as error:
        raise for_the_whole_step(error, job, scope, named) from None
