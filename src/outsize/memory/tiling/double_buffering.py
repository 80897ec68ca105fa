"""Feeding slabs to a kernel: the next one loads and the last one is stored while this one computes."""

from collections.abc import Callable, Iterable
from concurrent.futures import Future, ThreadPoolExecutor, wait
from dataclasses import dataclass, field
from typing import Any

import torch

from outsize.memory.threads import safepoint
from outsize.memory.threads.membership import TRANSFER_PREFIX
from outsize.memory.tiers.tier import Staged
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
    # One thread keeps the transfers in order. It ends with the pass, so a later `fork` finds none.
    with ThreadPoolExecutor(1, TRANSFER_PREFIX, _calm_openmp) as mover:

        def start(transfers: list[Callable[[], None]]) -> list[Future[None]]:
            return [mover.submit(transfer) for transfer in transfers]

        remaining = iter(slabs)
        slab = next(remaining)
        loading = start([staged.load for staged in slab.early_loads])
        storing: list[Future[None]] = []
        while True:
            loading += start([staged.load for staged in slab.late_loads])
            following = next(remaining, None)
            prefetching = start([staged.load for staged in following.early_loads] if following else [])
            _finish(loading, "reading")
            compute(slab)
            _finish(storing, "writing")
            storing = start([staged.store for staged in slab.stores])
            if following is None:
                return _finish(storing, "writing")
            slab, loading = following, prefetching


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


def _finish(transfers: list[Future[None]], activity: str) -> None:
    if not all(transfer.done() for transfer in transfers):
        with timeline.doing(activity):
            wait(transfers)
    for transfer in transfers:
        transfer.result()
