"""Code and models on their way to an executor, and what the executor has for them."""

import io
import os
import pickle
from typing import Any

import torch
from pyspark import TaskContext

from outsize.memory.sizes import MIB
from outsize.parallel.comm import parcels


def packed(value: Any) -> list[bytes]:
    """Spark's own pickling would leave out a Keras model's own layers, and keep tensors on the driver's GPU."""

    def pack(value: Any) -> bytes:
        parcels.Pickler(file := io.BytesIO(), None).dump(value)
        return file.getvalue()

    return [pack(parcels.GlobalSettings()), pack(value)]


def unpacked(parts: list[bytes]) -> Any:
    (global_settings := pickle.loads(parts[0])).adopt_in_libraries()
    value = pickle.loads(parts[1])
    global_settings.adopt_in_modules()
    return value


def task_gpu() -> torch.device | None:
    """The one that Spark has given to this task."""
    gpus = TaskContext.get().resources().get("gpu")
    return torch.device("cuda", int(gpus.addresses[0])) if gpus and gpus.addresses else None


def task_limit() -> int | None:
    """This task's part of `spark.executor.pyspark.memory`, if that is set."""
    megabytes = int(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", 0))
    return megabytes * MIB if megabytes > 0 else None
