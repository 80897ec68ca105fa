"""Being one of several processes, from joining to leaving, and starting such processes."""

import math
from collections.abc import Callable, Iterator
from contextlib import contextmanager
from dataclasses import dataclass, replace
from pathlib import Path
from typing import Any, NamedTuple

import psutil
import torch

from outsize.memory import private, room
from outsize.memory.budget import Budget, Terms, checked_device
from outsize.memory.sizes import MIB, parse_limit
from outsize.memory.tiers.disk import choose_folder
from outsize.parallel import sharing
from outsize.parallel.talking import launching
from outsize.parallel.talking.group import Group
from outsize.parallel.talking.joining import joined
from outsize.parallel.talking.seat import Seat

# The share of each process decides its tiles, and so must not follow every change in what the starter holds.
_GRAIN = 32 * MIB


class Member(NamedTuple):
    group: Group
    scope: Budget
    gpu: torch.device | None


@dataclass(frozen=True)
class Means:
    """What the processes of one machine have among them.

    Attributes:
        taken_bytes: Of the limit, by the process that started them.
    """

    terms: Terms
    first_gpu: torch.device | None
    take_turns: bool
    timeout: float
    taken_bytes: int = 0

    @staticmethod
    def of(
        memory: int | str | Budget | Terms,
        device: str | torch.device | None,
        model: object,
        *,
        take_turns: bool,
        timeout: float,
    ) -> "Means":
        terms = _terms_of(memory)
        if device is not None:
            checked_device(device)
        on_gpu = None if str(terms.device) == "cpu" else terms.device
        return Means(terms, sharing.first_gpu(model, device, on_gpu), take_turns, timeout)

    @staticmethod
    def on_other_machines(memory: int | str | Budget, device: str | torch.device | None, *, timeout: float) -> "Means":
        """What this one has says nothing about those."""
        return Means(_terms_of(memory), sharing.first_gpu(None, device or "cpu"), False, timeout)

    @contextmanager
    def share_for(self, seat: Seat) -> Iterator[tuple[Budget, torch.device | None]]:
        gpu = sharing.own_gpu(self.first_gpu, seat)
        with (
            sharing.own_threads(seat, take_turns=self.take_turns),
            sharing.explaining_the_share(gpu, seat.local_size, self.taken_bytes),
        ):
            yield sharing.own_terms(self.terms, gpu, seat.local_size, self.taken_bytes).budget(), gpu

    @contextmanager
    def taking(self, seat: Seat) -> Iterator[Member]:
        private.load_lazy_modules()  # It takes seconds, which are not to count against the timeout.
        with joined(seat, self.timeout) as group, self.share_for(seat) as (scope, gpu):
            yield Member(group, scope, gpu)


def _terms_of(memory: int | str | Budget | Terms) -> Terms:
    terms = memory.terms if isinstance(memory, Budget) else memory if isinstance(memory, Terms) else Terms(memory)
    parse_limit(terms.limit)
    return terms


@contextmanager
def launched(
    task: Callable[[Means, Seat, Path], Any],
    means: Means,
    count: int,
    *,
    all_hear_signals: bool = False,
    are_independent: bool = False,
) -> Iterator[tuple[Any, Path]]:
    """Run the task in new processes. Gives the first one's result, and a folder in which they may have left more."""
    sharing.check_gpus(means.first_gpu, count)
    option = "host_limit" if means.first_gpu else "limit"
    if getattr(means.terms, option) == "auto" and (enclosing := room.enclosing_limit()):
        means = replace(means, terms=means.terms._replace(**{option: enclosing}))  # type: ignore[arg-type]
    with launching.private_folder(choose_folder(means.terms.spill_dir)) as folder:
        launching.send_off(_Errand(task, means, folder), folder)
        held = psutil.Process().memory_info().rss + _GRAIN // 2
        (folder / "taken").write_text(str(math.ceil(held / _GRAIN) * _GRAIN))
        all_hear = all_hear_signals or are_independent
        result = launching.launch(
            folder, count, take_turns=means.take_turns, all_hear_signals=all_hear, are_independent=are_independent
        )
        yield result, folder


@dataclass
class _Errand:
    task: Callable[[Means, Seat, Path], Any]
    means: Means
    folder: Path

    def __call__(self) -> Any:
        seat = Seat.from_environment()
        assert seat
        return self.task(replace(self.means, taken_bytes=int((self.folder / "taken").read_text())), seat, self.folder)
