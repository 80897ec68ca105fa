"""What an executor has for one task."""

import os

import torch
from pyspark import TaskContext

from outsize.memory.sizes import MIB


def task_gpu() -> torch.device | None:
    """The one that Spark has given to this task."""
    gpus = TaskContext.get().resources().get("gpu")
    return torch.device("cuda", int(gpus.addresses[0])) if gpus and gpus.addresses else None


def task_limit() -> int | None:
    """This task's part of `spark.executor.pyspark.memory`, if that is set."""
    megabytes = int(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", 0))
    return megabytes * MIB if megabytes > 0 else None
