"""Measuring anew the statistics of a model's batch norms."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import nn

from outsize.data.samples import rows_of
from outsize.nn.keras_models import is_keras, layers_of
from outsize.training.job import Job
from outsize.training.losses import outcome_of


def batch_norms(model: nn.Module) -> list[Any]:
    """Those that training would update. The model is left in training mode."""
    model.train()
    of_torch = [each for each in model.modules() if getattr(each, "running_var", None) is not None and each.training]
    of_keras = [each for each in layers_of(model) if is_keras(each, "BatchNormalization") and each.trainable]
    return [each for each in of_torch if hasattr(each, "momentum")] + of_keras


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
                for norm in norms:  # Keras's momentum is the share of the old, and torch's that of the new.
                    norm.momentum = 1 - weight / total if is_keras(norm) else weight / total
                forward(batch)
    finally:
        for norm, momentum in zip(norms, momenta, strict=True):
            norm.momentum = momentum
