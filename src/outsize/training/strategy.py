"""The processes that train together, as the loop sees them. This one is alone, and `outsize.parallel` has others."""

import math
from collections.abc import Callable, Generator
from contextlib import closing
from dataclasses import dataclass
from typing import Any, NamedTuple, TypeVar, cast

import torch
from torch import Tensor, nn

from outsize.data.loading.loader import Loader, settings_of
from outsize.data.loading.settings import Settings
from outsize.data.samples import rows_of
from outsize.training.history import History
from outsize.training.losses import Outcome
from outsize.training.metrics import MetricTotals
from outsize.weights.shard_files import Shard

T = TypeVar("T")
# A `Learner`, whose module is built on this one.
AnyLearner = Any


@dataclass(frozen=True)
class Rank:
    """What one process did in a call of `fit`.

    Attributes:
        rank: Its number, from 0.
        host: The name of its machine.
        device: Such as `"cpu"` or `"cuda:1"`.
        samples: That it trained on.
        computing_seconds: All that is not one of the other two.
        communicating_seconds: Sending and receiving tensors, where that held up the computing.
        waiting_seconds: For other processes, and for data.
        sent_bytes: To other processes.
        peak_bytes: Of its own budget, whose limit is `limit_bytes`.
    """

    rank: int
    host: str
    device: str
    samples: int
    computing_seconds: float
    communicating_seconds: float
    waiting_seconds: float
    sent_bytes: int
    peak_bytes: int
    limit_bytes: int


class StepResult(NamedTuple):
    """The loss of one step, and its parts.

    Attributes:
        is_finite: If not, the optimizer has left the weights as they were.
        terms: What the loss counts for among accumulated ones, unless that is its batch's samples. 0 without labels.
        failed_batch: Among those of the step, the one whose loss is not finite.
    """

    loss: float
    parts: dict[str, Tensor]
    is_finite: bool
    terms: float | None = None
    failed_batch: int = -1

    @staticmethod
    def of_numbers(loss: float, parts: dict[str, float], terms: float | None = None) -> "StepResult":
        tensors = {name: torch.tensor(part, device="cpu") for name, part in parts.items()}
        return StepResult(loss, tensors, math.isfinite(loss), terms)


class ControlRequests(NamedTuple):
    """Whether to stop, and whether to save.

    What clocks and signals ask for. Those differ from process to process, and all have to act alike.
    """

    to_stop: bool
    to_save: bool


class Strategy:
    """How ranks share the training. This base is for one process, and every rank calls the same methods in order.

    Attributes:
        is_split: No process has all of the weights and the optimizer's state.
        ranks: As of the last `agree`. Empty for a process that is alone.
        notes: For the user.
        batch_in_step: The number of the batch that is differentiated, among those that a step accumulates.
        has_request: Whether this process would stop or save after the step that it is in.
    """

    rank, size, is_split, batch_in_step = 0, 1, False, 0

    def __init__(self) -> None:
        self.ranks: list[Rank] = []
        self.notes: list[str] = []
        self.has_request: Callable[[], bool] = lambda: False

    # Before and after

    def loading(self, settings: Settings, learner: AnyLearner) -> Settings:
        """For this process's part of the data."""
        return settings

    def begin(self, learner: AnyLearner) -> None:
        """The model is built, and may now be partitioned."""

    def make_whole(self) -> None:
        """No step follows, and each process is to have the whole model again."""

    def holder_of(self, tensor: Any) -> int | None:
        """The one process that has its values, or `None` if all do."""
        return None

    def shards(self) -> dict[int, Shard]:
        """By their storages' ids, the tensors that are only this process's part of one."""
        return {}

    def holds(self, tensor: Any) -> bool:
        return self.holder_of(tensor) in (None, self.rank)

    def with_values(self, tensor: Any) -> Any:
        """A result that a forward pass has kept, wherever it was computed."""
        return tensor

    def updates(self, parameter: Tensor) -> bool:
        return True

    # A step

    def differentiate(self, learner: AnyLearner, batch: Any) -> StepResult:
        """Leave the whole batch's gradients on the parameters that this process updates."""
        return learner.differentiate_alone(batch)

    def evaluate(self, learner: AnyLearner, batch: Any) -> Outcome:
        return learner.evaluate_alone(batch)

    def total_norm(self, gradients: list[Tensor]) -> Tensor:
        return nn.utils.get_total_norm(gradients)

    def after_update(self) -> None:
        pass

    # Between steps

    def agree(self, history: History, control_requests: ControlRequests, data_seconds: float) -> ControlRequests:
        """And on the history's seconds."""
        return control_requests

    def make_attributes_plain(self) -> None:
        """Where the job has kept activations that no one process has whole."""

    def settle(self, history: History) -> None:
        """The model is about to be validated or saved."""

    def batches_to_validate(self, loader: Loader) -> Generator[tuple[Any, int], None, None]:
        """This process's, each with its number of samples."""
        seen, batches = loader.report().samples, cast(Generator[Any, None, None], iter(loader))
        with closing(batches):
            for batch in batches:
                samples, seen = loader.report().samples - seen, loader.report().samples
                yield batch, rows_of(batch) if settings_of(loader).are_batches else samples
                del batch

    def result_of(self, tally: MetricTotals) -> dict[str, float]:
        return tally.result()

    def gather(self, value: T) -> list[T]:
        """Each process's, as plain data."""
        return [value]

    def by_leader(self, action: Callable[[], T]) -> T:
        """Only the first process acts. All get its plain result, or its `OSError`."""
        return action()

    def state_dict(self) -> dict[str, Any]:
        return {}

    def load_state_dict(self, state: dict[str, Any]) -> None:
        pass
