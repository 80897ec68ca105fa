"""`fit` on copies of the model that stay equal."""

import dataclasses
import inspect
import time
from collections.abc import Generator
from contextlib import AbstractContextManager, ExitStack, nullcontext, suppress
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.loading.loader import Loader, settings_of
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard, LocalBatch
from outsize.data.samples import rows_of
from outsize.memory.budget import Budget
from outsize.parallel.all_gather import NotConcatenable, all_gather
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.local_batches import LocalBatches, for_sharding
from outsize.parallel.data_parallel.replica import InDoubt, Replica
from outsize.parallel.data_parallel.row_exchange import has_only_its_own, whole_batches_in_turn
from outsize.parallel.data_parallel.step_modes import StepMode, StepModeChooser, has_per_sample_loss, is_per_sample
from outsize.parallel.errors import RankError
from outsize.parallel.separability.counting import SAMPLES
from outsize.parallel.separability.job_trials import JobState, try_job
from outsize.parallel.slicing import can_be_sharded
from outsize.parallel.strategy import DistributedStrategy, copy_from_first
from outsize.runtime.rng import seed_of
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.training.library_losses import is_pretrained, pools_the_batch
from outsize.training.losses import Outcome, outcome_of
from outsize.training.metrics import MetricTotals, can_be_merged, named_metrics
from outsize.training.strategy import ControlRequests, StepResult

_EMBEDDINGS = nn.Embedding | nn.EmbeddingBag


