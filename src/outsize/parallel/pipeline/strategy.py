"""`fit` on a model that is split into stages or branches."""

import dataclasses
from collections.abc import Sequence
from contextlib import nullcontext
from typing import Any, NamedTuple

import torch

from outsize.data.loading.sharding import DataShard
from outsize.data.samples import rows_of
from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.pipeline.partitioned_model import PartitionedModel
from outsize.parallel.pipeline.remote_ops import location
from outsize.parallel.pipeline.units import BranchCalls, Branches, WeightUses
from outsize.parallel.separability import counting
from outsize.parallel.separability.job_trials import JobState, try_job
from outsize.parallel.separability.verdict import Separability, agreed
from outsize.parallel.slicing import RowRange, first_rows, local_batch_of
from outsize.parallel.strategy import DistributedStrategy
from outsize.runtime.frameworks import framework_of, hidden_layers
from outsize.training.learner import Learner
from outsize.training.losses import Outcome
from outsize.training.metrics import MetricTotals
from outsize.training.strategy import StepResult


class _Pass(NamedTuple):
    """A forward pass on one micro-batch."""

    outcome: Outcome
    samples: int
    counts: Any


class ModelParallel(DistributedStrategy):
    """The strategy for pipeline stages and for branches. Every rank loads the whole batch."""

    _model: PartitionedModel
    _rule: Separability | None

    def __init__(self, group: Communicator, scope: Budget, branches: Branches | None, micro_batches: int) -> None:
        super().__init__(group, scope)
        scope.store_everything()
        self._branches, self._micro_batches = branches, micro_batches

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        self._state = JobState(learner.job, learner.model)
        self._rule = self._try_micro_batches() if self._micro_batches > 1 else None
        units = BranchCalls(self._branches, learner.model) if self._branches else WeightUses()
        is_concurrent = bool(self._branches) or self._micro_batches > 1
        self._model = PartitionedModel(self.group, self.ownership, units, is_concurrent=is_concurrent)
        moments = 1 if "SGD" in type(getattr(learner.optimizer, "inner", learner.optimizer)).__name__ else 2
        self._model.partition(
            self.state_tensors(), self._dry_run, dict.fromkeys(map(id, learner.parameters), 2 + moments)
        )
        self.shard_the_optimizer({id(each): self.holder_of(each) or 0 for each in learner.parameters})
        self._tell_of_micro_batches()

    def _try_micro_batches(self) -> Separability | None:
        """How their losses add up, while every process still has the whole model."""
        self.learner.model.train()
        rows = rows_of(batch := self.first_batch())
        count = max(2, rows // self._micro_batches)
        start = min(count * self.rank, max(0, rows - count))
        pair = [local_batch_of(batch, RowRange(0, 1, start=start, count=each)) for each in (count, first_rows(count))]
        found = agreed(self.group, try_job(self.learner, self._state, pair, "micro-batches"))
        if found and found.counts and not found.fault:
            return found.settled()
        self._give_up_micro_batches((found and found.fault) or "the first batch does not tell how their losses add up")
        return None

    def _give_up_micro_batches(self, cause: str) -> None:
        self._micro_batches, self._rule = 1, None
        self.notes.append(f"Batches are not cut into `micro_batches`, since {cause}.")

    def _dry_run(self) -> None:
        learner = self.learner
        with learner.random_numbers_apart("rehearsal"), self._state.left_as_it_is():
            learner.evaluate_alone(self.first_batch())

    def with_values(self, tensor: Any) -> Any:
        return self._model.everywhere(tensor)

    def make_whole(self) -> None:
        self._model.install_placeholders()
        super().make_whole()

    def _tell_of_micro_batches(self) -> None:
        layers = [*self.learner.model.modules(), *hidden_layers(self.learner.model)]
        norms = [layer for layer in layers if "BatchNorm" in type(layer).__name__]
        if self._micro_batches > 1 and norms:
            self.notes.append(
                "With `micro_batches`, the model's batch norms use the statistics of each micro-batch, so the results "
                "differ from one process's."
            )

    def differentiate(self, learner: Learner, batch: Any) -> StepResult:
        self.accounts.samples += (rows := rows_of(batch))
        count = min(rows, self._micro_batches)
        local_batches = (
            [local_batch_of(batch, DataShard(at, count)) for at in range(count)] if count > 1 else [(batch, rows)]
        )
        with self._model.with_placeholders():
            passes = [self._forward(*each) for each in local_batches]
            with self._model.running_remotely():
                shares = self._shares(passes)
            if shares is None:
                self._give_up_micro_batches("their losses do not add up as those of the first batch did")
                passes, shares = [self._forward(batch, rows)], [1.0]
            with self._model.running_remotely():
                stepped = self._backward([each.outcome for each in passes], shares)
            gradients = [
                None if each.grad is None else self._model.at(each.grad, self.updaters[id(each)])
                for each in learner.parameters
            ]
            self._settle_new_buffers()
        for parameter, gradient in zip(learner.parameters, gradients, strict=True):
            parameter.grad = gradient
        for tensor in self.state_tensors():
            tensor.grad = None if tensor.grad is not None and location(tensor.grad) else tensor.grad
        self.spread_an_overflow()
        return stepped

    def _forward(self, batch: Any, samples: int) -> _Pass:
        with self._model.forward_pass(), counting.Counts() if self._rule else nullcontext() as counts:
            outcome = self.learner.evaluate_alone(batch)
        return _Pass(dataclasses.replace(outcome, output=None), samples, counts)  # Or the output would stay to the end.

    def _shares(self, passes: list[_Pass]) -> list[float] | None:
        if not self._rule or len(passes) == 1:
            return [1.0]
        counts = [each.counts.values(each.samples, each.outcome.count, self._rule.wanted) for each in passes]
        return self._rule.shares(counts, {site for each in passes for site in each.counts.sites()})

    def _backward(self, outcomes: Sequence[Outcome], shares: list[float]) -> StepResult:
        losses = [each.required_loss() for each in outcomes]
        scaled = [self.learner.scaled(loss * share) for loss, share in zip(losses, shares, strict=True) if share]
        if scaled:
            torch.autograd.backward(scaled)
        value = counting.weighted([float(loss.detach()) for loss in losses], shares)
        parts = {
            name: counting.weighted([float(each.parts[name].detach()) for each in outcomes], shares)
            for name in outcomes[0].parts
        }
        return StepResult.of_numbers(value, parts, None if any(shares) else 0)

    def _settle_new_buffers(self) -> None:
        """A forward pass may put another tensor in a buffer's place."""
        for module in self.learner.model.modules():
            for name, buffer in list(module.named_buffers(recurse=False)):
                if self.holder_of(buffer) is None and location(buffer):
                    setattr(module, name, self._model.everywhere(buffer))

    def evaluate(self, learner: Learner, batch: Any) -> Outcome:
        with self._model.with_placeholders():
            with self._model.forward_pass():
                outcome = learner.evaluate_alone(batch)
            if not learner.job.metrics and not framework_of(learner.model).compiled(learner.model):
                outcome.output = None
            self._settle_new_buffers()
            names = ("loss", "count", "parts", "output", "target")
            return dataclasses.replace(
                outcome, **{name: self._model.everywhere(getattr(outcome, name)) for name in names}
            )

    def result_of(self, tally: MetricTotals) -> dict[str, float]:
        return self.group.announce(tally.result(), 0)
