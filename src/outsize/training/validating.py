"""The loss and the metrics on data that is held out."""

from collections.abc import Callable, Iterator
from contextlib import closing, contextmanager

import torch
from torch import nn

from outsize.data.loading.loader import Loader, settings_of
from outsize.training.learner import Learner
from outsize.training.losses import Outcome
from outsize.training.metrics import MetricTotals, named_metrics


def validate(
    learner: Learner, loader: Loader, must_stop: Callable[[], bool], look: Callable[[Outcome], None] = lambda _: None
) -> dict[str, float] | None:
    """Each sample counts once, and nothing about the training changes. `None` if it was stopped."""
    job, settings = learner.job, settings_of(loader)
    tally = MetricTotals(named_metrics(job.metrics), learner.model, learner.gpu, job.loss, settings.samples.padding)
    loader.load_state_dict(loader.state_dict() | {"epoch": 0, "batch": 0})  # The same random numbers each time.
    batches = learner.strategy.batches_to_validate(loader)
    with (
        closing(batches),
        evaluating(learner.model, settings.batch_transform),
        learner.random_numbers_apart(f"{job.seed},validation"),
        torch.no_grad(),
    ):
        for batch, samples in batches:
            if must_stop():
                return None
            tally.add(outcome := learner.evaluate(batch), samples)
            look(outcome)
            del batch, outcome
        return learner.strategy.result_of(tally)


@contextmanager
def evaluating(*things: object) -> Iterator[None]:
    roots = [thing for thing in things if isinstance(thing, nn.Module)]
    modes = [(module, module.training) for root in roots for module in root.modules()]
    try:
        for root in roots:
            root.eval()
        yield
    finally:
        for module, was_training in modes:
            module.train(was_training)
