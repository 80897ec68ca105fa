"""Choosing the workers: as many as fit in the loader's memory, and as make batches come faster."""

import math
import os
from dataclasses import dataclass
from typing import NamedTuple

from outsize.memory.sizes import MIB

_MOST_THREADS = 64
# Less than this is done sooner than it is handed to a thread.
_LEAST_SAMPLE_SECONDS, _LEAST_BATCH_SECONDS = 1e-4, 1e-3
_WINDOW_SECONDS = 0.25
# Starting processes costs about this much, so they are tried only once that much has been lost without them.
_SECONDS_BEFORE_PROCESSES = 0.5
_SECONDS_BEFORE_TRYING_AGAIN = 120.0
_STARVED, _GAIN = 0.05, 1.08
# Reading, decoding and transforming hold about this many copies of a sample, and a thread has a heap of its own.
_COPIES_AT_WORK, _THREAD_BYTES = 3, 2 * MIB
# A task should take about this long, so that handing it over costs little.
_TASK_SECONDS = 0.05
_LEAST_DEPTH = 2


class WorkerCounts(NamedTuple):
    """How many threads and processes there are."""

    threads: int = 0
    processes: int = 0


@dataclass
class _Measurement:
    """The batches that one measurement covers.

    Attributes:
        settling: Batches that were begun before the last change, and so do not count.
    """

    settling: int = 0
    batches: int = 0
    samples: int = 0
    seconds: float = 0.0
    waited: float = 0.0
    cpu_seconds: float = 0.0


def usable_cores() -> int:
    return len(os.sched_getaffinity(0)) if hasattr(os, "sched_getaffinity") else os.cpu_count() or 1


class Autotuner:
    """Watches how fast batches come, and sets `workers`.

    Attributes:
        may_use_threads: Some of the work can run in one.
        may_use_processes: Some can run in one.
        needs_processes: Some can run in the background in no other way.
    """

    def __init__(self, cores: int) -> None:
        self.workers, self.cores = WorkerCounts(), cores
        self.may_use_threads = self.may_use_processes = self.needs_processes = False
        self._window, self._clock, self._cpu_seconds = _Measurement(), 0.0, 0.0
        self._trial: tuple[WorkerCounts, float] | None = None
        self._not_before = {"threads": 0.0, "processes": 0.0}

    def begin(self, seconds: float, cpu_seconds: float, batch_size: int) -> None:
        """From one sample's cost: enough threads to keep every core busy while the others wait for storage."""
        if self.may_use_threads and seconds >= _LEAST_SAMPLE_SECONDS and seconds * batch_size >= _LEAST_BATCH_SECONDS:
            threads = round(self.cores * seconds / max(cpu_seconds, seconds / _MOST_THREADS))
            self.workers = self.workers._replace(threads=min(threads, max(_MOST_THREADS, self.cores)))

    def settle(self, batches: int) -> None:
        self._window = _Measurement(settling=batches)

    def observe(self, samples: int, seconds: float, waited: float, cpu_seconds: float, depth: int) -> None:
        """One batch was delivered, `seconds` after the one before. `depth` batches are made ahead."""
        window, self._clock, self._cpu_seconds = self._window, self._clock + seconds, self._cpu_seconds + cpu_seconds
        if window.settling:
            window.settling -= 1
            return
        window.batches, window.samples = window.batches + 1, window.samples + samples
        window.seconds, window.waited = window.seconds + seconds, window.waited + waited
        window.cpu_seconds += cpu_seconds
        if window.seconds >= _WINDOW_SECONDS and window.batches > depth:
            before = self.workers
            if self._trial:
                self._judge(window)
            else:
                self._try_more(window)
            self.settle(0 if self.workers == before else depth + 1)

    def _judge(self, window: _Measurement) -> None:
        assert self._trial
        (before, rate_before), self._trial = self._trial, None
        gain = window.samples / window.seconds / rate_before
        kind = "threads" if before.processes == self.workers.processes else "processes"
        if gain < _GAIN and window.waited > _STARVED * window.seconds:
            self._not_before[kind] = self._clock + _SECONDS_BEFORE_TRYING_AGAIN
        # Threads cost little, so they stay unless they do harm.
        if gain < (0.95 if kind == "threads" else 1.0):
            self.workers, self._not_before[kind] = before, 2 * self._clock + _SECONDS_BEFORE_TRYING_AGAIN

    def _try_more(self, window: _Measurement) -> None:
        (threads, processes), busy = self.workers, window.cpu_seconds / window.seconds
        is_starved, has_idle_cores = window.waited > _STARVED * window.seconds, busy < 0.85 * self.cores
        can_start = self.may_use_processes and self._clock >= self._not_before["processes"]
        can_grow = 0 < threads < _MOST_THREADS and self._clock >= self._not_before["threads"]
        has_paid = max(self._cpu_seconds, window.waited * self._clock / window.seconds) >= _SECONDS_BEFORE_PROCESSES
        # Under the GIL, threads keep one core busy and no more.
        is_locked = not processes and 0.6 < busy < 1.25 and self.cores > 1
        # More processes than cores help only code that waits.
        wants_more_processes = (
            has_idle_cores if processes < self.cores else busy < 0.6 * self.cores and processes < 4 * self.cores
        )

        if not is_starved:
            return
        if not threads and not processes:
            self.begin(
                window.waited / window.samples, window.cpu_seconds / window.samples, window.samples // window.batches
            )
        if self.workers.threads != threads:
            pass
        elif not processes and (self.needs_processes or is_locked) and can_start:
            if has_paid and window.waited / window.batches >= _LEAST_BATCH_SECONDS:
                self.workers = WorkerCounts(threads, min(self.cores, 4))
        elif processes and can_start and not can_grow and wants_more_processes:
            self.workers = WorkerCounts(
                threads, min(2 * processes, self.cores * math.ceil((processes + 1) / self.cores))
            )
        elif can_grow and has_idle_cores:
            self.workers = WorkerCounts(min(2 * threads, _MOST_THREADS), processes)
        if self.workers != (threads, processes):
            self._trial = WorkerCounts(threads, processes), window.samples / window.seconds


