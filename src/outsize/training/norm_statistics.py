"""Measuring anew the statistics of a model's batch norms."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from outsize.data.samples import rows_of
from outsize.runtime.frameworks import framework_of, hidden_layers
from outsize.training.job import Job
from outsize.training.losses import outcome_of


def batch_norms(model: nn.Module) -> list[Any]:
    """Those that training would update. The model is left in training mode."""
    model.train()
    layers = {id(each): each for each in (*model.modules(), *hidden_layers(model))}.values()
    return [each for each in layers if framework_of(each).updates_statistics(each)]


def refresh(job: Job, model: nn.Module, batches: Iterable[Any]) -> None:
    """Each gets the mean of the batches' statistics, with each batch weighed by its samples."""
    average(batch_norms(model), batches, lambda batch: outcome_of(job, model, batch), rows_of)


def average(
    norms: list[Any], batches: Iterable[Any], forward: Callable[[Any], object], weight_of: Callable[[Any], int]
) -> None:
    """Run `forward` on each batch, with the momenta that leave the norms with the weighted mean of the statistics."""
    momenta, total = [norm.momentum for norm in norms], 0
    try:
        with torch.no_grad():
            for batch in batches:
                total += (weight := weight_of(batch))
                for norm in norms:
                    norm.momentum = framework_of(norm).momentum(weight / total)
                forward(batch)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
