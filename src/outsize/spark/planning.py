"""`spark.plan`: whether Spark is worth it for a job on a DataFrame."""

import dataclasses
from collections.abc import Mapping, Sequence
from typing import Any

import pyarrow.parquet as pq

from outsize import data
from outsize.data.errors import DataError
from outsize.memory.budget import Budget
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel.comm.launching import private_folder
from outsize.spark.columns import numbered, picks_of
from outsize.spark.versions import to_arrow
from outsize.training.job import Job
from outsize.workflows import plan as planning
from outsize.workflows.plan_result import Plan

_BATCHES_FETCHED, _LEAST_ROWS = 4, 256


def plan(
    job: Job,
    dataframe: Any,
    *,
    input: str | Sequence[str] | None = None,
    target: str | Sequence[str] | None = None,
    weight: str | None = None,
    open_options: Mapping[str, Any] | None = None,
    workers: int | None = None,
    network: str = "10Gbit",
    memory: int | str | Budget = "auto",
) -> Plan:
    """`outsize.plan` on a DataFrame's first rows, with what the cluster's workers would gain over the driver alone.

    ```python
    print(outsize.spark.plan(job, frame, input="features", target="label", network="1Gbit"))
    ```

    The arguments are those of `spark.fit` and `outsize.plan`. `workers` is by default the tasks that can run at once.
    """
    if not isinstance(job, Job) or job.data is not None:
        raise TypeError("`spark.plan` takes an outsize.Job whose `data` is None. For any other, use `outsize.plan`.")
    picks, context = picks_of(dataframe, input, target, weight), dataframe.sparkSession.sparkContext
    if not (count := dataframe.count()):
        raise DataError("The DataFrame has no rows. Check its filters.")
    first = dataframe.select(*numbered(dataframe, picks)).limit(max(_LEAST_ROWS, _BATCHES_FETCHED * job.batch_size))
    with private_folder(choose_folder(None)) as folder:
        pq.write_table(to_arrow(first).rename_columns(picks.fields), path := folder / "rows.parquet")
        rows = data.open(path, **picks.roles, **open_options or {})  # type: ignore[arg-type]
        own = dataclasses.replace(job, data=rows, validation=None, metrics=None)
        found = planning.plan(own, memory=memory, workers=workers or context.defaultParallelism, network=network)
    epoch_seconds = found.epoch_seconds and found.epoch_seconds * count / len(rows)
    return dataclasses.replace(
        found, samples=count, epoch_seconds=epoch_seconds, packed_epoch_seconds=None, pack_bytes=None
    )
