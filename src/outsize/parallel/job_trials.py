"""Trials of a job's loss, which leave no trace in its training."""

from collections.abc import Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from outsize.parallel.separability import Separability, tried
from outsize.parallel.trial import Trial
from outsize.training.attributes.undoing import undone, writes_undone
from outsize.training.attributes.walk import walk
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.losses import outcome_of


def try_job(learner: Learner, batches: Sequence[tuple[Any, int]], key: str) -> Separability | None:
    """On some rows and the first of those. It is without autocast, whose rounding would hide a small difference."""

    def forward(batch: Any, trial: Trial) -> tuple[Tensor, Any]:
        outcome = outcome_of(learner.job, learner.model, batch, trial.note_arguments)
        return outcome.required_loss(), outcome.count

    @contextmanager
    def apart() -> Iterator[None]:
        with (
            learner.random_numbers_apart(f"{learner.job.seed},trial,{key}"),
            leaving_no_trace(learner.job, learner.model),
        ):
            yield

    return tried(forward, [learner.model], batches, apart)


@contextmanager
def leaving_no_trace(job: Job | None, model: nn.Module) -> Iterator[None]:
    """In the weights, the gradients, the buffers, and the attributes of the job's objects."""
    with undone(walk(job, model)), writes_undone():
        yield
