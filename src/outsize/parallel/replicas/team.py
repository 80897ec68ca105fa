"""`fit` on copies of the model that stay equal."""

import dataclasses
from contextlib import AbstractContextManager, nullcontext
from typing import Any

import torch
from torch import Tensor

from outsize.data.loading.dealing import Hand, Portion
from outsize.data.loading.settings import Settings
from outsize.data.order import seed_of
from outsize.parallel import counting
from outsize.parallel.portions import can_be_dealt, portion_of
from outsize.parallel.replicas.replica import Replica
from outsize.parallel.together import Together, copy_from_first
from outsize.training.history import History
from outsize.training.learner import Learner, Stepped
from outsize.training.losses import Outcome
from outsize.training.metrics import Tally, can_be_merged, named_metrics


class Replicas(Together):
    """Each takes a part of every training batch, and every so many validation batches whole."""

    # Whether every process runs the same operations in the same order.
    runs_alike = False
    replica: Replica
    _validates_all = False

    def loading(self, settings: Settings, learner: Learner) -> Settings:
        if not settings.is_evaluating:
            if not settings.are_batches and settings.samples_per_batch < self.size:
                raise ValueError(
                    f"A batch of {settings.samples_per_batch} cannot keep {self.size} processes busy: `batch_size` "
                    "is that of all together. Raise it, or split the model and not the batch, with `stages`."
                )
            hand = settings.hand or (Hand(self.rank, self.size) if can_be_dealt(settings) else None)
        else:
            self._validates_all = self.runs_alike or not can_be_merged(named_metrics(learner.job.metrics))
            if settings.hand and self._validates_all:
                raise ValueError(
                    'Each process has its own rows to validate on, which shard="weights" does not allow, '
                    "and which needs metrics that can be merged: functions, or those of TorchMetrics or Keras."
                )
            hand = settings.hand or (None if self._validates_all else Hand(self.rank, self.size, takes_turns=True))
        return dataclasses.replace(settings, hand=hand)

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        self.deal_out()
        self.replica = Replica(self.group, learner.model, learner.parameters, self.updates)

    def deal_out(self) -> None:
        pass

    def with_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def differentiate(self, learner: Learner, batch: Any) -> Stepped:
        own = self.take(batch)
        with self.with_weights(), self.replica.stepping(own.samples):
            with counting.noting_keras_masks() as masks:
                outcome = learner.evaluate_alone(own.batch)
            loss, count = outcome.required_loss(), counting.count_of(outcome, own.samples, masks)
            parts = outcome.detached_parts()
            del outcome
            stepped = self.replica.backward(loss, count, parts, learner.scaled, runs_alike=self.runs_alike)
        self.spread_an_overflow()
        return stepped

    def take(self, batch: Any) -> Portion:
        """This process's part, and the random numbers for it. Both follow from the step, so nothing need be saved."""
        own, key = self._portion(batch), f"{self.learner.job.seed},step {self.step}"
        self.accounts.samples += own.samples
        self.learner.generators.seed(key)
        draw_apart(f"{key},rank {self.rank}", self.learner.torch_generators, self.learner.keras_seeds())
        return own

    def _portion(self, batch: Any) -> Portion:
        return batch if isinstance(batch, Portion) else portion_of(batch, Hand(self.rank, self.size))

    def evaluate(self, learner: Learner, batch: Any) -> Outcome:
        if not learner.model.training:
            with self.with_weights():
                return learner.evaluate_alone(batch)
        own = self._portion(batch)
        with self.with_weights(), self.replica.stepping(own.samples):
            return learner.evaluate_alone(own.batch)

    def settle(self, history: History) -> None:
        """Buffers other than those of batch norms may have drifted apart."""
        trained = set(map(id, self.learner.parameters))
        copy_from_first(self.group, [each for each in self.learner.model.buffers() if id(each) not in trained])

    def result_of(self, tally: Tally) -> dict[str, float]:
        if self._validates_all:
            return self.group.announce(tally.result(), 0)
        counts = self.group.gather(tally.samples, "validating")
        tallied = [rank for rank, samples in enumerate(counts) if samples] or [0]
        states = [self.group.share(tally.state(), rank) for rank in tallied[1:]]
        if self.rank == tallied[0]:
            tally.absorb(states)
        return self.group.announce(tally.result() if self.rank == tallied[0] else None, tallied[0])


def draw_apart(key: str, generators: list[torch.Generator], keras_seeds: list[Tensor]) -> None:
    """Or each process would drop out the same units."""
    for generator in generators:
        generator.manual_seed(seed_of(key))
    for number, seed in enumerate(keras_seeds):
        seed.detach().copy_(torch.tensor([seed_of(key, number) % 2**30, 0], device="cpu"))