@dataclass
class Footprint:
    """What samples have been seen to cost.

    Attributes:
        sample_bytes: Of the largest sample so far.
        decoded_bytes: Of the largest that a sample was on the way, where the source tells.
        sample_seconds: What one has taken of late.
    """

    batch_size: int
    sample_bytes: int = 0
    decoded_bytes: int = 0
    sample_seconds: float = math.inf

    def note(self, nbytes: int, seconds: float) -> None:
        if nbytes > self.sample_bytes:
            self.sample_bytes = nbytes * 9 // 8  # Or each new largest sample would change the plan.
        is_first = self.sample_seconds == math.inf
        self.sample_seconds = seconds if is_first else 0.8 * self.sample_seconds + 0.2 * seconds

    @property
    def batch_bytes(self) -> int:
        """A batch, and the samples that it is made of."""
        return 2 * self.batch_size * self.sample_bytes

    @property
    def thread_bytes(self) -> int:
        return _COPIES_AT_WORK * max(self.sample_bytes, self.decoded_bytes) + _THREAD_BYTES

    def part_size(self, workers: int) -> int:
        return max(1, min(int(_TASK_SECONDS / max(self.sample_seconds, 1e-9)), -(-self.batch_size // workers)))

    def fit(self, threads: int, most_bytes: int) -> tuple[int, int, int]:
        """The threads, the batches to make ahead, and the memory for both. All are 0 if none fit."""
        for count in range(threads, 0, -1):
            for depth in (
                _LEAST_DEPTH + count * self.part_size(count) // self.batch_size,
                1 + (count - 1) // self.batch_size,
            ):
                if (nbytes := (depth + 1) * self.batch_bytes + count * self.thread_bytes) <= most_bytes:
                    return count, depth, nbytes
        return 0, 0, 0
