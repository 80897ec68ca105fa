"""`spark.fit`, on the driver."""

import dataclasses
import os
import pickle
import re
from collections.abc import Mapping, Sequence
from pathlib import Path
from typing import Any

import torch
from pyspark.sql import SparkSession

from outsize import data
from outsize.data.errors import check_count
from outsize.data.formats.picking import Picks
from outsize.memory.budget import Budget, BudgetOptions, budget
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel.comm.launching import private_folder
from outsize.parallel.comm.rendezvous import USUAL_TIMEOUT
from outsize.parallel.data_parallel.diloco import DiLoCo
from outsize.parallel.errors import RankError
from outsize.parallel.options import ParallelOptions, Shard
from outsize.parallel.pipeline.units import Branches
from outsize.parallel.rank_context import Resources
from outsize.runtime import shipping
from outsize.runtime.log import logger
from outsize.spark import executors, rows, worker
from outsize.spark.columns import picks_of
from outsize.spark.versions import to_arrow
from outsize.training.callbacks import Callback, checked
from outsize.training.durations import Duration
from outsize.training.job import Job
from outsize.training.run import Run
from outsize.weights.checkpoints import WEIGHTS
from outsize.workflows import fit_distributed
from outsize.workflows.fit_locally import FitOptions

_OWN_FAILURE = re.compile(
    r"RankError: (Rank \d+ has failed:\n.*?)(?=\n\s+(?:SQLSTATE|at org\.apache\.spark)|\Z)", re.DOTALL
)


def fit(
    job: Job,
    dataframe: Any = None,
    *,
    input: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    weight: str | None = None,
    order_by: str | Sequence[str] | None = None,
    open_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    restarts: int = 3,
    memory: int | str | Budget = "auto",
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
    parallel: Branches | DiLoCo | None = None,
    shard: Shard | None = None,
    timeout: Duration = USUAL_TIMEOUT,
) -> Run:
    """Train a job on Spark's executors. The rows never come to the driver.

    ```python
    job = outsize.Job(make_model, None, loss=F.cross_entropy, optimizer=adam, batch_size=256, validation=0.1)
    run = outsize.spark.fit(job, frame, input="features", target="label", epochs=10, run_dir="/shared/runs/a")
    ```

    The arguments that are not listed are those of `outsize.fit`.

    Args:
        job: With `None` for its data, if that is the DataFrame. Its `validation` may be a share, or another DataFrame.
        dataframe: Leave it out for a job that has data of its own, which every executor can read.
        input: A column, or several to join into a vector. They are read as `data.open` reads a table.
        target: Likewise.
        weight: The column with a sample's weight.
        order_by: Columns that put the rows in one definite order. The batches are those of `fit` on rows in that order.
        open_options: For `data.open`, such as `classes`, or `size` for a column of images.
        workers: By default, as many tasks as can run at once, and no more than the batch has samples.
        restarts: How often to go on from the checkpoint in `run_dir` when an executor is lost.
        memory: For each machine, shared by its workers. By default `spark.executor.pyspark.memory`, if that is set.
        run_dir: A folder that the driver and every executor see.
        device: By default, the GPU that Spark has given to each task, if any.

    Returns:
        A `Run`, with the trained model on the driver.

    Raises:
        RankError: The job has raised an error, or more executors were lost than `restarts` allows.
    """
    if not isinstance(job, Job):
        raise TypeError(f"`fit` takes an outsize.Job, not an object of type {type(job).__name__}.")
    if (dataframe is None) == (job.data is None):
        raise TypeError("Give either a DataFrame and a job whose `data` is None, or a job with data of its own.")
    if dataframe is not None and isinstance(parallel, Branches):
        raise ValueError("With `branches` every worker needs the whole batch, so the job needs data of its own.")
    fit_options = FitOptions(
        steps=steps,
        epochs=epochs,
        max_time=max_time,
        patience=patience,
        folder=None if run_dir is None else Path(run_dir).expanduser().absolute(),
        allow_changes=allow_changes,
        validate_every=validate_every,
        minimize=minimize,
        maximize=maximize,
        save_every=save_every,
        tensorboard=tensorboard,
        callbacks=checked(callbacks),
    )
    fit_options.check(job.validation)
    check_count("restarts", restarts, least=0)
    spread, options = ParallelOptions(parallel=parallel, shard=shard, timeout=timeout), dict(open_options or {})
    frames = [each for each in (dataframe, job.validation) if dataframe is not None and hasattr(each, "mapInArrow")]
    if dataframe is None:
        picks, session = None, SparkSession.active()
        count = _workers(session, workers, None if isinstance(parallel, Branches) else job)
        stage = session.range(0, count, 1, count)
    else:
        if not frames[1:] and not isinstance(job.validation, int | float | None):
            raise TypeError("With a DataFrame, the job's `validation` is a share such as 0.1, or another DataFrame.")
        picks, *_ = [picks_of(each, input, target, weight) for each in (dataframe, *frames[1:])]
        order = [order_by] if isinstance(order_by, str) else order_by
        stage = rows.sharded(frames, picks, order, _workers(dataframe.sparkSession, workers, job), shuffles=job.shuffle)
    machine = Resources.on_other_machines(BudgetOptions.of(memory), device, timeout=spread.seconds)
    sent = dataclasses.replace(job, validation=0.5) if frames[1:] else job  # The worker puts its rows in that place.
    assignment = worker.Assignment(
        job=sent,
        fit_options=fit_distributed.handing_on(fit_distributed.restartable(fit_options)),
        spread=spread,
        machine=machine,
        wants_cpu=str(device) == "cpu",
        picks=[picks] * len(frames) if picks else [],
        options=options,
    )
    work = executors.without_address_limit(worker.work, shipping.packed(assignment))
    results = stage.mapInArrow(work, worker.RESULT_SCHEMA, barrier=True)
    first, *weights = _run_until_done(results, restarts if run_dir else 0)
    run: Run = pickle.loads(first.as_py())  # From this call's own tasks, as Spark has unpickled the job there.
    with private_folder(choose_folder(None)) as folder:
        with (folder / WEIGHTS).open("wb") as file:
            file.writelines(piece.as_buffer() for piece in weights)
        if picks:
            job = _with_one_row(job, dataframe, picks, options, folder)
        return fit_distributed.with_model(run, job, folder / WEIGHTS, budget(device="cpu"), None, run.weights_path)


