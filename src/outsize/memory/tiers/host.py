"""What the two tiers of host memory have in common."""

import time
from collections.abc import Callable, Hashable, Iterable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext

import torch
from torch import Tensor, UntypedStorage

from outsize.memory.blocks import Block
from outsize.memory.ops.geometry import Geometry, bytes_of, span_bytes
from outsize.memory.ops.runs import PAGE, Runs
from outsize.memory.sizes import MIB

HUGE_PAGE = 2 * MIB


def bytes_mapped_in(block: Block, view: Tensor) -> int:
    """What reading a view through a mapping makes resident. One byte can bring in a huge page."""
    runs = Runs(view.shape, view.stride(), view.itemsize)
    return min(block.nbytes, span_bytes(view) + 2 * HUGE_PAGE, runs.count * (runs.length + 2 * HUGE_PAGE))


def is_pinned(storage: UntypedStorage) -> bool:
    return bytes_of(storage).is_pinned()  # In torch 2.11, the storage's own method gives a warning.


def touch(storage: UntypedStorage) -> None:
    step = PAGE // 8  # Dense enough that torch spreads the page faults over its threads.
    Geometry(torch.uint8, 0, [storage.nbytes() // step], [step]).on(storage).zero_()


class Synchronous:
    """The part of a `Tier` that is simple where a kernel is done when it returns."""

    slack_bytes = 0

    @contextmanager
    def stopwatch(self) -> Iterator[Callable[[], float]]:
        started = time.perf_counter()
        yield lambda: ended - started
        ended = time.perf_counter()

    def timing(self, signature: Hashable) -> AbstractContextManager[Callable[[], float]]:
        return self.stopwatch()

    def kernels(self) -> AbstractContextManager[object]:
        return nullcontext()

    with_fallbacks = kernels

    def note_stream(self) -> None:
        pass

    def note_written(self, blocks: Iterable[Block]) -> None:
        pass

    def before_freeing(self, block: Block) -> None:
        pass