class DataParallel(DistributedStrategy):
    """The data-parallel strategy.

    Each takes a part of every training batch, and every so many validation batches whole.

    Attributes:
        batch_group: The processes that share a batch with this one.
    """

    # Whether every process runs the same operations in the same order.
    runs_alike = False
    replica: Replica
    _validates_all = False
    _sharding: Settings | None = None
    _position = 0, 0

    def __init__(self, group: Communicator, scope: Budget) -> None:
        super().__init__(group, scope)
        self.batch_group, self._since_agreed = group, (time.monotonic(), 0.0)

    def loading(self, settings: Settings, learner: Learner) -> Settings:
        if not settings.is_evaluating:
            if not (settings.are_batches or settings.draws) and settings.samples_per_batch < self.batch_group.size:
                raise ValueError(
                    f"A batch of {settings.samples_per_batch} cannot keep {self.batch_group.size} processes busy: "
                    "`batch_size` is that of all together. Raise it, deal each sample with `spatial`, or split the "
                    "model with `stages`."
                )
            data_shard = settings.data_shard or (
                DataShard(self.batch_group.rank, self.batch_group.size) if can_be_sharded(settings) else None
            )
            self._sharding = dataclasses.replace(settings, data_shard=data_shard) if data_shard else None
            settings = for_sharding(settings) if data_shard else settings
        else:
            # An embedding with `max_norm` rewrites the rows that it looks up, in validation too.
            rewrites = any(
                getattr(each, "max_norm", None) for each in learner.model.modules() if isinstance(each, _EMBEDDINGS)
            )
            self._validates_all = self.runs_alike or rewrites or not can_be_merged(named_metrics(learner.job.metrics))
            if settings.data_shard and self._validates_all:
                raise ValueError(
                    'Each process has its own rows to validate on, which shard="weights" does not allow, '
                    "and which needs metrics that can be merged: functions, or those of TorchMetrics or Keras."
                )
            data_shard = settings.data_shard or (
                None
                if self._validates_all
                else DataShard(self.batch_group.rank, self.batch_group.size, takes_turns=True)
            )
        return dataclasses.replace(settings, data_shard=data_shard)

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        self.partition()
        self.replicate(learner.parameters)
        sharding = self._sharding and dataclasses.replace(self._sharding, device=learner.gpu or self._sharding.device)
        self._parts, self._state = LocalBatches(sharding, self.batch_group), JobState(learner.job, learner.model)
        self._chooser = StepModeChooser(
            self.batch_group, is_per_sample=_has_per_sample_loss(learner), say=self.notes.append
        )

    def partition(self) -> None:
        pass

    def replicate(self, parameters: list[Tensor]) -> None:
        self.replica = Replica(self.batch_group, self.learner.model, parameters, self.updates)
        self.replica.poll = lambda: self.has_request()
        self.replica.note = lambda: [
            time.monotonic() - self._since_agreed[0],
            self.accounts.figures(self._since_agreed[1]),
            self.path_taken(),
        ]

    def path_taken(self) -> int:
        """A checksum of what has to be the same in the forward passes of all processes."""
        return 0

    def with_weights(self) -> AbstractContextManager[None]:
        return nullcontext()

    def agree(self, history: History, control_requests: ControlRequests, data_seconds: float) -> ControlRequests:
        """After a steady step, all that is needed has come with its numbers and its gradients."""
        self._position = (history.position["epoch"], history.position["batch"]) if history.position else (0, 0)
        self._parts.end()
        notes, self.replica.notes = self.replica.notes, []
        self._since_agreed = time.monotonic() - history.seconds, data_seconds
        if len(notes) < self.size or self.replica.was_raised or history.step in history.validations:
            return super().agree(history, control_requests, data_seconds)
        self.step, history.seconds = history.step, notes[0][0]
        self.ranks = self.accounts.ranks([figures for _, figures, _ in notes])
        return ControlRequests(to_stop=False, to_save=False)

    def make_whole(self) -> None:
        self._parts.close()
        super().make_whole()

    def differentiate(self, learner: Learner, batch: Any) -> StepResult:
        self._parts.begin(batch, (self._position[0], self._position[1] + self.batch_in_step))
        with self.with_weights():
            if self._chooser.is_due(self.step + 1):
                self._try()
            stepped, go_back = None, self._state.saved()
            with suppress(InDoubt, NotConcatenable):
                stepped = self._step(self._chooser.way)
            if stepped is None:
                go_back()
                self._try(is_in_doubt=True)
                stepped = self._step(StepMode.WHOLE)
        if self._chooser.way is not StepMode.WHOLE and not self._parts.cuts:
            self._parts.stop_reading_ahead()
        self.spread_an_overflow()
        return stepped

    def _try(self, *, is_in_doubt: bool = False) -> None:
        batches = self._parts.for_a_trial(self._parts.own(checks=True), alike=self.runs_alike)
        found = try_job(self.learner, self._state, batches, f"step {self.step}")
        if found and not self._parts.are_rows:
            found = dataclasses.replace(found, dims=None)
        self._chooser.learn(found, self.step + 1, is_in_doubt=is_in_doubt)

    def _step(self, way: StepMode) -> StepResult:
        own, found = self._take(way), self._chooser.found
        with self.stepping(None if way is StepMode.WHOLE else own.samples):
            outcome = self._forward(own, way)
            loss, count, parts = outcome.required_loss(), outcome.count, outcome.detached_parts()
            terms = outcome.terms
            del outcome
            rule = found if found and way is StepMode.PARTS else self.replica.even_shares
            options: dict[str, Any] = {"scaled": self.learner.scaled, "runs_alike": self.runs_alike}
            stepped = self.replica.backward(loss, rule, samples=own.samples, count=count, parts=parts, **options)
        if len({path for *_, path in self.replica.notes}) > 1:
            raise RankError(
                'The processes have read the weights in different orders, which shard="weights" does not allow. A '
                'branch on the data does that, and so does dropping layers at random. Use shard="optimizer".'
            )
        self.accounts.samples += own.samples
        if self.learner.job.gradient_accumulation_steps == 1:
            return stepped if way is StepMode.PARTS else stepped._replace(terms=terms)
        counts, samples = zip(*self.batch_group.gather([terms, own.samples], "accumulating"), strict=True)
        if way is StepMode.WHOLE or (way is StepMode.GATHERED and terms is not None):
            return stepped._replace(terms=samples[0] if terms is None else terms)
        counts = tuple(each for each, rows in zip(counts, samples, strict=True) if rows)
        return stepped._replace(terms=sum(samples if None in counts else counts))

    def stepping(self, samples: int | None) -> AbstractContextManager[Any]:
        return self.replica.stepping(samples)

    def placed(self, batch: Any) -> Any:
        """As the model is to get it."""
        return batch

    def _take(self, way: StepMode) -> LocalBatch:
        if way is StepMode.WHOLE:
            self.seed(apart=False)
            return LocalBatch(whole := self._parts.whole(), rows_of(whole))
        self.seed(apart=True)
        return self._parts.own(checks=False)

    def _forward(self, own: LocalBatch, way: StepMode) -> Outcome:
        def join(arguments: Any) -> Any:
            assert self._chooser.found
            assert self._chooser.found.dims
            whole = all_gather(arguments, self._chooser.found.dims, self.batch_group, own.samples, self._parts.places())
            self.seed(apart=False, stage="loss")
            stack.enter_context(self.replica.norm.off())
            return whole

        if way is not StepMode.GATHERED:
            return self.learner.evaluate_alone(self.placed(own.batch))
        with ExitStack() as stack, self.learner.precision():
            return outcome_of(self.learner.job, self.learner.model, self.placed(own.batch), join)

    def seed(self, *, apart: bool, stage: str = "step") -> None:
        """The random numbers follow from the step, so nothing need be saved."""
        key = f"{self.learner.job.seed},{stage} {self.step}" + f".{self.batch_in_step}" * bool(self.batch_in_step)
        self.learner.generators.seed(key)
        seed_per_rank(
            f"{key},rank {self.batch_group.rank * apart}", self.learner.torch_generators, self.learner.framework_seeds()
        )

    def evaluate(self, learner: Learner, batch: Any) -> Outcome:
        if not learner.model.training:
            with self.with_weights():
                return learner.evaluate_alone(self.placed(batch))
        self._parts.begin(batch, (self._position[0], self._position[1] + self.batch_in_step))
        own = self._take(way := self._chooser.way)
        with self.with_weights(), self.stepping(None if way is StepMode.WHOLE else own.samples):
            return self._forward(own, way)

    def state_dict(self) -> dict[str, Any]:
        return {"separability": self._chooser.state_dict() | {"cuts": self._parts.cuts}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if saved := state.get("separability"):
            self._chooser.load_state_dict(saved)
            self._parts.cuts = saved["cuts"]

    def settle(self, history: History) -> None:
        """Buffers that are drawn at random, or that follow the data only now and then, may have drifted apart."""
        trained = set(map(id, self.learner.parameters))
        copy_from_first(self.group, [each for each in self.learner.model.buffers() if id(each) not in trained])

    def batches_to_validate(self, loader: Loader) -> Generator[tuple[Any, int], None, None]:
        """Where each process has its own rows, they are exchanged, unless all that is measured is a plain mean."""
        settings, found = settings_of(loader), self._chooser.found
        is_plain_mean = self._chooser.way is StepMode.PARTS and found is not None and SAMPLES in (found.counts or ())
        has_functions = any(map(inspect.isroutine, named_metrics(self.learner.job.metrics).values()))
        if has_only_its_own(settings) and self.batch_group.size > 1 and (has_functions or not is_plain_mean):
            return whole_batches_in_turn(settings, self.batch_group)
        return super().batches_to_validate(loader)

    def result_of(self, tally: MetricTotals) -> dict[str, float]:
        if self._validates_all:
            return self.batch_group.announce(tally.result(), 0)
        counts = self.batch_group.gather(tally.samples, "validating")
        tallied = [rank for rank, samples in enumerate(counts) if samples] or [0]
        states = [self.batch_group.share(tally.state(), rank) for rank in tallied[1:]]
        if self.batch_group.rank == tallied[0]:
            tally.absorb(states)
        return self.batch_group.announce(tally.result() if self.batch_group.rank == tallied[0] else None, tallied[0])


def _has_per_sample_loss(learner: Learner) -> bool:
    """With `pad`, nearly any loss is taken sample by sample."""
    job = learner.job
    if job.loss is None:
        return has_per_sample_loss(learner.model) and not job.step and not is_pretrained(learner.model)
    return is_per_sample(job.loss) or bool(job.loading[0].samples.padding and not pools_the_batch(job.loss))


def seed_per_rank(key: str, generators: list[torch.Generator], framework_seeds: list[Tensor]) -> None:
    """Or each process would drop out the same units."""
    for generator in generators:
        generator.manual_seed(seed_of(key))
    for number, seed in enumerate(framework_seeds):
        seed.detach().copy_(torch.tensor([seed_of(key, number) % 2**30, 0], device="cpu"))
