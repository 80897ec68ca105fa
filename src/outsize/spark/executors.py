"""What an executor has for one task."""

import os
import sys
from collections.abc import Callable, Iterator
from typing import Any

import torch
from pyspark import TaskContext

from outsize.memory.sizes import MIB
from outsize.runtime.log import logger


def task_gpu() -> torch.device | None:
    """The one that Spark has given to this task."""
    gpus = TaskContext.get().resources().get("gpu")
    return torch.device("cuda", int(gpus.addresses[0])) if gpus and gpus.addresses else None


def without_address_limit(function: Callable[..., Iterator[Any]], task: Any) -> Callable[[Any], Iterator[Any]]:
    """`function(task, batches)`, as Spark is to call it.

    Spark makes `spark.executor.pyspark.memory` a limit on address space, of which torch's libraries alone take
    gigabytes. So that is lifted before anything imports them, and the budget bounds the resident memory instead.
    """
    module, name = function.__module__, function.__name__

    def run(batches: Any) -> Iterator[Any]:  # It is pickled by value, and refers to no module of outsize.
        import importlib
        import os
        import sys

        if sys.platform == "linux" and int(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", 0)) > 0:
            import resource

            try:
                resource.setrlimit(resource.RLIMIT_AS, (resource.RLIM_INFINITY,) * 2)
            except ValueError:  # Spark sets the hard limit too, which only a privileged process may raise.
                if (limit := resource.getrlimit(resource.RLIMIT_AS)[1]) < 2**32:
                    raise MemoryError(
                        f"spark.executor.pyspark.memory leaves a task {limit >> 20} MiB of address space, which is too "
                        "little to load torch. Unset it, raise spark.executor.memoryOverhead by as much, and give "
                        "`memory`."
                    ) from None
        yield from getattr(importlib.import_module(module), name)(task, batches)

    return run


def task_limit() -> int | None:
    """This task's part of `spark.executor.pyspark.memory`, if that is set."""
    megabytes = int(os.environ.get("PYSPARK_EXECUTOR_MEMORY_MB", 0))
    if megabytes <= 0:
        return None
    if sys.platform == "linux":
        import resource

        if resource.getrlimit(resource.RLIMIT_AS)[0] != resource.RLIM_INFINITY:  # Evicted tensors keep their addresses.
            logger.warning("Warning: spark.executor.pyspark.memory limits address space, so spilling gains nothing.")
    return megabytes * MIB