def _workers(session: Any, asked: int | None, job: Job | None) -> int:
    if asked is not None:
        check_count("workers", asked, least=1)
    context = session.sparkContext
    is_local = re.fullmatch(r"local(\[.*\])?", context.master)
    if not is_local and context.getConf().get("spark.dynamicAllocation.enabled", "").lower() == "true":
        raise ValueError(
            "All workers have to run at once, and Spark refuses that under dynamic allocation. Start the session with "
            "spark.dynamicAllocation.enabled=false, and say how many executors in spark.executor.instances."
        )
    slots = max(1, context.defaultParallelism // int(session.conf.get("spark.task.cpus", "1")))
    if asked and asked > slots and is_local:  # Spark would wait for ten minutes.
        raise ValueError(
            f"{asked} workers have to run at once, and {context.master} runs {slots} tasks. Ask for fewer."
        )
    if gpus := float(session.conf.get("spark.task.resource.gpu.amount", "0")):
        cores = int(session.conf.get("spark.executor.cores", str(context.defaultParallelism)))
        each = int(float(session.conf.get("spark.executor.resource.gpu.amount", "1")) / gpus)
        slots = max(1, min(slots, context.defaultParallelism // cores * each))
    if job is None or (job.data is not None and job.loading[0].are_batches):
        return asked or slots
    return asked or min(slots, job.batch_size if job.data is None else job.loading[0].samples_per_batch)


def _run_until_done(results: Any, restarts: int) -> Any:
    """Spark itself does not run a barrier stage again."""
    while True:
        try:
            return to_arrow(results)["piece"]
        except Exception as error:
            if own := _OWN_FAILURE.search(text := str(error)):
                raise RankError(own[1].rstrip()) from None
            if "MemoryError: spark.executor" in text or "barrier" not in text.lower() or "cancelled" in text.lower():
                raise
            if not restarts:
                raise RankError(
                    "A worker was lost. With a `run_dir`, and `restarts` left, the run goes on by itself."
                ) from error
        restarts -= 1
        logger.warning(f"A worker was lost, so the run goes on from its checkpoint. Restarts left: {restarts}.")


def _with_one_row(job: Job, frame: Any, picks: Picks, options: dict[str, Any], folder: Path) -> Job:
    """A Keras model with no `Input` has no weights until it has seen a sample. Only then is one fetched."""

    def samples() -> Any:
        rows.first_row_to(frame, picks, path := folder / "row.parquet")
        yield data.open(path, **picks.roles, **options)[0]  # type: ignore[arg-type]

    return dataclasses.replace(job, data=samples, validation=None, metrics=None, shuffle=False)
