"""`mine`: a source of the candidates that the model finds hard just now."""

import dataclasses
import math
import time
import warnings
import weakref
from collections import deque
from collections.abc import Callable
from contextlib import suppress
from dataclasses import dataclass
from typing import Any, Literal, NamedTuple, NoReturn

import numpy as np
import torch
from torch import Tensor, nn

from outsize.data.errors import check_count
from outsize.data.loading.loader import Loader, settings_of
from outsize.data.order import Indices
from outsize.data.sources import Chooser, Source
from outsize.memory.budget import BudgetOptions, checked_device
from outsize.runtime.frameworks import framework_of
from outsize.runtime.notebooks import ShownAsPrinted
from outsize.runtime.rng import seed_of
from outsize.workflows.mining.miner import VERSIONS_IN_THE_QUEUE, Miner
from outsize.workflows.mining.miner_process import MinerProcess

_EPOCHS_FOR_ANOTHER_USE = 4


class _Hard(NamedTuple):
    """The source that draws from the miner's queue."""

    step: int
    candidate: int
    uses: int = 0


@dataclass(frozen=True)
class MiningReport(ShownAsPrinted):
    """What `mine` has done so far. It prints as a table.

    Attributes:
        scored: Candidates that the miner has looked at.
        found: The hard ones among them.
        hard: How often one of those was trained on.
        random: Candidates that were drawn at random, for `random_share` or since the queue was empty.
        mean_staleness: The steps from the weights that scored a hard sample to the step that trained on it.
        most_staleness: The most such steps.
        publishing_seconds: What the trainer spent on handing its weights over.
    """

    scored: int = 0
    found: int = 0
    hard: int = 0
    random: int = 0
    mean_staleness: float = 0.0
    most_staleness: int = 0
    publishing_seconds: float = 0.0

    def __str__(self) -> str:
        rows = {
            "mined": f"{self.found:,} hard ones among {self.scored:,} candidates",
            "trained on": f"{self.hard:,} hard and {self.random:,} random ones",
            "staleness": f"{self.mean_staleness:.1f} steps on average, {self.most_staleness} at most",
            "publishing": f"{self.publishing_seconds:.1f} s",
        }
        return "\n".join(f"{name:<12} {value}" for name, value in rows.items())


def mine(
    model: nn.Module,
    candidates: Source,
    score: Callable[[nn.Module, Any], Tensor],
    *,
    hardest: float = 0.1,
    random_share: float | Literal["auto"] = "auto",
    reuse: int = 4,
    max_staleness: int = 200,
    queue: int = 4096,
    batch_size: int = 256,
    transform: Callable[[Any], Any] | None = None,
    collate_fn: Callable[[list[Any]], Any] | None = None,
    on_error: Literal["raise", "skip"] = "raise",
    device: str | torch.device = "cpu",
    threads: int = 1,
    seed: int = 0,
) -> "Mined":
    """A source for a `Loader` or a `Job`, whose samples another process has found hard for the model's latest weights.

    ```python
    negatives = outsize.mine(model, windows, score=lambda model, batch: model(batch)[:, 0])
    for batch in outsize.Loader(negatives, batch_size=64):
        ...
    ```

    The miner starts with the first batch, and ends with the loader. Training never waits for it: what the queue lacks
    is drawn at random. So the batches depend on timing, and not on the seed alone.

    Args:
        model: The very module that is trained. Each batch counts as one step of it.
        candidates: A source with a length and indexing. An epoch is as many samples.
        score: `score(model, batch)` gives a number for each candidate, the higher the harder. It runs in `eval()` mode.
        hardest: The share of each scored batch that counts as hard.
        random_share: Of each batch for training, at least this share is drawn at random. By default so many that a
            hard candidate comes up to twice as often as another, and one that stays hard is left to chance.
        reuse: While there are no new hard ones, each is trained on up to this often.
        max_staleness: No sample is trained on more than this many steps after the weights that scored it.
        queue: How many hard ones may wait.
        batch_size: How many candidates are scored at once.
        transform: For scoring only, as in a `Loader`.
        collate_fn: Likewise.
        on_error: Likewise.
        device: Where to score.
        threads: Of the miner.
        seed: Fixes the order of the candidates, and the random draws.

    Returns:
        The source. Its `report()` gives the totals so far, and `close()` or the end of a `with` block ends the miner.
    """
    if not isinstance(model, nn.Module) or not framework_of(model).is_built(model):
        raise TypeError("`mine` follows the module that is trained. Build it first, and give it to the job too.")
    if not callable(score):
        raise TypeError("`score` is a function of the model and a batch, which gives a number for each candidate.")
    if not (isinstance(hardest, int | float) and 0 < hardest <= 1):
        raise ValueError(f"`hardest` is a share above 0 and up to 1, not {hardest!r:.60}.")
    if random_share != "auto" and not (isinstance(random_share, int | float) and 0 <= random_share < 1):
        raise ValueError(f'`random_share` is "auto" or a share from 0 to below 1, not {random_share!r:.60}.')
    for name, count in {"reuse": reuse, "max_staleness": max_staleness, "queue": queue, "threads": threads}.items():
        check_count(name, count, least=1)
    check_count("batch_size", batch_size, least=2)
    options: dict[str, Any] = {"transform": transform, "collate_fn": collate_fn, "num_workers": 0, "keep": False}
    loading = settings_of(Loader(candidates, batch_size, True, seed=seed, on_error=on_error, **options))
    if loading.samples.stream or loading.samples.are_batches or loading.samples.chooser or not len(loading.samples):
        raise ValueError("`candidates` are single samples that can be indexed, at least one. `data.pack` makes such.")
    named = checked_device(device)
    miner = Miner(model, loading, score, hardest, queue, BudgetOptions(device=named), named)
    return Mined(candidates, miner, threads, None if random_share == "auto" else random_share, reuse, max_staleness)


