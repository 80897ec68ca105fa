"""A second copy of the model, which learns from new examples mixed with old data, and is scored."""

import itertools
import math
from collections.abc import Iterator
from contextlib import ExitStack, closing
from dataclasses import dataclass
from typing import Any

import torch
from torch import Tensor

from outsize.data.loading.loader import loader_with
from outsize.data.loading.settings import Settings
from outsize.data.samples import rows_of
from outsize.runtime.frameworks import framework_of
from outsize.serving import batch_trees
from outsize.serving.preprocessing import Preprocessing
from outsize.training.evaluation_data import for_validation
from outsize.training.job import Job
from outsize.training.learner import Learner
from outsize.training.losses import outcome_of
from outsize.training.validating import evaluating

_MOST_SCORED = 5000


@dataclass(frozen=True)
class Score:
    """A model's score on some examples. Lower is better.

    Attributes:
        value: The share that is classified wrongly if the targets are classes, and otherwise the loss.
    """

    value: float
    count: int
    is_error_rate: bool

    @property
    def noise(self) -> float:
        """About its standard error."""
        spread = math.sqrt(self.value * (1 - self.value)) if self.is_error_rate else abs(self.value)
        return spread / math.sqrt(self.count)


class Candidate:
    """The copy of the model that is trained and scored."""

    def __init__(self, job: Job, model: Any, gpu: torch.device | None) -> None:
        self._job, self.model, self._gpu = job, model, gpu
        self.preprocessing = Preprocessing(job)
        validation, _ = for_validation(job, gpu)
        assert validation
        self._validation = validation

    def train(self, groups: list[list[Any]], steps: int, rate: float | None, seed: int) -> None:
        """Each step has a batch of each group of samples, and one of the job's own data. The rate falls to 0."""
        learner, own = Learner(self._job, self.model.train(), self._gpu, apart=True), self._job.loading[0]
        learner.drop_schedule()
        rates = [
            rate or group.get("initial_lr", group.get("lr", learner.learning_rate))
            for group in learner.optimizer.param_groups
        ]
        loadings = [self.preprocessing.settings_for(each, own, shuffle=True) for each in groups if each]
        with ExitStack() as stack:
            streams = [stack.enter_context(closing(self._endless(each, seed))) for each in [*loadings, own]]
            for step in range(steps):
                learner.adapter.set_rates([each * (1 - step / steps) for each in rates])
                if not all(learner.step(batch).is_finite for batch in _joined([next(each) for each in streams])):
                    raise FloatingPointError("the loss is not finite")

    def score(self, samples: list[Any] | None) -> Score | None:
        """On those, or else on the job's validation."""
        settings = self._validation
        if samples is not None:
            if not samples:
                return None
            settings = self.preprocessing.settings_for(samples, settings, shuffle=False)
        total, count, is_error_rate = 0.0, 0, False
        with (
            loader_with(settings, device=self._gpu, num_workers=0) as loader,
            evaluating(self.model, settings.batch_transform),
            torch.no_grad(),
        ):
            for batch in loader:
                if count >= _MOST_SCORED:
                    break
                outcome, rows = outcome_of(self._job, self.model, batch), rows_of(batch)
                errors = _errors(
                    outcome.output, outcome.target, has_channels_last=framework_of(self.model).channels_last
                )
                is_error_rate = errors is not None
                total, count = total + rows * float(outcome.required_loss() if errors is None else errors), count + rows
        return Score(total / count, count, is_error_rate)

    def _endless(self, settings: Settings, seed: int) -> Any:
        with loader_with(settings, device=self._gpu, num_workers=0, feeders=()) as loader:
            loader.load_state_dict(loader.state_dict() | {"epoch": seed})
            yield from itertools.chain.from_iterable(itertools.repeat(loader))


def _joined(batches: list[Any]) -> Iterator[Any]:
    """As one if their shapes allow, so that batch norms see old and new together."""
    shapes = [batch_trees.sample_shapes(each) for each in batches]
    return iter([batch_trees.joined(batches)] if all(each == shapes[0] for each in shapes) else batches)


def _errors(output: Any, target: Any, *, has_channels_last: bool) -> Tensor | None:
    if (
        not (isinstance(output, Tensor) and isinstance(target, Tensor))
        or target.is_floating_point()
        or output.dim() < 2
    ):
        return None
    labels = output.argmax(axis := -1 if has_channels_last else 1)
    if output.shape[axis] < 2 or labels.numel() != target.numel():
        return None
    return (labels != target.reshape(labels.shape))[target.reshape(labels.shape) >= 0].float().mean()
