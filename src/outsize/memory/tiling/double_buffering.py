"""Feeding slabs to a kernel: the next one loads and the last one is stored while this one computes."""

from collections.abc import Callable, Iterable
from concurrent.futures import ThreadPoolExecutor
from contextlib import closing, nullcontext
from dataclasses import dataclass, field
from typing import Any

import torch

from outsize.memory.threads import safepoint
from outsize.memory.threads.membership import TRANSFER_PREFIX
from outsize.memory.tiers.tier import Arrival, Staged
from outsize.memory.tiling.fusion import SlabProgram
from outsize.memory.tiling.slabs import Box
from outsize.memory.timeline import timeline


@dataclass
class Slab:
    """One slab's pieces, and the transfers of those that are evicted.

    Attributes:
        program: Computes the pieces of deferred operands.
        early_loads: Can start before the slab ahead has been stored.
        late_loads: Cover bytes that the slab ahead may change.
    """

    box: Box
    program: SlabProgram
    pieces: list[Any] = field(default_factory=list)
    early_loads: list[Staged] = field(default_factory=list)
    late_loads: list[Staged] = field(default_factory=list)
    stores: list[Staged] = field(default_factory=list)


def run_double_buffered(slabs: Iterable[Slab], compute: Callable[[Slab], None]) -> None:
    """Compute each slab in turn. At most two slabs' loads and two slabs' stores hold memory at once."""
    if safepoint.is_paused():  # Starting a thread takes locks that a paused one may hold.
        return _in_this_thread(slabs, compute)
    with closing(_Transfers()) as transfers:
        remaining = iter(slabs)
        slab = next(remaining)
        loading, storing = transfers.start(slab.early_loads, outwards=False), list[Arrival]()
        while True:
            if slab.late_loads:
                transfers.finish(storing, "writing")
                loading += transfers.start(slab.late_loads, outwards=False)
            following = next(remaining, None)
            prefetching = transfers.start(following.early_loads if following else [], outwards=False)
            transfers.finish(loading, "reading")
            compute(slab)
            # A GPU's copy follows the kernels so far, and would follow this wait too.
            stored, storing = storing, transfers.start(slab.stores, outwards=True)
            transfers.finish(stored, "writing")
            if following is None:
                return transfers.finish(storing, "writing")
            slab, loading = following, prefetching


class _Transfers:
    """Those of one pass. Each holds its buffer until it is finished."""

    def __init__(self) -> None:
        self._under_way: dict[Arrival, Staged] = {}
        # One thread keeps the transfers in order. It ends with the pass, so a later `fork` finds none.
        self._mover: ThreadPoolExecutor | None = None

    def start(self, pieces: list[Staged], *, outwards: bool) -> list[Arrival]:
        arrivals = []
        for staged in pieces:
            if (arrival := staged.launch(outwards=outwards)) is None:
                self._mover = self._mover or ThreadPoolExecutor(1, TRANSFER_PREFIX, _calm_openmp)
                arrival = self._mover.submit(staged.store if outwards else staged.load)
            self._under_way[arrival] = staged
            arrivals.append(arrival)
        return arrivals

    def finish(self, arrivals: list[Arrival], activity: str) -> None:
        with nullcontext() if all(each.done() for each in arrivals) else timeline.doing(activity):
            while arrivals:
                (arrival := arrivals.pop(0)).result()
                del self._under_way[arrival]

    def close(self) -> None:
        for arrival in self._under_way:
            arrival.exception()
        if self._mover:
            self._mover.shutdown()


def _in_this_thread(slabs: Iterable[Slab], compute: Callable[[Slab], None]) -> None:
    for slab in slabs:
        for staged in slab.early_loads + slab.late_loads:
            staged.load()
        compute(slab)
        for staged in slab.stores:
            staged.store()


def _calm_openmp() -> None:
    """Make idle OpenMP threads sleep while this thread lives. They would spin, and starve its transfers.

    OpenMP stops spinning once it has more threads than cores, and one parallel operation from here adds a team.
    """
    torch.zeros(2**16, dtype=torch.uint8, device="cpu")
