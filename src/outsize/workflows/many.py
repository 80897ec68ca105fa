"""`fit` on several processes: as one of them, or as the one that starts them."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from outsize.memory.budget import Budget, checked_device
from outsize.parallel.member import Means, Member, launched
from outsize.parallel.spread import Spread
from outsize.parallel.talking.seat import Seat
from outsize.training.job import Job
from outsize.training.preparing import prepared_model
from outsize.training.run import Run
from outsize.training.seeding import seeded
from outsize.weights import safetensors_file
from outsize.weights.checkpoints import WEIGHTS
from outsize.weights.loading import load_weights
from outsize.weights.model_state import Weights
from outsize.workflows.course import Course, train

# The processes of a failed attempt end well within this time.
_SECONDS_FOR_THE_FOLDER = 30


def train_as_member(job: Job, course: Course, spread: Spread, member: Member) -> Run:
    return train(job, course, member.scope, member.gpu, spread.team(member.group, member.scope))


def restartable(course: Course) -> Course:
    return dataclasses.replace(course, seconds_for_the_folder=_SECONDS_FOR_THE_FOLDER)


def train_in_new_processes(job: Job, course: Course, spread: Spread, means: Means) -> Run:
    with launched(functools.partial(_train, job, course, spread), means, spread.count) as (run, folder):
        on_gpu = means.terms._replace(device=means.terms.device or means.first_gpu)
        return with_model(run, job, folder / WEIGHTS, on_gpu.budget(), means.first_gpu)


def _train(job: Job, course: Course, spread: Spread, means: Means, seat: Seat, folder: Path) -> Run:
    with means.taking(seat) as member:
        run = train_as_member(job, course, spread, member)
    return without_model(run, folder / WEIGHTS, member.scope) if seat.rank == 0 else run


def without_model(run: Run, path: Path, scope: Budget) -> Run:
    """Its weights go to a file."""
    with scope:
        weights = Weights.of(run.model, run.step)
        storable = {name: each for name, each in weights.tensors.items() if safetensors_file.is_storable(each)}
        Weights(storable, weights.metadata).save(path)
    nothing: Any = None
    return dataclasses.replace(run, model=nothing)


def with_model(run: Run, job: Job, path: Path, scope: Budget, device: torch.device | None) -> Run:
    """The job's own module, or else a new one, with the weights in that file."""
    with scope, seeded(job.seed):
        model = prepared_model(job, scope, device and checked_device(device))[0]
        load_weights(model, path, strict=False)
    return dataclasses.replace(run, model=model.train())
