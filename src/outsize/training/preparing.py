"""From a job and a limit to a model that is ready to train."""

import torch
from torch import nn

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget
from outsize.nn.keras_models import is_keras
from outsize.training.job import Job
from outsize.training.losses import outcome_of
from outsize.training.placing import place_on_gpu
from outsize.training.validating import evaluating


def prepared_model(job: Job, scope: Budget, named: torch.device | None) -> tuple[nn.Module, torch.device | None]:
    """And the GPU that it is on."""
    model = job.build_model()
    if is_keras(model) and not model.built:  # It has no weights until it has seen a batch.
        with loader_with(job.loading[0], num_workers=0, hand=None) as loader, evaluating(model), torch.no_grad():
            outcome_of(job, model, next(iter(loader)))
    gpu = place_on_gpu(model, named, scope.device)
    if gpu and isinstance(job.loss, nn.Module):
        job.loss.to(gpu)
    return model, gpu
