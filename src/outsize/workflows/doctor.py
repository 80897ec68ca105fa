"""`doctor`: why a job does not learn."""

import os
import warnings
from pathlib import Path

import torch

from outsize.memory.budget import Budget, resolve
from outsize.training.doctor.examination import examine
from outsize.training.doctor.findings import Findings
from outsize.training.doctor.past_run import judge_run
from outsize.training.durations import Duration, seconds_of
from outsize.training.job import Job
from outsize.training.model_setup import prepared_model
from outsize.training.seeding import seeded


def doctor(
    job: Job | str | os.PathLike[str],
    *,
    run_dir: str | os.PathLike[str] | None = None,
    memory: int | str | Budget = "auto",
    device: str | torch.device | None = None,
    max_time: Duration = "1min",
) -> Findings:
    """Find out by experiment why a job does not learn, or learns slowly. Its model's weights stay as they are.

    ```python
    for finding in outsize.doctor(job, memory="8GiB"):
        print(finding.code, finding.message, finding.fix)
    ```

    Args:
        job: What would be trained, or the folder of a run, to tell overfitting from underfitting.
        run_dir: Judge that run as well as the job.
        memory: A limit, in any form that `budget` takes, or a `budget(...)` itself.
        device: Where it would train, as for `fit`.
        max_time: About how long to take. A model whose steps are slow needs more to get all the experiments.

    Returns:
        A list of findings with the root cause first, which is empty for a healthy job. It prints well.
    """
    if isinstance(job, str | os.PathLike):
        return judge_run(Path(job).expanduser())
    if not isinstance(job, Job):
        raise TypeError(f"`doctor` takes an outsize.Job or a run's folder, not an object of type {type(job).__name__}.")
    seconds = seconds_of("max_time", max_time)
    past = Findings() if run_dir is None else judge_run(Path(run_dir).expanduser())
    scope, named = resolve(memory, device)
    with scope, seeded(job.seed), warnings.catch_warnings(action="ignore"):
        found = examine(job, *prepared_model(job, scope, named), seconds)
    return Findings([*found, *past], [*found.notes, *past.notes])
