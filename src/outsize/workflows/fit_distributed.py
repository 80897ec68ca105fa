"""`fit` on several processes: as one of them, or as the one that starts them."""

import dataclasses
import functools
from pathlib import Path
from typing import Any

import torch

from outsize.memory.budget import Budget, checked_device
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.options import ParallelOptions
from outsize.parallel.rank_context import RankContext, Resources, launched
from outsize.runtime.frameworks import framework_of
from outsize.training.attributes import saving
from outsize.training.attributes.tracking import apply
from outsize.training.attributes.walk import walk
from outsize.training.job import Job
from outsize.training.model_setup import prepared_model
from outsize.training.run import Run
from outsize.training.seeding import seeded
from outsize.weights import safetensors_file
from outsize.weights.checkpoints import WEIGHTS
from outsize.weights.loading import load_weights
from outsize.weights.model_state import Weights
from outsize.workflows.fit_locally import FitOptions, train

# The processes of a failed attempt end well within this time.
_SECONDS_FOR_THE_FOLDER = 30
_OPTIMIZER = "outsize.optimizer"


def train_as_rank(job: Job, fit_options: FitOptions, spread: ParallelOptions, context: RankContext) -> Run:
    if job.gradient_accumulation_steps > 1 and (spread.stages > 1 or spread.parallel):
        raise ValueError("`gradient_accumulation_steps` does not go with `stages` or `parallel`. Raise `batch_size`.")
    return train(job, fit_options, context.scope, context.gpu, spread.strategy(context.group, context.scope))


def restartable(fit_options: FitOptions) -> FitOptions:
    return dataclasses.replace(fit_options, seconds_for_the_folder=_SECONDS_FOR_THE_FOLDER)


def handing_on(fit_options: FitOptions) -> FitOptions:
    return dataclasses.replace(fit_options, returns_model=True)


def train_in_new_processes(job: Job, fit_options: FitOptions, spread: ParallelOptions, machine: Resources) -> Run:
    with launched(functools.partial(_train, job, handing_on(fit_options), spread), machine, spread.count) as (
        run,
        folder,
    ):
        on_gpu = machine.budget_options._replace(device=machine.budget_options.device or machine.first_gpu)
        return with_model(run, job, folder / WEIGHTS, on_gpu.budget(), machine.first_gpu)


def _train(
    job: Job, fit_options: FitOptions, spread: ParallelOptions, machine: Resources, rank_info: RankInfo, folder: Path
) -> Run:
    with machine.taking(rank_info) as context:
        run = train_as_rank(job, fit_options, spread, context)
    return without_model(run, folder / WEIGHTS, context.scope) if rank_info.rank == 0 else run


def without_model(run: Run, path: Path, scope: Budget, *, has_weights: bool = True) -> Run:
    """Its weights, the state of a Keras model's own optimizer and the attributes that have changed go to a file."""
    with scope:
        weights = Weights.of(run.model, run.step) if has_weights else Weights({}, {})
        storable = {name: each for name, each in weights.tensors.items() if safetensors_file.is_storable(each)}
        storable |= {f"{_OPTIMIZER}/{at}": each.value for at, each in enumerate(_optimizer_variables(run.model))}
        saving.beside(Weights(storable, weights.metadata), run._changes).save(path)
    nothing: Any = None
    return dataclasses.replace(run, model=nothing, _changes=[])


def with_model(
    run: Run, job: Job, path: Path, scope: Budget, device: torch.device | None, weights: Path | None = None
) -> Run:
    """The job's own module, or else a new one, with what is in that file, and the `weights` if they are apart."""
    with scope, seeded(job.seed):
        model, gpu = prepared_model(job, scope, device and checked_device(device))
        load_weights(model.train(), weights or path, strict=False)
        tensors = safetensors_file.File(path).tensors
        if f"{_OPTIMIZER}/0" in tensors and job.optimizer is None:
            for at, variable in enumerate(job.build_optimizer(model)[0].inner.variables):
                tensors[f"{_OPTIMIZER}/{at}"].read_into(variable.value)
        apply(walk(job, model), saving.changes_beside(tensors), gpu)
    return dataclasses.replace(run, model=model)


def _optimizer_variables(model: Any) -> list[Any]:
    optimizer = getattr(framework_of(model).compiled(model), "optimizer", None)
    return optimizer.variables if optimizer and optimizer.built else []
