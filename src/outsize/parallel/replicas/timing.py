"""Timing a step as one of several workers would take it, in a group of one."""

import math
import statistics
import time
from typing import Any

import torch
import torch.distributed as dist
from torch import nn

from outsize.data.loading.dealing import Hand, Portion
from outsize.data.loading.loader import loader_with
from outsize.data.trees import copied
from outsize.memory.budget import Budget
from outsize.parallel.portions import can_be_dealt, portion_of
from outsize.parallel.replicas.team import Replicas
from outsize.parallel.scaling import Step
from outsize.parallel.talking.buckets import buckets_for
from outsize.parallel.talking.joining import joined
from outsize.parallel.talking.seat import LOOPBACK, Seat
from outsize.training.doctor.bench import Bench
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.team import Team

_SECONDS, _MOST_ROUNDS, _TIMEOUT = 10.0, 15, 60


def timed_step(job: Job, model: nn.Module, gpu: torch.device | None, scope: Budget, workers: int) -> Step:
    """The model is as it was afterwards."""
    portions = {
        each.samples: each for each in (_first_part(job, gpu, count) for count in (1, 2, 4, 16, workers, 2**20))
    }
    whole = portions[max(portions)]
    with (
        Bench(job, model, gpu, [], math.inf).borrowed(),
        joined(Seat(0, 1, 0, 1, LOOPBACK, lambda _: dist.HashStore()), _TIMEOUT) as group,
    ):
        learner = Learner(job, model.train(), gpu, apart=True, team=(team := Replicas(group, scope)))
        team.begin(learner)
        alone, calls, deadline = Team(), group.calls, time.monotonic() + _SECONDS
        _seconds(learner, team, whole)  # It also builds things.
        calls, times = group.calls - calls + 1, {samples: list[float]() for samples in (0, *portions)}
        while not times[0] or (time.monotonic() < deadline and len(times[0]) < _MOST_ROUNDS):
            times[0].append(_seconds(learner, alone, whole.batch))
            for samples, portion in portions.items():
                times[samples].append(_seconds(learner, team, portion))
    seconds = {samples: statistics.median(each) for samples, each in times.items()}
    nbytes, buckets = sum(each.nbytes for each in learner.parameters), len(buckets_for(learner.parameters))
    return Step(
        batch_size=whole.samples,
        alone_seconds=seconds.pop(0),
        by_samples=seconds,
        gradient_bytes=nbytes,
        calls=calls,
        buckets=buckets,
        overlaps=not team.replica.norm.was_used,
        is_on_gpu=bool(gpu),
    )


def _first_part(job: Job, gpu: torch.device | None, workers: int) -> Portion:
    settings, hand = job.loading[0], Hand(0, workers)
    with loader_with(
        settings, num_workers=0, device=gpu or settings.device, hand=hand if can_be_dealt(settings) else None
    ) as loader:
        batch = next(iter(loader))
    return batch if isinstance(batch, Portion) else portion_of(batch, hand)


def _seconds(learner: Learner, team: Team, batch: Any) -> float:
    learner.team, batch, started = team, copied(batch), time.perf_counter()
    learner.step(batch)
    if learner.gpu:
        torch.get_device_module(learner.gpu).synchronize()
    return time.perf_counter() - started