class Mined(Chooser):
    """The result of `mine`.

    What one version of the weights finds hard lies mostly on one side of its boundary. Batches of only those push the
    boundary across, batch norm takes their statistics for the data's, and the next version errs the other way. So the
    hard ones are drawn from the finds of several versions, and by default are a small part of each batch.
    """

    def __init__(
        self, candidates: Source, miner: Miner, threads: int, random_share: float | None, reuse: int, max_staleness: int
    ) -> None:
        self.candidates, self._miner, self._threads = candidates, miner, threads
        self._random_share, self._reuse, self._max_staleness = random_share, reuse, max_staleness
        self._to_reuse: deque[_Hard] = deque(maxlen=miner.queue)
        self._generator = np.random.default_rng(seed_of(miner.loading.seed, "mining"))
        self._uses = np.zeros(len(miner.loading.samples) if random_share is None else 0, np.uint16)
        self._miner_process: MinerProcess | None = None
        self._chosen, self._next_publication, self._totals = 0, 0, MiningReport()

    def choose(self, count: int, ahead: int) -> Indices:
        miner_process, used_at = self._running(), self._chosen
        self._chosen, started = used_at + 1, time.perf_counter()
        if (trained := used_at - ahead) >= self._next_publication and not miner_process.has_left:
            miner_process.exchange.publish(self._miner.model, step=trained)
            self._next_publication = trained + max(1, self._max_staleness // VERSIONS_IN_THE_QUEUE)
        seconds = time.perf_counter() - started
        hard = self._take(miner_process, self._most_hard(count, miner_process.concentration), used_at)
        self._count([used_at - each.step for each in hard], count, seconds)
        drawn = self._generator.integers(len(self._miner.loading.samples), size=count - len(hard))
        return self._generator.permutation(np.array([*(each.candidate for each in hard), *drawn], np.int64))

    def notes_for(self, model: Any) -> list[str]:
        given = self._miner.model
        if not set(map(id, model.parameters())).isdisjoint(map(id, given.parameters())):
            return []
        if type(model) is not type(given) or _shapes(model) != _shapes(given):
            raise ValueError("`mine` was given another model than the job trains. Give both the same module.")
        self.close()
        self._miner = dataclasses.replace(self._miner, model=model)
        return ["`mine` was given another module than the job trains. It follows the job's."]

    def report(self) -> MiningReport:
        """The totals so far."""
        totals, (scored, found) = (
            self._totals,
            (self._miner_process.scored, self._miner_process.found) if self._miner_process else (0, 0),
        )
        return dataclasses.replace(totals, scored=totals.scored + scored, found=totals.found + found)

    def close(self) -> None:
        """End the miner now. The next batch starts another."""
        if self._miner_process:
            self._miner_process.close()
            self._totals, self._miner_process = self.report(), None

    def __enter__(self) -> "Mined":
        return self

    def __exit__(self, *error: object) -> None:
        self.close()

    def __reduce__(self) -> NoReturn:
        raise TypeError("`mine` follows a model in its own process")

    def _most_hard(self, count: int, concentration: float) -> int:
        if self._random_share is not None:
            return count - math.ceil(count * self._random_share)
        # Mining pays where a few samples hold most of the loss. Noisy labels spread it over all.
        extra = self._miner.hardest * min(1, 2 * concentration)
        return int(count * extra / (1 + extra) + self._generator.random())  # Or a small batch would never have one.

    def _take(self, miner_process: MinerProcess, count: int, used_at: int) -> list[_Hard]:
        """Any from the queue first, and then those that were used the longest ago."""
        taken = list[_Hard]()
        with suppress(IndexError):  # Both are empty.
            while len(taken) < count:
                each = (
                    _Hard(*miner_process.take(self._generator.random()))
                    if miner_process.queue
                    else self._to_reuse.popleft()
                )
                if used_at - each.step <= self._max_staleness and self._may_use(each.candidate):
                    taken.append(each._replace(uses=each.uses + 1))
        self._to_reuse.extend(each for each in taken if each.uses < self._reuse)
        return taken

    def _may_use(self, candidate: int) -> bool:
        """It counts the use. A candidate that stays hard however often it is trained on is likely mislabelled."""
        if self._random_share is not None:
            return True
        epochs = (self._totals.hard + self._totals.random) // len(self._uses)
        if self._uses[candidate] >= min(self._reuse + epochs // _EPOCHS_FOR_ANOTHER_USE, np.iinfo(np.uint16).max):
            return False
        self._uses[candidate] += 1
        return True

    def _running(self) -> MinerProcess:
        if self._miner_process is None:
            self._miner_process, self._next_publication = MinerProcess(self._miner, self._threads), 0
            weakref.finalize(self, self._miner_process.close)
        if error := self._miner_process.error:
            self.close()
            raise error
        if self._miner_process.has_left:
            warnings.warn("An operation needed the miner's memory, so candidates are now random.", stacklevel=1)
        return self._miner_process

    def _count(self, staleness: list[int], samples: int, seconds: float) -> None:
        totals = self._totals
        self._totals = dataclasses.replace(
            totals,
            hard=(hard := totals.hard + len(staleness)),
            random=totals.random + samples - len(staleness),
            mean_staleness=(totals.mean_staleness * totals.hard + sum(staleness)) / max(1, hard),
            most_staleness=max([totals.most_staleness, *staleness]),
            publishing_seconds=totals.publishing_seconds + seconds,
        )


def _shapes(model: nn.Module) -> list[list[int]]:
    return sorted(list(each.shape) for each in model.parameters())
