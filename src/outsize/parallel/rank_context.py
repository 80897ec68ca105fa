"""Being one of several processes, from joining to leaving, and starting such processes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from outsize.memory import room
from outsize.memory.budget import Budget, BudgetOptions, checked_device
from outsize.memory.sizes import MIB
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel import resources
from outsize.parallel.comm import launching
from outsize.parallel.comm.communicator import Communicator
from outsize.parallel.comm.rank_info import RankInfo
from outsize.parallel.comm.rendezvous import joined
from outsize.runtime import private, shipping

# The share of each process decides its tiles, and so must not follow every change in what the starter holds.
_GRAIN = 32 * MIB


class RankContext(NamedTuple):
    """One rank's communicator, budget and device, while it is in the group."""

    group: Communicator
    scope: Budget
    gpu: torch.device | None


@dataclass(frozen=True)
class Resources:
    """What the processes of one machine have among them.

    Attributes:
        taken_bytes: Of the limit, by the process that started them.
    """

    budget_options: BudgetOptions
    first_gpu: torch.device | None
    take_turns: bool
    timeout: float
    taken_bytes: int = 0

    @staticmethod
    def of(
        budget_options: BudgetOptions,
        device: str | torch.device | None,
        model: object,
        *,
        take_turns: bool,
        timeout: float,
    ) -> "Resources":
        if device is not None:
            checked_device(device)
        on_gpu = None if str(budget_options.device) == "cpu" else budget_options.device
        return Resources(budget_options, resources.first_gpu(model, device, on_gpu), take_turns, timeout)

    @staticmethod
    def on_other_machines(
        budget_options: BudgetOptions, device: str | torch.device | None, *, timeout: float
    ) -> "Resources":
        """What this one has says nothing about those."""
        return Resources(budget_options, resources.first_gpu(None, device or "cpu"), False, timeout)

    @contextmanager
    def share_for(self, rank_info: RankInfo) -> Iterator[tuple[Budget, torch.device | None]]:
        gpu = resources.own_gpu(self.first_gpu, rank_info)
        with (
            resources.own_threads(rank_info, take_turns=self.take_turns),
            resources.explaining_the_share(gpu, rank_info.local_size, self.taken_bytes),
        ):
            yield resources.own_share(self.budget_options, gpu, rank_info.local_size, self.taken_bytes).budget(), gpu

    @contextmanager
    def taking(self, rank_info: RankInfo) -> Iterator[RankContext]:
        private.load_lazy_modules()  # It takes seconds, which are not to count against the timeout.
        with joined(rank_info, self.timeout) as group, self.share_for(rank_info) as (scope, gpu):
            yield RankContext(group, scope, gpu)


@contextmanager
def launched(
    task: Callable[[Resources, RankInfo, Path], Any],
    machine: Resources,
    count: int,
    *,
    all_hear_signals: bool = False,
    are_independent: bool = False,
) -> Iterator[tuple[Any, Path]]:
    """Run the task in new processes. Gives the first one's result, and a folder in which they may have left more."""
    resources.check_gpus(machine.first_gpu, count)
    option = "host_limit" if machine.first_gpu else "limit"
    if getattr(machine.budget_options, option) == "auto" and (enclosing := room.enclosing_limit()):
        machine = replace(machine, budget_options=machine.budget_options._replace(**{option: enclosing}))  # type: ignore[arg-type]
    with launching.private_folder(choose_folder(machine.budget_options.spill_dir)) as folder:
        shipping.write_task(_RankTask(task, machine, folder), folder)
        held = psutil.Process().memory_info().rss + _GRAIN // 2
        (folder / "taken").write_text(str(math.ceil(held / _GRAIN) * _GRAIN))
        all_hear = all_hear_signals or are_independent
        result = launching.launch(
            folder, count, take_turns=machine.take_turns, all_hear_signals=all_hear, are_independent=are_independent
        )
        yield result, folder


@dataclass
class _RankTask:
    """What a launched rank runs."""

    task: Callable[[Resources, RankInfo, Path], Any]
    machine: Resources
    folder: Path

    def __call__(self) -> Any:
        rank_info = RankInfo.from_environment()
        assert rank_info
        return self.task(
            replace(self.machine, taken_bytes=int((self.folder / "taken").read_text())), rank_info, self.folder
        )
