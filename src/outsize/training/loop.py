"""The one training loop."""

import itertools
from collections.abc import Callable
from typing import Any

import torch
from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from outsize.data.batches import Batches
from outsize.training.job import Job
from outsize.training.placing import moved
from outsize.training.stopping import Stopping


def train(
    job: Job,
    model: nn.Module,
    batches: Batches,
    stopping: Stopping,
    after_step: Callable[[int, float], None],
    gpu: torch.device | None,
) -> tuple[list[float], str]:
    """Train until a rule is met. Returns the losses, and why it stopped."""
    optimizer, scheduler = job.build_optimizer(model)
    model.train()
    losses: list[float] = []
    for batch in itertools.chain.from_iterable(map(batches.epoch, itertools.count())):
        losses.append(_take_step(job, model, optimizer, moved(batch, gpu)))
        del batch  # Or it would lie beside the next one.
        if isinstance(scheduler, ReduceLROnPlateau):
            scheduler.step(losses[-1])
        elif scheduler:
            scheduler.step()
        after_step(len(losses), losses[-1])
        if reason := stopping.reason(len(losses)):
            return losses, reason
    raise AssertionError("the epochs never run out")


def _take_step(job: Job, model: nn.Module, optimizer: Optimizer, batch: Any) -> float:
    def evaluate() -> Tensor:
        optimizer.zero_grad()
        loss = job.mean_loss(model, batch)
        loss.backward()
        return loss.detach()

    if isinstance(optimizer, LBFGS):  # It evaluates the loss several times in one step.
        return float(optimizer.step(evaluate))
    loss = evaluate()
    optimizer.step()
    return float(loss)
