"""`fit` with each sample dealt among some ranks, and each batch shared among such groups."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch

from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.spatial.dealer import Dealer
from outsize.parallel.spatial.kept import gather_what_is_kept
from outsize.runtime.frameworks import framework_of
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.training.losses import Outcome
from outsize.training.metrics import MetricTotals
from outsize.training.strategy import StepResult


class SpatialParallel(DataParallel):
    """Ranks that follow each other share a sample, since those are likely to be on one machine."""

    def __init__(self, group: Communicator, scope: Budget, parts: int) -> None:
        super().__init__(group, scope)
        first = self.rank - self.rank % parts
        self._sample_group = group.subgroup(range(first, first + parts))
        self.batch_group = group.subgroup(range(self.rank % parts, self.size, parts))

    def begin(self, learner: Learner) -> None:
        for group in (self._sample_group, self.batch_group) if learner.gpu else ():
            group.use_gpu(learner.gpu)  # type: ignore[arg-type]
        self._dealer = Dealer(self._sample_group, learner.gpu or torch.device("cpu"), self.notes.append)
        super().begin(learner)

    def stepping(self, samples: int | None) -> AbstractContextManager[Any]:
        """A norm's sums are merged among the ranks of a sample in any case."""
        return super().stepping(samples) if self.batch_group.size > 1 else nullcontext()

    def placed(self, batch: Any) -> Any:
        model = self.learner.model
        return self._dealer.dealt(batch, channels_last=framework_of(model).has_channels_last(model))

    def differentiate(self, learner: Learner, batch: Any) -> StepResult:
        with self._dealer.running_the_model():
            stepped = super().differentiate(learner, batch)
        if learner.gpu:  # What every rank computes for itself may round differently there.
            self._sample_group.broadcast([each.grad for each in learner.parameters if each.grad is not None], 0)
        return stepped

    def settle(self, history: History) -> None:
        self.make_attributes_plain()
        super().settle(history)

    def make_whole(self) -> None:
        self.make_attributes_plain()
        super().make_whole()

    def make_attributes_plain(self) -> None:
        gather_what_is_kept(self._dealer, self.learner.job, self.learner.model)

    def result_of(self, tally: MetricTotals) -> dict[str, float]:
        self.make_attributes_plain()
        return self.group.announce(super().result_of(tally), 0)

    def with_values(self, tensor: Any) -> Any:
        return self._dealer.whole(tensor)

    def evaluate(self, learner: Learner, batch: Any) -> Outcome:
        """The metrics get plain tensors."""
        with self._dealer.running_the_model():
            outcome = super().evaluate(learner, batch)
        names = ("input", "output", "target", "weight")
        return dataclasses.replace(outcome, **{name: self._dealer.whole(getattr(outcome, name)) for name in names})
