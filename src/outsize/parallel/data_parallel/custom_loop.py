"""`replicas`: a loop of the user's, on copies of the model that stay equal."""

import sys
import warnings
from collections.abc import Iterable, Iterator
from contextlib import ExitStack, closing, contextmanager
from dataclasses import replace
from pathlib import Path
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.loading.loader import Loader, loader_with, settings_of
from outsize.data.loading.sharding import DataShard
from outsize.memory.budget import budget
from outsize.memory.dispatch.mode import DispatchMode
from outsize.parallel import resources
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import USUAL_TIMEOUT, joined
from outsize.parallel.data_parallel.local_batches import LocalBatches, for_sharding
from outsize.parallel.data_parallel.replica import InDoubt, Replica
from outsize.parallel.data_parallel.step_modes import slow_note
from outsize.parallel.data_parallel.strategy import seed_per_rank
from outsize.parallel.separability.counting import STATED
from outsize.parallel.separability.trial import Record, Trial
from outsize.parallel.separability.verdict import Separability, agreed, judged
from outsize.parallel.slicing import can_be_sharded, first_rows
from outsize.parallel.strategy import broadcast_from_first, copy_from_first, distinct, weights_and_buffers
from outsize.runtime import private
from outsize.runtime.frameworks import framework_of
from outsize.runtime.rng import Generators
from outsize.training.durations import Duration, seconds_of

_END, _MOST_TRIALS = object(), 10


@contextmanager
def replicas(
    model: nn.Module, *others: nn.Module | Tensor, timeout: Duration = USUAL_TIMEOUT, trial: bool = True
) -> Iterator["SingleRank"]:
    """Share each batch of your own loop among the processes of `outsize run --processes` or `torchrun`.

    ```python
    with outsize.replicas(model) as team:
        for inputs, targets in team.parts(loader):
            optimizer.zero_grad()
            loss = team.backward(loss_fn(model(inputs), targets))
            optimizer.step()
    ```

    In a process that is alone, it is the plain loop.

    Args:
        model: Every process gets the first one's weights. If it is on a GPU, it moves to this process's own.
        others: Whatever else is trained, such as a second network or a loss's own parameter.
        timeout: A process that keeps the others waiting this long counts as hung.
        trial: Check on the first batch that the loss can be taken in parts. Without that, `backward` needs its `count`.

    Yields:
        The team. `parts(batches)` gives this process's part of each batch, and `backward(loss)` adds the whole
        batch's gradients and gives its loss. `rank` and `size` tell which process this is, and of how many.

    Raises:
        ValueError: A later batch shows that the loss cannot be taken in parts after all.
        RankError: Another process has died, hangs or has failed.
    """
    if not isinstance(model, nn.Module):
        raise TypeError(f"`replicas` takes a model, not an object of type {type(model).__name__}.")
    seconds = seconds_of("timeout", timeout)
    if (rank_info := RankInfo.from_environment()) is None:
        yield SingleRank()
        return
    with (
        joined(rank_info, seconds) as group,
        resources.own_threads(rank_info, take_turns=False),
        ExitStack() as loaders,
    ):
        modules = nn.ModuleList([model, *(each for each in others if isinstance(each, nn.Module))])
        if gpu := resources.own_gpu(resources.first_gpu(model), rank_info):
            modules.to(gpu)
            group.use_gpu(gpu)
        loose = [each for each in others if isinstance(each, Tensor)]
        tensors = distinct([*(each for module in modules for each in weights_and_buffers(module)), *loose])
        broadcast_from_first(group, tensors)
        parameters = [each for each in tensors if isinstance(each, nn.Parameter) or each.requires_grad]
        yield (strategy := MultiRank(group, modules, parameters, loaders, trial=trial))
        strategy.end_trial()


