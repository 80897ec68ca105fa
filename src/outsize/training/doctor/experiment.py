"""Short trainings from one starting point, on a model that is as it was afterwards."""

import copy
import itertools
import math
import statistics
import time
from collections.abc import Callable, Iterator, Sequence
from contextlib import contextmanager
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.samples import copied
from outsize.runtime.frameworks import framework_of
from outsize.runtime.rng import Generators
from outsize.training.attributes.undoing import undone
from outsize.training.attributes.values import tensors_in
from outsize.training.attributes.walk import walk
from outsize.training.job import Job
from outsize.training.layers import Layers
from outsize.training.learner import Learner

_STEPS_OF_A_SCHEDULE = 10_000


class Experiment:
    """Short trainings of a job from one starting point.

    It works on the model itself and not on a copy, since a job's functions may hold that model.

    Attributes:
        batches: The job's first ones. A check that finds a remedy may put others in their place.
        rates: For each of the optimizer's groups, the highest learning rate of its schedule.
        steps: Of one experiment.
        factor: Of the rates, for the checks that come after the sweep.
    """

    def __init__(
        self, job: Job, model: nn.Module, gpu: torch.device | None, batches: list[Any], deadline: float
    ) -> None:
        self.job, self.model, self.gpu, self.batches, self.deadline = job, model, gpu, batches, deadline
        self.layers, self.steps, self.factor = Layers(model), len(batches), 1.0
        self.notes: list[str] = []
        self._start: list[tuple[Tensor, Tensor]] = []
        self._undo: Callable[[], None] = lambda: None
        first, second = (Learner(job, model, gpu, apart=True) for _ in range(2))
        # The job's function may hand out an optimizer that exists already.
        shared = filter(None, [first.optimizer, first.scheduler]) if first.optimizer is second.optimizer else ()
        self._shared = [(each, copy.deepcopy(each.state_dict())) for each in shared]
        self._trained = first.parameters
        self.rates, self._warms_up = _peak_rates(first)

    @contextmanager
    def borrowed(self) -> Iterator[None]:
        model: Any = self.model
        modes = [(module, module.training) for module in model.modules()]
        gradients = [(parameter, parameter.grad) for parameter in self._trained]
        found = walk(self.job, model)
        framework = framework_of(model)
        state = [
            *model.parameters(),
            *model.buffers(),
            *(each for at, value in found.data.items() if not at.is_in_the_data for each in tensors_in(value)),
            *self._trained,
            *framework.state(model) * (not framework.is_plain_torch),
            *framework.seeds(model),
        ]
        self._start = [(each, each.detach().clone()) for each in {id(each): each for each in state}.values()]
        try:
            generators = Generators((model, self.job.loss, self.job.step) if framework.is_plain_torch else None)
            with generators.seeded("doctor"), undone(found) as self._undo:
                yield
        finally:
            self._restore()
            for parameter, gradient in gradients:
                parameter.grad = gradient
            for module, was_training in modes:
                module.train(was_training)

    @property
    def has_time(self) -> bool:
        return time.monotonic() < self.deadline

    def fresh(self) -> Learner:
        """At the start, with the same random numbers each time, and with no schedule."""
        self._restore()
        self.model.zero_grad()
        learner = Learner(self.job, self.model.train(), self.gpu, apart=True)
        learner.drop_schedule()
        learner.generators.seed("doctor")
        return learner

    def some(self, count: int, batches: Sequence[Any] | None = None) -> Iterator[Any]:
        """Copies, since a step may change its batch."""
        return map(copied, itertools.islice(itertools.cycle(batches or self.batches), count))

    def train(
        self, factor: float, batches: Sequence[Any] | None = None, steps: int | None = None
    ) -> tuple[Learner, float]:
        """And the mean loss over the last third of the steps, which is infinite if it diverged."""
        learner, losses, steps = self.fresh(), [], steps or self.steps
        for step, batch in enumerate(self.some(steps, batches), 1):
            warmth = min(1.0, 3 * step / steps) if self._warms_up else 1.0
            learner.adapter.set_rates([rate * factor * warmth for rate in self.rates])
            if not (stepped := learner.step(batch)).is_finite:
                return learner, math.inf
            losses.append(stepped.loss)
        return learner, statistics.fmean(losses[-max(1, steps // 3) :])

    def loss(self, learner: Learner, batches: Sequence[Any] | None = None) -> float:
        """With no step taken, on the very batches that score an experiment. Others would differ by more than a low
        learning rate gains."""
        batches = batches or self.batches
        last = [batches[at % len(batches)] for at in range(self.steps)][-max(1, self.steps // 3) :]
        with torch.no_grad():
            found = [learner.evaluate(batch).loss for batch in self.some(len(last), last)]
        return statistics.fmean(math.nan if loss is None else float(loss) for loss in found)

    def _restore(self) -> None:
        self._undo()
        for each, state in self._shared:
            each.load_state_dict(copy.deepcopy(state))
        for tensor, start in self._start:
            if 0 not in tensor.stride():  # An expanded one cannot have been written to.
                tensor.detach().copy_(start)


def _peak_rates(learner: Learner) -> tuple[list[float], bool]:
    """And whether the schedule begins well below them."""
    schedule = learner.adapter.scheduled_rates(learner.scheduler, _STEPS_OF_A_SCHEDULE)
    peaks = list(map(max, zip(*schedule, strict=True)))
    return peaks, bool(peaks) and max(schedule[0]) < max(peaks) / 2
