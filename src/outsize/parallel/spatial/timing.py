"""Timing one rank's part of a dealt step, with no other rank there."""

import math
import time
from typing import Any

import torch
from torch import Tensor

from outsize.memory import room
from outsize.parallel.spatial.dealer import Dealer
from outsize.parallel.step_cost import DealtCost
from outsize.runtime.frameworks import framework_of
from outsize.training.learner import Learner


class _AbsentRanks:
    """What the dealer asks of a `Communicator`, for a rank in the middle. It counts, and receives zeros."""

    def __init__(self, size: int) -> None:
        self.rank, self.size, self.sent_bytes, self.hops = size // 2, size, 0, 0

    def largest_in_one_piece(self, device: torch.device) -> int:
        return room.stated_room(device) // 8

    def gather(self, value: Any, purpose: str) -> list[Any]:
        self.hops += math.ceil(math.log2(self.size))
        return [value] * self.size

    def send_recv(self, tensor: Tensor, source: int, target: int) -> None:
        self.sent_bytes, self.hops = self.sent_bytes + tensor.nbytes, self.hops + 1
        if target == self.rank:
            tensor.zero_()

    def add_partials(self, tensors: list[Tensor]) -> None:
        self.sent_bytes += sum(2 * each.nbytes * (self.size - 1) // self.size for each in tensors)
        self.hops += 2 * len(tensors) * math.ceil(math.log2(self.size))


def timed_part(learner: Learner, batch: Any, parts: int) -> DealtCost | None:
    """`None` if the batch cannot be dealt. The values are wrong, so the caller has to undo what this changes."""
    model, found = learner.model, list[DealtCost]()
    for _ in range(2):  # The first also builds things.
        group: Any = _AbsentRanks(parts)
        dealer, started = Dealer(group, learner.gpu or torch.device("cpu"), lambda _: None), time.perf_counter()
        learner.optimizer.zero_grad()
        try:
            dealt = dealer.dealt(batch, channels_last=framework_of(model).has_channels_last(model))
            with dealer.running_the_model():
                learner.differentiate_alone(dealt)
        except (ValueError, TypeError, IndexError, RuntimeError):
            return None
        finally:
            learner.optimizer.zero_grad()
        found.append(DealtCost(time.perf_counter() - started, group.sent_bytes, group.hops))
    return min(found)
