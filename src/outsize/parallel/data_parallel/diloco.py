"""DiLoCo (Douillard et al., 2023): each copy takes steps of its own, and now and then all take one along their mean."""

import math
from array import array
from dataclasses import dataclass, replace
from typing import Any

import torch
from torch import Tensor

from outsize.data.errors import check_count
from outsize.data.loading.settings import Settings
from outsize.data.loading.sharding import DataShard, LocalBatch
from outsize.memory.budget import Budget
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.data_parallel.strategy import DataParallel
from outsize.parallel.separability import counting
from outsize.parallel.slicing import local_batch_of
from outsize.parallel.strategy import distinct, weights_and_buffers
from outsize.runtime.frameworks import framework_of
from outsize.training.history import History
from outsize.training.learner import Learner
from outsize.training.losses import Outcome
from outsize.training.strategy import ControlRequests, StepResult


@dataclass(frozen=True)
class DiLoCo:
    """The result of `diloco`, for the `parallel` argument of `fit`."""

    every: int
    lr: float
    momentum: float


def diloco(every: int = 100, *, lr: float = 0.7, momentum: float = 0.9) -> DiLoCo:
    """For a slow network: exchange weights only now and then. It is another optimisation, with other results.

    ```python
    outsize.fit(job, processes=4, parallel=outsize.diloco(every=100), epochs=10)
    ```

    Args:
        every: The steps between exchanges.
        lr: Of the outer step. With 1 and no `momentum`, the weights are averaged.
        momentum: Nesterov's, of the outer step. The defaults are the paper's, for runs with many exchanges.
    """
    check_count("every", every, least=1)
    if not (
        isinstance(lr, int | float) and isinstance(momentum, int | float) and 0 < lr < math.inf and 0 <= momentum < 1
    ):
        raise ValueError(
            f"`lr` is a number above 0 and `momentum` one from 0 to below 1, not {lr!r:.30} and {momentum!r:.30}."
        )
    return DiLoCo(every, lr, momentum)


class LocalSgd(DataParallel):
    """DiLoCo's strategy: local steps, and now and then an outer one.

    Between exchanges nothing at all is sent, so a wish to stop or save waits for the next.
    """

    def __init__(self, group: Communicator, scope: Budget, settings: DiLoCo) -> None:
        super().__init__(group, scope)
        self._settings = settings
        self._agreed_seconds: float | None = None
        self._counts: list[float] = []
        self._anchors: list[Tensor] = []
        self._velocities: list[Tensor] = []

    def loading(self, settings: Settings, learner: Learner) -> Settings:
        """Each process transforms its own part, since no whole batch is ever made."""
        return replace(super().loading(settings, learner), batch_transform=settings.batch_transform)

    def begin(self, learner: Learner) -> None:
        super().begin(learner)
        self._set_out()

    def _set_out(self) -> None:
        self._anchors = [each.detach().clone() for each in self.learner.parameters]
        self._velocities = [torch.zeros_like(each) for each in self._anchors]

    def differentiate(self, learner: Learner, batch: Any) -> StepResult:
        own = self._part_of(batch)
        self.accounts.samples += own.samples
        self.seed(apart=True)
        with counting.Counts() as counts:
            outcome = learner.evaluate_alone(own.batch)
        loss, parts = outcome.required_loss(), outcome.detached_parts()
        count = own.samples and float(own.samples if outcome.count is None else outcome.count)
        if loss.isnan() and 0 in counts.values(own.samples, outcome.count).values():  # A mean of nothing.
            count = 0
        self._counts.append(count)
        del outcome
        if count == 0:
            counting.silence(loss)
        learner.scaled(loss * bool(count)).backward()
        if not math.isfinite(value := 0.0 if count == 0 else float(loss.detach())):
            raise FloatingPointError(
                f"The loss of step {self.step + 1:,} is {value}. Lower the outer `lr` or `momentum`."
            )
        return StepResult(value, parts, True)

    def evaluate(self, learner: Learner, batch: Any) -> Outcome:
        return learner.evaluate_alone(self._part_of(batch).batch if learner.model.training else batch)

    def _part_of(self, batch: Any) -> LocalBatch:
        return batch if isinstance(batch, LocalBatch) else local_batch_of(batch, DataShard(self.rank, self.size))

    def agree(self, history: History, control_requests: ControlRequests, data_seconds: float) -> ControlRequests:
        if history.step % self._settings.every and self._agreed_seconds is not None and self._counts:
            self.step, history.seconds = history.step, self._agreed_seconds
            return ControlRequests(to_stop=False, to_save=False)
        self.settle(history)
        control_requests = super().agree(history, control_requests, data_seconds)
        self._agreed_seconds = history.seconds
        return control_requests

    @torch.no_grad()
    def settle(self, history: History) -> None:
        """Out of turn, as for a validation, the weights are only averaged."""
        if not self._counts:
            return
        first = history.step - len(self._counts)
        counts, losses = zip(
            *self.group.gather([self._counts, history.losses[first:].tolist()], "exchanging weights"), strict=True
        )
        by_step = zip(zip(*losses, strict=True), zip(*counts, strict=True), strict=True)
        history.losses[first:] = array(
            "d", [counting.weighted(own, [each / (sum(count) or 1) for each in count]) for own, count in by_step]
        )
        self._counts = []
        averaged = [each.detach() for each in self._changing()]
        for tensor in averaged:
            tensor.div_(self.size)
        self.group.all_reduce(averaged)
        if history.step % self._settings.every == 0:
            self._outer_step()

    def _changing(self) -> list[Tensor]:
        """Frozen weights stay where they are."""
        model, trained = self.learner.model, self.learner.parameters
        others = [
            each
            for each in weights_and_buffers(model)
            if not framework_of(model).is_plain_torch or not isinstance(each, torch.nn.Parameter)
        ]
        return [each for each in distinct([*trained, *others]) if each.is_floating_point() and 0 not in each.stride()]

    def _outer_step(self) -> None:
        lr, momentum = self._settings.lr, self._settings.momentum
        for parameter, anchor, velocity in zip(self.learner.parameters, self._anchors, self._velocities, strict=True):
            change = parameter.sub_(anchor)
            velocity.mul_(momentum).add_(change)
            parameter.copy_(anchor.add_(change.add_(velocity, alpha=momentum), alpha=lr))

    def state_dict(self) -> dict[str, Any]:
        return {"diloco": {"anchors": self._anchors, "velocities": self._velocities}}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        if (saved := state.get("diloco")) is None:
            return self._set_out()
        for own, values in zip(
            [*self._anchors, *self._velocities], [*saved["anchors"], *saved["velocities"]], strict=True
        ):
            own.copy_(values)
