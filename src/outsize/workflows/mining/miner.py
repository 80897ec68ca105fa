"""The miner's process: it scores candidates with the newest weights, and tells which are hard."""

import faulthandler
import math
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from outsize.data.loading.loader import last_indices_of, loader_with
from outsize.data.loading.settings import Settings
from outsize.data.order import Indices
from outsize.memory.budget import BudgetOptions
from outsize.memory.tiers.system import high_water_bytes
from outsize.runtime import child, pickling, shipping
from outsize.weights.exchange.exchange import Exchange

# How often the trainer hands its weights over within `max_staleness`. Each version fills its part of the queue.
VERSIONS_IN_THE_QUEUE = 4


class HardSamples(NamedTuple):
    """The hard samples of one batch, the hardest last.

    Attributes:
        step: Of the weights that scored them.
        scored: How many candidates the batch had.
        concentration: How much of the batch's difficulty lies in them: 0 if no more than in others, and 1 if all.
        base_bytes: What the miner held before its budget began.
        grown_bytes: The most that it has taken since.
    """

    step: int
    indices: list[int]
    scored: int
    concentration: float
    base_bytes: int
    grown_bytes: int


@dataclass(frozen=True)
class Miner:
    """What the miner's process is given, and its loop."""

    model: nn.Module
    loading: Settings
    score: Callable[[nn.Module, Any], Tensor]
    hardest: float
    queue: int
    budget_options: BudgetOptions
    device: torch.device

    def finds(self, exchange: Exchange) -> Iterator[HardSamples]:
        usage = psutil.Process().memory_full_info()
        with self.budget_options.budget(), torch.no_grad():
            model = self.model.to(self.device).eval()
            version, found = exchange.wait(model), 0
            for indices, batch in self._batches():
                # More for the same weights would push the finds of earlier ones out.
                is_done = found * VERSIONS_IN_THE_QUEUE >= self.queue
                if newer := exchange.wait(model, after=version, timeout=None if is_done else 0):
                    version, found = newer, 0
                assert version
                hard, concentration = self._hard_ones(self.score(model, batch), indices)
                found += len(hard)
                base, grown = getattr(usage, "pss", usage.uss), max(0, high_water_bytes() - usage.rss)
                yield HardSamples(version.step, hard, len(indices), concentration, base, grown)

    def _batches(self) -> Iterator[tuple[Indices, Any]]:
        with loader_with(self.loading, device=self.device) as loader:
            while True:
                yield from ((last_indices_of(loader), batch) for batch in loader)

    def _hard_ones(self, scores: Any, indices: Indices) -> tuple[list[int], float]:
        if not isinstance(scores, Tensor) or scores.numel() != len(indices):
            found = f"the shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise ValueError(
                f"`score` has to return a tensor with a number for each of the {len(indices)} candidates, and gave "
                f'{found}. For a loss, use reduction="none".'
            )
        scores, ranked = scores.flatten().cpu().double().nan_to_num(-math.inf).sort()
        count = math.ceil(self.hardest * len(indices))
        return indices[ranked[-count:].numpy()].tolist(), _concentration(scores, count)


def _concentration(ascending: Tensor, count: int) -> float:
    """Scores below 0 are no losses, so they are taken for the logits of a mistake."""
    losses = nn.functional.softplus(ascending) if ascending[0] < 0 else ascending
    even = count / len(losses)
    return float(((losses[-count:].sum() / losses.sum() - even) / (1 - even)).nan_to_num(0, 0, 0).clamp(0, 1))


def main(folder_name: str) -> None:
    folder, outbox = Path(folder_name), child.become_helper()
    faulthandler.enable()
    with suppress(BrokenPipeError):
        try:
            miner: Miner = shipping.read_task(folder)
            for find in miner.finds(Exchange(folder / "weights")):
                pickling.send(outbox, pickling.encode(find))
        except Exception as error:
            pickling.send(outbox, pickling.encode(child.sendable(error, "the miner")))
