"""Trials of a job's loss, which leave no trace in its training."""

from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

from torch import Tensor, nn

from outsize.parallel.separability.trial import Trial
from outsize.parallel.separability.verdict import Separability, tried
from outsize.runtime import private
from outsize.training.attributes.undoing import snapshot, tensors_of, undone, writes_undone
from outsize.training.attributes.walk import Walk, walk
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.losses import outcome_of


class JobState:
    """What a forward pass changes in a job's objects, so that a trial leaves no trace and a step can begin again."""

    def __init__(self, job: Job | None, model: nn.Module) -> None:
        self._job, self._model = job, model
        self._found: Walk | None = None
        self._written: list[Tensor] = []

    @contextmanager
    def left_as_it_is(self) -> Iterator[None]:
        """The weights, the gradients, the buffers and the attributes."""
        self._found = walk(self._job, self._model)
        with undone(self._found), writes_undone() as operations:
            yield
        own = {private.storage_id(each.untyped_storage()) for each in tensors_of(self._found)}
        self._written = [each for each, _ in operations.before if private.storage_id(each.untyped_storage()) in own]

    def saved(self) -> Callable[[], None]:
        """Gives a function that goes back to now. It is quick: it copies only the tensors that the last trial wrote."""
        undo = snapshot(self._found) if self._found else None
        before = [(each, each.clone()) for each in self._written]

        def go_back() -> None:
            if undo:
                undo()
            for tensor, values in before:
                tensor.copy_(values)

        return go_back


def try_job(learner: Learner, state: JobState, batches: Sequence[tuple[Any, int]], key: str) -> Separability | None:
    """On some rows and the first of those. It is without autocast, whose rounding would hide a small difference."""

    def forward(batch: Any, trial: Trial) -> tuple[Tensor, Any]:
        outcome = outcome_of(learner.job, learner.model, batch, trial.note_arguments)
        return outcome.required_loss(), outcome.count

    def seed_alike() -> None:
        learner.generators.seed(f"{key},again")
        for seed in learner.framework_seeds():
            seed.detach().fill_(1)

    @contextmanager
    def apart() -> Iterator[Callable[[], None]]:
        with learner.random_numbers_apart(f"{learner.job.seed},trial,{key}"), state.left_as_it_is():
            yield seed_alike

    return tried(forward, [learner.model], batches, apart)
