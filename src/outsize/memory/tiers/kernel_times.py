"""How long a GPU's kernels take. They return before they have run, so events time them."""

import math
from collections.abc import Callable, Hashable, Iterator
from contextlib import AbstractContextManager, contextmanager, nullcontext
from dataclasses import dataclass, field
from typing import Any

from outsize.memory.tiers import cuda

# The least of these counts, since a first run loads code, and an idle device also waits for the launch.
_SAMPLES, _REMEMBERED = 3, 8192

Spans = list[tuple[Any, Any]]


@dataclass
class _Timing:
    """That of one kind of call."""

    samples: int = 0
    least: float = math.inf
    unread: list[Spans] = field(default_factory=list)

    def seconds(self) -> float:
        """It waits for the device only if no such call has ever ended."""
        while self.unread and (self.least == math.inf or self.unread[0][-1][1].query()):
            (spans := self.unread.pop(0))[-1][1].synchronize()
            self.least = min(self.least, sum(start.elapsed_time(end) for start, end in spans) / 1000)
        return self.least


class KernelTimes:
    """Times the first few calls of each kind, without the transfers that their kernels wait for."""

    def __init__(self, gpu: cuda.Device) -> None:
        self._gpu = gpu
        self._timings: dict[Hashable, _Timing] = {}
        self._spans: Spans | None = None

    @contextmanager
    def of_call(self, signature: Hashable) -> Iterator[Callable[[], float]]:
        """Gives a function that later tells how long the block's `kernels` take."""
        if (timing := self._timings.get(signature)) is None:
            if len(self._timings) > _REMEMBERED:
                self._timings.clear()
            timing = self._timings[signature] = _Timing()
        outer, self._spans = self._spans, [] if timing.samples < _SAMPLES else None
        try:
            yield timing.seconds
            if self._spans:
                timing.samples += 1
                timing.unread.append(self._spans)
        finally:
            self._spans = outer

    def kernels(self) -> AbstractContextManager[object]:
        return nullcontext() if self._spans is None else self._span(self._spans)

    @contextmanager
    def stopwatch(self) -> Iterator[Callable[[], float]]:
        """For a whole block, with its waits."""
        spans: Spans = []
        with self._span(spans):
            yield _Timing(unread=[spans]).seconds

    @contextmanager
    def _span(self, spans: Spans) -> Iterator[None]:
        start = self._gpu.event(stream := self._gpu.current_stream(), is_timed=True)
        yield
        spans.append((start, self._gpu.event(stream, is_timed=True)))
