"""Timing a step as one of several workers would take it, in a group of one."""

import math
import statistics
import time
from typing import Any

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.data.loading.sharding import DataShard, LocalBatch
from outsize.data.samples import copied
from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import buffer_bytes
from outsize.parallel.comm.rank_info import LOOPBACK, RankInfo, host_store
from outsize.parallel.comm.rendezvous import joined
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.scaling import PROJECTED
from outsize.parallel.slicing import can_be_sharded, local_batch_of
from outsize.parallel.spatial.timing import timed_part
from outsize.parallel.step_cost import StepCost
from outsize.runtime.frameworks import framework_of
from outsize.training.doctor.experiment import Experiment
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.strategy import Strategy

_SECONDS, _MOST_ROUNDS, _TIMEOUT = 10.0, 15, 60


def timed_step(job: Job, model: nn.Module, gpu: torch.device | None, scope: Budget, workers: int) -> StepCost:
    """The model is as it was afterwards."""
    local_batches = {
        each.samples: each for each in (_first_part(job, gpu, count) for count in (1, 2, 4, 16, workers, 2**20))
    }
    whole = local_batches[max(local_batches)]
    with (
        Experiment(job, model, gpu, [], math.inf).borrowed(),
        joined(RankInfo(0, 1, 0, 1, LOOPBACK, lambda _: host_store(LOOPBACK)), _TIMEOUT) as group,
    ):
        learner = Learner(job, model.train(), gpu, apart=True, strategy=(strategy := DataParallel(group, scope)))
        strategy.begin(learner)
        alone, calls, deadline = Strategy(), group.traffic.calls, time.monotonic() + _SECONDS
        _seconds(learner, strategy, whole)  # It also builds things.
        calls, times = group.traffic.calls - calls, {samples: list[float]() for samples in (0, *local_batches)}
        while not times[0] or (time.monotonic() < deadline and len(times[0]) < _MOST_ROUNDS):
            times[0].append(_seconds(learner, alone, whole.batch))
            for samples, local_batch in local_batches.items():
                times[samples].append(_seconds(learner, strategy, local_batch))
        parts = {count // whole.samples for count in (workers, *PROJECTED)} - {0, 1}
        dealt = {each: timed_part(learner, local_batches[min(local_batches)].batch, each) for each in parts}
    seconds = {samples: statistics.median(each) for samples, each in times.items()}
    nbytes = sum(each.nbytes for each in learner.parameters)
    return StepCost(
        batch_size=whole.samples,
        alone_seconds=seconds.pop(0),
        by_samples=seconds,
        gradient_bytes=nbytes,
        calls=calls,
        buckets=math.ceil(nbytes / buffer_bytes(gpu or torch.device("cpu"))),
        overlaps=not strategy.replica.norm.was_used,
        is_on_gpu=bool(gpu),
        layers=sum(each.dim() > 1 for _, each in framework_of(model).trainable(model)),
        dealt={parts: cost for parts, cost in dealt.items() if cost},
    )


def _first_part(job: Job, gpu: torch.device | None, workers: int) -> LocalBatch:
    settings, data_shard = job.loading[0], DataShard(0, workers)
    with loader_with(
        settings,
        num_workers=0,
        device=gpu or settings.device,
        data_shard=data_shard if can_be_sharded(settings) else None,
    ) as loader:
        batch = next(iter(loader))
    return batch if isinstance(batch, LocalBatch) else local_batch_of(batch, data_shard)


def _seconds(learner: Learner, strategy: Strategy, batch: Any) -> float:
    learner.strategy, batch, started = strategy, copied(batch), time.perf_counter()
    learner.step(batch)
    if learner.gpu:
        torch.get_device_module(learner.gpu).synchronize()
    return time.perf_counter() - started
