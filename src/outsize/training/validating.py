"""The loss on data that is held out."""

import math
from collections.abc import Iterator
from contextlib import contextmanager

import torch
from torch import nn

from outsize.data.loading.loader import Loader, settings_of
from outsize.training.job import Job
from outsize.training.seeding import seeded


def validate(job: Job, model: nn.Module, batches: Loader) -> float:
    """The mean over all samples, or over the loss's own counts. It changes nothing about the training."""
    total, counts, seen = 0.0, 0.0, batches.report().samples
    batches.load_state_dict(batches.state_dict() | {"epoch": 0, "batch": 0})  # The same random numbers each time.
    with _evaluating(model, settings_of(batches).batch_transform), seeded(job.seed), torch.no_grad():
        for batch in batches:
            mean, count = job.loss_and_count(model, batch)
            del batch
            size, seen = batches.report().samples - seen, batches.report().samples
            weight = float(size if count is None else count)
            total, counts = total + (float(mean) * weight if weight else 0), counts + weight
    return total / counts if counts else math.nan


@contextmanager
def _evaluating(*things: object) -> Iterator[None]:
    roots = [thing for thing in things if isinstance(thing, nn.Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, was_training in modes:
            module.train(was_training)
