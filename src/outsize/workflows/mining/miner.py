"""The miner's process: it scores candidates with the newest weights, and tells which are hard."""

import faulthandler
import math
import os
import signal
from collections.abc import Callable, Iterator
from contextlib import suppress
from dataclasses import dataclass
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch
from torch import Tensor, nn

from outsize.data.loading import offspring, wire
from outsize.data.loading.loader import last_indices_of, loader_with
from outsize.data.loading.settings import Settings
from outsize.data.order import Indices
from outsize.memory.budget import Terms
from outsize.parallel.talking import parcels
from outsize.weights.exchange.exchange import Exchange

# How often the trainer hands its weights over within `max_staleness`. Each version fills its part of the queue.
VERSIONS_IN_THE_QUEUE = 4


class Find(NamedTuple):
    """The hard ones of one batch, the hardest last.

    Attributes:
        step: Of the weights that scored them.
        scored: How many candidates the batch had.
        base_bytes: What the miner held before its budget began.
    """

    step: int
    indices: list[int]
    scored: int
    base_bytes: int


@dataclass(frozen=True)
class Miner:
    model: nn.Module
    loading: Settings
    score: Callable[[nn.Module, Any], Tensor]
    hardest: float
    queue: int
    terms: Terms
    device: torch.device

    def finds(self, exchange: Exchange) -> Iterator[Find]:
        usage = psutil.Process().memory_full_info()
        with self.terms.budget(), torch.no_grad():
            model = self.model.to(self.device).eval()
            version, found = exchange.wait(model), 0
            for indices, batch in self._batches():
                # More for the same weights would push the finds of earlier ones out.
                is_done = found * VERSIONS_IN_THE_QUEUE >= self.queue
                if newer := exchange.wait(model, after=version, timeout=None if is_done else 0):
                    version, found = newer, 0
                assert version
                hard = self._hard_ones(self.score(model, batch), indices)
                found += len(hard)
                yield Find(version.step, hard, len(indices), getattr(usage, "pss", usage.uss))

    def _batches(self) -> Iterator[tuple[Indices, Any]]:
        with loader_with(self.loading, device=self.device) as loader:
            while True:
                yield from ((last_indices_of(loader), batch) for batch in loader)

    def _hard_ones(self, scores: Any, indices: Indices) -> list[int]:
        if not isinstance(scores, Tensor) or scores.numel() != len(indices):
            found = f"the shape {list(scores.shape)}" if isinstance(scores, Tensor) else f"a {type(scores).__name__}"
            raise ValueError(
                f"`score` has to return a tensor with a number for each of the {len(indices)} candidates, and gave "
                f'{found}. For a loss, use reduction="none".'
            )
        ranked = scores.flatten().double().nan_to_num(-math.inf).argsort().cpu()
        return indices[ranked[-math.ceil(self.hardest * len(indices)) :].numpy()].tolist()


def main(folder_name: str, parent: int) -> None:
    offspring.die_with(parent)
    signal.signal(signal.SIGTERM, signal.SIG_IGN)  # A scheduler sends it to all, and the trainer ends its step first.
    folder, outbox = Path(folder_name), os.fdopen(os.dup(1), "wb")
    os.dup2(2, 1)  # What the user's code prints must not mix with the finds.
    faulthandler.enable()
    with suppress(BrokenPipeError):
        try:
            miner: Miner = parcels.read_task(folder)
            for find in miner.finds(Exchange(folder / "weights")):
                wire.send(outbox, wire.encode(find))
        except Exception as error:
            wire.send(outbox, wire.encode(offspring.sendable(error, "the miner")))
