"""From a job and a limit to a model that is ready to train."""

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget
from outsize.runtime.frameworks import framework_of
from outsize.training.job import Job
from outsize.training.losses import outcome_of
from outsize.training.validating import evaluating


def prepared_model(job: Job, scope: Budget, named: torch.device | None) -> tuple[nn.Module, torch.device | None]:
    """And the GPU that it is on."""
    model = job.build_model()
    if not framework_of(model).is_built(model):
        with loader_with(job.loading[0], num_workers=0, data_shard=None) as loader, evaluating(model), torch.no_grad():
            outcome_of(job, model, next(iter(loader)))
    gpu = place_on_gpu(model, named, scope.device)
    if gpu and isinstance(job.loss, nn.Module):
        job.loss.to(gpu)
    return model, gpu


def place_on_gpu(model: nn.Module, named: torch.device | None, bounded: torch.device) -> torch.device | None:
    """The GPU to train on, with the model moved there. `None` leaves the model and the batches where they are.

    Args:
        named: The device that `fit` was given.
        bounded: The budget's device, which is a GPU if it was told so or if the process has used one.
    """
    if named is not None and named.type != "cpu":
        model.to(named)
        return named
    home = next((parameter.device for parameter in model.parameters()), bounded)
    return home if named is None and home.type == bounded.type != "cpu" else None
