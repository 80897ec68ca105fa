"""The one training loop."""

import itertools
from collections.abc import Callable
from dataclasses import dataclass, field
from typing import Any

from torch import Tensor, nn
from torch.optim import LBFGS, Optimizer
from torch.optim.lr_scheduler import ReduceLROnPlateau

from outsize.data.loading.loader import Loader
from outsize.training.job import Job
from outsize.training.stopping import Stopping
from outsize.training.validating import validate


@dataclass
class History:
    losses: list[float] = field(default_factory=list)
    validation_losses: dict[int, float] = field(default_factory=dict)


def train(
    job: Job,
    model: nn.Module,
    batches: Loader,
    held_out: Loader | None,
    stopping: Stopping,
    show: Callable[[History], None],
) -> tuple[History, str]:
    """Train until a rule is met, and tell which."""
    optimizer, scheduler = job.build_optimizer(model)
    model.train()
    history, reason = History(), None
    losses = history.losses
    for epoch in itertools.count(1):
        steps_before = len(losses)
        for batch in batches:
            losses.append(_take_step(job, model, optimizer, batch))
            del batch  # Or it would lie beside the next one.
            if isinstance(scheduler, ReduceLROnPlateau):
                scheduler.step(losses[-1])
            elif scheduler:
                scheduler.step()
            show(history)
            if reason := stopping.reason(len(losses), epoch - 1):
                break
        if len(losses) == steps_before:
            raise ValueError(
                f"`data` gave no batch in epoch {epoch}. A stream has to start anew each time it is called."
            )
        if held_out and reason != "interrupted":
            history.validation_losses[len(losses)] = validate(job, model, held_out)
            show(history)
        if reason := reason or stopping.reason(len(losses), epoch):
            return history, reason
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