class SingleRank:
    """The team that `replicas` gives to a process that is alone. `MultiRank` has the same face.

    Attributes:
        rank: This process's number, from 0.
        size: How many processes there are.
    """

    rank, size = 0, 1

    def parts(self, batches: Iterable[Any]) -> Iterator[Any]:
        """This process's part of each batch. An `outsize.Loader` makes only that, and any other batch is cut.

        The first process gets the first batch whole, to check that the loss can be taken in parts. If it cannot, all
        get every batch whole.
        """
        return iter(batches)

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> float:
        """Add the whole batch's gradients to the model's, and give its loss.

        Args:
            loss: Of what `parts` has given.
            count: What that is a mean over. It is needed only where an error asks for it.
        """
        loss.backward()
        return float(loss.detach())


class MultiRank(SingleRank):
    """The team of a process that is one of several.

    The loop's body cannot be run again, so its trial is a real step: the first process takes the whole batch and
    alone gives the gradient, and then the others take its first rows.
    """

    def __init__(
        self, group: Communicator, models: nn.ModuleList, parameters: list[Tensor], stack: ExitStack, *, trial: bool
    ) -> None:
        self.rank, self.size, self._data_shard = group.rank, group.size, DataShard(group.rank, group.size)
        self._group, self._models, self._replica = group, models, Replica(group, models, parameters)
        self._seeds = [seed for model in models for seed in framework_of(model).seeds(model)]
        self._key, self._draws = group.announce(torch.initial_seed() + int(torch.randint(2**31, ())), 0), 0
        self._stack, self._sharded = stack, dict[Loader, tuple[Loader, LocalBatches]]()
        self._samples: int | None = None
        self._rules: dict[str, Separability | None] = {}  # By where `backward` is called.
        self._is_whole, self._trials, self._may_try = False, 0, trial
        self._trial: Trial | None = None
        self._first_record: Record | None = None
        stack.enter_context(self._replica.stepping(1))
        for model in models:  # A branch that it takes only now and then is no reason to refuse a step.
            stack.enter_context(model.register_forward_pre_hook(lambda *_: self._go_deeper(1)))
            stack.enter_context(model.register_forward_hook(lambda *_: self._go_deeper(-1), always_call=True))
        self._in_trial = stack.enter_context(ExitStack())

    def parts(self, batches: Iterable[Any]) -> Iterator[Any]:
        may_learn = self._may_try
        for number, parts in enumerate(self._batches(batches)):
            is_due = not self._rules or not all(rule and rule.counts for rule in self._rules.values())
            own = None if self._is_whole else parts.own(checks=not number)
            if own and is_due and may_learn and torch.is_grad_enabled():
                trials = self._trials
                yield self._begin_trial(parts)
                self.end_trial()
                may_learn = self._trials > trials or any(model.training for model in self._models)
                continue
            self._samples = own.samples if own else 1
            self._replica.norm.begin(own.samples if own else None)
            self._seed(self.rank if own else 0)
            yield own.batch if own else parts.whole()

    def _batches(self, batches: Iterable[Any]) -> Iterator[LocalBatches]:
        self.end_trial()
        if isinstance(batches, Loader) and can_be_sharded(settings_of(batches)):
            if batches not in self._sharded:
                sharding = self._stack.enter_context(
                    loader_with(for_sharding(settings_of(batches)), data_shard=self._data_shard)
                )
                sharding.load_state_dict(batches.state_dict())
                parts = self._stack.enter_context(
                    closing(LocalBatches(replace(settings_of(batches), data_shard=self._data_shard), self._group))
                )
                self._sharded[batches] = sharding, parts
            sharding, parts = self._sharded[batches]
            for local_batch in sharding:
                batches.load_state_dict(state := sharding.state_dict())
                parts.begin(local_batch, (state["epoch"], state["batch"] - 1))
                yield parts
            batches.load_state_dict(sharding.state_dict())
            return
        generators, parts = Generators(), LocalBatches(None, self._group)
        with generators.seeded(self._next_key()):  # Alike, so that a shuffle is the same in every process.
            remaining = iter(batches)
        while True:
            with generators.seeded(self._next_key()):
                batch = next(remaining, _END)
            if batch is _END:
                return
            parts.begin(batch, (0, 0))
            yield parts

    def _go_deeper(self, steps: int) -> None:
        self._replica.norm.depth += steps

    def _next_key(self) -> str:
        self._draws += 1
        return f"{self._key},{self._draws}"

    def _seed(self, rank: int) -> None:
        gpus = [torch.cuda.default_generators[torch.cuda.current_device()]] if torch.cuda.is_initialized() else []
        seed_per_rank(f"{self._next_key()},rank {rank}", [torch.default_generator, *gpus], self._seeds)

    def _begin_trial(self, parts: LocalBatches) -> Any:
        rows = sum(self._group.gather(parts.own(checks=False).samples, "choosing rows for a trial"))
        own = parts.rows(0, first_rows(rows * 2 // self.size) if self.rank else rows)
        self._samples, gpu = own.samples, next((p.device for p in self._models.parameters() if not p.is_cpu), None)
        self._replica.norm.begin(None)
        self._seed(0)
        if gpu and not self.rank and not private.is_active(DispatchMode):  # The whole batch may not fit.
            self._in_trial.enter_context(budget(device=gpu))
        self._first_record = self._group.share(None, 0) if self.rank else None
        self._trial = self._in_trial.enter_context(Trial(list(self._models), self._first_record).running())
        return own.batch

    def end_trial(self) -> None:
        """If one is under way."""
        if self._trial is None:
            return
        self._trial = self._first_record = None
        self._in_trial.close()
        if not self.rank:
            self._group.share(None, 0)
        state = [each for model in self._models for each in weights_and_buffers(model)]
        copy_from_first(self._group, [each for each in distinct(state) if not each.requires_grad])
        causes = [rule.fault for rule in self._rules.values() if rule and rule.fault]
        if self._trials > _MOST_TRIALS and not all(rule and rule.counts for rule in self._rules.values()):
            causes.append("no trial could tell how the parts' losses add up")
        self._is_whole = bool(causes)
        if causes and not self.rank:
            warnings.warn(slow_note(causes[0]), stacklevel=3)

    def backward(self, loss: Tensor, count: float | Tensor | None = None) -> float:
        caller = sys._getframe(1)
        site = f"{Path(caller.f_code.co_filename).name}:{caller.f_lineno}"
        if self._trial:
            return self._backward_in_trial(self._trial, loss, count, site)
        if self._is_whole:
            return self._replica.backward(loss, self._replica.even_shares).loss
        rule = self._rules.get(site) or Separability([STATED] * (count is not None))
        try:
            samples = 1 if self._samples is None else self._samples
            return self._replica.backward(loss, rule.settled(), samples=samples, count=count).loss
        except InDoubt:
            raise ValueError(_in_doubt(site, was_tried=site in self._rules)) from None

    def _backward_in_trial(self, trial: Trial, loss: Tensor, count: Any, site: str) -> float:
        record, self._trials = trial.record(loss, self._samples or 0, count), self._trials + 1
        with private.without_function_modes():
            if not self.rank:
                self._group.share(record, 0)
            found = self._first_record and judged(self._first_record, record)
            self._rules[site] = agreed(self._group, found, self._rules.get(site))
            stepped = self._replica.backward(loss, [1.0] + [0.0] * (self.size - 1))
            self._first_record = self._group.share(None, 0) if self.rank else None  # For a second loss.
        trial.restart(self._first_record)
        return stepped.loss


def _in_doubt(site: str, *, was_tried: bool) -> str:
    cause = (
        "In this batch it has a term that was missing or zero in the first batch, or means whose counts differ"
        if was_tried
        else "It was not tried on a first batch of `team.parts`"
    )
    return (
        f"It is not known how the processes' parts of the loss at {site} add up. {cause}. If it is one mean, pass what "
        "that is over: `team.backward(loss, count)`. Otherwise use `fit`, which takes any loss."
    )
