"""What every strategy for several processes has in common."""

from collections.abc import Callable, Iterable
from typing import Any

import torch
from torch import Tensor, nn

from outsize.data.loading.loader import loader_with
from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.errors import RankError
from outsize.parallel.ownership import Ownership
from outsize.parallel.rank_times import RankTimes
from outsize.runtime.frameworks import framework_of
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.training.strategy import ControlRequests, Strategy, T
from outsize.training.validating import evaluating
from outsize.weights.errors import RunFolderError


class DistributedStrategy(Strategy):
    """The base of the strategies whose ranks use a `Communicator`.

    Attributes:
        updaters: By the `id` of a parameter, the one process that has its optimizer's state. Empty if all do.
    """

    learner: Learner
    accounts: RankTimes

    def __init__(self, group: Communicator, scope: Budget) -> None:
        super().__init__()
        self.rank, self.size, self.group, self.ownership = group.rank, group.size, group, Ownership(group)
        self.updaters: dict[int, int] = {}
        self.step, self._scope = 0, scope

    def begin(self, learner: Learner) -> None:
        self.learner = learner
        if learner.gpu:
            self.group.use_gpu(learner.gpu)
        if any(map(nn.parameter.is_lazy, learner.model.parameters())):
            with evaluating(learner.model), torch.no_grad():
                learner.evaluate_alone(self.first_batch())
        broadcast_from_first(self.group, self.state_tensors())
        self.accounts = RankTimes(self.group, self._scope, learner.gpu)

    def first_batch(self) -> Any:
        settings = self.learner.job.loading[0]
        with loader_with(
            settings, num_workers=0, device=self.learner.gpu or settings.device, data_shard=None
        ) as loader:
            for batch in loader:
                return batch
        raise ValueError("`data` gave no batch.")

    def state_tensors(self) -> list[Tensor]:
        return distinct([*weights_and_buffers(self.learner.model), *self.learner.parameters])

    def shard_the_optimizer(self, updaters: dict[int, int]) -> None:
        """An optimizer passes over parameters with no gradient, so each process's stays the user's own."""
        self.updaters, self.is_split = updaters, True
        if joint := self.learner.adapter.joint_feature():
            raise ValueError(
                f"An optimizer with {joint} needs all parameters in one process. Use `processes` with no `shard`. "
                "A job's `clip_norm` and `precision` work everywhere."
            )
        for slot, parameter in self.learner.adapter.shard(self.updates):
            self.ownership.give(slot, updaters[id(parameter)])

    def make_whole(self) -> None:
        if self.is_split:
            self.learner.adapter.drop_state()
        self.ownership.share_all()

    def holder_of(self, tensor: Any) -> int | None:
        return self.ownership.holders.get(id(tensor))

    def updates(self, parameter: Tensor) -> bool:
        return self.updaters.get(id(parameter), self.rank) == self.rank

    def total_norm(self, gradients: list[Tensor]) -> Tensor:
        norm = super().total_norm(gradients)
        if not self.updaters:
            return norm
        return torch.tensor(self.group.gather(float(norm), "clipping"), dtype=torch.float64).norm()

    def after_update(self) -> None:
        """A parameter that all hold and one updates is sent to the others."""
        common = [each for each in self.learner.parameters if self.updaters and self.holder_of(each) is None]
        for rank in range(self.size if common else 0):
            self.group.broadcast([each for each in common if self.updaters[id(each)] == rank], rank)

    def spread_an_overflow(self) -> None:
        """A scaler sees only this process's gradients, and all have to skip the same steps."""
        if self.is_split and self.learner.scales_loss:
            gradients = [each.grad for each in self.learner.parameters if each.grad is not None]
            if not self.total_norm(gradients).isfinite() and gradients:
                gradients[0].mul_(torch.inf)

    def agree(self, history: History, control_requests: ControlRequests, data_seconds: float) -> ControlRequests:
        self.step, own = history.step, [*control_requests, history.seconds, self.accounts.figures(data_seconds)]
        said = self.group.gather(own, f"after step {history.step} in epoch {history.epochs + 1}")
        to_stop, to_save, seconds, figures = zip(*said, strict=True)
        self.ranks, history.seconds = self.accounts.ranks(list(figures)), seconds[0]
        return ControlRequests(any(to_stop), to_save[0])

    def gather(self, value: T) -> list[T]:
        return self.group.gather(value, "checking or saving")

    def by_leader(self, action: Callable[[], T]) -> T:
        try:
            outcome = {"result": None if self.rank else action()}
        except OSError as error:
            self.group.announce(
                {"error": [isinstance(error, RunFolderError), error.errno, error.strerror or str(error)]}, 0
            )
            raise
        if "error" in (said := self.group.announce(outcome, 0)):
            is_of_the_folder, code, text = said["error"]
            raise RunFolderError(text) if is_of_the_folder else OSError(code, text)
        return said["result"]


def weights_and_buffers(model: nn.Module) -> list[Tensor]:
    """In an order that is the same in each process."""
    return distinct(framework_of(model).state(model))


def distinct(tensors: Iterable[Tensor]) -> list[Tensor]:
    return list({id(each): each for each in tensors}.values())


def broadcast_from_first(group: Communicator, tensors: list[Tensor]) -> None:
    """A script that runs in each process may have drawn other initial weights in each."""
    shapes = group.gather([len(tensors), sum(each.numel() for each in tensors)], "comparing models")
    if other := next((rank for rank, each in enumerate(shapes) if each != shapes[0]), None):
        raise RankError(
            f"Rank 0 has a model of {shapes[0][1]:,} numbers, and rank {other} another, of {shapes[other][1]:,}."
        )
    copy_from_first(group, tensors)


def copy_from_first(group: Communicator, tensors: list[Tensor]) -> None:
    """Sparse and expanded tensors cannot be written to in place, and stay as they are."""
    group.broadcast([each for each in tensors if each.layout == torch.strided and 0 not in each.stride()], 0)
